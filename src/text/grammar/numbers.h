#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/grammar/rules.h"

namespace skiff::grammar {

// Exact, where a double would round a large integer or a tenth.
struct Decimal {
    bool negative = false;
    std::string whole = "0";  // without leading zeros
    std::string fraction;     // without trailing zeros

    // Takes a JSON number.
    static Decimal parse(std::string_view text);
    Decimal operator-() const;
    bool is_zero() const { return whole == "0" && fraction.empty(); }
    bool operator==(const Decimal&) const = default;
    bool operator<(const Decimal& other) const;
};

struct NumberRange {
    struct Bound {
        Decimal value;
        bool exclusive = false;
    };
    // Numbers are multiples of units / 10^places.
    struct Step {
        uint32_t units = 1;
        size_t places = 0;
    };

    // A step multiplies the rules by its units.
    static constexpr uint32_t most_step_units = 1000;

    void raise_minimum(const Bound& bound);
    void lower_maximum(const Bound& bound);

    std::optional<Bound> minimum, maximum;
    std::optional<Step> step;
};

// Those with a bound or a step are written without an exponent, and with few enough digits that a double keeps them
// within the bounds.
Rule number_rule(Rules& rules, const NumberRange& range, bool integers_only);

}  // namespace skiff::grammar
