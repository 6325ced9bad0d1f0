#include <sys/ioctl.h>
#include <unistd.h>

#include <csignal>

#include "base/log.h"
#include "base/text_file.h"
#include "base/utf8.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "cli/model_source.h"
#include "cli/run/answer.h"
#include "cli/run/conversation.h"
#include "cli/run/grammar_flags.h"
#include "cli/run/line_editor.h"
#include "cli/run/prompt_cache.h"
#include "cli/run/prompt_flags.h"
#include "cli/run/sampling_flags.h"
#include "cli/speculation_flags.h"
#include "engine/vocabulary.h"
#include "text/channels.h"

namespace skiff::cli {
namespace {

constexpr const char* chat_help =
    "Ctrl-C stops an answer. Ctrl-D or /exit leaves, and /clear starts over. End a line with \\ to go on in the "
    "next.\n";

bool standard_input_has_data() {
    int waiting = 0;
    return !isatty(STDIN_FILENO) && ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0;
}

class RunCommand : public Command {
public:
    void declare(Flags& flags) override {
        source_.declare(flags);
        prompt_.declare(flags);
        flags.toggle("-cnv, -i, --interactive, --conversation",
                     "Chat, even after -p; piped input has a message on each line", chat_asked_);
        flags.toggle("-st, --single-turn", "End the chat after one answer", single_turn_);
        flags.toggle("-no-cnv, --no-conversation", "Complete the prompt as it is, without a chat template", raw_);
        flags.toggle("--no-parse-special", "Without a template too, leave spelled control tokens as text",
                     parse_special_, false);

        prompt_cache_.declare(flags);

        flags.group("Answer");
        flags.integer("-n, --predict, --n-predict", "The most tokens in an answer; -1 for no limit",
                      request_.max_tokens, -2);
        flags.value("-r, --stop, --reverse-prompt", "TEXT", "End the answer before this text; repeatable",
                    [this](const std::string& text) {
                        request_.stop_strings.push_back(text);
                        return Status();
                    });
        flags.toggle("--ignore-eos", "Never choose a token that ends the answer", request_.ignore_end_of_generation);
        flags.toggle("-sp, --special", "Show control tokens", show_special_);
        flags.toggle("--no-display-prompt", "Do not print the prompt before its completion", display_prompt_, false);
        flags.toggle("--no-perf, --no-show-timings", "Do not print timings", show_timings_, false);
        flags.toggle("--no-warmup", no_warm_up_help, warm_up_, false);
        for (const char* name : {"--simple-io", "--no-context-shift", "--log-disable"}) flags.ignore(name);

        declare_sampling(flags, request_.sampling);
        grammar_.declare(flags);
        context_flags_.declare(flags);
        speculation_.declare(flags);
        flags.set_footer(
            "With a prompt or piped input it gives one answer. Without, it starts a chat.\n"
            "Example: cat notes.txt | skiff run -m model.gguf -p 'Summarize this.' -f -");
    }

    Status run() override {
        SKIFF_TRY(request_.sampling.validate());
        SKIFF_TRY(prompt_cache_.check());
        if (raw_ && chat_asked_) return fail("-cnv and -no-cnv contradict each other");
        for (std::string& stop : request_.stop_strings) stop = prompt_.unescaped(stop);
        if (show_special_) request_.control_tokens = ControlTokens::shown;
        const bool chat = chat_asked_ || (!prompt_.has_prompt() && isatty(STDIN_FILENO));

        // All that can go wrong with the text is found before the weights are read.
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
        SKIFF_ASSIGN(request_.grammar, grammar_.compile(tokenizer));
        if (request_.grammar && request_.ignore_end_of_generation)
            return fail("--ignore-eos cannot be used with a grammar or schema, which must be able to end the answer");
        SKIFF_TRY(start_conversation(file, tokenizer));
        if (chat && !conversation_) {
            return fail("a chat needs a chat template, and {}: give a text to complete with -p", why_no_template());
        }
        std::optional<std::string> text;
        if (!chat || prompt_.has_prompt()) {
            SKIFF_ASSIGN(text, prompt_.read_prompt());
            SKIFF_ASSIGN(request_.prompt,
                         conversation_ ? conversation_->prompt_for(*text) : raw_prompt(*text, tokenizer));
            const int64_t limit = context_flags_.options.context_tokens;
            if (limit > 0 && std::ssize(request_.prompt) > limit) {
                return fail("the prompt has {} tokens, more than the context of {}", request_.prompt.size(), limit);
            }
        }
        if (!chat && !prompt_.reads_standard_input() && standard_input_has_data()) {
            log_message(LogLevel::warning, "standard input is not read: add '-f -' to append it to the prompt");
        }

        SKIFF_ASSIGN(Speculator speculator, speculation_.load(source_, tokenizer, context_flags_));
        SKIFF_ASSIGN(std::unique_ptr<Context> context, context_flags_.load(file));
        if (warm_up_) SKIFF_TRY(context->warm_up());
        device_ = context->device().description();
        engine_.emplace(std::move(context), tokenizer, std::move(speculator));
        SKIFF_TRY(prompt_cache_.restore(*engine_));
        if (chat)
            SKIFF_TRY(run_chat(std::move(text)));
        else
            SKIFF_TRY(answer(!conversation_ && display_prompt_ ? replace_invalid_utf8(*text) : ""));
        return prompt_cache_.save(*engine_);
    }

private:
    const char* why_no_template() const { return raw_ ? "-no-cnv turns it off" : "the model has none"; }

