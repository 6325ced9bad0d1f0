#include <algorithm>

#include "base/byte_order.h"
#include "base/files.h"
#include "base/strings.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "cli/model_source.h"
#include "cli/rewrite/output.h"

namespace skiff::cli {
namespace {

// Ids between commas or white space. Brackets are allowed, so that it reads what `tokenize --ids` prints.
Result<std::vector<Token>> parse_tokens(std::string_view text) {
    constexpr std::string_view space = " \t\r\n";
    const size_t first = text.find_first_not_of(space);
    const size_t last = text.find_last_not_of(space);
    if (first != std::string_view::npos && text[first] == '[' && text[last] == ']') {
        text = text.substr(first + 1, last - first - 1);
    }
    if (text.find_first_not_of(space) == std::string_view::npos) return fail("the list of tokens is empty");

    std::vector<Token> tokens;
    for (std::string_view part : split(text, ',')) {
        do {
            const std::string_view word = part.substr(0, part.find_first_of(space));
            SKIFF_ASSIGN(tokens.emplace_back(), parse_integer(word, 0));
            part.remove_prefix(std::min(part.find_first_not_of(space, word.size()), part.size()));
        } while (!part.empty());
    }
    return tokens;
}

class LogitsCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.value("--tokens", "1,2,3", "The token ids of one sequence", [this](const std::string& text) -> Status {
            SKIFF_ASSIGN(tokens_, parse_tokens(text));
            return {};
        });
        flags.value("--tokens-file", "FILE", "The same, from a file", [this](const std::string& path) -> Status {
            SKIFF_ASSIGN(const std::string text, read_text_file(path));
            SKIFF_ASSIGN(tokens_, parse_tokens(text));
            return {};
        });
        flags.text("-o, --output", "FILE", "Gets raw f32 values, one row of the vocabulary's size for each token",
                   output_);
        source_.declare(flags);
        context_flags_.declare(flags);
        flags.set_footer("With -ub 1 the tokens are evaluated one by one, as in generation.");
    }

    Status run() override {
        if (tokens_.empty()) return fail("no tokens were given: use --tokens 1,2,3");
        if (output_.empty()) return fail("no output file was given: use -o FILE");
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_TRY(check_not_an_input(output_, files_of(file, source_.path)));
        SKIFF_ASSIGN(const std::unique_ptr<Context> context, context_flags_.load(file));
        SKIFF_TRY(context->check_tokens(tokens_));

        const DeferSignals deferred;  // so that no partial file stays behind
        SKIFF_ASSIGN(AtomicFile output, AtomicFile::create(output_));
        const Chunk chunk = {context->create_sequence(), tokens_, std::ssize(tokens_)};
        SKIFF_TRY(context->evaluate({&chunk, 1}, [&output](size_t /*chunk*/, std::span<float> logits) -> Status {
            SKIFF_TRY(check_signals());
            SKIFF_TRY(check_finite(logits));
            swap_if_big_endian(logits);
            return output.write(std::as_bytes(logits));
        }));
        return output.commit();
    }

private:
    ModelSource source_;
    ContextFlags context_flags_;
    std::vector<Token> tokens_;
    std::string output_;
};

}  // namespace

std::unique_ptr<Command> make_logits_command() { return std::make_unique<LogitsCommand>(); }

}  // namespace skiff::cli
