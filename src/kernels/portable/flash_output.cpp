// Where the rows of flash.h go, and the launch that merges their splits.
#include <algorithm>

#include "kernels/portable/flash.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

// The scratch of a split: the number of splits, then for each row and split a partial result. Parts are whole fours.
constexpr int first_partial = 4;
constexpr int partial_maximum = 0, partial_sum = 1, partial_columns = 4;

int64_t partial_words(int64_t value_width) { return partial_columns + round_up(value_width, 4); }

std::optional<op::Hadamard> rotation_of(const Job& job) {
    const auto* attention = job.node.as<op::Attention>();
    return attention ? attention->output_rotation : std::nullopt;
}

// Four columns of a result that is not yet divided by its sum of weights.
struct Partial {
    F32 maximum, sum;
    Four<F32> columns;
};

Partial merged(const std::vector<Partial>& parts) {
    Partial total = {minus_infinity, 0, {0, 0, 0, 0}};
    for (const Partial& part : parts) total.maximum = max(total.maximum, part.maximum);
    for (const Partial& part : parts) {
        const F32 kept = exp(part.maximum - shift_for(total.maximum));
        total.sum = fma(kept, part.sum, total.sum);
        for (int i = 0; i < 4; i++) total.columns[i] = fma(kept, part.columns[i], total.columns[i]);
    }
    return total;
}

// Merges every `step`th partial from `first` on, `batch` at a time so that their loads overlap.
Partial merge_some(const std::function<Partial(U32)>& load, U32 first, U32 end, int step, int batch) {
    Var<F32> maximum(minus_infinity), sum(0);
    const Array<F32> columns(4, 0);
    const auto so_far = [&]() -> Partial { return {maximum, sum, {columns[0], columns[1], columns[2], columns[3]}}; };
    loop(first, end, step * batch, [&](U32 start) {
        std::vector<Partial> parts = {so_far()};
        for (int i = 0; i < batch; i++) {
            Partial& part = parts.emplace_back(load(min(start + i * step, end - 1)));
            part.maximum = choose(start + i * step < end, part.maximum, minus_infinity);
        }
        const Partial total = merged(parts);
        maximum = total.maximum;
        sum = total.sum;
        for (int i = 0; i < 4; i++) columns[i] = total.columns[i];
    });
    return so_far();
}

// The factor that turns a row's accumulators into its result, given their maximum score and sum of weights.
F32 final_factor(F32 maximum, F32 sum, const std::optional<Input<F32>>& sinks, U32 head) {
    F32 kept = 1;
    if (sinks) {
        const F32 sink = (*sinks)[head], shift = shift_for(max(maximum, sink));
        kept = exp(maximum - shift);
        sum = fma(sum, kept, exp(sink - shift));
    }
    return choose(sum == 0, 0, kept / sum);
}

}  // namespace

bool FlashSizes::merges(const Job& job) const { return splits > 1 || rotation_of(job); }

int64_t FlashSizes::scratch_bytes(const Job& job) const {
    const int64_t rows = job.output().shape[0].bound(job.bounds) * job.output().size(1);
    return merges(job) ? 4 * (first_partial + rows * splits * partial_words(value_width(job))) : 0;
}

FlashOutput::FlashOutput(Launch& launch, const Job& job, bool is_split, int sink_slot)
    : is_split_(is_split),
      heads_(job.output().size(1)),
      width_(value_width(job)),
      sinks_(is_split ? std::nullopt : launch.optional_input<F32>(sink_slot)),
      words_(launch.bind<Output<F32>>({is_split ? Argument::scratch : Argument::output})) {
    if (!is_split) return;
    const Bool is_first = workgroup_index() == 0 && workgroup_id(2) == 0 && invocation() == 0;
    when(is_first, [&] { words_[0] = F32(workgroup_count(2)); });
}

FlashOutput::Write FlashOutput::begin_row(const FlashRow& row, F32 maximum, F32 sum, Bool leads) const {
    const auto writer = [&](Index start, F32 factor) -> Write {
        return [=, this, exists = row.exists](U32 column, F32 accumulator) {
            when(exists && column < width_, [&] { words_[start + column] = accumulator * factor; });
        };
    };
    const Index number = Index(row.token) * heads_ + row.head;
    if (!is_split_) return writer(number * width_, final_factor(maximum, sum, sinks_, row.head));
    const Index partial = (number * workgroup_count(2) + workgroup_id(2)) * partial_words(width_) + first_partial;
    when(row.exists && leads, [&] {
        words_[partial + partial_maximum] = maximum;
        words_[partial + partial_sum] = sum;
    });
    return writer(partial + partial_columns, 1);
}

// A workgroup for each row. Its invocations form crews, which share out the splits, and each has four columns. The
// first crew then merges what the crews found. The sink enters here, once.
PortableLaunch merge_splits(const Job& job, int sink_slot, bool has_several) {
    const int64_t heads = job.output().size(1), width = value_width(job), words = partial_words(width);
    const std::optional<op::Hadamard> rotation = rotation_of(job);
    const int crew_size = static_cast<int>(ceil_div(width, 4));
    const int crews = has_several ? std::clamp(256 / crew_size, 1, 8) : 1;
    const int span = static_cast<int>(round_up(width, rotation ? rotation->block : 4));
    Launch launch(job, "attention_merge", static_cast<int>(round_up(crews * crew_size, 64)));
    const auto partials = launch.bind<Input<F32>>({Argument::scratch});
    const auto sinks = launch.optional_input<F32>(sink_slot);
    const Output<F32> output = launch.output();
    const Shared<F32> found(static_cast<int>(crews * words)), result(span);
    const U32 row = workgroup_index(), crew = invocation() / crew_size, column = invocation() % crew_size * 4;
    const auto read = [&](const auto& memory, auto start) -> Partial {
        return {memory[start + partial_maximum], memory[start + partial_sum],
                memory.load4(start + (column + partial_columns))};
    };

    const U32 rows = launch.real_size(job.output().shape[0]) * heads;
    when(row < rows, [&] {
        when(crew < crews, [&] {
            const U32 splits = has_several ? U32(partials[0]) : 1;
            const Index first = Index(row) * splits * words + first_partial;
            const Partial own = merge_some([&](U32 split) { return read(partials, first + split * words); }, crew,
                                           splits, crews, has_several ? 8 : 1);
            found.store4(crew * words + column + partial_columns, own.columns);
            when(column == 0, [&] { found.store4(crew * words, {own.maximum, own.sum, 0, 0}); });
        });
        barrier();
        when(crew == 0, [&] {
            const Partial total = merge_some([&](U32 other) { return read(found, other * words); }, 0, crews, 1, crews);
            const F32 factor = final_factor(total.maximum, total.sum, sinks, row % heads);
            for (int i = 0; i < 4; i++) result[column + i] = choose(column + i < width, total.columns[i] * factor, 0);
        });
        loop(invocation() + 4 * crew_size, span, workgroup_size(), [&](U32 padding) { result[padding] = 0; });
        const float scale = rotation ? transform_blocks(result, span, rotation->block) : (barrier(), 1);
        const int64_t kept = job.output().width();
        loop(invocation(), kept, workgroup_size(),
             [&](U32 place) { output[Index(row) * kept + place] = result[place].get() * scale; });
    });
    return launch.finish(job.output().shape[0].bound(job.bounds) * heads);
}

}  // namespace skiff::portable
