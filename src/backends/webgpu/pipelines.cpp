#include "backends/webgpu/pipelines.h"

#include "backends/webgpu/transfers.h"
#include "base/log.h"
#include "kernels/disk_cache.h"

namespace skiff::webgpu {
namespace {

template <class... Numbers>
void put(std::string& key, Numbers... numbers) {
    (key.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
}

void put_block(std::string& key, const std::vector<kl::Instruction>& block) {
    put(key, static_cast<uint32_t>(block.size()));
    for (const kl::Instruction& instruction : block) {
        put(key, instruction.opcode, instruction.result, instruction.memories[0]);
        for (const int operand : instruction.operands) put(key, operand);
        put_block(key, instruction.body);
        put_block(key, instruction.otherwise);
    }
}

std::string key_of(const kl::Program& program) {
    std::string key = program.name;
    put(key, program.workgroup_size, program.target.subgroup_size, program.registers.size(), program.memories.size());
    for (const auto& [type, constant] : program.registers) put(key, type, constant.has_value(), constant.value_or(0));
    for (const auto& [space, type, size, words] : program.memories)
        put(key, space, type, size, reinterpret_cast<uintptr_t>(words.data()));
    put_block(key, program.body);
    return fingerprint(key);
}

std::string key_of(const WgslLayout& layout) {
    std::string key;
    put(key, layout.is_flat, layout.offsets_binding, layout.bindings.size());
    for (const auto& [kind, uniform_bytes] : layout.bindings) put(key, kind, uniform_bytes);
    for (const auto& [bindings, has_offset] : layout.operands) {
        put(key, has_offset, bindings.size());
        for (const int binding : bindings) put(key, binding);
    }
    return key;
}

}  // namespace

Result<BufferRef> Pipelines::upload(std::span<const uint32_t> table) {
    std::unique_ptr<PiecedBuffer>& known = tables_[{table.data(), table.size()}];
    if (!known) {
        SKIFF_ASSIGN(auto buffer, PiecedBuffer::allocate(heap_, table.size_bytes()));
        SKIFF_TRY(Transfers(heap_).write({buffer.get()}, std::as_bytes(table)));
        known = std::move(buffer);
    }
    return BufferRef{known.get()};
}

Result<const Pipelines::Kept*> Pipelines::keep(std::shared_ptr<const kl::Program> program) {
    const Adapter& adapter = heap_.gpu.adapter;
    SKIFF_TRY(check_fit(*program, adapter.name, adapter.workgroup_memory_bytes - wgsl_workgroup_memory_bytes,
                        adapter.largest_workgroup));
    const std::string key = key_of(*program);
    const std::lock_guard lock(mutex_);
    if (const auto found = kept_.find(key); found != kept_.end()) return &found->second;
    Kept kept = {std::move(program), key};
    for (const kl::Memory& memory : kept.program->memories) {
        if (memory.space != kl::Space::table) continue;
        SKIFF_ASSIGN(const BufferRef table, upload(memory.words));
        kept.tables.push_back(table);
    }
    return &kept_.emplace(key, std::move(kept)).first->second;
}

Result<Object*> Pipelines::find(const Kept& kept, const WgslLayout& layout) {
    return compiled_.find(kept.key + key_of(layout), [&]() -> Result<Owned> {
        const std::string doing = "compiling kernel " + kept.program->name;
        log_message(LogLevel::debug, "{}", doing);
        Result<Owned> pipeline =
            heap_.gpu.compile(print_wgsl(*kept.program, layout, heap_.gpu.adapter.features), layout.bindings);
        if (!pipeline) return pipeline.error().within(doing);
        return pipeline;
    });
}

}  // namespace skiff::webgpu
