// Checks what callers give to a PagedAttention.
#include <fmt/ranges.h>

#include <cmath>

#include "base/thread_pool.h"
#include "capi/boundary.h"
#include "capi/paged_attention.h"
#include "capi/tensor.h"
#include "engine/context.h"

struct skiff_kv_cache : skiff::capi::ProcessBound {
    std::unique_ptr<skiff::capi::PagedAttention> attention;
};

namespace skiff::capi {
namespace {

constexpr size_t first_kv_cache_options_size = offsetof(skiff_kv_cache_options, window) + sizeof(int64_t);
constexpr int64_t max_attention_heads = 1024, max_cached_tokens = 1 << 26;

Result<AttentionSettings> read_attention_settings(const skiff_kv_cache_options& options) {
    SKIFF_TRY(check_range("heads", options.heads, 1, max_attention_heads));
    SKIFF_TRY(check_range("key_value_heads", options.key_value_heads, 1, options.heads));
    SKIFF_TRY(check_range("key_size", options.key_size, 1, max_head_size));
    SKIFF_TRY(check_range("value_size", options.value_size, 0, max_head_size));
    SKIFF_TRY(check_range("max_tokens", options.max_tokens, 1, max_cached_tokens));
    SKIFF_TRY(check_range("window", options.window, 0, INT32_MAX));
    SKIFF_TRY(check_range("threads", options.threads, 0, ThreadPool::max_threads));
    if (options.heads % options.key_value_heads != 0)
        return fail("key_value_heads is {}, which does not divide {} heads", options.key_value_heads, options.heads);
    for (const auto& [name, value] : {std::pair{"scale", options.scale}, {"soft_cap", options.soft_cap}})
        if (!std::isfinite(value) || value < 0) return fail("{} is {}, which is negative or not finite", name, value);
    AttentionSettings settings = {.heads = options.heads,
                                  .key_value_heads = options.key_value_heads,
                                  .key_size = options.key_size,
                                  .value_size = options.value_size > 0 ? options.value_size : options.key_size,
                                  .window = options.window,
                                  .soft_cap = options.soft_cap};
    if (options.scale > 0) settings.scale = options.scale;
    return settings;
}

// Without `tokens`, any number will do.
Result<std::span<const float>> read_heads(const skiff_tensor* tensor, std::string_view name,
                                          std::optional<int64_t> tokens, int64_t heads, int64_t size) {
    SKIFF_TRY(require(tensor, name));
    const std::vector<int64_t>& shape = tensor->value.type().sizes;
    if (tensor->info.type != SKIFF_TYPE_F32) return fail("the {} are {}, not f32", name, tensor->type_name);
    if (shape.size() != 3 || shape[0] != tokens.value_or(shape[0]) || shape[1] != heads || shape[2] != size)
        return fail("the {} are [{}], not [{}, {}, {}]", name, fmt::join(shape, ", "),
                    tokens ? std::to_string(*tokens) : "tokens", heads, size);
    SKIFF_ASSIGN(const SharedBytes held, tensor->value.read());
    const std::span floats(reinterpret_cast<const float*>(held.bytes.data()), held.bytes.size() / sizeof(float));
    if (!check_finite(floats)) return fail("the {} are not all finite", name);
    return floats;
}

Result<PagedAttention*> attention_of(skiff_kv_cache* cache) {
    SKIFF_TRY(require(cache, "cache"));
    SKIFF_TRY(cache->check_process());
    return cache->attention.get();
}

}  // namespace
}  // namespace skiff::capi

using namespace skiff;
using namespace skiff::capi;

void skiff_kv_cache_options_init(skiff_kv_cache_options* options, size_t size) { init_options(options, size, {}); }

skiff_status skiff_kv_cache_create(const skiff_kv_cache_options* options, skiff_kv_cache** cache) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(cache, "cache"));
        SKIFF_TRY(require(options, "options"));
        SKIFF_ASSIGN(const skiff_kv_cache_options given, read_options(options, {}, first_kv_cache_options_size));
        SKIFF_ASSIGN(const AttentionSettings settings, read_attention_settings(given));
        CacheFormats formats;
        SKIFF_ASSIGN(formats.keys, read_cache_type(given.key_type));
        SKIFF_ASSIGN(formats.values, read_cache_type(given.value_type));
        register_backends_once();
        const auto device = SharedDevice::open(given.device ? given.device : "", given.threads);
        SKIFF_TRY(outcome_of(device, SKIFF_ERROR_LOAD));
        auto attention = PagedAttention::create(*device, settings, formats, given.max_tokens);
        SKIFF_TRY(outcome_of(attention, SKIFF_ERROR_LOAD));
        *cache = new skiff_kv_cache{{}, *std::move(attention)};
        return {};
    });
}

void skiff_kv_cache_free(skiff_kv_cache* cache) { free_unless_inherited(cache); }

int64_t skiff_kv_cache_length(const skiff_kv_cache* cache) { return cache ? cache->attention->length() : 0; }

skiff_status skiff_kv_cache_truncate(skiff_kv_cache* cache, int64_t length) {
    return guarded([&]() -> Outcome {
        SKIFF_ASSIGN(PagedAttention* const attention, attention_of(cache));
        if (length < 0 || length > attention->length())
            return fail("a cache of {} tokens cannot be cut to {}", attention->length(), length);
        attention->truncate(length);
        return {};
    });
}

skiff_status skiff_kv_cache_append(skiff_kv_cache* cache, const skiff_tensor* keys, const skiff_tensor* values,
                                   const skiff_tensor* queries) {
    return guarded([&]() -> Outcome {
        SKIFF_ASSIGN(PagedAttention* const attention, attention_of(cache));
        const AttentionSettings& sizes = attention->settings();
        std::span<const float> new_keys, new_values, guides;
        SKIFF_ASSIGN(new_keys, read_heads(keys, "keys", {}, sizes.key_value_heads, sizes.key_size));
        const int64_t tokens = keys->info.shape[0];
        SKIFF_ASSIGN(new_values, read_heads(values, "values", tokens, sizes.key_value_heads, sizes.value_size));
        if (queries) {
            SKIFF_ASSIGN(guides, read_heads(queries, "queries", tokens, sizes.heads, sizes.key_size));
        }
        if (tokens > attention->max_tokens() - attention->length())
            return fail("the cache holds {} of its {} tokens, and has no room for {} more", attention->length(),
                        attention->max_tokens(), tokens);
        return outcome_of(attention->append(new_keys, new_values, guides), SKIFF_ERROR_COMPUTE);
    });
}

skiff_status skiff_kv_cache_attend(skiff_kv_cache* cache, const skiff_tensor* queries, skiff_tensor** result) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(result, "result"));
        SKIFF_ASSIGN(PagedAttention* const attention, attention_of(cache));
        const AttentionSettings& sizes = attention->settings();
        SKIFF_ASSIGN(const auto given, read_heads(queries, "queries", {}, sizes.heads, sizes.key_size));
        const int64_t tokens = queries->info.shape[0];
        if (tokens > attention->length())
            return fail("there are queries of {} tokens, but the cache holds {}: append their keys first", tokens,
                        attention->length());
        auto heads = std::make_unique<skiff_tensor>(std::vector{tokens, sizes.heads, sizes.value_size});
        SKIFF_TRY(outcome_of(attention->attend(given, heads->floats()), SKIFF_ERROR_COMPUTE));
        if (!check_finite(heads->floats()))
            return {fail("the result is not finite: some values are too large for the cache's type"),
                    SKIFF_ERROR_COMPUTE};
        *result = heads.release();
        return {};
    });
}
