#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace skiff::cli {

// The messages of a chat, and the prompt that continues them.
class Conversation {
public:
    // `variables` is a JSON object for the template, or empty.
    static Result<Conversation> start(std::string_view template_source, std::string variables, Tokenizer tokenizer,
                                      std::optional<std::string> system_prompt);

    // The prompt that asks for an answer to `question`. Control tokens spelled in any message stay text.
    Result<std::vector<Token>> prompt_for(const std::string& question) const;
    void add_turn(std::string question, std::string answer);
    void clear() { turns_.clear(); }

private:
    struct Turn {
        std::string question;
        std::string answer;
    };

    Conversation(ChatTemplate chat_template, Tokenizer tokenizer)
        : template_(std::move(chat_template)), tokenizer_(std::move(tokenizer)) {}

    ChatTemplate template_;
    Tokenizer tokenizer_;
    std::string variables_;
    std::optional<std::string> system_prompt_;
    std::vector<Turn> turns_;
};

}  // namespace skiff::cli
