#include "cli/flags.h"

#include <algorithm>
#include <charconv>

#include "base/strings.h"

namespace skiff::cli {
namespace {

template <class Number>
std::optional<Number> parse_whole(std::string_view text) {
    text = trim(text);
    if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
    return value;
}

// Insertions, deletions, replacements and swaps of neighbours.
size_t edit_distance(std::string_view a, std::string_view b) {
    std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
    for (size_t i = 0; i <= a.size(); ++i) {
        for (size_t j = 0; j <= b.size(); ++j) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] =
                std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
            }
        }
    }
    return cost[a.size()][b.size()];
}

std::string bare_name(std::string_view text) {
    return to_lower_ascii(text.substr(std::min(text.find_first_not_of('-'), text.size())));
}

}  // namespace

void Flags::add(Flag::Kind kind, std::string_view names, std::string_view value_name, std::string_view help,
                Flag::Setter set) {
    const std::vector<std::string_view> spellings = split(names, ',');
    SKIFF_ASSERT(kind == Flag::Kind::positional || spellings.back().starts_with("--"));
    flags_.push_back({kind,
                      {spellings.begin(), spellings.end()},
                      std::string(value_name),
                      std::string(help),
                      group_,
                      std::move(set)});
}

void Flags::toggle(std::string_view names, std::string_view help, bool& target, bool value) {
    add(Flag::Kind::toggle, names, "", help, [&target, value](const std::string&) {
        target = value;
        return Status();
    });
}

void Flags::toggle(std::string_view names, std::string_view help, Flag::Setter set) {
    add(Flag::Kind::toggle, names, "", help, std::move(set));
}

void Flags::value(std::string_view names, std::string_view value_name, std::string_view help, Flag::Setter set) {
    add(Flag::Kind::value, names, value_name, help, std::move(set));
}

void Flags::text(std::string_view names, std::string_view value_name, std::string_view help, std::string& target) {
    value(names, value_name, help, [&target](const std::string& text) -> Status {
        if (text.empty()) return fail("the value is empty");
        target = text;
        return {};
    });
}

void Flags::text(std::string_view names, std::string_view value_name, std::string_view help,
                 std::optional<std::string>& target) {
    value(names, value_name, help, [&target](const std::string& text) {
        target = text;
        return Status();
    });
}

void Flags::reword(std::string_view name, std::string_view help) {
    for (Flag& flag : flags_)
        if (flag.names.back() == name) flag.help = help;
}

void Flags::ignore(std::string_view names) {
    add(Flag::Kind::toggle, names, "", "", [](const std::string&) { return Status(); });
    flags_.back().group.clear();
}

void Flags::number(std::string_view names, std::string_view help, float& target) {
    value(names, "X", fmt::format("{} (default: {})", help, target), [&target](const std::string& text) -> Status {
        SKIFF_ASSIGN(target, parse_number(text));
        return {};
    });
}

void Flags::positional(std::string_view name, std::string_view help, Flag::Setter set) {
    add(Flag::Kind::positional, name, "", help, std::move(set));
}

Result<int64_t> parse_integer(std::string_view text, int64_t least, int64_t most) {
    const auto value = parse_whole<int64_t>(text);
    if (!value || *value < least || *value > most) {
        return fail("'{}' is not a whole number from {} to {}", text, least, most);
    }
    return *value;
}

Result<float> parse_number(std::string_view text) {
    const auto value = parse_whole<float>(text);
    if (!value) return fail("'{}' is not a number", text);
    return *value;
}

Result<size_t> parse_choice(std::string_view text, const std::vector<std::string_view>& choices) {
    const auto found = std::find(choices.begin(), choices.end(), to_lower_ascii(trim(text)));
    if (found != choices.end()) return found - choices.begin();
    std::string names;
    for (const std::string_view choice : choices) names.append(names.empty() ? "" : ", ").append(choice);
    return fail("'{}' is not one of {}", text, names);
}

Result<std::optional<bool>> parse_switch(std::string_view text) {
    if (parse_choice(text, {"on", "1", "true", "enabled"})) return std::optional(true);
    if (parse_choice(text, {"off", "0", "false", "disabled"})) return std::optional(false);
    if (parse_choice(text, {"auto", "-1"})) return std::optional<bool>();
    return fail("'{}' is not one of on, off, auto", text);
}

std::optional<std::string> closest_spelling(std::string_view text, std::span<const std::string> candidates) {
    const std::string typed = bare_name(text.substr(0, 64));
    std::optional<std::string> best;
    size_t best_distance = typed.size() / 3 + 1;
    for (const std::string& candidate : candidates) {
        const std::string name = bare_name(candidate);
        size_t distance = edit_distance(typed, name);
        if (typed.size() >= 3 && name.starts_with(typed)) distance = std::min<size_t>(distance, 1);
        if (distance < best_distance) {
            best = candidate;
            best_distance = distance;
        }
    }
    return best;
}

}  // namespace skiff::cli
