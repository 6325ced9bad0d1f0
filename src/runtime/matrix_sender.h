// Brings matrices of experts from the host's memory to their places on a GPU, beside that GPU's other work.
#pragma once

#include <array>

#include "base/thread_pool.h"
#include "device/matrix_copier.h"

namespace skiff {

// They are gathered in pinned memory, in one lane while the other's travel.
class MatrixSender {
public:
    static constexpr int lanes = 2;

    // The device is a MatrixCopier. Each lane takes `lane_bytes` there and on the host, and holds any one matrix.
    static Result<std::unique_ptr<MatrixSender>> create(Device& device, ThreadPool& threads, int64_t lane_bytes);

    // `plain` must last until finish().
    Status send(const MatrixRef& to, const SharedBytes& plain);
    // Waits until all have arrived.
    Status finish();

private:
    struct Lane {
        std::unique_ptr<HostBuffer> pinned;
        std::unique_ptr<Buffer> arrivals;
        std::unique_ptr<Stream> stream;
    };
    // Matrices that are neighbours at both ends.
    struct Parcel {
        MatrixRef to;
        int64_t count;
        std::span<const std::byte> plain;
        int64_t offset;  // in the lane

        int64_t end() const { return offset + std::ssize(plain); }
    };

    MatrixSender(MatrixCopier& copier, ThreadPool& threads) : copier_(copier), threads_(threads) {}
    Status dispatch();

    MatrixCopier& copier_;
    ThreadPool& threads_;
    std::array<Lane, lanes> lanes_;
    size_t next_lane_ = 0;
    std::vector<Parcel> parcels_;  // for that lane
};

}  // namespace skiff
