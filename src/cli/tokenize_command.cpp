#include "base/files.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "engine/vocabulary.h"

namespace skiff::cli {
namespace {

class TokenizeCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.text("-p, --prompt", "TEXT", "The text", prompt_);
        flags.text("-f, --file", "FILE", "The text, from a UTF-8 or UTF-16 file; - for standard input", path_);
        flags.text("-bf, --binary-file", "FILE", "The text, as the file's exact bytes", binary_path_);
        flags.toggle("--stdin", "The text, from standard input", from_stdin_);
        flags.toggle("--ids", "Print only the ids, as a JSON array", ids_only_);
        flags.toggle("--show-count", "Also print how many tokens there are", show_count_);
        flags.toggle("--no-bos", "Add no BOS or EOS, even if the vocabulary asks for them", options_.add_special,
                     false);
        flags.toggle("--no-parse-special", "Leave control tokens spelled in the text as text", options_.parse_special,
                     false);
        flags.toggle("-e, --escape", R"(Replace \n, \t, \xHH and the like (default))", escape_);
        flags.toggle("--no-escape", "Leave backslashes as they are", escape_, false);
        flags.ignore("--log-disable");
        source_.declare(flags);
    }

    Status run() override {
        if (prompt_.has_value() + !path_.empty() + !binary_path_.empty() + from_stdin_ != 1) {
            return fail("give the text with exactly one of -p, -f, -bf and --stdin");
        }
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
        SKIFF_ASSIGN(std::string text, read_text());
        if (escape_ && binary_path_.empty()) text = process_escapes(text);
        SKIFF_ASSIGN(const std::vector<Token> tokens, tokenizer.encode(text, options_));

        std::string output;
        for (const Token token : tokens) {
            output += ids_only_ ? fmt::format("{}{}", output.empty() ? "" : ", ", token)
                                : fmt::format("{:6} -> '{}'\n", token,
                                              printable(tokenizer.bytes(token, ControlTokens::shown)));
        }
        if (ids_only_) output = "[" + output + "]\n";
        if (show_count_) output += fmt::format("Total number of tokens: {}\n", tokens.size());
        return print(output);
    }

private:
    Result<std::string> read_text() const {
        if (prompt_) return *prompt_;
        if (!binary_path_.empty()) return read_file(binary_path_);
        return read_text_file(from_stdin_ ? "-" : path_);
    }

    ModelSource source_;
    std::optional<std::string> prompt_;
    std::string path_;
    std::string binary_path_;
    bool from_stdin_ = false;
    bool ids_only_ = false;
    bool show_count_ = false;
    bool escape_ = true;
    EncodeOptions options_ = {.add_special = true, .parse_special = true};
};

}  // namespace

std::unique_ptr<Command> make_tokenize_command() { return std::make_unique<TokenizeCommand>(); }

}  // namespace skiff::cli
