#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace skiff {

// How a text's tokens become one vector. The numbers are those of the key `pooling_type`.
enum class Pooling : uint32_t {
    none,  // they do not: each token keeps its own
    mean,
    cls,   // the first token's
    last,  // the last token's
    rank,  // the scores of a classification head
};

constexpr std::array<std::string_view, 5> pooling_names = {"none", "mean", "cls", "last", "rank"};

}  // namespace skiff
