#include "layers/latent_attention.h"

#include <cmath>

namespace skiff {
namespace {

// Some of each head's rows, in a matrix that holds one head after another.
struct HeadRows {
    int64_t heads, head_rows, columns;
    int64_t first, count;

    // The stored row for each of them.
    int64_t operator()(int64_t row) const { return row / count * head_rows + first + row % count; }
};

Result<std::vector<std::byte>> load_rows(const SourceTensor& tensor, const HeadRows& rows) {
    SKIFF_ASSIGN(const SharedBytes stored, tensor.load());
    const int64_t row_bytes = stored_bytes(tensor.format, rows.columns);
    std::vector<std::byte> bytes;
    bytes.reserve(rows.heads * rows.count * row_bytes);
    for (int64_t head = 0; head < rows.heads; head++) {
        const auto part =
            stored.bytes.subspan((head * rows.head_rows + rows.first) * row_bytes, rows.count * row_bytes);
        bytes.insert(bytes.end(), part.begin(), part.end());
    }
    stored.release();
    return bytes;
}

Value select_rows(ModelBuilder& model, const std::string& name, const HeadRows& rows, Shape shape) {
    const std::optional<SourceTensor> tensor = model.take(name, {rows.heads * rows.head_rows, rows.columns});
    if (!tensor) return {};
    const WeightLoader load = [stored = *tensor, rows]() -> Result<SharedBytes> {
        SKIFF_ASSIGN(std::vector<std::byte> bytes, load_rows(stored, rows));
        return SharedBytes::adopt(std::move(bytes));
    };
    const Value weight = model.input(fmt::format("{}[{}]", name, rows.first), {tensor->format, std::move(shape)}, load);
    return model.note_rows(weight, name, rows);
}

// -> [heads, columns, count]. Quantized blocks run along rows, so they cannot be kept.
Value transpose_rows(ModelBuilder& model, const std::string& name, const HeadRows& rows) {
    const std::optional<SourceTensor> tensor = model.take(name, {rows.heads * rows.head_rows, rows.columns});
    if (!tensor) return {};
    const Format format = is_quantized(tensor->format) ? Format::f16 : tensor->format;
    const WeightLoader load = [stored = *tensor, rows, format]() -> Result<SharedBytes> {
        SKIFF_ASSIGN(const std::vector<std::byte> bytes, load_rows(stored, rows));
        const int64_t size = rows.count * rows.columns;
        std::vector<float> matrix(size), transposed(size);
        std::vector<std::byte> result(stored_bytes(format, rows.heads * size));
        for (int64_t head = 0; head < rows.heads; head++) {
            decode(stored.format, bytes.data() + stored_bytes(stored.format, head * size), matrix);
            for (int64_t at = 0; at < size; at++)
                transposed[at] = matrix[at % rows.count * rows.columns + at / rows.count];
            encode(format, transposed, result.data() + stored_bytes(format, head * size));
        }
        return SharedBytes::adopt(std::move(result));
    };
    const TensorType type = {format, {rows.heads, rows.columns, rows.count}};
    return model.note_rows(model.input(fmt::format("{}[{}]", name, rows.first), type, load), name, rows, true);
}

// Early files and Hugging Face folders keep each head's key rows and value rows in one matrix.
std::string joined_name(const std::string& prefix) { return prefix + "attn_kv_b.weight"; }

// A few files have both forms.
bool is_split(ModelBuilder& model, const std::string& prefix) {
    if (model.has_tensor(joined_name(prefix)) && !model.has_tensor(prefix + "attn_k_b.weight")) return false;
    model.ignore(joined_name(prefix));
    return true;
}

Value key_matrices(ModelBuilder& model, const std::string& prefix, const LatentSettings& settings) {
    const int64_t heads = settings.attention.heads, rank = settings.rank(), size = settings.plain_size;
    if (is_split(model, prefix)) return model.weight(prefix + "attn_k_b.weight", {heads, rank, size});
    return transpose_rows(model, joined_name(prefix), {heads, size + settings.value_size, rank, 0, size});
}

Value value_matrices(ModelBuilder& model, const std::string& prefix, const LatentSettings& settings) {
    const int64_t heads = settings.attention.heads, rank = settings.rank(), size = settings.value_size;
    if (is_split(model, prefix)) return model.weight(prefix + "attn_v_b.weight", {heads, size, rank});
    return select_rows(model, joined_name(prefix), {heads, settings.plain_size + size, rank, settings.plain_size, size},
                       {heads, size, rank});
}

}  // namespace

LatentSettings read_latent_attention(ModelBuilder& model, int64_t width, RopeSettings::Mode mode) {
    LatentSettings settings;
    AttentionSettings& attention = settings.attention;
    attention.heads = model.size("attention.head_count");
    // Files with the "_mla" keys give the cache's sizes in the usual ones.
    const bool has_both = model.count("attention.key_length_mla", 0) > 0;
    const int64_t key_size = model.size(has_both ? "attention.key_length_mla" : "attention.key_length");
    settings.value_size = has_both ? model.size("attention.value_length_mla")
                                   : model.size("attention.value_length", width / attention.heads);
    settings.turned_size = model.size("rope.dimension_count");
    settings.plain_size = key_size - settings.turned_size;
    // Some files state a rank that their model does not use.
    if (!model.has_tensor(block_prefix(0) + "attn_q.weight"))
        settings.query_rank = model.count("attention.q_lora_rank", 0);
    settings.epsilon = model.number("attention.layer_norm_rms_epsilon");
    attention.value_size = model.size("attention.kv_lora_rank");
    attention.key_size = settings.rank() + settings.turned_size;
    if (settings.plain_size < 1)
        model.set_error(fail("{} is {}, which leaves nothing of a key of {}", model.full_key("rope.dimension_count"),
                             settings.turned_size, key_size));
    if (attention.key_size > max_head_size)
        model.set_error(fail("a latent of {} with a rope of {} is above the limit of {}", settings.rank(),
                             settings.turned_size, max_head_size));

    // DeepSeek's YaRN raises whole scores, in place of the turned parts.
    RopeSettings rope = read_rope_settings(model, mode, settings.turned_size);
    float gain = 1;
    if (const float weight = model.number("rope.scaling.yarn_log_multiplier", 0); weight != 0 && rope.yarn.mix != 0) {
        gain -= weight * std::log(rope.scale);
        rope.magnitude /= 1 - 0.1f * std::log(rope.scale);
    }
    attention.rotary = make_rotary(model, rope);
    attention.query_scales = read_query_scales(model);
    attention.scale = model.number("attention.scale", gain * gain / std::sqrt(static_cast<float>(key_size)));
    return settings;
}

LatentHeads project_latent(ModelBuilder& model, const std::string& prefix, const Value& x,
                           const LatentSettings& settings) {
    Graph& graph = model.graph();
    const int64_t heads = settings.attention.heads, plain = settings.plain_size, turned = settings.turned_size;
    const auto join = [&](const Value& latent, const Value& unturned) {
        return graph.concat({latent, position_heads(model, {}, unturned, settings.attention)}, -1);
    };

    Value source = x;
    if (settings.query_rank > 0)
        source = rms_norm(model, prefix + "attn_q_a_norm", linear(model, prefix + "attn_q_a", x, settings.query_rank),
                          settings.epsilon);
    const Value scaled = scale_queries(model, source, settings.attention);
    // The weight is cut once, so that no step has to cut the queries.
    const auto query_part = [&](int64_t first, int64_t count) {
        const std::string name = prefix + (settings.query_rank > 0 ? "attn_q_b.weight" : "attn_q.weight");
        const int64_t columns = width_of(source);
        const Value weight =
            select_rows(model, name, {heads, plain + turned, columns, first, count}, {heads * count, columns});
        return graph.view(graph.matmul(scaled, weight), {Symbol::tokens, heads, count});
    };
    const Value plain_queries = query_part(0, plain), turned_queries = query_part(plain, turned);
    const Value absorbed = graph.apply(op::HeadMatMul{}, {plain_queries, key_matrices(model, prefix, settings)});

    const std::vector<Value> parts = joined_linear(model, prefix + "attn_kv_a_mqa", x, {settings.rank(), turned});
    const Value latent = rms_norm(model, prefix + "attn_kv_a_norm",
                                  graph.view(parts[0], {Symbol::tokens, 1, settings.rank()}), settings.epsilon);
    return {join(absorbed, turned_queries), join(latent, graph.view(parts[1], {Symbol::tokens, 1, turned})), source};
}

Value expand_latent(ModelBuilder& model, const std::string& prefix, const Value& heads, int64_t width,
                    const LatentSettings& settings) {
    const Value values = model.graph().apply(op::HeadMatMul{}, {heads, value_matrices(model, prefix, settings)});
    return project_output(model, prefix, values, width);
}

Value latent_attention(ModelBuilder& model, const std::string& prefix, const Value& x, const LatentSettings& settings) {
    const LatentHeads heads = project_latent(model, prefix, x, settings);
    const CachedHeads cache = cache_heads(model, prefix, {heads.queries, heads.keys}, settings.attention);
    return expand_latent(model, prefix, attend(model, prefix, cache, settings.attention), width_of(x), settings);
}

}  // namespace skiff
