#include "backends/cuda/tile_copier.h"

#include "base/numeric.h"

namespace skiff::cuda {

Status TileCopier::repack(Handle stream, const Rows& to, Address plain, int64_t rows) {
    auto known = kernels_.find(to.matrix.format);
    if (known == kernels_.end()) {
        Launch launch = repack_launch(to.matrix);
        SKIFF_ASSIGN(const std::vector<Handle> function, gpu_.functions(std::span(&launch, 1)));
        known = kernels_.emplace(to.matrix.format, std::pair(std::move(launch), function[0])).first;
    }
    auto& [launch, function] = known->second;
    launch.blocks[0] = ceil_div(rows, tile_rows);
    gpu_.enter();
    return gpu_.start(
        function, launch,
        {plain, to.tiles(), to.factors(), static_cast<uint64_t>(rows), static_cast<uint64_t>(to.matrix.columns)},
        stream, false);
}

Status TileCopier::copy(Handle stream, const Rows& to, const Rows& from, int64_t rows) {
    const Driver& cuda = gpu_.enter();
    const int64_t tile_bytes = rows / tile_rows * to.matrix.units * to.matrix.unit_bytes;
    SKIFF_TRY(gpu_.check(cuda.copy(to.tiles(), from.tiles(), tile_bytes, stream), "copying weights"));
    return gpu_.check(cuda.copy(to.factors(), from.factors(), rows * sizeof(float), stream), "copying weights");
}

}  // namespace skiff::cuda
