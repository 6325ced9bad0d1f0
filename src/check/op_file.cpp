#include <algorithm>
#include <set>

#include "base/numeric.h"
#include "check/attention_problem.h"
#include "check/case_file.h"
#include "check/judge.h"
#include "check/run.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

Result<Case> read_gate(const Entry& entry, op::Activation activation) {
    SKIFF_ASSIGN(FileTensor gate, entry.floats("gate", {any_size, any_size, any_size, any_size}));
    SKIFF_ASSIGN(FileTensor up, entry.floats("up", gate.shape));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", gate.shape));
    const Shape shape = {std::ssize(gate.values) / gate.shape.back(), gate.shape.back()};
    Problem problem = {.tolerance = entry.tolerance};
    problem.graph.add_output(problem.graph.apply(
        activation, {problem.constant(shape, std::move(gate.values)), problem.constant(shape, std::move(up.values))}));
    problem.add_launch({});
    return whole_tensor_case(entry, std::move(problem), std::move(out.values));
}

Result<Case> read_clamped_gate(const Entry& entry, op::Activation activation) {
    SKIFF_ASSIGN(activation.limit, entry.number("limit"));
    if (activation.kind == op::Activation::swiglu_oai) {
        SKIFF_ASSIGN(activation.alpha, entry.number("alpha"));
    }
    return read_gate(entry, activation);
}

Result<Case> read_expert_product(const Entry& entry) {
    SKIFF_ASSIGN(const FileTensor weight, read_tensor(entry.file, entry.key("w"), {any_size, any_size, any_size}));
    if (!can_decode(weight.format))
        return unsupported_case(entry.name, fmt::format("no {} yet", info(weight.format).name));
    SKIFF_ASSIGN(const FileTensor ids, read_tensor(entry.file, entry.key("ids"), {any_size, any_size}));
    const int64_t tokens = ids.shape[0], used = ids.shape[1], width = weight.shape[2];
    SKIFF_ASSIGN(FileTensor x, entry.floats("x", {tokens, any_size, width}));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {tokens, used, weight.shape[1]}));
    if (ids.format != Format::i32) return fail("the ids are not i32");
    for (int64_t slot = 0; slot < tokens * used; slot++) {
        const auto id = load_unaligned<int32_t>(ids.stored.bytes.data() + slot * sizeof(int32_t));
        if (id < 0 || id >= weight.shape[0]) return fail("expert {} is out of range", id);
    }
    Problem problem = {.tolerance = entry.tolerance};
    const Shape shape = x.shape[1] == 1 ? Shape{tokens, width} : Shape{tokens, x.shape[1], width};
    problem.graph.add_output(problem.graph.apply(
        op::ExpertMatMul{},
        {problem.constant(shape, std::move(x.values)),
         problem.constant(weight.format, Shape(weight.shape.begin(), weight.shape.end()), weight.stored, Use::experts),
         problem.constant(Format::i32, {tokens, used}, ids.stored)}));
    problem.add_launch({});
    return whole_tensor_case(entry, std::move(problem), std::move(out.values));
}

Result<RopeSettings> read_rope_settings(const Entry& entry) {
    using enum RopeSettings::Mode;
    constexpr std::pair<std::string_view, RopeSettings::Mode> modes[] = {{"normal", adjacent},
                                                                         {"neox", halves},
                                                                         {"mrope", sections},
                                                                         {"imrope", interleaved_sections},
                                                                         {"vision", vision}};
    const Metadata& metadata = entry.file.metadata();
    SKIFF_ASSIGN(const std::string mode_name, metadata.get_string(entry.key("mode")));
    const auto* mode = std::ranges::find_if(modes, [&](const auto& known) { return known.first == mode_name; });
    if (mode == std::end(modes)) return fail("unknown rope mode '{}'", mode_name);

    RopeSettings settings = {mode->second};
    SKIFF_ASSIGN(settings.dims, entry.integer("n_dims"));
    SKIFF_ASSIGN(settings.offset, entry.integer("offset"));
    SKIFF_ASSIGN(settings.inverse, metadata.get_bool(entry.key("inverse")));
    SKIFF_ASSIGN(settings.base, entry.number("freq_base"));
    SKIFF_ASSIGN(settings.scale, entry.number("freq_scale"));
    SKIFF_ASSIGN(settings.magnitude, entry.number("attn_factor"));
    SKIFF_ASSIGN(settings.yarn.mix, entry.number("ext_factor"));
    SKIFF_ASSIGN(settings.yarn.original_context, entry.integer("n_ctx_orig"));
    SKIFF_ASSIGN(settings.yarn.beta_fast, entry.number("beta_fast"));
    SKIFF_ASSIGN(settings.yarn.beta_slow, entry.number("beta_slow"));
    SKIFF_ASSIGN(const auto counts, metadata.get_ints(entry.key("sections")));
    if (counts.size() != settings.sections.size()) return fail("rope has {} sections, not 4", counts.size());
    std::ranges::copy(counts, settings.sections.begin());
    if (entry.has_tensor("freq_factors")) {
        SKIFF_ASSIGN(FileTensor factors, entry.floats("freq_factors", {any_size}));
        settings.factors = std::move(factors.values);
    }
    return settings;
}

