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
constexpr int64_t usual_whole_sequence = 8192;  // the workspace grows with it, so more must be asked for
constexpr int64_t least_fitted_context = 4096;
constexpr int64_t max_snapshots = 1 << 14;
constexpr int64_t snapshots_per_sequence = 8;
static_assert(max_draft_tokens < max_decode_tokens);

// A step ends early rather than give more logits than this: 512 rows of a large vocabulary would take 300 MiB.
constexpr int64_t logits_budget_bytes = 32 << 20;

// Left free for plans, compiled kernels and the rounding of allocations.
int64_t spare_bytes(int64_t free_bytes) { return std::min<int64_t>(free_bytes / 16, 512 << 20); }

int64_t step_tokens(const ContextOptions& options) {
    return std::min(options.micro_batch_tokens, options.batch_tokens);
}

// Without a causal mask, the longest sequence must fit in one step.
void size_for_whole_sequences(const TracedModel& traced, ContextOptions& options) {
    if (options.context_tokens == 0) options.context_tokens = std::min(traced.trained_context, usual_whole_sequence);
    options.batch_tokens = options.micro_batch_tokens = std::max(step_tokens(options), options.context_tokens);
}

// What goes with `pages` pages in the first group. Each sequence has room for its largest possible step.
CacheShape cache_shape(const ModelGraph& model, const ContextOptions& options, int64_t pages, int64_t snapshots) {
    CacheShape shape = {.snapshots = snapshots, .step_tokens = step_tokens(options), .margin = max_decode_tokens};
    for (const Paging& paging : model.groups) {
        GroupShape group = {paging.window, paging.tokens_per_entry, page_tokens, pages};
        // Each sequence and snapshot may have a page that is partly filled, and a sequence also a copy of it.
        if (!shape.groups.empty())
            group.pages =
                std::min(ceil_div(pages, group.tokens_per_entry) + 2 * options.sequences + snapshots, max_pages);
        if (group.window > 0) {
            const int64_t held = shape.held_pages(group), stepping = held + shape.ring_pages(group) + 1;
            group.pages = std::min(group.pages, options.sequences * stepping + snapshots * held);
        }
        shape.groups.push_back(group);
    }
    const auto is_state = [](const InputSource& source) { return std::holds_alternative<SlotSource>(source); };
    if (std::ranges::any_of(model.sources, is_state))
        shape.slots = carry_slots + options.sequences * (2 + options.draft_tokens) + snapshots;
    return shape;
}

int64_t cache_bytes(const CacheShape& shape, const Storage& storage) {
    constexpr int64_t beyond_any_memory = int64_t{1} << 56;
    int64_t bytes = 0;
    for (const Storage::Plane& plane : storage.planes) {
        const int64_t count = plane.group ? shape.groups[*plane.group].pages : shape.slots;
        const int64_t own = std::min(checked_multiply(count, plane.bytes).value_or(INT64_MAX), beyond_any_memory);
        bytes = std::min(bytes + round_up(own, storage.reserve_unit), beyond_any_memory);
    }
    return bytes;
}

// The greatest number in the range that passes a test, which the least one does.
int64_t greatest(int64_t least, int64_t most, const std::function<bool(int64_t)>& passes) {
    return least + *most_that_pass(most - least, [&](int64_t more) { return passes(least + more); });
}

// A device that has a part of the model.
struct Bearer {
    int index;
    const Device& device;
    int64_t free_bytes;
    Storage storage;
    MemoryUse use;
    int64_t cache_budget = 0;
};

// Sets what the cache may take, which is at least `needed`.
Status set_budget(Bearer& bearer, const CacheShape& needed, int64_t needed_tokens, bool may_grow) {
    const Storage& storage = bearer.storage;
    const int64_t needed_bytes = cache_bytes(needed, storage);
    const int64_t working_bytes = bearer.use.working.total_bytes + spare_bytes(bearer.free_bytes);
    bearer.cache_budget = bearer.free_bytes - storage.weight_bytes - working_bytes;
    if (bearer.cache_budget >= needed_bytes) return {};
    // What is left without any weights goes mostly to as many of them as it holds. The rest of it lets the cache
    // grow, and the system read the other weights.
    const int64_t room = bearer.free_bytes - working_bytes - needed_bytes;
    if (room > 0 && dynamic_cast<const MappedWeights*>(&bearer.device)) {
        const int64_t growth = may_grow ? room / 8 : 0, weights = (room - growth) / 4 * 3;
        bearer.cache_budget = needed_bytes + growth;
        // Matrices come before experts, because every token reads them.
        const int64_t matrices = std::min(weights, storage.traffic.weight_bytes);
        bearer.use.weight_budget = {matrices, weights - matrices};
        return {};
    }
    return fail(
        "not enough memory: {} has {} free, and the model needs {} for weights, {} for a cache of {} "
        "tokens and {} to work in",
        bearer.device.description(), format_bytes(bearer.free_bytes), format_bytes(storage.weight_bytes),
        format_bytes(needed_bytes), needed_tokens, format_bytes(working_bytes));
}

