#include "capi/paged_attention.h"

#include <cmath>
#include <numeric>

#include "base/numeric.h"
#include "device/compile.h"
#include "formats/cache_rounding.h"

namespace skiff::capi {
namespace {

// For SharedDevice::scratch(). Operands take the numbers from the last on.
enum ScratchRole { step_role, workspace_role, result_role, operand_role };

// The part of a tensor of `all` tokens that belongs to some of them.
template <class T>
std::span<T> rows_of(std::span<T> tensor, int64_t all, int64_t first, int64_t count) {
    const size_t row = tensor.size() / all;
    return tensor.subspan(first * row, count * row);
}

}  // namespace

PagedAttention::PagedAttention(std::shared_ptr<SharedDevice> shared, AttentionSettings settings, int64_t max_tokens)
    : shared_(std::move(shared)),
      settings_(std::move(settings)),
      max_tokens_(max_tokens),
      pages_(ceil_div(max_tokens, page_tokens)) {
    std::iota(pages_.begin(), pages_.end(), 0);
}

PagedAttention::~PagedAttention() {
    const auto lock = shared_->lock();
    plans_.clear();
    planes_ = {};
}

Result<std::unique_ptr<PagedAttention>> PagedAttention::create(std::shared_ptr<SharedDevice> shared,
                                                               const AttentionSettings& settings, CacheFormats formats,
                                                               int64_t max_tokens) {
    std::unique_ptr<PagedAttention> attention(new PagedAttention(std::move(shared), settings, max_tokens));
    SKIFF_TRY(attention->reserve_planes(formats));
    return attention;
}

Status PagedAttention::reserve_planes(CacheFormats formats) {
    const auto lock = shared_->lock();
    Device& device = shared_->device();
    limits_ = {.tokens = std::min(device.preferred_micro_batch(), max_tokens_), .sequence_pages = std::ssize(pages_)};

    const auto plane_type = [&](Format format, int64_t size) -> TensorType {
        const int64_t width = round_up(size, info(format).block_elements);
        return {format, {std::ssize(pages_), settings_.key_value_heads, page_tokens, width}};
    };
    plane_types_ = {plane_type(formats.keys, settings_.key_size), plane_type(formats.values, settings_.value_size)};
    const Graph plain = trace(Work::attend);
    SKIFF_TRY(plain.status());
    const bool stays_plain = needs_plain_caches(device, plain);
    for (const Input plane : {key_plane, value_plane}) {
        TensorType& type = plane_types_[plane];
        if (!stays_plain) type.layout = device.layout_for(type, plane == key_plane ? Use::keys : Use::values);
        SKIFF_ASSIGN(planes_[plane], device.reserve(device.bytes_for(type, {})));
    }
    return {};
}

Graph PagedAttention::trace(Work work) const {
    Graph graph;
    const Value keys = graph.input("keys", plane_types_[key_plane]);
    const Value values = graph.input("values", plane_types_[value_plane]);
    const Value slot_list = graph.input("slots", {Format::i32, {Symbol::tokens}});
    const Value spans = graph.input("sequences", {Format::i32, {Symbol::sequences, int64_t{4}}});
    const Value table = graph.input("page_table", {Format::i32, {Symbol::page_entries}});
    const auto operand = [&](const char* name, int64_t heads, int64_t size, const Value& plane) {
        return rotate(graph, graph.input(name, {Format::f32, {Symbol::tokens, heads, size}}), plane.type.format);
    };
    const auto queries = [&] { return operand("queries", settings_.heads, settings_.key_size, keys); };

    if (work == Work::attend) {
        const op::Attention attention = {
            .scale = settings_.scale.value_or(1 / std::sqrt(static_cast<float>(settings_.key_size))),
            .window = settings_.window,
            .soft_cap = settings_.soft_cap};
        const Value result = graph.apply(attention, {queries(), keys, values, spans, table});
        const std::optional<op::Hadamard> back = reading_of(values.type, settings_.value_size).back;
        graph.add_output(back ? graph.apply(*back, {result}) : result);
    } else {
        const Value new_keys = operand("new_keys", settings_.key_value_heads, settings_.key_size, keys);
        const Value new_values = operand("new_values", settings_.key_value_heads, settings_.value_size, values);
        graph.apply(op::CacheWrite{}, {keys, new_keys, slot_list, work == Work::guided_append ? queries() : Value{}});
        graph.apply(op::CacheWrite{}, {values, new_values, slot_list});
    }
    return graph;
}

Result<PagedAttention::BoundPlan*> PagedAttention::plan_for(Work work, int64_t tokens) {
    const Bounds bounds = bucket_bounds({.tokens = tokens, .sequences = 1, .sequence_tokens = tokens}, limits_);
    if (const auto known = plans_.find({work, bounds}); known != plans_.end()) return &known->second;

    Device& device = shared_->device();
    const Graph graph = trace(work);
    BoundPlan bound = {.layout = StepLayout(bounds, {Paging()})};
    SKIFF_ASSIGN(bound.plan, compile(device, graph, bounds));
    Bindings& bindings = bound.bindings;
    SKIFF_ASSIGN(bindings.counts, shared_->scratch(step_role, bound.layout.bytes()));
    SKIFF_ASSIGN(bindings.workspace, shared_->scratch(workspace_role, bound.plan->schedule().workspace_bytes));
    bindings.inputs = {{planes_[key_plane].get()}, {planes_[value_plane].get()}};
    for (const StepInput input : {StepInput::slots, StepInput::sequences, StepInput::page_table})
        bindings.inputs.push_back(bindings.counts + bound.layout.offset({input}));
    for (int i = first_operand; i < std::ssize(graph.inputs()); i++) {
        const int64_t bytes = device.bytes_for(graph.inputs()[i].value.type, bounds);
        SKIFF_ASSIGN(bindings.inputs.emplace_back(), shared_->scratch(operand_role + i - first_operand, bytes));
    }
    for (const Value& output : graph.outputs()) {
        const int64_t bytes = device.bytes_for(output.type, bounds);
        SKIFF_ASSIGN(bindings.outputs.emplace_back(), shared_->scratch(result_role, bytes));
    }
    return &plans_.emplace(std::pair(work, bounds), std::move(bound)).first->second;
}

Status PagedAttention::run(Work work, int64_t position, int64_t tokens,
                           std::span<const std::span<const float>> operands, std::span<float> result) {
    Stream& stream = shared_->stream();
    const std::vector<int32_t> unused_ids(std::min(tokens, limits_.tokens));
    const std::span<const int32_t> table = pages_;
    std::vector<std::byte> step_data;
    std::vector<std::span<const std::byte>> used;
    for (int64_t done = 0; done < tokens; done += limits_.tokens) {
        const int64_t count = std::min(limits_.tokens, tokens - done);
        SKIFF_ASSIGN(BoundPlan* const bound, plan_for(work, count));
        const Bindings& bindings = bound->bindings;
        const StepPart part = {std::span(unused_ids).first(count), position + done, {&table, 1}, 0};
        step_data.resize(bound->layout.bytes());
        bound->layout.write({&part, 1}, step_data.data(), used);

        Status status = stream.write(bindings.counts, used[0]);
        for (size_t i = 0; status && i < operands.size(); i++)
            status = stream.write(bindings.inputs[first_operand + i],
                                  std::as_bytes(rows_of(operands[i], tokens, done, count)));
        if (status) status = stream.launch(*bound->plan, bindings);
        if (status && !result.empty())
            status = stream.read(std::as_writable_bytes(rows_of(result, tokens, done, count)), bindings.outputs[0]);
        // After a failure too, since the stream may still use the host's memory.
        const Status finished = stream.finish();
        SKIFF_TRY(status);
        SKIFF_TRY(finished);
    }
    return {};
}

Status PagedAttention::append(std::span<const float> keys, std::span<const float> values,
                              std::span<const float> queries) {
    const int64_t tokens = std::ssize(keys) / (settings_.key_value_heads * settings_.key_size);
    const auto lock = shared_->lock();
    for (const Input plane : {key_plane, value_plane}) {
        const int64_t page_bytes = shared_->device().bytes_for(plane_types_[plane], {}) / std::ssize(pages_);
        SKIFF_TRY(planes_[plane]->commit(ceil_div(length_ + tokens, page_tokens) * page_bytes));
    }
    const bool guided = !queries.empty() && takes_guides(plane_types_[key_plane].format);
    const std::array operands = {keys, values, queries};
    SKIFF_TRY(run(guided ? Work::guided_append : Work::append, length_, tokens,
                  std::span(operands).first(guided ? 3 : 2), {}));
    length_ += tokens;
    return {};
}

Status PagedAttention::attend(std::span<const float> queries, std::span<float> result) {
    const int64_t tokens = std::ssize(queries) / (settings_.heads * settings_.key_size);
    const auto lock = shared_->lock();
    return run(Work::attend, length_ - tokens, tokens, {&queries, 1}, result);
}

}  // namespace skiff::capi
