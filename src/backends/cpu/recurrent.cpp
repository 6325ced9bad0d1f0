// Threads share out sequences, and channels or heads. Each takes its share through all the tokens, a run at a time.
#include <array>

#include "backends/cpu/call.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {
namespace {

using op::CausalConv;
using op::StateScan;

template <class T>
T* offset(T* pointer, int64_t elements) {
    return pointer ? pointer + elements : nullptr;
}

// Calls advance(first token, run) for each run of a sequence, on the part of the state that starts at `start`. Between
// runs, and with `every_token` within them too, the state lies in the slot of the sequence's last token.
template <class Kind, class Advance>
void for_runs(const Call& call, int64_t sequence, int64_t start, bool every_token, const Advance& advance) {
    const op::SequenceSpan span = call.input<op::SequenceSpan>(Kind::sequences)[sequence];
    const int32_t* writes = call.input<int32_t>(Kind::writes) + span.first_token;
    const int64_t slot_size = call.output_type(Kind::new_state).inner_elements();
    const auto slot = [&](int64_t index) {
        return index < 0 ? nullptr : call.output(Kind::new_state) + index * slot_size + start;
    };
    const float* state = slot(call.input<int32_t>(Kind::reads)[sequence]);
    std::array<float*, Scan::max_tokens> updated;
    for (int64_t first = 0; first < span.token_count; first += Scan::max_tokens) {
        const int64_t count = std::min(Scan::max_tokens, span.token_count - first);
        for (int64_t i = 0; i < count; i++) {
            const bool carried = writes[first + i] < 0 && (every_token || i == count - 1);
            updated[i] = slot(writes[carried ? span.token_count - 1 : first + i]);
        }
        advance(span.first_token + first, RecurrentRun{count, state, updated.data()});
        state = updated[count - 1];
    }
}

Kernel convolution_kernel(const Routines& routines, const CausalConv& conv) {
    constexpr int64_t block_channels = 512;
    struct Block {
        int part;
        int64_t column, channel, count;
    };
    std::vector<Block> blocks;
    int64_t channels = 0;
    for (int part = 0; part < std::ssize(conv.parts); channels += conv.parts[part++])
        for (int64_t column = 0; column < conv.parts[part]; column += block_channels)
            blocks.push_back({part, column, channels + column, std::min(block_channels, conv.parts[part] - column)});

    return make_kernel("causal_conv", [=, &routines](const Call& call) {
        const int64_t sequences = call.rows(call.input_type(CausalConv::sequences));
        const int64_t taps = call.input_type(CausalConv::weight).width();
        call.pool().for_each(std::ssize(blocks) * sequences, [&](int64_t item, int) {
            const Block& block = blocks[item / sequences];
            const int64_t width = conv.parts[block.part];
            for_runs<CausalConv>(call, item % sequences, block.channel, false, [&](int64_t token, RecurrentRun run) {
                routines.convolve(
                    {.run = run,
                     .x = call.input(CausalConv::x) + token * channels + block.channel,
                     .weight = call.input(CausalConv::weight) + block.channel * taps,
                     .bias = offset(call.input(CausalConv::bias), block.channel),
                     .channels = block.count,
                     .taps = taps,
                     .stride = channels,
                     .silu = conv.silu,
                     .output = call.output(CausalConv::first_part + block.part) + token * width + block.column,
                     .output_stride = width});
            });
        });
    });
}

void scan_heads(const Routines& routines, const Call& call, const ScanSizes& sizes, int64_t sequence, int64_t head,
                int64_t heads, float* scratch) {
    for_runs<StateScan>(call, sequence, head * sizes.head_elements(), true, [&](int64_t token, RecurrentRun run) {
        if (!run.state) {
            std::fill_n(run.updated[0], heads * sizes.head_elements(), 0.0f);
            run.state = run.updated[0];
        }
        const int64_t row = token * sizes.heads + head;
        const int64_t vector = (token * sizes.groups + sizes.group_of(head)) * sizes.key_size;
        routines.scan({.run = run,
                       .op = call.op<StateScan>(),
                       .sizes = sizes,
                       .heads = heads,
                       .values = call.input(StateScan::values) + row * sizes.value_size,
                       .queries = call.input(StateScan::queries) + vector,
                       .keys = call.input(StateScan::keys) + vector,
                       .gates = call.input(StateScan::gates) + row * sizes.gates,
                       .rates = call.input(StateScan::rates) + head * sizes.rates,
                       .step_bias = offset(call.input(StateScan::step_bias), head),
                       .skip = offset(call.input(StateScan::skip), head),
                       .output = call.output(StateScan::result) + row * sizes.value_size,
                       .scratch = scratch});
    });
}

Kernel scan_kernel(const Machine& machine, const ScanSizes& sizes) {
    // Small heads go together, if they are neighbours in one group.
    constexpr int64_t block_elements = 2048;
    const int64_t neighbours = sizes.cycle_groups ? 1 : sizes.heads / sizes.groups;
    const int64_t block_heads = ceil_div(block_elements, sizes.head_elements());
    const int64_t group_blocks = ceil_div(neighbours, block_heads), blocks = sizes.heads / neighbours * group_blocks;
    const int64_t thread_floats = Scan::scratch_floats(sizes.key_size);
    const auto run = [=, &routines = machine.routines](const Call& call) {
        const int64_t sequences = call.rows(call.input_type(StateScan::sequences));
        call.pool().for_each(blocks * sequences, [&](int64_t item, int thread) {
            const int64_t block = item / sequences, within = block % group_blocks * block_heads;
            scan_heads(routines, call, sizes, item % sequences, block / group_blocks * neighbours + within,
                       std::min(block_heads, neighbours - within), call.scratch<float>() + thread * thread_floats);
        });
    };
    return make_kernel("state_scan", run, machine.threads * thread_floats * int64_t{sizeof(float)});
}

}  // namespace

std::optional<Kernel> recurrent_kernel(const Machine& machine, const Node& node) {
    if (const auto* conv = node.as<CausalConv>()) return convolution_kernel(machine.routines, *conv);
    if (const auto* scan = node.as<StateScan>()) return scan_kernel(machine, ScanSizes(*scan, node.inputs));
    return std::nullopt;
}

}  // namespace skiff::cpu
