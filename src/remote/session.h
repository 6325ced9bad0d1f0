// A worker's side of one client's use of one device. It knows nothing of the network.
#pragma once

#include <deque>
#include <map>

#include "device/device.h"
#include "graph/graph.h"
#include "remote/protocol.h"
#include "remote/weight_store.h"

namespace skiff::remote {

// Handles are its own, and none is given twice. All that it holds goes with it.
class Session {
public:
    static Result<std::unique_ptr<Session>> open(std::unique_ptr<Device> device, int64_t memory_limit,
                                                 WeightStore& store);

    // The device has finished the request's work when this returns.
    Bytes answer(std::span<const std::byte> request);

private:
    struct HeldBuffer {
        std::unique_ptr<Buffer> buffer;
        int64_t bytes, committed;
        std::optional<TensorType> weight;  // set for one that only plans may read
    };
    struct HeldPlan {
        Graph graph;
        std::unique_ptr<Plan> plan;
        std::optional<Bindings> bindings;
        std::vector<int64_t> bound_buffers;
    };
    struct Upload {
        TensorType type;
        int64_t held_bytes;
        Digest digest;
        Bytes received;
    };
    struct Place {
        int64_t handle, offset;
    };
    enum class Access { read, write };

    Session(std::unique_ptr<Device> device, int64_t memory_limit, WeightStore& store)
        : device_(std::move(device)), memory_limit_(memory_limit), store_(store) {}

    Status run(Reader& reader);
    Status give(const Result<int64_t>& number);
    Result<std::span<std::byte>> give_bytes(int64_t bytes);

    Status check_room(int64_t bytes) const;
    int64_t hold(HeldBuffer buffer);
    Result<HeldBuffer*> find_buffer(int64_t handle);
    Result<HeldPlan*> find_plan(int64_t handle);
    // `type` is that of a plan's input. Only such a one may be a weight, or a cache that is committed in part.
    Result<BufferRef> locate(Place place, int64_t bytes, Access access, const TensorType* type = nullptr);

    Result<int64_t> allocate(Reader& reader, bool commits);
    Status commit(Reader& reader);
    Result<int64_t> offer_weight(Reader& reader);
    Result<int64_t> receive_weight(Reader& reader);
    Result<int64_t> load(const TensorType& type, int64_t held_bytes, const SharedBytes& source);
    Status convert_pages(Reader& reader);
    Status schedule(Reader& reader, bool keeps_plan);
    Status bind(Reader& reader);
    Status launch(Reader& reader);
    Status transfer(Reader& reader, Command command);
    Status release(Reader& reader);

    std::unique_ptr<Device> device_;
    int64_t memory_limit_, held_bytes_ = 0;
    WeightStore& store_;
    int64_t last_handle_ = 0;
    std::map<int64_t, HeldBuffer> buffers_;
    std::map<int64_t, HeldPlan> plans_;
    std::optional<Upload> upload_;
    std::deque<Bytes> results_;  // of the request under way; the stream fills some of them
    int64_t result_bytes_ = 0;
    std::unique_ptr<Stream> stream_;
};

}  // namespace skiff::remote
