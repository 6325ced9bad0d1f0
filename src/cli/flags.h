// How a command describes its arguments, and the parsing of their values.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace skiff::cli {

constexpr int64_t max_count = std::numeric_limits<int32_t>::max();

Result<int64_t> parse_integer(std::string_view text, int64_t least, int64_t most = max_count);
Result<float> parse_number(std::string_view text);
// The index of `text`, in any letter case, among `choices`.
Result<size_t> parse_choice(std::string_view text, const std::vector<std::string_view>& choices);
// on, off, their usual synonyms, or auto, which gives nothing.
Result<std::optional<bool>> parse_switch(std::string_view text);

// The candidate that `text` most likely is a slip for.
std::optional<std::string> closest_spelling(std::string_view text, std::span<const std::string> candidates);

struct Flag {
    enum class Kind { toggle, value, positional };
    using Setter = std::function<Status(const std::string& text)>;

    Kind kind;
    std::vector<std::string> names;  // the last is a long one, except for a positional
    std::string value_name;
    std::string help;
    std::string group;
    Setter set;                             // called for each use, in the order given
    std::optional<std::string> bare_value;  // stands in for a value that is left out
};

template <class T>
Flag::Setter parsing_into(T& target, Result<T> (*parse)(std::string_view)) {
    return [&target, parse](const std::string& text) -> Status {
        SKIFF_ASSIGN(target, parse(text));
        return {};
    };
}

// `names` lists every spelling and ends in a long one: "-ngl, --gpu-layers". Targets must outlive the parsing.
// Where a flag is repeated, the last value counts.
class Flags {
public:
    // The heading in --help of the flags that follow.
    void group(std::string_view heading) { group_ = heading; }
    // Shown at the end of --help.
    void set_footer(std::string_view text) { footer_ = text; }

    void toggle(std::string_view names, std::string_view help, bool& target, bool value = true);
    void toggle(std::string_view names, std::string_view help, Flag::Setter set);
    void value(std::string_view names, std::string_view value_name, std::string_view help, Flag::Setter set);
    void text(std::string_view names, std::string_view value_name, std::string_view help, std::string& target);
    void text(std::string_view names, std::string_view value_name, std::string_view help,
              std::optional<std::string>& target);
    // These two show the target's present value as the default.
    template <class Integer>
    void integer(std::string_view names, std::string_view help, Integer& target, int64_t least,
                 int64_t most = max_count) {
        value(names, "N", fmt::format("{} (default: {})", help, target),
              [=, &target](const std::string& text) -> Status {
                  SKIFF_ASSIGN(target, parse_integer(text, least, most));
                  return {};
              });
    }
    void number(std::string_view names, std::string_view help, float& target);
    // Lets the flag that was declared last go without its value.
    void allow_bare(std::string_view value) { flags_.back().bare_value = value; }
    // Gives a declared flag other words in --help.
    void reword(std::string_view name, std::string_view help);
    // A toggle of llama.cpp's that asks for what Skiff does anyway. Help does not list it.
    void ignore(std::string_view names);
    // Takes every argument that is not a flag.
    void positional(std::string_view name, std::string_view help, Flag::Setter set);

    const std::vector<Flag>& all() const { return flags_; }
    const std::string& footer() const { return footer_; }

private:
    void add(Flag::Kind kind, std::string_view names, std::string_view value_name, std::string_view help,
             Flag::Setter set);

    std::vector<Flag> flags_;
    std::string group_ = "Options";
    std::string footer_;
};

}  // namespace skiff::cli
