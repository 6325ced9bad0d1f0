#include "kernels/language.h"

#include <algorithm>

namespace skiff::kl {
namespace {

F32 combine(Reduction reduction, F32 a, F32 b) { return reduction == Reduction::sum ? a + b : max(a, b); }

F32 reduce_within_subgroup(Reduction reduction, int lanes, F32 value) {
    if (lanes == 1) return value;
    if (lanes == subgroup_size()) return reduction == Reduction::sum ? subgroup_sum(value) : subgroup_max(value);
    const U32 lane = invocation() % subgroup_size();
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = combine(reduction, value, shuffle(value, lane ^ distance));
    return value;
}

}  // namespace

U32 table_entry(std::span<const uint32_t> words, U32 position) {
    Recording& recording = Recording::current();
    const std::vector<Memory>& memories = recording.program().memories;
    const auto known = std::ranges::find_if(memories, [&](const Memory& memory) {
        return memory.words.data() == words.data() && memory.words.size() == words.size();
    });
    const int memory = known != memories.end()
                           ? static_cast<int>(known - memories.begin())
                           : recording.declare({Space::table, Type::u32, static_cast<int>(words.size()), words});
    return Ref<U32>(memory, position.id());
}

void when(Bool condition, const std::function<void()>& body, const std::function<void()>& otherwise) {
    Recording& recording = Recording::current();
    Instruction branch = {Opcode::branch, -1, {condition.id()}};
    branch.body = recording.record_block(body);
    if (otherwise) branch.otherwise = recording.record_block(otherwise);
    recording.append(std::move(branch));
}

void loop(U32 begin, U32 end, U32 step, const std::function<void(U32)>& body) {
    Recording& recording = Recording::current();
    Instruction repeat = {Opcode::loop, -1, {begin.id(), end.id(), step.id()}};
    repeat.body = recording.record_block([&] {
        repeat.result = recording.new_register(Type::u32);
        body(U32::in_register(repeat.result));
    });
    recording.append(std::move(repeat));
}

void team_reduce(Reduction reduction, int team_size, std::vector<F32>& values) {
    SKIFF_ASSERT(std::has_single_bit<unsigned>(team_size) && workgroup_size() % team_size == 0);
    for (F32& value : values) value = reduce_within_subgroup(reduction, std::min(team_size, subgroup_size()), value);
    if (team_size <= subgroup_size()) return;

    const int count = static_cast<int>(values.size()), parts = team_size / subgroup_size();
    const Shared<F32> partial(workgroup_size() / subgroup_size() * count);
    when(invocation() % subgroup_size() == 0, [&] {
        const U32 own = invocation() / subgroup_size() * count;
        for (int i = 0; i < count; i++) partial[own + i] = values[i];
    });
    barrier();
    const U32 first = invocation() / team_size * (parts * count);
    for (int i = 0; i < count; i++) {
        values[i] = partial[first + i];
        for (int part = 1; part < parts; part++)
            values[i] = combine(reduction, values[i], partial[first + (part * count + i)]);
    }
    barrier();  // a loop may come back to write again
}

F32 team_reduce(Reduction reduction, int team_size, F32 value) {
    std::vector values = {value};
    team_reduce(reduction, team_size, values);
    return values[0];
}

}  // namespace skiff::kl
