#include "text/grammar/scanner.h"

#include <charconv>

#include "base/utf8.h"

namespace skiff::grammar {

void Scanner::complain_at(size_t offset, std::string_view cause) const { refuse("{}: {}", describe_(offset), cause); }

bool Scanner::take(std::string_view expected) {
    if (!rest().starts_with(expected)) return false;
    offset_ += expected.size();
    return true;
}

void Scanner::expect(std::string_view expected) {
    if (!take(expected)) complain(fmt::format("expected '{}'", expected));
}

std::string_view Scanner::take_run_of(std::string_view bytes) {
    const std::string_view run = rest().substr(0, rest().find_first_not_of(bytes));
    offset_ += run.size();
    return run;
}

std::string_view Scanner::take_until_one_of(std::string_view bytes) {
    const std::string_view run = rest().substr(0, rest().find_first_of(bytes));
    offset_ += run.size();
    return run;
}

char32_t Scanner::take_character() {
    if (at_end()) complain("it ends too soon");
    const Utf8Character character = first_character(rest());
    if (!character.valid()) complain("it is not UTF-8");
    offset_ += character.size;
    return character.code_point;
}

char32_t Scanner::take_hex(size_t digits) {
    const std::string_view text = rest().substr(0, digits);
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, 16);
    if (error != std::errc() || end != text.data() + digits) complain(fmt::format("expected {} hex digits", digits));
    if (value > last_code_point) complain("the code point is past U+10FFFF");
    offset_ += digits;
    return value;
}

std::optional<uint32_t> Scanner::take_count() {
    take_run_of(" \t");
    const std::string_view digits = take_run_of("0123456789");
    take_run_of(" \t");
    if (digits.empty()) return std::nullopt;
    int32_t count = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), count).ec != std::errc())
        complain("the number is too large");
    return count;
}

std::optional<Rule> Scanner::take_repetition(Rules& rules, Rule part) {
    if (take("*")) return rules.repeat(part);
    if (take("+")) return rules.repeat(part, 1);
    if (take("?")) return rules.optional(part);
    const size_t start = offset_;
    if (!take("{")) return std::nullopt;
    const std::optional<uint32_t> least = take_count();
    const std::optional<uint32_t> most = take(",") ? take_count() : least;
    if ((!least && !most) || !take("}")) {
        rewind(start);
        return std::nullopt;
    }
    if (most && least > most) complain("the repetition's least count is above its most");
    return rules.repeat(part, least.value_or(0), most.value_or(unbounded));
}

void Scanner::check_depth(int depth) const {
    constexpr int deepest_group = 100;
    if (depth > deepest_group) complain(fmt::format("groups are nested more than {} deep", deepest_group));
}

}  // namespace skiff::grammar
