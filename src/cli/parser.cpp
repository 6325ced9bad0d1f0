// The only file that includes CLI11, which is slow to compile.
#include "cli/parser.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>

namespace skiff::cli {
namespace {

using FlagsByOption = std::map<const CLI::Option*, const Flag*>;

std::string spellings(const Flag& flag, const std::string& separator) {
    std::string text;
    for (const std::string& name : flag.names) text += (text.empty() ? "" : separator) + name;
    return text;
}

// CLI11 learns only each flag's last name, since its short names have one letter and llama.cpp's have several.
FlagsByOption add_options(CLI::App& app, const Flags& flags, bool with_positionals) {
    FlagsByOption options;
    for (const Flag& flag : flags.all()) {
        if (flag.kind == Flag::Kind::positional && !with_positionals) continue;
        const std::string& name = flag.names.back();
        CLI::Option* option = flag.kind == Flag::Kind::toggle ? app.add_flag(name) : app.add_option(name);
        option->description(flag.help)->group(flag.group)->take_all();
        options[option] = &flag;
    }
    return options;
}

// Shows the spellings that CLI11 does not know of.
class HelpFormatter : public CLI::Formatter {
public:
    explicit HelpFormatter(FlagsByOption options) : options_(std::move(options)) {}

    std::string make_option(const CLI::Option* option, bool /*is_positional*/) const override {
        constexpr size_t column = 36;
        const auto found = options_.find(option);
        const std::string usage = found == options_.end() ? "  -h, --help"
                                                          : fmt::format("  {} {}", spellings(*found->second, ", "),
                                                                        found->second->value_name);
        const std::string gap =
            usage.size() < column ? std::string(column - usage.size(), ' ') : "\n" + std::string(column, ' ');
        return usage + gap + option->get_description() + "\n";
    }

private:
    FlagsByOption options_;
};

const Flag* find_flag(const Flags& flags, std::string name) {
    if (name.starts_with("--")) std::replace(name.begin(), name.end(), '_', '-');
    for (const Flag& flag : flags.all()) {
        if (std::count(flag.names.begin(), flag.names.end(), name) > 0) return &flag;
    }
    return nullptr;
}

Error unknown_flag(std::string_view command, const Flags& flags, const std::string& name) {
    std::vector<std::string> known = {"--help"};
    for (const Flag& flag : flags.all()) {
        if (flag.kind != Flag::Kind::positional) known.insert(known.end(), flag.names.begin(), flag.names.end());
    }
    if (const auto meant = closest_spelling(name, known))
        return fail("unknown flag {}: did you mean {}?", name, *meant);
    return fail("unknown flag {}: see 'skiff {} --help'", name, command);
}

bool looks_like_flag(const std::string& word) {
    return word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9');
}

// "--name=value" and "-n5" carry their values.
std::pair<std::string, std::optional<std::string>> split_attached_value(const std::string& word) {
    if (const size_t equals = word.find('='); equals != std::string::npos) {
        return {word.substr(0, equals), word.substr(equals + 1)};
    }
    const size_t digits = word.find_first_of("0123456789");
    if (word[1] != '-' && digits > 1 && digits != std::string::npos)
        return {word.substr(0, digits), word.substr(digits)};
    return {word, std::nullopt};
}

// Gives every flag its last name. A value stays as it is, even if it looks like a flag.
Result<std::vector<std::string>> use_long_names(std::string_view command, const Flags& flags,
                                                std::span<const std::string> arguments) {
    std::vector<std::string> words;
    for (auto next = arguments.begin(); next != arguments.end();) {
        const std::string& word = *next++;
        if (word == "--" || word == "-h" || word == "--help") {
            words.push_back(word);
            if (word == "--") words.insert(words.end(), next, arguments.end());
            break;
        }
        if (!looks_like_flag(word)) {
            words.push_back(word);
            continue;
        }
        const auto [name, attached] = split_attached_value(word);
        const Flag* flag = find_flag(flags, name);
        if (!flag) return unknown_flag(command, flags, name);
        words.push_back(flag->names.back());
        if (flag->kind == Flag::Kind::toggle) {
            if (attached) return fail("{} takes no value", name);
        } else if (!attached && flag->bare_value && (next == arguments.end() || looks_like_flag(*next))) {
            words.push_back(*flag->bare_value);
        } else {
            if (!attached && next == arguments.end()) return fail("{} needs a value: {}", name, flag->value_name);
            words.push_back(attached ? *attached : *next++);
        }
    }
    return words;
}

Status set_positionals(std::string_view command, const Flags& flags, std::vector<std::string> words) {
    if (const auto mark = std::find(words.begin(), words.end(), "--"); mark != words.end()) words.erase(mark);
    const auto flag = std::find_if(flags.all().begin(), flags.all().end(),
                                   [](const Flag& entry) { return entry.kind == Flag::Kind::positional; });
    for (const std::string& word : words) {
        if (flag == flags.all().end()) return fail("unexpected argument '{}': see 'skiff {} --help'", word, command);
        SKIFF_TRY(flag->set(word));
    }
    return {};
}

}  // namespace

Result<Action> parse_arguments(std::string_view command, const Flags& flags, std::span<const std::string> arguments) {
    SKIFF_ASSIGN(std::vector<std::string> words, use_long_names(command, flags, arguments));
    CLI::App app;
    app.allow_extras();  // its own positionals would read a file named "[a,b]" as a list
    const FlagsByOption options = add_options(app, flags, false);
    try {
        std::reverse(words.begin(), words.end());  // as CLI11 wants them
        app.parse(words);
    } catch (const CLI::CallForHelp&) {
        return Action::help;
    } catch (const CLI::ParseError& error) {
        return Error{error.what()};
    }

    std::map<const CLI::Option*, size_t> uses;
    for (const CLI::Option* option : app.parse_order()) {
        const Flag& flag = *options.at(option);
        const Status status = flag.set(option->results().at(uses[option]++));
        if (!status) return status.error().within(spellings(flag, "/"));
    }
    SKIFF_TRY(set_positionals(command, flags, app.remaining()));
    return Action::run;
}

std::string help_text(std::string_view command, std::string_view summary, const Flags& flags) {
    CLI::App app(std::string(summary), fmt::format("skiff {}", command));
    app.set_help_flag("-h,--help", "Show this help")->group("Options");
    app.formatter(std::make_shared<HelpFormatter>(add_options(app, flags, true)));
    const std::string text = app.help();
    const std::string body = text.substr(0, text.find_last_not_of('\n') + 1);
    return flags.footer().empty() ? body + "\n" : fmt::format("{}\n\n{}\n", body, flags.footer());
}

}  // namespace skiff::cli