// The sizes for a cache within the bearers' budgets, which must cover `needed_pages` and the snapshots asked for.
Sizing sizes_within(std::span<const Bearer> bearers, int64_t needed_pages, const TracedModel& traced,
                    ContextOptions options) {
    const auto bytes = [&](const Bearer& bearer, int64_t pages, int64_t snapshots) {
        return cache_bytes(cache_shape(traced.model, options, pages, snapshots), bearer.storage);
    };
    const auto fits = [&](int64_t pages, int64_t snapshots) {
        return std::ranges::all_of(
            bearers, [&](const Bearer& bearer) { return bytes(bearer, pages, snapshots) <= bearer.cache_budget; });
    };
    const auto most_pages = [&](int64_t snapshots) {
        if (options.cache_tokens > 0) return needed_pages;
        const int64_t context = options.context_tokens > 0 ? options.context_tokens : traced.trained_context;
        int64_t most = std::min(options.sequences * ceil_div(context, page_tokens), max_pages);
        if (options.most_cache_tokens > 0)
            most = std::min(most, ceil_div(std::max(context, options.most_cache_tokens), page_tokens));
        return greatest(needed_pages, most, [&](int64_t pages) { return fits(pages, snapshots); });
    };
    if (options.snapshots < 0) {
        // They take at most a quarter of the room that is left, but a chat needs two.
        const int64_t pages = most_pages(0);
        options.snapshots = greatest(0, snapshots_per_sequence * options.sequences, [&](int64_t count) {
            return fits(needed_pages, count) && std::ranges::all_of(bearers, [&](const Bearer& bearer) {
                       const int64_t spare = bearer.cache_budget - bytes(bearer, needed_pages, 0);
                       return bytes(bearer, pages, count) - bytes(bearer, pages, 0) <=
                              (count > chat_snapshots ? spare / 4 : spare);
                   });
        });
    }
    const int64_t pages = most_pages(options.snapshots);
    if (options.context_tokens == 0) options.context_tokens = std::min(traced.trained_context, pages * page_tokens);
    options.cache_tokens = pages * page_tokens;
    options.micro_batch_tokens = std::min(step_tokens(options), options.cache_tokens);

    const int64_t tokens = options.micro_batch_tokens, sequences = std::min(options.sequences, tokens);
    const int64_t row_bytes = stored_bytes(Format::f32, traced.model.graph.outputs()[0].type.inner_elements());
    const int64_t outputs = !traced.causal ? tokens : std::clamp(logits_budget_bytes / row_bytes, sequences, tokens);
    Sizing sizing = {options,
                     {tokens, sequences, outputs, ceil_div(options.context_tokens, page_tokens)},
                     cache_shape(traced.model, options, pages, options.snapshots)};
    for (const GroupShape& group : sizing.cache.groups) sizing.limits.pages.push_back(group.pages);
    sizing.limits.slots = sizing.cache.slots;
    return sizing;
}

}  // namespace

Status check_options(const ContextOptions& options) {
    SKIFF_TRY(check_range("the context length", options.context_tokens, 0, max_tokens));
    SKIFF_TRY(check_range("the cache size", options.cache_tokens, 0, max_tokens));
    SKIFF_TRY(check_range("the number of sequences", options.sequences, 1, max_sequences));
    SKIFF_TRY(check_range("the number of snapshots", options.snapshots, -1, max_snapshots));
    SKIFF_TRY(check_range("the number of drafted tokens", options.draft_tokens, 0, max_draft_tokens));
    SKIFF_TRY(check_range("the batch size", options.batch_tokens, 1, max_step_tokens));
    SKIFF_TRY(check_range("the micro-batch size", options.micro_batch_tokens, 0, max_step_tokens));
    if (options.placement.hot_experts > 0 && options.deterministic)
        return fail("--hot-experts cannot go with --deterministic: a result would depend on which experts are hot");
    if (options.placement.hot_experts > 0 && options.placement.split_mode == SplitMode::tensor)
        return fail("--hot-experts cannot go with -sm tensor");
    if (options.cache_tokens > 0 && options.cache_tokens < options.context_tokens)
        return fail("a cache of {} tokens cannot hold a context of {}", options.cache_tokens, options.context_tokens);
    for (const Format format : {options.key_format, options.value_format})
        if (!is_cache_format(format))
            return fail("the cache cannot be stored as {}: use {}", info(format).name, cache_format_names);
    return {};
}

