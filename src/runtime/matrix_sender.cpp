#include "runtime/matrix_sender.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"

namespace skiff {

Result<std::unique_ptr<MatrixSender>> MatrixSender::create(Device& device, ThreadPool& threads, int64_t lane_bytes) {
    std::unique_ptr<MatrixSender> sender(new MatrixSender(dynamic_cast<MatrixCopier&>(device), threads));
    for (Lane& lane : sender->lanes_) {
        SKIFF_ASSIGN(lane.pinned, device.allocate_host(lane_bytes));
        SKIFF_ASSIGN(lane.arrivals, device.allocate(lane_bytes));
        SKIFF_ASSIGN(lane.stream, device.create_stream());
    }
    return sender;
}

Status MatrixSender::send(const MatrixRef& to, const SharedBytes& plain) {
    const int64_t bytes = std::ssize(plain.bytes), room = std::ssize(lanes_[0].pinned->bytes());
    int64_t offset = 0;
    if (!parcels_.empty()) {
        Parcel& last = parcels_.back();
        const bool follows = last.to.stack == to.stack && last.to.index + last.count == to.index &&
                             std::to_address(last.plain.end()) == plain.bytes.data();
        if (follows && last.end() + bytes <= room) {
            last.plain = {last.plain.data(), last.plain.size() + plain.bytes.size()};
            last.count++;
            return {};
        }
        offset = round_up(last.end(), tensor_alignment);
    }
    if (offset + bytes > room) {
        SKIFF_TRY(dispatch());
        offset = 0;
    }
    parcels_.push_back({to, 1, plain.bytes, offset});
    return {};
}

Status MatrixSender::dispatch() {
    const std::vector<Parcel> parcels = std::exchange(parcels_, {});
    if (parcels.empty()) return {};
    Lane& lane = lanes_[next_lane_++ % lanes];
    SKIFF_TRY(lane.stream->finish());

    // One core copies at a fraction of what the bus carries.
    constexpr int64_t piece_bytes = 256 << 10;
    const std::span<std::byte> pinned = lane.pinned->bytes().first(parcels.back().end());
    threads_.for_each(ceil_div(std::ssize(pinned), piece_bytes), [&](int64_t piece, int /*thread*/) {
        for (const Parcel& parcel : parcels) {
            const int64_t begin = std::max(parcel.offset, piece * piece_bytes);
            const int64_t end = std::min(parcel.end(), (piece + 1) * piece_bytes);
            if (begin < end) std::copy_n(&parcel.plain[begin - parcel.offset], end - begin, &pinned[begin]);
        }
    });
    SKIFF_TRY(lane.stream->write({lane.arrivals.get()}, pinned));
    for (const Parcel& parcel : parcels) {
        const MatrixRef from = {{lane.arrivals.get(), parcel.offset}, {parcel.to.type.format, parcel.to.type.shape}};
        SKIFF_TRY(copier_.copy_matrices(*lane.stream, parcel.to, from, parcel.count));
    }
    return {};
}

Status MatrixSender::finish() {
    SKIFF_TRY(dispatch());
    for (const Lane& lane : lanes_) SKIFF_TRY(lane.stream->finish());
    return {};
}

}  // namespace skiff
