// Expected results of hyper-connections, top-k and the indexer.
#include <algorithm>

#include "check/case_file.h"
#include "check/paged_problem.h"

namespace skiff::checks {
namespace {

using enum Format;

Value file_constant(Problem& problem, FileTensor tensor) {
    return problem.constant(Shape(tensor.shape.begin(), tensor.shape.end()), std::move(tensor.values));
}

// Has the op's only output, or its last, compared with `expected`.
Result<Case> constant_case(const Entry& entry, Op op, std::vector<FileTensor> operands, std::vector<float> expected) {
    Problem problem = {.tolerance = entry.tolerance};
    std::vector<Value> inputs(operands.size());
    for (size_t i = 0; i < operands.size(); i++) inputs[i] = file_constant(problem, std::move(operands[i]));
    const std::vector<Value> outputs = problem.graph.apply_all(std::move(op), std::move(inputs));
    SKIFF_TRY(problem.graph.status());
    problem.graph.add_output(outputs.back());
    problem.add_launch({});
    return whole_tensor_case(entry, std::move(problem), std::move(expected));
}

Result<Case> read_sinkhorn(const Entry& entry) {
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {any_size, any_size, any_size}));
    op::HyperWeights op = {out.shape[2]};
    if (out.shape[1] != op.streams) return fail("the result's matrices are not square");
    SKIFF_ASSIGN(op.iterations, entry.integer("iterations"));
    SKIFF_ASSIGN(op.epsilon, entry.number("eps"));
    SKIFF_ASSIGN(const FileTensor mixes, entry.floats("mixes", {out.shape[0], any_size}));
    SKIFF_ASSIGN(const FileTensor scale, entry.floats("scale", {any_size}));
    SKIFF_ASSIGN(const FileTensor base, entry.floats("base", {any_size}));
    return constant_case(entry, op, {mixes, scale, base}, std::move(out.values));
}

Result<Case> read_stream_sum(const Entry& entry, bool gated) {
    SKIFF_ASSIGN(const FileTensor x, entry.floats("x", {any_size, any_size, any_size}));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {x.shape[0], x.shape[2]}));
    SKIFF_ASSIGN(const FileTensor mix,
                 gated ? entry.floats("gate", x.shape) : entry.floats("weights", {any_size, any_size}));
    if (!gated) return constant_case(entry, op::WeightedSum{}, {x, mix}, std::move(out.values));
    SKIFF_ASSIGN(const float scale, entry.number("scale"));
    return constant_case(entry, op::GatedSum{scale}, {x, mix}, std::move(out.values));
}

Result<Case> read_stream_update(const Entry& entry) {
    SKIFF_ASSIGN(const FileTensor x, entry.floats("x", {any_size, any_size}));
    SKIFF_ASSIGN(const FileTensor streams, entry.floats("residual", {any_size, any_size, any_size}));
    SKIFF_ASSIGN(const FileTensor writes, entry.floats("post", {any_size, any_size}));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", streams.shape));
    std::vector<FileTensor> operands = {x, streams, writes};
    if (entry.has_tensor("comb")) {
        SKIFF_ASSIGN(operands.emplace_back(), entry.floats("comb", {any_size, any_size, any_size}));
    }
    return constant_case(entry, op::HyperUpdate{}, std::move(operands), std::move(out.values));
}

Result<Case> read_top_k(const Entry& entry) {
    SKIFF_ASSIGN(const FileTensor x, entry.floats("x", {any_size, any_size}));
    SKIFF_ASSIGN(const int64_t k, entry.integer("k"));
    SKIFF_ASSIGN(const FileTensor out, read_tensor(entry.file, entry.key("out"), {x.shape[0], k}));
    if (out.format != i32) return fail("the places are {}, not i32", info(out.format).name);
    std::vector<float> places(out.shape[0] * out.shape[1]);
    for (size_t i = 0; i < places.size(); i++)
        places[i] = static_cast<float>(load_unaligned<int32_t>(&out.stored.bytes[4 * i]));
    return constant_case(entry, op::TopK{k}, {x}, std::move(places));
}

// Each query is the last token of a sequence of its own and chooses every key, so that all scores come out.
Result<Case> read_indexer(const Entry& entry) {
    constexpr int64_t most_elements = 1 << 26;
    SKIFF_ASSIGN(FileTensor q, entry.floats("q", {any_size, any_size, any_size, any_size}));
    const int64_t streams = q.shape[0], tokens = q.shape[1], heads = q.shape[2], width = q.shape[3];
    SKIFF_ASSIGN(const FileTensor k, entry.floats("k", {streams, any_size, 1, width}));
    const int64_t length = k.shape[1];
    SKIFF_ASSIGN(FileTensor weights, entry.floats("weights", {streams, 1, tokens, heads}));
    SKIFF_ASSIGN(const FileTensor mask, entry.floats("mask", {1, 1, tokens, length}));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {streams, 1, tokens, length}));
    if (round_up(length, page_tokens) * width > most_elements / streams / tokens) return fail("the keys are too large");

    PagedProblem step(std::vector(streams * tokens, Extent{1, static_cast<int32_t>(length)}), entry.tolerance);
    Random random("pages");
    const auto group = step.group(random);
    // Keys of a type that the indexer does not read are exact in f32.
    const Format key_format = is_cache_format(k.format) && k.format != bf16 ? k.format : f32;
    const Value keys = step.plane(group, key_format, 1, width, [&](int64_t count) {
        std::vector<float> rows(count);
        for (int64_t row = 0; row < streams * tokens; row++)
            std::copy_n(&k.values[row / tokens * length * width], length * width, &rows[row * length * width]);
        return rows;
    });
    std::vector<float> masks;
    for (int64_t stream = 0; stream < streams; stream++)
        masks.insert(masks.end(), mask.values.begin(), mask.values.end());
    Graph& graph = step.problem().graph;
    const std::vector<Value> chosen =
        graph.apply_all(op::Indexer{length}, {step.input(f32, {Symbol::tokens, heads, width}, std::move(q.values)),
                                              step.input(f32, {Symbol::tokens, heads}, std::move(weights.values)), keys,
                                              step.sequences(), group.page_table});
    SKIFF_TRY(graph.status());
    graph.add_output(
        graph.add(chosen[op::Indexer::scores], step.input(f32, {Symbol::tokens, length}, std::move(masks))));
    return whole_tensor_case(entry, std::move(step.problem()), std::move(out.values));
}

}  // namespace

std::optional<Result<Case>> read_sparse_case(const Entry& entry, std::string_view kind) {
    if (kind == "hc_comb") return read_sinkhorn(entry);
    if (kind == "hc_pre" || kind == "hc_pre_gated") return read_stream_sum(entry, kind == "hc_pre_gated");
    if (kind == "hc_post") return read_stream_update(entry);
    if (kind == "top_k") return read_top_k(entry);
    if (kind == "lightning_indexer") return read_indexer(entry);
    return std::nullopt;
}

}  // namespace skiff::checks