    Status start_conversation(const ModelFile& file, const Tokenizer& tokenizer) {
        if (raw_ && prompt_.has_template()) return fail("a chat template was given, but -no-cnv turns it off");
        SKIFF_ASSIGN(std::optional<std::string> system_prompt, prompt_.read_system_prompt());
        std::optional<std::string> source;
        if (!raw_) {
            SKIFF_ASSIGN(source, prompt_.read_template(file));
        }
        if (!source) {
            if (system_prompt) return fail("a system prompt needs a chat template, and {}", why_no_template());
            return {};
        }
        SKIFF_ASSIGN(conversation_,
                     Conversation::start(*source, prompt_.template_variables(), tokenizer, std::move(system_prompt)));
        return {};
    }

    Result<std::vector<Token>> raw_prompt(const std::string& text, const Tokenizer& tokenizer) const {
        const TextSegment segment = {text, parse_special_};
        SKIFF_ASSIGN(std::vector<Token> tokens, tokenizer.encode_segments({&segment, 1}, true));
        if (tokens.empty() && tokenizer.bos()) tokens.push_back(*tokenizer.bos());
        return tokens;
    }

    // Answers request_, once it is accepted printing `echo` first.
    Result<Answer> answer(const std::string& echo) {
        SKIFF_ASSIGN(const RequestId id, engine_->submit(request_));
        SKIFF_TRY(print(echo));
        SKIFF_ASSIGN(Answer answer, stream_answer(*engine_, id));
        if (show_timings_) std::fprintf(stderr, "%s\n", describe_speed(answer.completion).c_str());
        prompt_cache_.note(request_.prompt, answer.tokens);
        return answer;
    }

    Status take_turn(const std::string& question) {
        SKIFF_ASSIGN(request_.prompt, conversation_->prompt_for(question));
        SKIFF_ASSIGN(const Answer reply, answer(""));
        conversation_->add_turn(question, answer_to_keep(engine_->tokenizer(), reply.tokens, request_.stop_strings));
        return {};
    }

    Status run_chat(std::optional<std::string> first_message) {
        std::unique_ptr<LineEditor> editor;
        StandardInputLines piped;
        std::optional<DeferSignals> deferred;
        if (isatty(STDIN_FILENO)) {
            deferred.emplace();
            SKIFF_ASSIGN(editor, LineEditor::open());
            std::fprintf(stderr, "%s on %s\n%s\n", printable(source_.name()).c_str(), device_.c_str(), chat_help);
        }
        while (pending_signal() == 0) {
            std::optional<std::string> message = std::exchange(first_message, std::nullopt);
            if (!message && editor) {
                message = editor->read();
            } else if (!message) {
                SKIFF_ASSIGN(message, piped.next());
            }
            if (editor && pending_signal() == SIGINT) clear_pending_signal();
            if (!message || *message == "/exit") break;
            if (*message == "/clear") conversation_->clear();
            if (*message == "/clear" || message->empty()) continue;

            const Status status = take_turn(*message);
            if (!editor || single_turn_ || output_was_closed()) {
                if (!status || single_turn_) return status;
                continue;
            }
            // A person can go on after a message that failed, such as one too long for the context.
            if (!status)
                std::fprintf(stderr, "error: %s (/clear starts over)\n", printable(status.error().message).c_str());
            if (pending_signal() == SIGINT) clear_pending_signal();
            std::fputc('\n', stderr);
        }
        return {};
    }

    ModelSource source_;
    ContextFlags context_flags_;
    SpeculationFlags speculation_;
    PromptFlags prompt_;
    GrammarFlags grammar_;
    PromptCache prompt_cache_;
    Request request_;
    bool chat_asked_ = false;
    bool single_turn_ = false;
    bool raw_ = false;
    bool parse_special_ = true;
    bool show_special_ = false;
    bool display_prompt_ = true;
    bool show_timings_ = true;
    bool warm_up_ = true;

    std::string device_;
    std::optional<Conversation> conversation_;
    std::optional<Engine> engine_;
};

}  // namespace

std::unique_ptr<Command> make_run_command() { return std::make_unique<RunCommand>(); }

}  // namespace skiff::cli
