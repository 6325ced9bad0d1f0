#include "engine/joined_tensors.h"

namespace skiff {
namespace {

// Each name follows a block's prefix.
struct Join {
    std::string_view whole, first, second;
    std::string_view second_rows;  // a setting
};

constexpr Join joins[] = {
    {"attn_qkv_gate", "attn_qkv", "attn_gate", "ssm.inner_size"},
    {"ssm_beta_alpha", "ssm_beta", "ssm_alpha", "ssm.time_step_rank"},
    {"hc_attn_down_inject", "hc_attn_down", "hc_attn_inject", "hyper_connection.count"},
    {"hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject", "hyper_connection.count"},
    {"indexer.qk_proj", "indexer.q_proj", "indexer.k_proj", "attention.indexer.key_length"},
};

// The weight `to` of the same block, if `name` is a block's weight `from`.
std::optional<std::string> renamed(std::string_view name, std::string_view from, std::string_view to) {
    const std::string ending = fmt::format(".{}.weight", from);
    if (!name.ends_with(ending)) return std::nullopt;
    return fmt::format("{}.{}.weight", name.substr(0, name.size() - ending.size()), to);
}

SourceTensor rows_of(const StoredTensor& matrix, int64_t first, int64_t count) {
    const int64_t row_bytes = stored_bytes(matrix.format, matrix.shape[1]);
    return {matrix.format, {count, matrix.shape[1]}, [=, load = matrix.load]() -> Result<SharedBytes> {
                SKIFF_ASSIGN(const SharedBytes all, load());
                return all.slice(first * row_bytes, count * row_bytes);
            }};
}

}  // namespace

std::optional<SourceTensor> find_joined_part(const ModelFile& file, std::string_view name) {
    for (const Join& join : joins) {
        for (const std::string_view part : {join.first, join.second}) {
            const std::optional<std::string> whole_name = renamed(name, part, join.whole);
            const StoredTensor* whole = whole_name ? file.find(*whole_name) : nullptr;
            const Result<std::string> family =
                whole ? file.metadata().get_string("general.architecture") : std::string();
            if (!whole || !family || whole->shape.size() != 2) continue;
            const Result<int64_t> last = file.metadata().get_int(fmt::format("{}.{}", *family, join.second_rows));
            if (!last || *last < 1 || *last >= whole->shape[0]) continue;
            const int64_t leading = whole->shape[0] - *last;
            return part == join.first ? rows_of(*whole, 0, leading) : rows_of(*whole, leading, *last);
        }
    }
    return std::nullopt;
}

std::vector<std::string> joined_part_names(std::string_view name) {
    for (const Join& join : joins) {
        const auto first = renamed(name, join.whole, join.first), second = renamed(name, join.whole, join.second);
        if (first && second) return {*first, *second};
    }
    return {};
}

}  // namespace skiff
