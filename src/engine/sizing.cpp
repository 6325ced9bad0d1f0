#include "engine/sizing.h"

#include <algorithm>

#include "base/log.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace skiff {
namespace {

constexpr int64_t max_pages = INT32_MAX / page_tokens;  // slots are i32
constexpr int64_t max_tokens = max_pages * page_tokens;
constexpr int64_t max_sequences = 1024;
constexpr int64_t max_step_tokens = 1 << 20;

// A step ends early rather than give more logits than this: 512 rows of a large vocabulary would take 300 MiB.
constexpr int64_t logits_budget_bytes = 32 << 20;

// Left free for plans, compiled kernels and the rounding of allocations.
int64_t spare_bytes(int64_t free_bytes) { return std::min<int64_t>(free_bytes / 16, 512 << 20); }

Status check_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return {};
    return fail("{} is {}, which is not from {} to {}", what, value, least, most);
}

// The sizes for a cache of at most `affordable_pages`, which must cover what the user asked for.
Sizing sizes_within(int64_t affordable_pages, const TracedModel& traced, const Device& device, ContextOptions options) {
    int64_t pages = std::min(affordable_pages, max_pages);
    if (options.cache_tokens > 0) pages = ceil_div(options.cache_tokens, page_tokens);
    if (options.context_tokens == 0) options.context_tokens = std::min(traced.trained_context, pages * page_tokens);
    const int64_t sequence_pages = ceil_div(options.context_tokens, page_tokens);
    if (options.cache_tokens == 0) pages = std::min(pages, options.sequences * sequence_pages);
    options.cache_tokens = pages * page_tokens;

    if (options.micro_batch_tokens == 0) options.micro_batch_tokens = device.preferred_micro_batch();
    options.micro_batch_tokens = std::min({options.micro_batch_tokens, options.batch_tokens, options.cache_tokens});
    const int64_t tokens = options.micro_batch_tokens, sequences = std::min(options.sequences, tokens);
    const int64_t row_bytes = device.bytes_for(traced.model.graph.outputs()[0].type, {.outputs = 1});
    const int64_t outputs = std::clamp(logits_budget_bytes / row_bytes, sequences, tokens);
    return {options, {tokens, sequences, outputs, sequence_pages, pages}};
}

}  // namespace

Status check_options(const ContextOptions& options) {
    SKIFF_TRY(check_range("the context length", options.context_tokens, 0, max_tokens));
    SKIFF_TRY(check_range("the cache size", options.cache_tokens, 0, max_tokens));
    SKIFF_TRY(check_range("the number of sequences", options.sequences, 1, max_sequences));
    SKIFF_TRY(check_range("the batch size", options.batch_tokens, 1, max_step_tokens));
    SKIFF_TRY(check_range("the micro-batch size", options.micro_batch_tokens, 0, max_step_tokens));
    if (options.cache_tokens > 0 && options.cache_tokens < options.context_tokens)
        return fail("a cache of {} tokens cannot hold a context of {}", options.cache_tokens, options.context_tokens);
    for (const Format format : {options.key_format, options.value_format})
        if (!is_cache_format(format))
            return fail("the cache cannot be stored as {}: use f16, bf16, q8_0 or q4_0", info(format).name);
    return {};
}

Result<Sizing> choose_sizes(const TracedModel& traced, const Device& device, const ContextOptions& options) {
    const bool beyond_training = options.context_tokens > traced.trained_context;
    if (beyond_training && traced.learned_positions)
        return fail("a context of {} tokens is longer than the {} positions that this model has learned",
                    options.context_tokens, traced.trained_context);

    SKIFF_ASSIGN(const Storage storage, measure_storage(traced.model, device));
    const int64_t free_bytes = device.free_memory();
    const int64_t needed_tokens = std::max({options.context_tokens, options.cache_tokens, page_tokens});
    const int64_t needed_pages = ceil_div(needed_tokens, page_tokens);
    const auto fit = [&](int64_t working_bytes) -> Result<Sizing> {
        working_bytes += spare_bytes(free_bytes);
        const int64_t pages = (free_bytes - storage.weight_bytes - working_bytes) / storage.page_bytes;
        if (pages >= needed_pages) return sizes_within(pages, traced, device, options);
        return fail(
            "not enough memory: {} has {} free, and the model needs {} for weights, {} for a cache of {} "
            "tokens and {} to work in",
            device.description(), format_bytes(free_bytes), format_bytes(storage.weight_bytes),
            format_bytes(checked_multiply(needed_pages, storage.page_bytes).value_or(INT64_MAX)), needed_tokens,
            format_bytes(working_bytes));
    };
    // Working memory depends on the sizes, so it is measured for a first, larger choice of them.
    SKIFF_ASSIGN(Sizing sizing, fit(0));
    SKIFF_ASSIGN(const WorkingMemory working, measure_working_memory(traced.model, device, sizing.limits));
    SKIFF_ASSIGN(sizing, fit(working.total_bytes));
    sizing.workspace_bytes = working.workspace_bytes;

    if (beyond_training)
        log_message(LogLevel::warning, "the context of {} tokens is longer than the {} that the model was trained on",
                    options.context_tokens, traced.trained_context);
    sizing.memory_limits_context = options.context_tokens == 0 && options.cache_tokens == 0 &&
                                   sizing.options.context_tokens < traced.trained_context;
    if (sizing.memory_limits_context)
        log_message(LogLevel::info, "memory has room for a context of {} tokens, of the model's {}",
                    sizing.options.context_tokens, traced.trained_context);
    return sizing;
}

}  // namespace skiff
