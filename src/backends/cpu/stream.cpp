#include "backends/cpu/stream.h"

#include <chrono>
#include <cstring>
#include <new>

#include "backends/cpu/call.h"

namespace skiff::cpu {
namespace {

class CpuStream : public Stream {
public:
    explicit CpuStream(ThreadPool& pool) : pool_(pool) {}

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        return move(address(destination), source.data(), std::ssize(source));
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return move(destination.data(), address(source), std::ssize(destination));
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        return move(address(destination), address(source), bytes);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        std::fill_n(address(destination), bytes, value);
        return {};
    }

    Status launch(Plan& plan, const Bindings& bindings) override {
        for (const Step& step : plan.schedule().steps) SKIFF_TRY(run(step, bindings));
        return {};
    }

    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        std::vector<double> seconds;
        for (const Step& step : plan.schedule().steps) {
            const auto start = std::chrono::steady_clock::now();
            SKIFF_TRY(run(step, bindings));
            seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        }
        return seconds;
    }

    Status finish() override { return {}; }

private:
    static Status move(std::byte* destination, const std::byte* source, int64_t bytes) {
        if (bytes > 0) std::memmove(destination, source, bytes);
        return {};
    }

    Status run(const Step& step, const Bindings& bindings) const {
        Status status;
        // A weight that stayed in its file takes memory as it is repacked.
        try {
            (*std::any_cast<Task>(&step.kernel.body))(Call(step, bindings, pool_, status));
        } catch (const std::bad_alloc&) {
            return fail("out of memory in the {} kernel", step.kernel.name);
        }
        return status;
    }

    ThreadPool& pool_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(ThreadPool& pool) { return std::make_unique<CpuStream>(pool); }

}  // namespace skiff::cpu