DeviceOptions device_options(const ContextOptions& options) {
    return {options.threads, options.reference_attention, options.reference_kernels, options.deterministic};
}

Result<Sizing> choose_sizes(const TracedModel& traced, const PlacedModel& placed, std::span<const int64_t> free_bytes,
                            const ContextOptions& options, std::optional<int> only_device) {
    if (options.context_tokens > traced.trained_context && traced.learned_positions)
        return fail("a context of {} tokens is longer than the {} positions that this model has learned",
                    options.context_tokens, traced.trained_context);

    std::vector<Bearer> bearers;
    int64_t preferred_step = max_step_tokens;
    for (int index = 0; index < std::ssize(placed.devices); index++) {
        if (!placed.placement.uses(index)) continue;
        // Streamed experts travel once for a step, however long, and the CPU has no part in it.
        if (placed.devices[index]->backend() != cpu_backend_name || !placed.placement.least_streamed_tokens())
            preferred_step = std::min(preferred_step, placed.devices[index]->preferred_micro_batch());
        if (only_device.value_or(index) != index) continue;
        SKIFF_ASSIGN(Storage storage, measure_storage(placed, index));
        bearers.push_back({index, *placed.devices[index], free_bytes[index], std::move(storage)});
    }
    ContextOptions chosen = options;
    if (chosen.micro_batch_tokens == 0) chosen.micro_batch_tokens = preferred_step;
    if (!traced.causal) {
        size_for_whole_sequences(traced, chosen);
        SKIFF_TRY(check_options(chosen));
    }
    const int64_t needed_tokens = std::max({chosen.context_tokens, options.cache_tokens, page_tokens});
    const int64_t needed_pages = ceil_div(needed_tokens, page_tokens);
    const CacheShape needed = cache_shape(traced.model, chosen, needed_pages, std::max<int64_t>(options.snapshots, 0));
    const auto fit = [&]() -> Sizing {
        for (Bearer& bearer : bearers)
            if (const Status room = set_budget(bearer, needed, needed_tokens, chosen.context_tokens == 0); !room)
                return {.shortage = room.error()};
        return sizes_within(bearers, needed_pages, traced, chosen);
    };
    // Working memory depends on the sizes, so it is measured for a first, larger choice of them.
    Sizing sizing = fit();
    if (sizing.shortage) return sizing;
    SKIFF_ASSIGN(const std::vector<Itinerary> itineraries, make_itineraries(placed, sizing.limits));
    for (Bearer& bearer : bearers) {
        SKIFF_ASSIGN(bearer.use.working, measure_working_memory(placed, bearer.index, itineraries, sizing.limits));
    }
    sizing = fit();
    if (sizing.shortage) return sizing;

    sizing.memory.resize(placed.devices.size());
    for (const Bearer& bearer : bearers) {
        const int64_t cache = cache_bytes(sizing.cache, bearer.storage);
        sizing.memory[bearer.index] = {bearer.storage.weight_bytes, cache, bearer.use.working,
                                       bearer.cache_budget - cache, bearer.use.weight_budget};
    }
    sizing.memory_limits_context = chosen.context_tokens == 0 && options.cache_tokens == 0 &&
                                   sizing.options.context_tokens < traced.trained_context;
    return sizing;
}

bool is_satisfying(const Sizing& sizing) {
    if (sizing.shortage) return false;
    return !sizing.memory_limits_context || sizing.options.context_tokens >= least_fitted_context;
}

bool is_roomy(const Sizing& sizing, const ContextOptions& options) {
    return is_satisfying(sizing) && (options.snapshots >= 0 || sizing.options.snapshots >= chat_snapshots);
}

Result<int64_t> most_that_pass(int64_t most, const std::function<Result<bool>(int64_t)>& passes) {
    int64_t least = 0;
    while (least < most) {
        const int64_t middle = most - (most - least) / 2;
        SKIFF_ASSIGN(const bool passed, passes(middle));
        if (passed)
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}

void report_compromises(const TracedModel& traced, const ContextOptions& options, const Sizing& sizing) {
    for (const MemoryUse& use : sizing.memory)
        if (const auto& budget = use.weight_budget)
            log_message(
                LogLevel::warning,
                "memory has room for {} of the model's {} of weights; the rest is read from its file as it runs, "
                "which is slower",
                format_bytes(budget->matrices + budget->experts), format_bytes(use.weight_bytes));
    if (options.context_tokens > traced.trained_context)
        log_message(LogLevel::warning, "the context of {} tokens is longer than the {} that the model was trained on",
                    options.context_tokens, traced.trained_context);
    if (sizing.memory_limits_context)
        log_message(LogLevel::info, "memory has room for a context of {} tokens, of the model's {}",
                    sizing.options.context_tokens, traced.trained_context);
}

}  // namespace skiff
