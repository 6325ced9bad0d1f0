#include "backends/cpu/backend.h"

#include <chrono>

#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/reference.h"
#include "backends/cpu/stream.h"
#include "backends/cpu/tuned.h"
#include "base/host.h"
#include "base/strings.h"
#include "device/mapped_weights.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace skiff {
namespace cpu {
namespace {

// So much of a tensor may be resident twice while it loads.
constexpr int64_t load_piece_bytes = 16 << 20;

// Writes past the caches where the architecture can, because a server's may hold the whole buffer.
void fill_uncached(std::byte* bytes, int64_t count) {
#ifdef __x86_64__
    for (int64_t at = 0; at < count; at += sizeof(__m128i))
        _mm_stream_si128(reinterpret_cast<__m128i*>(bytes + at), _mm_set1_epi8(1));
    _mm_sfence();
#else
    std::fill_n(bytes, count, std::byte{1});
#endif
}

class CpuDevice : public Device {
public:
    CpuDevice(const Target& target, const DeviceOptions& options, std::unique_ptr<ThreadPool> pool)
        : target_(target), options_(options), pool_(std::move(pool)), memory_(pool_->node_ids()) {}

    std::string description() const override {
        return fmt::format("{} ({}, {} thread{})", processor_name(),
                           options_.reference_kernels ? "reference kernels" : target_.name, pool_->size(),
                           pool_->size() > 1 ? "s" : "");
    }
    int64_t free_memory() const override { return memory_.available(); }

    Result<double> measure_read_bandwidth() override {
        constexpr int64_t piece = 128 << 10, pieces = 1024, passes = 6;
        SKIFF_ASSIGN(const auto buffer, allocate(piece * pieces));
        std::byte* bytes = address({buffer.get()});
        double best = 0;
        for (int pass = 0; pass < passes; pass++) {
            pool_->for_each(pieces, [&](int64_t item, int) { fill_uncached(bytes + item * piece, piece); });
            const auto start = std::chrono::steady_clock::now();
            pool_->for_each(pieces, [&](int64_t item, int) { target_.routines->read(bytes + item * piece, piece); });
            const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
            best = std::max(best, piece * pieces / seconds.count());
        }
        return best;
    }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return memory_.allocate(bytes); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return memory_.reserve(bytes); }

    Layout layout_for(const TensorType& type, Use use) const override {
        if (options_.reference_kernels || use == Use::table || use == Use::rows || use == Use::filters)
            return Layout::plain;
        if (use == Use::experts) return can_decode(type.format) ? panel_layout : Layout::plain;
        if (use == Use::matrix) return can_decode(type.format) && type.rank() == 2 ? panel_layout : Layout::plain;
        if (use == Use::heads) return type.size(1) % target_.routines->panel_rows == 0 ? panel_layout : Layout::plain;
        if (options_.reference_attention || !is_cache_format(type.format)) return Layout::plain;
        if (use == Use::keys) return panel_layout;
        return is_quantized(type.format) ? value_layout : Layout::plain;
    }

    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        if (type.layout != panel_layout) return stored_bytes(type.format, type.elements(bounds));
        const Panels panels(type, target_.routines->panel_rows);
        const int64_t rows = type.shape.end()[-2].bound(bounds);  // each matrix starts a panel
        return type.elements(bounds) / (rows * type.width()) * panels.bytes(rows);
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        const bool aligned = reinterpret_cast<uintptr_t>(source.bytes.data()) % alignof(float) == 0;
        if (type.layout == Layout::plain && source.owner && aligned) return Memory::share(source);
        const int64_t size = type.layout == Layout::plain ? std::ssize(source.bytes) : bytes_for(type, {});
        int64_t& budget = type.rank() == 2 ? budget_.matrices : budget_.experts;
        if (type.layout == panel_layout && source.file && size > budget) return Memory::share(source);
        budget -= size;
        SKIFF_ASSIGN(auto buffer, allocate(size));
        // Threads start on equal runs of a matrix's rows, so those go to their nodes.
        if (type.rank() == 2) place_in_parts({address({buffer.get()}), static_cast<size_t>(size)}, pool_->node_ids());
        if (type.layout == Layout::plain) {
            copy(source, address({buffer.get()}));
        } else {
            const Panels panels(type, target_.routines->panel_rows);
            const int64_t rows = type.size(-2), bytes = stored_bytes(type.format, rows * type.width());
            for (int64_t i = 0; i * bytes < std::ssize(source.bytes); i++)
                repack(panels, source.slice(i * bytes, bytes), address({buffer.get()}) + i * panels.bytes(rows));
        }
        // Touching a page also maps its neighbours, some of which were released before.
        source.release();
        return buffer;
    }

