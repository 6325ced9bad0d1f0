#include "engine/context.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "base/strings.h"
#include "device/registry.h"
#include "engine/adapters.h"
#include "engine/trace.h"

namespace skiff {
namespace {

Result<ModelInfo> describe(const ModelFile& file, const TracedModel& traced) {
    const int64_t output_size = traced.model.graph.outputs()[0].type.width();
    ModelInfo model = {.vocabulary_size = traced.vocabulary_size.value_or(output_size),
                       .output_size = output_size,
                       .trained_context_tokens = traced.trained_context,
                       .encoder = traced.encoder,
                       .causal = traced.causal};
    if (!traced.long_context_inputs.empty()) model.long_rope_above = traced.long_context_inputs[0].threshold;
    SKIFF_ASSIGN(model.family, file.metadata().get_string("general.architecture"));
    for (const StoredTensor& tensor : file.tensors()) {
        model.parameters += tensor.elements();
        model.stored_bytes += tensor.byte_size();
    }
    return model;
}

Result<TracedModel> trace_as_asked(const ModelFile& file, const ContextOptions& options) {
    return trace_file(file, {options.key_format, options.value_format}, options.task, options.attached_file.get());
}

// The sign bit is set if the exponent is all ones. Integers and no branch, so that loops over it vectorize.
uint32_t non_finite_bit(float value) { return (std::bit_cast<uint32_t>(value) & 0x7f800000) + 0x00800000; }

}  // namespace

Status check_finite(std::span<const float> logits) {
    constexpr size_t lanes = 64;
    uint32_t bits = 0;
    size_t i = 0;
    for (; i + lanes <= logits.size(); i += lanes)
        for (size_t lane = 0; lane < lanes; lane++) bits |= non_finite_bit(logits[i + lane]);
    for (; i < logits.size(); i++) bits |= non_finite_bit(logits[i]);
    if (bits >> 31 == 0) return {};
    return fail("the model gave non-finite logits: its weights are damaged or its values overflow");
}

Context::Context(const ModelFile& file, ModelInfo model, const Sizing& sizing, std::unique_ptr<Runtime> runtime)
    : file_(std::make_shared<ModelFile>(file)),
      model_(std::move(model)),
      options_(sizing.options),
      memory_limits_context_(sizing.memory_limits_context),
      runtime_(std::move(runtime)),
      cache_(sizing.cache),
      tables_(runtime_->limits().sequences * cache_.shape().groups.size()) {}

Result<std::unique_ptr<Context>> Context::load(const ModelFile& file, const ContextOptions& options) {
    SKIFF_TRY(check_options(options));
    SKIFF_ASSIGN(TracedModel traced, trace_as_asked(file, options));
    return load(file, options, std::move(traced));
}

Result<std::unique_ptr<Context>> Context::load(const ModelFile& file, const ContextOptions& options,
                                               TracedModel traced) {
    SKIFF_TRY(apply_adapters(traced, file, options.adapters));
    SKIFF_ASSIGN(ModelInfo model, describe(file, traced));
    SKIFF_ASSIGN(Deployment deployment, plan_deployment(traced, options));
    const Sizing& sizing = deployment.sizing;
    std::vector<int64_t> workspace_bytes;
    std::string descriptions;
    for (const auto& device : deployment.devices) {
        const MemoryUse& use = sizing.memory[workspace_bytes.size()];
        if (use.weight_budget) dynamic_cast<MappedWeights&>(*device).set_weight_budget(*use.weight_budget);
        workspace_bytes.push_back(use.working.workspace_bytes);
        descriptions += (descriptions.empty() ? "" : " and ") + device->description();
    }
    traced.fit_to_context(sizing.options.context_tokens);
    log_message(LogLevel::info, "{} on {}: {} of weights, a context of {} tokens", model.family, descriptions,
                format_bytes(model.stored_bytes), sizing.options.context_tokens);
    SKIFF_ASSIGN(ModelGraph graph, prepare_for(deployment.rewrite, std::move(traced.model)));
    SKIFF_ASSIGN(std::unique_ptr<Runtime> runtime,
                 Runtime::load(std::move(deployment.devices), std::move(graph), std::move(deployment.placement),
                               sizing.limits, workspace_bytes));
    std::unique_ptr<Context> context(new Context(file, std::move(model), sizing, std::move(runtime)));
    context->rewrite_ = std::move(deployment.rewrite);
    return context;
}

Device& Context::device() {
    for (const auto& device : devices())
        if (device->backend() != cpu_backend_name) return *device;
    return *devices()[0];
}

Status Context::recover() {
    if (check_intact()) return {};
    cache_ = Cache(cache_.shape());
    SKIFF_TRY(runtime_->recover([this]() -> Result<ModelGraph> {
        SKIFF_ASSIGN(TracedModel traced, trace_as_asked(*file_, options_));
        SKIFF_TRY(apply_adapters(traced, *file_, options_.adapters));
        traced.fit_to_context(options_.context_tokens);
        return prepare_for(rewrite_, std::move(traced.model));
    }));
    log_message(LogLevel::notice, "the model's devices are in use again, with an empty cache");
    return {};
}

std::string Context::describe_limit() const {
    return fmt::format("the context of {}{}", options_.context_tokens,
                       memory_limits_context_ ? ", which is all that free memory holds" : "");
}

Status Context::truncate(SequenceId sequence, int64_t length) {
    if (length < 0 || length > cache_.length(sequence))
        return fail("a sequence of {} tokens cannot be cut to {}", cache_.length(sequence), length);
    if (const int64_t restorable = cache_.restorable_length(sequence, length); restorable != length)
        return fail("this model's state after {} tokens is no longer kept: the latest before it is after {}", length,
                    restorable);
    cache_.truncate(sequence, length);
    return {};
}

Status Context::check_tokens(std::span<const Token> tokens, int64_t position) const {
    if (const int64_t length = position + std::ssize(tokens); length > options_.context_tokens)
        return fail("{} tokens do not fit in {}", length, describe_limit());
    for (const Token token : tokens)
        if (token < 0 || token >= model_.vocabulary_size)
            return fail("token id {} is outside the model's vocabulary of {}", token, model_.vocabulary_size);
    return {};
}

Status Context::check_chunks(std::span<const Chunk> chunks) {
    seen_.clear();
    for (const Chunk& chunk : chunks) {
        if (!cache_.contains(chunk.sequence)) return fail("there is no sequence {}", static_cast<int>(chunk.sequence));
        if (chunk.tokens.empty()) return fail("there are no tokens to evaluate");
        if (chunk.outputs < 0 || chunk.outputs > std::ssize(chunk.tokens))
            return fail("{} tokens cannot give {} rows of logits", chunk.tokens.size(), chunk.outputs);
        if (chunk.drafts < 0 || chunk.drafts > options_.draft_tokens)
            return fail("{} tokens are drafts, but the context allows {}", chunk.drafts, options_.draft_tokens);
        SKIFF_TRY(check_tokens(chunk.tokens, cache_.length(chunk.sequence)));
        if (!model_.causal && cache_.length(chunk.sequence) > 0)
            return fail("a sequence cannot be continued, since this model's attention is not causal");
        seen_.push_back(chunk.sequence);
    }
    std::ranges::sort(seen_);
    if (const auto twice = std::ranges::adjacent_find(seen_); twice != seen_.end())
        return fail("sequence {} appears twice in one batch", static_cast<int>(*twice));
    return {};
}

std::span<const Growth> Context::growth_of(std::span<const Chunk> chunks) {
    growth_.clear();
    for (const Chunk& chunk : chunks) growth_.push_back({chunk.sequence, std::ssize(chunk.tokens), chunk.drafts});
    return growth_;
}

bool Context::has_room(std::span<const Chunk> chunks) { return cache_.extent_after(growth_of(chunks)) != nullptr; }

// After an error too, each sequence must be committed.
Status Context::reserve(std::span<const Growth> growth) {
    const CacheExtent* extent = cache_.extent_after(growth);
    if (!extent) return fail("the cache of {} tokens has no room for this batch", options_.cache_tokens);
    // Memory comes first: it is what may fail, and a reservation that has moved a page cannot be undone.
    SKIFF_TRY(runtime_->commit(extent->pages, extent->slots));
    const std::vector<GroupCopy> copies = *cache_.reserve(growth);
    for (const auto& [group, pages] : copies) SKIFF_TRY(runtime_->copy_page(group, pages.from, pages.to));
    return {};
}

Status Context::append(std::span<const Chunk> chunks, const std::function<Status()>& run_step) {
    SKIFF_TRY(check_chunks(chunks));
    Status status = reserve(growth_of(chunks));
    if (status) status = run_steps(chunks, run_step);
    for (const Chunk& chunk : chunks) cache_.commit(chunk.sequence, status ? chunk.tokens : std::span<const Token>());
    return status;
}

void Context::add_part(const Chunk& chunk, int64_t done, int64_t count, int64_t outputs) {
    const size_t groups = cache_.shape().groups.size();
    const auto tables = std::span(tables_).subspan(parts_.size() * groups, groups);
    for (size_t group = 0; group < groups; group++)
        tables[group] = cache_.pages(chunk.sequence, static_cast<int>(group));
    StepPart& part = parts_.emplace_back();
    part = {chunk.tokens.subspan(done, count), cache_.length(chunk.sequence) + done, tables, outputs};
    part.second_text = chunk.second_text;
    part.leading_outputs = chunk.leading_outputs;

    const std::span<const SlotId> slots = cache_.reserved_slots(chunk.sequence);
    if (slots.empty()) return;
    // Counted from the first token that has a slot of its own.
    const int64_t begin = done - (std::ssize(chunk.tokens) - std::ssize(slots)), end = begin + count;
    part.state_read = done == 0 ? cache_.slot(chunk.sequence) : begin > 0 ? slots[begin - 1] : carries_[0];
    part.state_writes =
        end > 0 ? slots.first(end).subspan(std::max<int64_t>(begin, 0)) : std::span<const SlotId>(&carries_[1], 1);
}

// Cuts the chunks into steps as large as the limits allow, and calls `run_step` with each in parts_.
Status Context::run_steps(std::span<const Chunk> chunks, const std::function<Status()>& run_step) {
    const StepLimits& limits = runtime_->limits();
    size_t index = 0;
    int64_t done = 0;  // of that chunk
    while (index < chunks.size()) {
        parts_.clear();
        first_chunk_ = index;
        int64_t token_room = limits.tokens, output_room = limits.outputs;
        while (index < chunks.size() && std::ssize(parts_) < limits.sequences) {
            const Chunk& chunk = chunks[index];
            const int64_t left = std::ssize(chunk.tokens) - done;
            const int64_t silent = std::max<int64_t>(0, left - chunk.outputs);
            int64_t count = std::min({left, token_room, silent + output_room});
            // Only a short part may write more than its last state.
            const int64_t states = std::ssize(cache_.reserved_slots(chunk.sequence));
            if (count > max_decode_tokens && states > 1) count = std::min(count, left - states + 1);
            if (count == 0 || (count < left && !model_.causal)) break;
            const int64_t outputs = std::max<int64_t>(0, count - silent);
            add_part(chunk, done, count, outputs);
            token_room -= count;
            output_room -= outputs;
            done += count;
            if (count < left) break;
            index++;
            done = 0;
        }
        SKIFF_TRY(run_step());
        std::swap(carries_[0], carries_[1]);
    }
    return {};
}

Status Context::evaluate(std::span<const Chunk> chunks, const LogitsSink& sink) {
    return append(chunks, [this, &sink]() -> Status {
        SKIFF_TRY(runtime_->launch(parts_, Pass::logits));
        SKIFF_ASSIGN(std::span<float> logits, runtime_->read_logits(0, size_of(parts_).outputs));
        for (size_t part = 0; sink && part < parts_.size(); part++) {
            for (int64_t row = 0; row < parts_[part].outputs; row++) {
                SKIFF_TRY(sink(first_chunk_ + part, logits.first(model_.output_size)));
                logits = logits.subspan(model_.output_size);
            }
        }
        return {};
    });
}

Status Context::send_predictions(const PredictionSink& sink) {
    const int64_t rows = size_of(parts_).outputs;
    SKIFF_ASSIGN(const auto lists, runtime_->read_shortlists(rows));
    int64_t row = 0;
    for (size_t part = 0; part < parts_.size(); part++) {
        for (const int64_t end = row + parts_[part].outputs; row < end; row++) {
            const int64_t entries = std::ssize(lists) / rows;
            SKIFF_TRY(sink(first_chunk_ + part, Prediction(*runtime_, row, lists.subspan(row * entries, entries))));
        }
    }
    return {};
}

Status Context::predict(std::span<const Chunk> chunks, const PredictionSink& sink) {
    return append(chunks, [this, &sink]() -> Status {
        SKIFF_TRY(runtime_->launch(parts_, Pass::shortlists));
        return send_predictions(sink);
    });
}

Status Context::warm_up() {
    const StepLimits& limits = runtime_->limits();
    // Steps share a plan up to the next power of two.
    for (int64_t above = 0; above < limits.sequences; above = std::max<int64_t>(2 * above, 1))
        SKIFF_TRY(runtime_->rehearse({above + 1, above + 1, above + 1, 1}, Pass::shortlists));
    for (int64_t above = 1; above < std::min(options_.draft_tokens + 1, limits.outputs); above *= 2)
        SKIFF_TRY(runtime_->rehearse({above + 1, 1, above + 1, above + 1}, Pass::shortlists));
    return {};
}

Status Context::with_draft_room(std::span<const Growth> room, const std::function<Status()>& use) {
    if (!cache_.extent_after(room)) return {};
    Status status = reserve(room);
    if (status) status = use();
    for (const Growth& growth : room) cache_.commit(growth.sequence, {});
    return status;
}

Status Context::predict_draft(std::span<const Chunk> chunks, int64_t offset, const PredictionSink& sink) {
    parts_.clear();
    first_chunk_ = 0;
    for (const Chunk& chunk : chunks) {
        SKIFF_TRY(check_tokens(chunk.tokens, cache_.length(chunk.sequence) + offset));
        add_part(chunk, 0, std::ssize(chunk.tokens), chunk.outputs);
        parts_.back().position += offset;
    }
    SKIFF_TRY(runtime_->launch(parts_, Pass::drafts));
    return send_predictions(sink);
}

Result<std::vector<KernelTime>> Context::profile(std::span<const Chunk> chunks) {
    std::vector<KernelTime> times;
    SKIFF_TRY(append(chunks, [&]() -> Status {
        SKIFF_ASSIGN(const std::vector<KernelTime> step, runtime_->profile(parts_));
        times.insert(times.end(), step.begin(), step.end());
        return {};
    }));
    return times;
}

}  // namespace skiff
