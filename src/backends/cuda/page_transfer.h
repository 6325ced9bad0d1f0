// Rearranges one page on the host, between the layout of kernels/cache_pages.cuh and the plain one.
#pragma once

#include <cstddef>

#include "graph/type.h"

namespace skiff::cuda {

void page_to_plain(const TensorType& type, const std::byte* page, std::byte* plain);
void page_from_plain(const TensorType& type, const std::byte* plain, std::byte* page);

}  // namespace skiff::cuda
