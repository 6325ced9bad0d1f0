#pragma once

#include <optional>
#include <string>

#include "cli/flags.h"
#include "gguf/model_file.h"

namespace skiff::cli {

// The flags that give `run` its text and its chat template.
class PromptFlags {
public:
    void declare(Flags& flags);
    void declare_template(Flags& flags);
    void declare_text(Flags& flags, std::string_view help);  // only -p, -f and the escapes

    bool has_text_and_file() const { return prompt_ && !prompt_path_.empty(); }
    bool has_prompt() const { return prompt_ || !prompt_path_.empty(); }
    bool has_template() const { return template_ || !template_path_.empty(); }
    bool reads_standard_input() const { return prompt_path_ == "-" || system_path_ == "-"; }
    const std::string& template_variables() const { return template_variables_; }

    // That of -p and -f, or without them all of standard input.
    Result<std::string> read_prompt() const;
    Result<std::optional<std::string>> read_system_prompt() const;
    // The one given, or else the model's own.
    Result<std::optional<std::string>> read_template(const ModelFile& file) const;

    std::string unescaped(const std::string& text) const;

private:
    Result<std::optional<std::string>> join(const std::optional<std::string>& text, const std::string& path) const;

    std::optional<std::string> prompt_, system_, template_;
    std::string prompt_path_, system_path_, template_path_;
    std::string template_variables_;
    bool escape_ = true;
};

}  // namespace skiff::cli
