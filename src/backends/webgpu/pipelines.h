#pragma once

#include "backends/webgpu/memory.h"
#include "kernels/portable_device.h"

namespace skiff::webgpu {

// A program's source depends on how its operands are bound, so it is kept, and compiled for each layout that occurs.
// Any thread may call this.
class Pipelines {
public:
    struct Kept {
        std::shared_ptr<const kl::Program> program;
        std::string key;
        std::vector<BufferRef> tables;  // in the order of its memories
    };

    explicit Pipelines(Heap& heap) : heap_(heap) {}

    // Equal programs, as a model's layers have, give the same answer.
    Result<const Kept*> keep(std::shared_ptr<const kl::Program> program);
    Result<Object*> find(const Kept& kept, const WgslLayout& layout);

private:
    Result<BufferRef> upload(std::span<const uint32_t> table);

    Heap& heap_;
    std::mutex mutex_;
    std::map<std::string, Kept> kept_;
    std::map<std::pair<const uint32_t*, size_t>, std::unique_ptr<PiecedBuffer>> tables_;
    CompiledOnce<Owned> compiled_;
};

}  // namespace skiff::webgpu
