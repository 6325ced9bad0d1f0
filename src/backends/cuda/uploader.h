#pragma once

#include <array>

#include "backends/cuda/tile_copier.h"

namespace skiff::cuda {

// Brings weights to the GPU in pieces, through pinned memory that is filled while the piece before travels.
class Uploader {
public:
    static constexpr int64_t plain_rows_bytes = 48 << 20;  // of the GPU's memory

    static Result<std::unique_ptr<Uploader>> create(Gpu& gpu);
    ~Uploader();

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source);

private:
    Uploader(Gpu& gpu, Owned stream) : gpu_(gpu), stream_(std::move(stream)), tiles_(gpu) {}
    Status send(Address destination, const SharedBytes& source);
    Status send_as_tiles(Address destination, const TensorType& type, const SharedBytes& source);
    Status send_as_filters(Address destination, const TensorType& type, const SharedBytes& source);

    struct Slot {
        std::unique_ptr<HostBuffer> memory;
        Owned sent = {nullptr, nullptr};
    };

    Gpu& gpu_;
    Owned stream_;
    TileCopier tiles_;
    std::array<Slot, 2> slots_;
    size_t next_slot_ = 0;
    std::unique_ptr<Buffer> plain_rows_;
};

}  // namespace skiff::cuda
