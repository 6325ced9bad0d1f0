// What a back end implements.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/mapped_file.h"
#include "device/plan.h"

namespace skiff {

// What a graph input is for, which decides its layout.
enum class Use {
    matrix,   // the weight of MatMul, and perhaps also the table of Gather
    experts,  // a weight of ExpertMatMul
    table,    // the table of Gather alone
    heads,    // the weight of HeadMatMul
    keys,
    values,
    rows,     // a cache plane that is read row by row, as by Indexer and SparseAttention; it stays plain
    filters,  // the weight of Convolution
};

// Runs work in the order given. Calls may return before the work is done; host memory passed to them must stay
// valid, and unchanged, until finish(). One thread at a time.
class Stream {
public:
    virtual ~Stream() = default;

    virtual Status write(BufferRef destination, std::span<const std::byte> source) = 0;
    virtual Status read(std::span<std::byte> destination, BufferRef source) = 0;
    virtual Status copy(BufferRef destination, BufferRef source, int64_t bytes) = 0;
    virtual Status fill(BufferRef destination, std::byte value, int64_t bytes) = 0;
    // Fastest when a plan gets the same bindings each time.
    virtual Status launch(Plan& plan, const Bindings& bindings) = 0;
    // Launches and finishes, and gives the seconds that each step took by itself.
    virtual Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) = 0;
    virtual Status finish() = 0;
};

// What a device takes beyond the bytes that it is asked for.
struct MemoryOverhead {
    int64_t reserve_unit = 1;   // a reserved buffer takes a multiple of this
    int64_t loading_bytes = 0;  // once, from the first load() on
};

// It must outlive its buffers, plans and streams.
class Device {
public:
    virtual ~Device() = default;

    // Its back end's name, such as "cuda". open_device() sets it.
    std::string_view backend() const { return backend_; }
    void set_backend(std::string_view name) { backend_ = name; }

    virtual std::string description() const = 0;  // "NVIDIA H100 80GB HBM3 (sm_90)"
    virtual int64_t free_memory() const = 0;
    virtual MemoryOverhead memory_overhead() const { return {}; }
    virtual Result<double> measure_read_bandwidth() = 0;  // bytes a second, from memory rather than a cache
    // The tokens in a step of a long prompt, unless the user says otherwise.
    virtual int64_t preferred_micro_batch() const { return 512; }

    virtual Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) = 0;
    // Addresses for `bytes`, of which only the committed part takes memory.
    virtual Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) { return allocate(bytes); }
    virtual Result<std::unique_ptr<HostBuffer>> allocate_host(int64_t bytes);

    // `type` is plain. The answer holds for all bounds.
    virtual Layout layout_for(const TensorType& /*type*/, Use /*use*/) const { return Layout::plain; }
    virtual int64_t bytes_for(const TensorType& type, const Bounds& bounds) const;
    // A read-only buffer with the plain bytes `source` in the layout of `type`, which is not a cache's. The source
    // may be unaligned. The buffer may keep and share it; otherwise the device calls its release().
    virtual Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) = 0;
    // Rearrange one page of a cache of this type, in host memory, from its layout to the plain one and back.
    virtual void export_page(const TensorType& type, const std::byte* page, std::byte* plain) const;
    virtual void import_page(const TensorType& type, const std::byte* plain, std::byte* page) const;

    // The support query and the choice of kernel in one. Passes ask often, so costly work waits for instantiate().
    virtual std::optional<Kernel> select(const Node& node, const Bounds& bounds) const = 0;
    virtual Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) = 0;
    virtual Result<std::unique_ptr<Stream>> create_stream() = 0;

private:
    std::string_view backend_;
};

}  // namespace skiff
