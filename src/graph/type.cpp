#include "graph/type.h"

#include <array>

namespace skiff {

int64_t Bounds::operator[](Symbol symbol) const {
    SKIFF_ASSERT(symbol != Symbol::none);
    return std::array{tokens, sequences, outputs, page_entries}[static_cast<int>(symbol)];
}

int64_t TensorType::size(int axis) const {
    if (axis < 0) axis += rank();
    SKIFF_ASSERT(axis >= 0 && axis < rank() && !shape[axis].is_symbol());
    return shape[axis].size;
}

int64_t TensorType::inner_elements() const {
    int64_t elements = 1;
    for (int axis = 1; axis < rank(); axis++) elements *= size(axis);
    return elements;
}

std::string to_string(const Shape& shape) {
    constexpr std::array<const char*, symbol_count> symbols = {"tokens", "sequences", "outputs", "page_entries"};
    std::string text;
    for (const Dim& dim : shape) {
        if (!text.empty()) text += ", ";
        text += dim.is_symbol() ? symbols[static_cast<int>(dim.symbol)] : std::to_string(dim.size);
    }
    return "[" + text + "]";
}

std::string to_string(const TensorType& type) { return std::string(info(type.format).name) + to_string(type.shape); }

}  // namespace skiff
