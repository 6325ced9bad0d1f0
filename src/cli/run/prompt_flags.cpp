#include "cli/run/prompt_flags.h"

#include "base/text_file.h"
#include "engine/vocabulary.h"

namespace skiff::cli {
namespace {

// Editors end a file with a newline that its writer does not mean as part of the prompt.
Result<std::string> read_without_last_newline(const std::string& path) {
    SKIFF_ASSIGN(std::string text, read_text_file(path));
    if (text.ends_with('\n')) text.pop_back();
    return text;
}

}  // namespace

void PromptFlags::declare_text(Flags& flags, std::string_view help) {
    flags.group("Prompt");
    flags.text("-p, --prompt", "TEXT", help, prompt_);
    flags.text("-f, --file", "FILE", "The same, from a file; - for standard input", prompt_path_);
    flags.toggle("-e, --escape", R"(Replace \n, \t, \xHH and the like in given texts (default))", escape_);
    flags.toggle("--no-escape", "Leave backslashes as they are", escape_, false);
}

void PromptFlags::declare(Flags& flags) {
    declare_text(flags, "What to answer or complete; with -f too, the file follows it");
    flags.text("-sys, --system-prompt", "TEXT", "The system message", system_);
    flags.text("-sysf, --system-prompt-file", "FILE", "The same, from a file", system_path_);
    declare_template(flags);
}

void PromptFlags::declare_template(Flags& flags) {
    flags.text("--chat-template", "JINJA", "A chat template, in place of the model's", template_);
    flags.text("--chat-template-file", "FILE", "The same, from a file", template_path_);
    flags.text("--chat-template-kwargs", "JSON", R"(Variables for the template: '{"enable_thinking": false}')",
               template_variables_);
    flags.ignore("--jinja");
}

std::string PromptFlags::unescaped(const std::string& text) const { return escape_ ? process_escapes(text) : text; }

Result<std::optional<std::string>> PromptFlags::join(const std::optional<std::string>& text,
                                                     const std::string& path) const {
    if (path.empty()) return text ? std::optional(unescaped(*text)) : std::nullopt;
    SKIFF_ASSIGN(std::string contents, read_without_last_newline(path));
    if (path != "-") contents = unescaped(contents);  // what another program pipes in is data
    return text ? unescaped(*text) + "\n\n" + contents : contents;
}

Result<std::string> PromptFlags::read_prompt() const {
    SKIFF_ASSIGN(std::optional<std::string> prompt, join(prompt_, has_prompt() ? prompt_path_ : "-"));
    if (!has_prompt() && prompt->empty()) return fail("no prompt was given: use -p TEXT, -f FILE or standard input");
    return *std::move(prompt);
}

Result<std::optional<std::string>> PromptFlags::read_system_prompt() const { return join(system_, system_path_); }

Result<std::optional<std::string>> PromptFlags::read_template(const ModelFile& file) const {
    if (template_ && !template_path_.empty()) return fail("give only one of --chat-template and --chat-template-file");
    if (template_) return template_;
    if (template_path_.empty()) return load_chat_template(file);
    SKIFF_ASSIGN(std::string source, read_text_file(template_path_));
    return source;
}

}  // namespace skiff::cli
