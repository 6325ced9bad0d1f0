#include "train/examples.h"

#include <nlohmann/json.hpp>

#include "base/crc64.h"
#include "base/strings.h"
#include "base/text_file.h"
#include "engine/vocabulary.h"
#include "text/chat_template.h"
#include "text/json.h"

namespace skiff::train {
namespace {

using Json = nlohmann::ordered_json;

class ExampleReader {
public:
    ExampleReader(const ModelFile& model, Tokenizer tokenizer, int64_t context_tokens)
        : model_(model), tokenizer_(std::move(tokenizer)), longest_(context_tokens + 1) {}

    // A piece starts as the model's texts do, and with the last token of the piece before it.
    Status add_text(std::string_view text, bool is_whole) {
        SKIFF_ASSIGN(std::vector<Token> start, tokenizer_.encode(""));
        start.resize(!start.empty() && start[0] == tokenizer_.bos());
        SKIFF_ASSIGN(std::vector<Token> tokens, tokenizer_.encode(text, {.add_special = false}));
        if (is_whole && tokenizer_.eos()) tokens.push_back(*tokenizer_.eos());
        const int64_t run = longest_ - std::ssize(start);
        for (int64_t first = 0; first + 1 < std::ssize(tokens); first += run - 1) {
            Example& example = examples.emplace_back(Example{start});
            example.tokens.insert(example.tokens.end(), tokens.begin() + first,
                                  tokens.begin() + std::min(std::ssize(tokens), first + run));
            example.is_learned.assign(first == 0 ? 1 : start.size() + 1, false);
            example.is_learned.resize(example.tokens.size(), true);
        }
        return {};
    }

    Status add_line(std::string_view line) {
        SKIFF_ASSIGN(const Json object, parse_bounded_json(line, "it"));
        const Json *text = json_member(object, "text"), *messages = json_member(object, "messages");
        if (messages && messages->is_array()) return add_chat(*messages, json_member(object, "tools"));
        if (text && text->is_string()) return add_text(text->get_ref<const std::string&>(), true);
        return fail("it needs a string \"text\" or an array \"messages\"");
    }

    std::vector<Example> examples;

private:
    Result<std::vector<Token>> render(const Json& messages, const Json* tools, bool add_generation_prompt) {
        if (!chat_) {
            SKIFF_ASSIGN(const std::optional<std::string> source, load_chat_template(model_));
            if (!source) return fail("the model has no chat template, so it can learn only from texts");
            SKIFF_ASSIGN(chat_, ChatTemplate::parse(*source));
        }
        const ChatOptions options = {.tools = tools && tools->is_array() ? tools : nullptr,
                                     .add_generation_prompt = add_generation_prompt,
                                     .bos_token = std::string(tokenizer_.bos_text()),
                                     .eos_token = std::string(tokenizer_.eos_text())};
        SKIFF_ASSIGN(const std::vector<TextSegment> segments, chat_->render(messages, options));
        return tokenizer_.encode_segments(segments, true);
    }

    // The turn at the end of `messages`, from the end of its prompt to the token that ends it.
    Result<Example> last_turn(const Json& messages, const Json* tools) {
        SKIFF_ASSIGN(const std::vector<Token> prompt, render(Json(messages.begin(), messages.end() - 1), tools, true));
        SKIFF_ASSIGN(std::vector<Token> tokens, render(messages, tools, false));
        auto begin = std::ranges::mismatch(tokens, prompt).in1;
        if (begin - tokens.begin() < std::ssize(prompt)) {
            // The template may word earlier turns anew once this one follows. Another answer shows where it starts.
            Json other = messages;
            other.back() = {{"role", "assistant"}, {"content", "\x01"}};
            SKIFF_ASSIGN(const std::vector<Token> with_other, render(other, tools, false));
            begin = std::max(begin, std::ranges::mismatch(tokens, with_other).in1);
        }
        const auto last = std::find_if(tokens.rbegin(), std::make_reverse_iterator(begin),
                                       [&](Token token) { return tokenizer_.is_end_of_generation(token); });
        std::vector<bool> is_learned(std::max<int64_t>(begin - tokens.begin(), 1));
        if (last.base() != begin) tokens.erase(last.base(), tokens.end());
        if (tokens.size() <= is_learned.size()) return fail("the template writes nothing for an assistant's turn");
        if (std::ssize(tokens) > longest_)
            return fail("the chat has {} tokens, more than the context of {}: raise -c", tokens.size() - 1,
                        longest_ - 1);
        is_learned.resize(tokens.size(), true);
        return Example{std::move(tokens), std::move(is_learned)};
    }

    // Turns share an example, unless the template words the earlier ones anew, as when it drops their reasoning.
    Status add_chat(const Json& messages, const Json* tools) {
        const size_t before = examples.size();
        Json so_far = Json::array();
        for (const Json& message : messages) {
            const Json* role = json_member(message, "role");
            if (!role || !role->is_string()) return fail("message {} has no role", so_far.size() + 1);
            so_far.push_back(message);
            if (*role != "assistant") continue;
            if (so_far.size() == 1) return fail("a chat cannot start with a turn of the assistant");
            SKIFF_ASSIGN(Example turn, last_turn(so_far, tools));
            const Example* earlier = examples.size() > before ? &examples.back() : nullptr;
            if (earlier && std::ranges::mismatch(earlier->tokens, turn.tokens).in1 == earlier->tokens.end()) {
                std::copy(earlier->is_learned.begin(), earlier->is_learned.end(), turn.is_learned.begin());
                examples.pop_back();
            }
            examples.push_back(std::move(turn));
        }
        return examples.size() > before ? Status() : fail("the chat has no turn of the assistant");
    }

    const ModelFile& model_;
    Tokenizer tokenizer_;
    int64_t longest_;  // the last token is only predicted
    std::optional<ChatTemplate> chat_;
};

}  // namespace

Result<std::vector<Example>> read_examples(const std::string& path, const ModelFile& model, int64_t context_tokens) {
    SKIFF_ASSIGN(Tokenizer tokenizer, load_tokenizer(model));
    SKIFF_ASSIGN(const std::string text, read_text_file(path));
    ExampleReader reader(model, std::move(tokenizer), context_tokens);
    const std::string name = to_lower_ascii(path);
    if (name.ends_with(".json"))
        return fail("{}: JSON must have one object on each line, and the name NAME.jsonl", path);
    if (name.ends_with(".jsonl")) {
        int64_t number = 0;
        for (const std::string_view line : split(text, '\n')) {
            number++;
            if (trim(line).empty()) continue;
            if (const Status added = reader.add_line(line); !added)
                return added.error().within(fmt::format("{}, line {}", path, number));
        }
    } else {
        SKIFF_TRY(reader.add_text(text, false));
    }
    if (reader.examples.empty()) return fail("{} has nothing to learn", path);
    return std::move(reader.examples);
}

uint64_t fingerprint(std::span<const Example> examples) {
    uint64_t sum = 0;
    for (const Example& example : examples) {
        std::string text;
        for (size_t i = 0; i < example.tokens.size(); i++)
            text += fmt::format("{}{}", example.tokens[i], example.is_learned[i] ? '+' : '-');
        sum = crc64(std::as_bytes(std::span(text += '\n')), sum);
    }
    return sum;
}

}  // namespace skiff::train
