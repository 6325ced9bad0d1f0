// An invocation takes one channel through a short piece of a sequence. It asks for all its inputs before using any.
#include "kernels/portable/kernels.h"
#include "kernels/portable/sequences.h"

namespace skiff::portable {

using op::CausalConv;

Launches build(const CausalConv& op, const Job& job) {
    constexpr int group_size = 128;
    const int length = job.bounds.sequence_tokens == 1 ? 1 : 8;
    const int64_t channels = job.input(CausalConv::x).width(), channel_groups = ceil_div(channels, group_size);
    const int taps = static_cast<int>(job.input(CausalConv::weight).width()), history = taps - 1;
    Launch launch(job, "causal_conv", group_size);
    const Sequences sequences(launch, job);
    const Slots slots(launch, job);
    const Input<F32> x = launch.input<F32>(CausalConv::x), weight = launch.input<F32>(CausalConv::weight);
    const auto bias = launch.optional_input<F32>(CausalConv::bias);
    std::vector<Output<F32>> parts;
    parts.reserve(op.parts.size());
    for (int part = 0; part < std::ssize(op.parts); part++)
        parts.push_back(launch.bind<Output<F32>>({Argument::output, CausalConv::first_part + part}));
    const U32 channel = workgroup_index() % channel_groups * group_size + invocation();

    const auto read_window = [&](const Piece& piece) {
        const Array<F32> window(history + length, 0);
        for (int i = 0; i < history + length; i++) {
            const U32 place = min(max(piece.offset + i, history) - history, piece.whole.count - 1);
            window[i] = x[Index(piece.whole.first + place) * channels + channel];
        }
        for (int i = 0; i < history; i++) {
            when(piece.offset + i < history, [&] {
                window[i] = 0;
                slots.read_by(piece.sequence, [&](Index slot) {
                    window[i] = slots.state()[slot + Index(piece.offset + i) * channels + channel];
                });
            });
        }
        return window;
    };
    const auto write_result = [&](U32 token, F32 value) {
        int64_t first = 0;
        for (size_t part = 0; part < parts.size(); first += op.parts[part++]) {
            const U32 column = channel - first;
            when(column < op.parts[part], [&] { parts[part][Index(token) * op.parts[part] + column] = value; });
        }
    };

    when(sequences.count() > 0 && channel < channels, [&] {
        const Piece piece = sequences.piece(workgroup_index() / channel_groups, length);
        when(piece.exists, [&] {
            const Array<F32> window = read_window(piece);
            std::vector<F32> weights;
            weights.reserve(taps);
            for (int j = 0; j < taps; j++) weights.push_back(weight[Index(channel) * taps + j]);
            const F32 start = bias ? (*bias)[channel] : 0;
            for (int i = 0; i < length; i++) {
                when(piece.offset + i < piece.whole.count, [&] {
                    const U32 token = piece.whole.first + piece.offset + i;
                    F32 sum = start;
                    for (int j = 0; j < taps; j++) sum = fma(weights[j], window[i + j], sum);
                    write_result(token, op.silu ? sum * sigmoid(sum) : sum);
                    slots.written_by(token, [&](Index slot) {
                        for (int j = 0; j < history; j++)
                            slots.state()[slot + j * channels + channel] = window[i + 1 + j];
                    });
                });
            }
        });
    });
    return {launch.finish(piece_bound(job, length) * channel_groups)};
}

}  // namespace skiff::portable
