#include "backends/cuda/uploader.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "backends/cuda/layouts.h"
#include "backends/cuda/memory.h"

namespace skiff::cuda {
namespace {

constexpr int64_t slot_bytes = 16 << 20;

// One core takes page faults and copies at a fraction of what the bus carries.
void copy_in_parallel(std::byte* destination, const SharedBytes& source) {
    constexpr size_t least_bytes = 1 << 20, most_threads = 8;
    const size_t size = source.bytes.size();
    const size_t parts =
        std::clamp<size_t>(std::min<size_t>(size / least_bytes, std::thread::hardware_concurrency()), 1, most_threads);
    const auto copy_part = [&](size_t part) {
        const size_t begin = size * part / parts, end = size * (part + 1) / parts;
        std::memcpy(destination + begin, source.bytes.data() + begin, end - begin);
    };
    std::vector<std::jthread> threads;
    for (size_t part = 1; part < parts; part++) threads.emplace_back(copy_part, part);
    copy_part(0);
}

}  // namespace

Result<std::unique_ptr<Uploader>> Uploader::create(Gpu& gpu) {
    const Driver& cuda = gpu.enter();
    SKIFF_ASSIGN(Owned stream, create_stream(cuda));
    std::unique_ptr<Uploader> uploader(new Uploader(gpu, std::move(stream)));
    for (Slot& slot : uploader->slots_) {
        SKIFF_ASSIGN(slot.memory, allocate_pinned(gpu, slot_bytes));
        SKIFF_ASSIGN(slot.sent, create_event(cuda));
    }
    SKIFF_ASSIGN(uploader->plain_rows_, allocate_buffer(gpu, plain_rows_bytes));
    return uploader;
}

Uploader::~Uploader() { gpu_.enter().finish_stream(stream_.get()); }

Status Uploader::send(Address destination, const SharedBytes& source) {
    const Driver& cuda = gpu_.enter();
    for (size_t at = 0; at < source.bytes.size(); at += slot_bytes) {
        const SharedBytes piece = source.slice(at, std::min<size_t>(slot_bytes, source.bytes.size() - at));
        Slot& slot = slots_[next_slot_++ % slots_.size()];
        SKIFF_TRY(gpu_.check(cuda.finish_event(slot.sent.get()), "loading weights"));
        copy_in_parallel(slot.memory->bytes().data(), piece);
        SKIFF_TRY(
            gpu_.check(cuda.write(destination + at, slot.memory->bytes().data(), piece.bytes.size(), stream_.get()),
                       "loading weights"));
        SKIFF_TRY(gpu_.check(cuda.record_event(slot.sent.get(), stream_.get(), 0), "loading weights"));
        piece.release();
    }
    return {};
}

Status Uploader::send_as_tiles(Address destination, const TensorType& type, const SharedBytes& source) {
    const WeightTiles matrix(type);
    const int64_t all_rows = matrix.experts * matrix.rows, row_bytes = stored_bytes(type.format, matrix.columns);
    const int64_t batch_rows = plain_rows_bytes / (row_bytes * tile_rows) * tile_rows;
    const Address plain = address_of({plain_rows_.get()});
    for (int64_t first = 0; first < all_rows; first += batch_rows) {
        const int64_t rows = std::min(batch_rows, all_rows - first);
        SKIFF_TRY(send(plain, source.slice(first * row_bytes, rows * row_bytes)));
        SKIFF_TRY(tiles_.repack(stream_.get(), {destination, matrix, first}, plain, rows));
    }
    return {};
}

Status Uploader::send_as_filters(Address destination, const TensorType& type, const SharedBytes& source) {
    const Launch launch = arranging_launch(FilterGroups::of(type));
    SKIFF_ASSIGN(const std::vector<Handle> function, gpu_.functions(std::span(&launch, 1)));
    std::unique_ptr<Buffer> larger;
    if (std::ssize(source.bytes) > plain_rows_bytes) {
        SKIFF_ASSIGN(larger, allocate_buffer(gpu_, std::ssize(source.bytes)));
    }
    const Address plain = address_of({larger ? larger.get() : plain_rows_.get()});
    Status status = send(plain, source);
    if (status) status = gpu_.start(function[0], launch, {plain, destination}, stream_.get(), false);
    SKIFF_TRY(gpu_.check(gpu_.enter().finish_stream(stream_.get()), "loading weights"));  // before `larger` goes
    return status;
}

Result<std::unique_ptr<Buffer>> Uploader::load(const TensorType& type, const SharedBytes& source) {
    SKIFF_ASSERT(type.layout != pages_layout);
    const int64_t bytes = type.layout == Layout::plain ? std::ssize(source.bytes) : layout_bytes(type);
    SKIFF_ASSIGN(std::unique_ptr<Buffer> buffer, allocate_pooled_buffer(gpu_, bytes, stream_.get()));
    const Address destination = address_of({buffer.get()});
    const Status sent = type.layout == tiles_layout     ? send_as_tiles(destination, type, source)
                        : type.layout == filters_layout ? send_as_filters(destination, type, source)
                                                        : send(destination, source);
    const Status finished = gpu_.check(gpu_.enter().finish_stream(stream_.get()), "loading weights");
    SKIFF_TRY(sent);
    SKIFF_TRY(finished);
    return buffer;
}

}  // namespace skiff::cuda
