// Sizes prepare_attention.cu.
#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "base/numeric.h"
#include "formats/cache_rounding.h"

namespace skiff::cuda {
namespace {

using Prepare = op::PrepareAttention;

// An absent `heads` gives a struct with no heads.
void define_steps(Source& source, std::string_view name, const Prepare::Steps& steps, const Value& heads) {
    const op::Rope rope = steps.rope.value_or(op::Rope{});
    const int64_t size = heads ? heads.type.width() : 32;
    source.line(fmt::format(
        "struct {} {{ static constexpr int HEADS = {}, SIZE = {}, OUTPUT_SIZE = {}, ROTATION = {}, ROPE_OFFSET = {};\n"
        "  static constexpr bool NORM = {}, ROPE = {}, SPLIT_HALVES = {};\n"
        "  static constexpr float EPSILON = {}, MAGNITUDE = {}; }};",
        name, heads ? heads.type.size(1) : 0, size, steps.rotation ? steps.rotation->width : size,
        steps.rotation ? steps.rotation->block : 0, rope.offset, steps.norm.has_value(), steps.rope.has_value(),
        rope.split_halves, float_literal(steps.norm ? steps.norm->epsilon : 0), float_literal(rope.magnitude)));
}

}  // namespace

Kernel select_cache_write(const Node& node, const Bounds& bounds) {
    constexpr int block_threads = 128;
    // A lone write is a PrepareAttention with keys only, and nothing to do to them or to their guides.
    const Prepare* fused = node.as<Prepare>();
    const Prepare steps = fused ? *fused : Prepare{};
    const auto slot_of = [&](int slot) -> int {
        if (fused) return slot;
        if (slot == Prepare::queries) return node.inputs[op::CacheWrite::queries] ? op::CacheWrite::queries : -1;
        if (slot == Prepare::keys) return op::CacheWrite::x;
        if (slot == Prepare::slots) return op::CacheWrite::slots;
        return slot == Prepare::key_cache ? op::CacheWrite::cache : -1;
    };
    const auto operand = [&](int slot) { return slot_of(slot) >= 0 ? node.inputs[slot_of(slot)] : Value{}; };

    Source source;
    CachePages(operand(Prepare::key_cache).type).define(source, "KeyPages");
    CachePages(operand(fused ? Prepare::value_cache : Prepare::key_cache).type).define(source, "ValuePages");
    const Value queries = operand(Prepare::queries), prepared = fused ? queries : Value{};
    define_steps(source, "Query", steps.query, prepared);
    const Value guides = !fused || fused->guided ? queries : Value{};
    define_steps(source, "Guide", steps.query, guides);
    source.set("MAX_GUIDES", CacheRounding::max_guides).set("GUIDE_LIMIT", CacheRounding::guide_limit);
    source.set("PLAIN_WEIGHT", CacheRounding::plain_weight).set("MOVES", CacheRounding::moves);
    source.set("IGNORED_GAIN_BITS", CacheRounding::ignored_gain_bits)
        .set_float("GUIDED_LIFT", CacheRounding::guided_lift);
    source.set("FINENESS", CacheRounding{*block_traits(Format::q4_0)}.fineness());
    define_steps(source, "Key", steps.key, operand(Prepare::keys));
    define_steps(source, "Value", steps.value, operand(Prepare::values));
    const Value frequencies = operand(Prepare::frequencies);
    source.set("ROPE_PAIRS", frequencies ? frequencies.type.size(0) : 1);
    source.set("ROPE_AXES", frequencies ? frequencies.type.width() : 1);
    const Dim tokens = operand(Prepare::keys).type.shape[0];
    source.count("token_count", tokens).set("THREADS", block_threads);
    // Few tokens leave the GPU idle, so that repeating work costs nothing.
    const int64_t key_parts = guides && tokens.bound(bounds) <= 32 ? operand(Prepare::key_cache).type.width() / 32 : 1;
    source.set("KEY_PARTS", key_parts);

    Launch launch = source.launch("prepare_attention", block_threads);
    int64_t heads = (key_parts - 1) * operand(Prepare::keys).type.size(1);
    for (const Value& x : {prepared, operand(Prepare::keys), operand(Prepare::values)})
        if (x) heads += x.type.size(1);
    launch.blocks[0] = ceil_div(tokens.bound(bounds) * heads, block_threads / 32);
    launch.parameters = {counts()};
    for (int slot = 0; slot < Prepare::input_count; slot++) {
        launch.parameters.push_back(slot_of(slot) >= 0 ? input(slot_of(slot)) : number(0));
        if (slot >= Prepare::slots && slot_of(slot) >= 0) launch.read_early.push_back(slot_of(slot));
    }
    launch.parameters.push_back(output(0));
    return {std::string(op_name(node.op)), 0, std::vector{launch}};
}

}  // namespace skiff::cuda