    void export_page(const TensorType& type, const std::byte* page, std::byte* plain) const override {
        if (type.layout == Layout::plain) return Device::export_page(type, page, plain);
        page_to_plain(type, target_.routines->panel_rows, page, plain);
    }
    void import_page(const TensorType& type, const std::byte* plain, std::byte* page) const override {
        if (type.layout == Layout::plain) return Device::import_page(type, plain, page);
        page_from_plain(type, target_.routines->panel_rows, plain, page);
    }

    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        if (auto kernel = options_.reference_kernels ? std::nullopt : select_tuned(node, bounds)) return kernel;
        // Their one form follows the definition token by token, and so serves as the reference too.
        if (auto kernel = recurrent_kernel({*target_.routines, pool_->size()}, node)) return kernel;
        if (auto kernel = sparse_kernel({*target_.routines, pool_->size()}, node, bounds)) return kernel;
        return reference_kernel(node, pool_->size());
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        return std::make_unique<Plan>(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*pool_); }

protected:
    WeightBudget budget_;

private:
    std::optional<Kernel> select_tuned(const Node& node, const Bounds& bounds) const {
        const Machine machine = {*target_.routines, pool_->size()};
        if (node.as<op::MatMul>() || node.as<op::HeadMatMul>())
            if (auto kernel = plain_product_kernel(machine, node)) return kernel;
        if (node.as<op::MatMul>()) return matmul_kernel(machine, node, bounds);
        if (node.as<op::HeadMatMul>()) return head_matmul_kernel(machine, node);
        if (node.as<op::ExpertMatMul>()) return expert_kernel(machine, node, bounds);
        if (node.as<op::Route>()) return router_kernel(machine, node, bounds);
        if (node.as<op::Attention>()) return attention_kernel(machine, node, bounds);
        return row_kernel(machine, node);
    }

    static void copy(const SharedBytes& source, std::byte* destination) {
        for (size_t at = 0; at < source.bytes.size(); at += load_piece_bytes) {
            const SharedBytes piece = source.slice(at, std::min<size_t>(load_piece_bytes, source.bytes.size() - at));
            std::ranges::copy(piece.bytes, destination + at);
            piece.release();
        }
    }

    void repack(const Panels& panels, const SharedBytes& source, std::byte* matrix) {
        const int64_t row_bytes = stored_bytes(panels.format, panels.width),
                      rows = std::ssize(source.bytes) / row_bytes;
        const int64_t piece_rows = ceil_div(load_piece_bytes, panels.panel_bytes) * panels.panel_rows;
        for (int64_t begin = 0; begin < rows; begin += piece_rows) {
            const int64_t end = std::min(rows, begin + piece_rows);
            pool_->for_each(ceil_div(end - begin, panels.panel_rows), [&](int64_t panel, int) {
                const int64_t first = begin + panel * panels.panel_rows;
                for (int64_t row = first; row < std::min(end, first + panels.panel_rows); row++)
                    panels.write_row(matrix, row, source.bytes.data() + row * row_bytes);
            });
            source.slice(begin * row_bytes, (end - begin) * row_bytes).release();
        }
    }

    Target target_;
    DeviceOptions options_;
    std::unique_ptr<ThreadPool> pool_;
    Memory memory_;
};

class MappingCpuDevice : public CpuDevice, public MappedWeights {
public:
    using CpuDevice::CpuDevice;
    void set_weight_budget(const WeightBudget& budget) override { budget_ = budget; }
};

Result<std::unique_ptr<Device>> open_default(int /*index*/, const DeviceOptions& options) {
    const Result<Target> target = choose_target(environment("SKIFF_CPU").value_or(""));
    if (!target) return target.error().within("SKIFF_CPU");
    return open(*target, options);
}

}  // namespace

Result<std::unique_ptr<Device>> open(const Target& target, const DeviceOptions& options) {
    SKIFF_ASSERT(target.supported);
    SKIFF_ASSIGN(auto pool, ThreadPool::create(options.threads));
    return std::make_unique<std::conditional_t<can_map_files, MappingCpuDevice, CpuDevice>>(target, options,
                                                                                            std::move(pool));
}

}  // namespace cpu

Backend cpu_backend() {
    return {.name = "cpu",
            .priority = 0,
            .count_devices = []() -> Result<int> { return 1; },
            .open = cpu::open_default,
            .can_be_deterministic = true};
}

}  // namespace skiff
