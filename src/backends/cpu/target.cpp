#include "backends/cpu/target.h"

#include "base/strings.h"

namespace skiff::cpu {

Result<Target> choose_target(std::string_view name, std::span<const Target> candidates) {
    bool known = false;
    std::string usable;
    for (const Target& target : candidates) {
        const bool named = target.name == to_lower_ascii(name);
        if (target.supported && (named || name.empty())) return target;
        if (target.supported) usable += (usable.empty() ? "" : ", ") + std::string(target.name);
        known |= named;
    }
    if (known) return fail("this processor does not support {}: choose from {}", name, usable);
    return fail("unknown instruction set '{}': choose from {}", name, usable);
}

}  // namespace skiff::cpu
