#include "text/grammar/numbers.h"

#include <algorithm>
#include <tuple>

namespace skiff::grammar {
namespace {

constexpr size_t most_whole_digits = 19;
constexpr size_t exact_digits = 15;  // that survive a double

// Writes the numbers from zero up that lie between two bounds, one digit at a time.
class MagnitudeWriter {
public:
    using Bound = NumberRange::Bound;

    MagnitudeWriter(Rules& rules, Bound low, std::optional<Bound> high, std::optional<NumberRange::Step> step,
                    bool integers_only)
        : rules_(rules), low_(std::move(low)), high_(std::move(high)), step_(step), integers_only_(integers_only) {}

    Rule write() {
        const size_t shortest = low_.value.whole.size();
        const size_t longest = high_ ? high_->value.whole.size() : std::max(most_whole_digits, shortest + 1);
        std::vector<Rule> ways;
        for (size_t length = shortest; length <= longest; ++length) {
            const Position start = {-static_cast<int>(length), places_after(length), length == shortest,
                                    high_ && length == longest};
            ways.push_back(digit_then_rest(start, length > 1 ? 1 : 0));
        }
        return rules_.choice(std::move(ways));
    }

private:
    struct Position {
        int place;             // of the next digit: 0 is the first after the point
        int places;            // the most after the point
        bool at_low, at_high;  // the digits so far are the bound's
        uint32_t remainder = 0;
        auto operator<=>(const Position&) const = default;
    };

    int places_after(size_t whole_digits) const {
        if (integers_only_) return 0;
        if (step_) return static_cast<int>(step_->places);
        const size_t exact = exact_digits - std::min(exact_digits, whole_digits);
        return static_cast<int>(
            std::max({exact, low_.value.fraction.size(), high_ ? high_->value.fraction.size() : 0}));
    }

    static int digit_at(const Decimal& value, int place) {
        if (place < 0) return value.whole[value.whole.size() + place] - '0';
        return place < std::ssize(value.fraction) ? value.fraction[place] - '0' : 0;
    }

    bool may_end(const Position& at) const {
        if (at.place < 0) return false;
        const auto has_more = [&](const Bound& bound) { return at.place < std::ssize(bound.value.fraction); };
        if (at.at_low && (low_.exclusive || has_more(low_))) return false;
        if (at.at_high && high_->exclusive && !has_more(*high_)) return false;
        uint32_t remainder = at.remainder;
        for (size_t place = at.place; step_ && place < step_->places; ++place)
            remainder = remainder * 10 % step_->units;
        return remainder == 0;
    }

    Rule digit_then_rest(const Position& at, int least) {
        const int low = at.at_low ? digit_at(low_.value, at.place) : 0;
        const int high = at.at_high ? digit_at(high_->value, at.place) : 9;
        std::map<Rule, std::string> digits_by_rest;
        for (int digit = std::max(low, least); digit <= high; ++digit) {
            const uint32_t remainder = step_ ? (at.remainder * 10 + digit) % step_->units : 0;
            const Position next = {at.place + 1, at.places, at.at_low && digit == low, at.at_high && digit == high,
                                   remainder};
            digits_by_rest[rest(next)] += static_cast<char>('0' + digit);
        }
        digits_by_rest.erase(Rules::nothing);
        std::vector<Rule> ways;
        ways.reserve(digits_by_rest.size());
        for (const auto& [rule, digits] : digits_by_rest)
            ways.push_back(rules_.sequence({rules_.one_of(digits), rule}));
        return rules_.choice(std::move(ways));
    }

    Rule rest(const Position& at) {
        if (const auto known = rests_.find(at); known != rests_.end()) return known->second;
        Rule more = at.place < at.places ? digit_then_rest(at, 0) : Rules::nothing;
        if (at.place == 0 && more != Rules::nothing) more = rules_.sequence({rules_.text("."), more});
        return rests_[at] = may_end(at) ? rules_.optional(more) : more;
    }

    Rules& rules_;
    Bound low_;
    std::optional<Bound> high_;
    std::optional<NumberRange::Step> step_;
    bool integers_only_;
    std::map<Position, Rule> rests_;
};

Rule magnitudes(Rules& rules, const NumberRange& range, bool integers_only) {
    if (range.maximum && range.maximum->value < range.minimum->value) return Rules::nothing;
    return MagnitudeWriter(rules, *range.minimum, range.maximum, range.step, integers_only).write();
}

Rule any_number(Rules& rules, bool integers_only) {
    const Rule digit = rules.characters({{'0', '9'}});
    const Rule whole = rules.choice(
        {rules.text("0"), rules.sequence({rules.one_of("123456789"), rules.repeat(digit, 0, most_whole_digits - 1)})});
    const Rule integer = rules.sequence({rules.optional(rules.text("-")), whole});
    if (integers_only) return integer;
    const Rule fraction = rules.sequence({rules.text("."), rules.repeat(digit, 1, 20)});
    const Rule exponent =
        rules.sequence({rules.one_of("eE"), rules.optional(rules.one_of("+-")), rules.repeat(digit, 1, 2)});
    return rules.sequence({integer, rules.optional(fraction), rules.optional(exponent)});
}

}  // namespace

Decimal Decimal::parse(std::string_view text) {
    const size_t end = std::min(text.find_first_of("eE"), text.size());
    std::string digits(text.substr(0, end));
    std::erase(digits, '-');
    auto point = static_cast<ptrdiff_t>(std::min(digits.find('.'), digits.size()));
    std::erase(digits, '.');
    if (end < text.size()) point += std::stoi(std::string(text.substr(end + 1)));
    digits.insert(0, std::max<ptrdiff_t>(0, 1 - point), '0');
    point = std::max<ptrdiff_t>(point, 1);
    digits.resize(std::max(std::ssize(digits), point), '0');

    Decimal value = {false, digits.substr(0, point), digits.substr(point)};
    value.whole.erase(0, std::min(value.whole.find_first_not_of('0'), value.whole.size() - 1));
    value.fraction.erase(value.fraction.find_last_not_of('0') + 1);
    return text.starts_with('-') ? -value : value;
}

Decimal Decimal::operator-() const { return {!negative && !is_zero(), whole, fraction}; }

bool Decimal::operator<(const Decimal& other) const {
    if (negative != other.negative) return negative;
    const auto size = [](const Decimal& value) { return std::tuple(value.whole.size(), value.whole, value.fraction); };
    return negative ? size(other) < size(*this) : size(*this) < size(other);
}

void NumberRange::raise_minimum(const Bound& bound) {
    if (!minimum || minimum->value < bound.value || (minimum->value == bound.value && bound.exclusive)) minimum = bound;
}

void NumberRange::lower_maximum(const Bound& bound) {
    if (!maximum || bound.value < maximum->value || (maximum->value == bound.value && bound.exclusive)) maximum = bound;
}

Rule number_rule(Rules& rules, const NumberRange& range, bool integers_only) {
    if (!range.minimum && !range.maximum && !range.step) return any_number(rules, integers_only);
    NumberRange positive = range, negated = {.step = range.step};
    positive.raise_minimum({});
    negated.raise_minimum({.exclusive = true});
    if (range.maximum) negated.raise_minimum({-range.maximum->value, range.maximum->exclusive});
    if (range.minimum) negated.lower_maximum({-range.minimum->value, range.minimum->exclusive});
    return rules.choice({magnitudes(rules, positive, integers_only),
                         rules.sequence({rules.text("-"), magnitudes(rules, negated, integers_only)})});
}

}  // namespace skiff::grammar