Result<Case> read_rope(const Entry& entry) {
    SKIFF_ASSIGN(const RopeSettings settings, read_rope_settings(entry));
    SKIFF_ASSIGN(RopeTable table, make_rope_table(settings));
    SKIFF_ASSIGN(FileTensor x, entry.floats("x", {any_size, any_size, any_size}));
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", x.shape));
    const int64_t tokens = x.shape[0], axes = table.type.width();
    SKIFF_ASSIGN(const FileTensor by_axis, read_tensor(entry.file, entry.key("pos"), {axes * tokens}));
    if (by_axis.format != Format::i32) return fail("positions are {}, not i32", info(by_axis.format).name);
    std::vector<int32_t> by_token(axes * tokens);
    for (int64_t at = 0; at < axes * tokens; at++)
        by_token[at % tokens * axes + at / tokens] = load_unaligned<int32_t>(&by_axis.stored.bytes[4 * at]);

    Problem problem = token_problem(tokens, entry.tolerance);
    const Value heads = problem.step_input(Format::f32, {Symbol::tokens, x.shape[1], x.shape[2]});
    const Value positions = problem.step_input(Format::i32, {Symbol::tokens, axes});
    const Value frequencies = problem.constant(table.type.shape, std::move(table.frequencies));
    problem.graph.add_output(problem.graph.apply(table.rope, {heads, positions, frequencies}));
    problem.add_launch({static_cast<int32_t>(tokens)});
    problem.feed(heads, std::move(x.values));
    problem.feed(positions, std::move(by_token));
    return whole_tensor_case(entry, std::move(problem), std::move(out.values));
}

// Takes [heads, rows, width] from one index of a tensor's first axis, and gives [rows, heads, width].
std::vector<float> rows_first(const FileTensor& tensor, int64_t index) {
    const int64_t heads = tensor.shape[1], rows = tensor.shape[2], width = tensor.shape[3];
    std::vector<float> values;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t head = 0; head < heads; head++) {
            const auto first = tensor.values.begin() + ((index * heads + head) * rows + row) * width;
            values.insert(values.end(), first, first + width);
        }
    }
    return values;
}

std::vector<float> one_token(const std::vector<float>& values, int64_t token, int64_t tokens) {
    const int64_t size = std::ssize(values) / tokens;
    return {values.begin() + token * size, values.begin() + (token + 1) * size};
}

// The mask alone says what a query sees, so each can also be launched by itself.
std::vector<Batch> token_by_token(const Batch& batch) {
    std::vector<Batch> batches;
    for (const Sequence& all : batch)
        for (int64_t t = 0; t < all.tokens; t++)
            batches.push_back({{1, all.length, one_token(all.queries, t, all.tokens), all.keys, all.values,
                                one_token(all.bias, t, all.tokens)}});
    return batches;
}

struct AttentionCase {
    AttentionSetup setup;
    Batch batch;
    std::vector<float> expected;
    double tolerance;
    std::string note;

    Outcome operator()(Device& device) const {
        std::vector<std::vector<Batch>> ways = {{batch}};
        const int64_t tokens = batch[0].tokens * std::ssize(batch);
        const int64_t cached =
            round_up(batch[0].length, page_tokens) * setup.cache_heads * (setup.key_size + setup.value_size);
        if (tokens > 1 && cached <= max_case_elements / 8 / tokens) ways.push_back(token_by_token(batch));
        double error = 0;
        std::vector<std::string> kernels;
        for (const std::vector<Batch>& batches : ways) {
            Random random("pages");
            const Result<Run> run = run_problem(device, attention_problem(setup, batches, random));
            if (!run) return Outcome::of_error(run.error());
            std::vector<float> got;
            for (const Outputs& outputs : run->outputs) got.insert(got.end(), outputs[0].begin(), outputs[0].end());
            error = std::max(error, relative_error(got, expected));
            for (const std::string& kernel : run->kernels)
                if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(kernel);
        }
        return {Outcome::measured(error, tolerance).verdict, error, tolerance, kernels, note};
    }

    Format cache_format(std::string_view role, Format format) {
        if (is_cache_format(format)) return format;
        note += fmt::format("{}{} {} are cached as f16", note.empty() ? "" : "; ", info(format).name, role);
        return Format::f16;
    }
};

Result<Case> read_attention(const Entry& entry) {
    SKIFF_ASSIGN(const FileTensor q, entry.floats("q", {any_size, any_size, any_size, any_size}));
    const int64_t sequences = q.shape[0], heads = q.shape[1], tokens = q.shape[2], key_size = q.shape[3];
    SKIFF_ASSIGN(const FileTensor k,
                 read_tensor(entry.file, entry.key("k"), {sequences, any_size, any_size, key_size}));
    const int64_t cache_heads = k.shape[1], length = k.shape[2];
    SKIFF_ASSIGN(const FileTensor v,
                 read_tensor(entry.file, entry.key("v"), {sequences, cache_heads, length, any_size}));
    const int64_t value_size = v.shape[3];
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {sequences, tokens, heads, value_size}));
    if (heads % cache_heads != 0) return fail("{} query heads cannot share {} key heads", heads, cache_heads);
    for (const Format format : {k.format, v.format})
        if (!can_decode(format)) return unsupported_case(entry.name, fmt::format("no {} yet", info(format).name));
    if (std::max(key_size, value_size) > max_head_size)
        return unsupported_case(entry.name, fmt::format("head sizes end at {}", max_head_size));

    AttentionCase test = {.expected = std::move(out.values), .tolerance = entry.tolerance};
    AttentionSetup& setup = test.setup;
    setup = {test.cache_format("keys", k.format),
             test.cache_format("values", v.format),
             heads,
             cache_heads,
             key_size,
             value_size,
             {.causal = false}};
    SKIFF_ASSIGN(setup.attention.scale, entry.number("scale"));
    SKIFF_ASSIGN(setup.attention.soft_cap, entry.number("softcap"));
    SKIFF_ASSIGN(const float max_bias, entry.number("max_bias"));
    if (entry.has_tensor("sinks")) {
        SKIFF_ASSIGN(FileTensor sinks, entry.floats("sinks", {heads}));
        setup.sinks = std::move(sinks.values);
    }
    FileTensor mask;
    if (entry.has_tensor("mask")) {
        SKIFF_ASSIGN(mask, entry.floats("mask", {any_size, any_size, tokens, length}));
        if ((mask.shape[0] != 1 && mask.shape[0] != sequences) || (mask.shape[1] != 1 && mask.shape[1] != heads))
            return fail("the mask fits neither one nor all of the heads and sequences");
        if (std::ssize(mask.values) / mask.shape[0] > max_case_elements / sequences)
            return fail("the mask is too large");
        setup.bias_heads = mask.shape[1];
        if (max_bias > 0) setup.slopes = alibi_slopes(heads, max_bias);
    }
    // A sequence's queries are among its keys. Where there are more queries than keys, they form several sequences.
    const int64_t chunk = tokens <= length ? tokens : 1;
    const int64_t cached = (std::ssize(k.values) + std::ssize(v.values)) / length * round_up(length, page_tokens);
    if (cached > max_case_elements / (tokens / chunk)) return fail("the keys and values are too large");
    for (int64_t b = 0; b < sequences; b++)
        test.batch.push_back({tokens, length, rows_first(q, b), rows_first(k, b), rows_first(v, b),
                              setup.bias_heads ? rows_first(mask, b % mask.shape[0]) : std::vector<float>()});
    if (chunk < tokens) {
        const std::vector<Batch> singles = token_by_token(test.batch);
        test.batch.clear();
        for (const Batch& single : singles) test.batch.push_back(single[0]);
    }
    return Case{entry.name, std::move(test)};
}

Result<Case> read_case(const ModelFile& file, const std::string& name) {
    Entry entry = {file, name};
    SKIFF_ASSIGN(const std::string kind, file.metadata().get_string(entry.key("op")));
    SKIFF_ASSIGN(entry.tolerance, entry.number("tolerance"));
    if (!(entry.tolerance >= 0 && entry.tolerance < 1))
        return fail("tolerance {} is not from 0 to below 1", entry.tolerance);
    if (auto test = read_sparse_case(entry, kind)) return *std::move(test);
    if (auto test = read_composed_case(entry, kind)) return *std::move(test);
    if (kind == "flash_attn") return read_attention(entry);
    if (auto test = read_recurrent_case(entry, kind)) return *std::move(test);
    if (kind == "rope") return read_rope(entry);
    if (kind == "swiglu") return read_gate(entry, {op::Activation::silu});
    if (kind == "geglu") return read_gate(entry, {op::Activation::gelu});
    if (kind == "reglu") return read_gate(entry, {op::Activation::relu});
    if (kind == "geglu_erf") return read_gate(entry, {op::Activation::gelu_erf});
    if (kind == "geglu_quick") return read_gate(entry, {op::Activation::gelu_quick});
    if (kind == "swiglu_clamp") return read_clamped_gate(entry, {op::Activation::swiglu_clamp});
    if (kind == "swiglu_oai") return read_clamped_gate(entry, {op::Activation::swiglu_oai});
    if (kind == "mul_mat_id") return read_expert_product(entry);
    return unsupported_case(name, fmt::format("no {} op yet", kind));
}

}  // namespace

Result<Case> whole_tensor_case(const Entry& entry, Problem problem, std::vector<float> expected) {
    SKIFF_TRY(problem.graph.status());
    problem.launches[0].expected = {std::move(expected)};
    return device_case(entry.name, std::move(problem), Rows::ignored);
}

Result<std::vector<Case>> read_op_cases(const ModelFile& file) {
    SKIFF_ASSIGN(const auto names, file.metadata().get_strings("cases"));
    std::vector<Case> cases;
    std::set<std::string_view> seen;
    for (const std::string& name : names) {
        if (!seen.insert(name).second) return fail("case {} is listed twice", name);
        Result<Case> test = read_case(file, name);
        if (!test) return test.error().within("case " + name);
        cases.push_back(*std::move(test));
    }
    return cases;
}

}  // namespace skiff::checks
