#include "layers/model_builder.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

namespace skiff {
namespace {

// Far above any real size, and low enough that the product of two cannot overflow.
constexpr int64_t max_size = int64_t{1} << 26;
constexpr int64_t max_groups = 16;

// Axes of one element say nothing, and writers differ on them.
std::string describe(std::vector<int64_t> shape) {
    std::erase(shape, 1);
    return to_string(shape.empty() ? Shape{1} : Shape(shape.begin(), shape.end()));
}

template <class T>
Result<T> element_of(const Result<std::vector<T>>& array, const std::string& key, int64_t block) {
    if (!array) return array.error();
    if (block >= std::ssize(*array)) return fail("{} has {} values, and none for block {}", key, array->size(), block);
    return (*array)[block];
}

Result<std::vector<float>> load_floats(const SourceTensor& tensor, int64_t size) {
    SKIFF_ASSIGN(const SharedBytes stored, tensor.load());
    std::vector<float> values(size);
    decode(tensor.format, stored.bytes.data(), values);
    return values;
}

WeightLoader widened(const SourceTensor& tensor) {
    return [tensor]() -> Result<SharedBytes> {
        const int64_t size = std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
        SKIFF_ASSIGN(std::vector<float> values, load_floats(tensor, size));
        return SharedBytes::adopt(std::move(values));
    };
}

WeightLoader holding(std::vector<float> values) {
    return [bytes = SharedBytes::adopt(std::move(values))]() -> Result<SharedBytes> { return bytes; };
}

// Its copies share one call of `load`, which may have to rearrange the whole tensor.
WeightLoader load_once(WeightLoader load) {
    return [load = std::move(load), kept = std::make_shared<std::optional<SharedBytes>>()]() -> Result<SharedBytes> {
        if (!*kept) {
            SKIFF_ASSIGN(*kept, load());
        }
        return **kept;
    };
}

bool only_looks_back(const ModelGraph& model) {
    const auto is_state = [](const InputSource& source) { return std::holds_alternative<SlotSource>(source); };
    const auto is_sparse = [](const Node& node) { return node.as<op::SparseAttention>() != nullptr; };
    return model.groups.size() > 1 || std::ranges::any_of(model.sources, is_state) ||
           std::ranges::any_of(model.graph.nodes(), is_sparse);
}

}  // namespace

void TracedModel::fit_to_context(int64_t tokens) {
    for (const LongContextInput& input : long_context_inputs)
        if (tokens > input.threshold) model.sources[input.index] = input.load;
}

ModelBuilder::ModelBuilder(const ModelSource& source, std::string family, CacheFormats formats, Task task)
    : source_(source), family_(std::move(family)), formats_(formats), task_(task) {
    traced_.trained_context = integer("context_length", {}, 1, INT32_MAX);
    settle_causal();
}

ModelBuilder::ModelBuilder(const ModelSource& source, std::string family, CacheFormats formats, TracedModel target)
    : source_(source),
      family_(std::move(family)),
      input_prefix_("draft."),
      formats_(formats),
      traced_(std::move(target)) {
    traced_.tensors.clear();
    traced_.ignored_prefixes.clear();
}

void ModelBuilder::settle_causal() {
    traced_.causal = task_.causal.value_or(flag("attention.causal", !traced_.encoder));
    if (task_.output == Task::Output::logits && !traced_.causal)
        set_error(fail("only causal models generate text, and this {} model is not one: try 'skiff embed'", family_));
}

void ModelBuilder::set_encoder() {
    traced_.encoder = true;
    settle_causal();
    if (task_.output == Task::Output::logits) set_error(fail("{} is an encoder, and gives no logits", family_));
}

Result<TracedModel> ModelBuilder::finish() && {
    SKIFF_TRY(graph().status());
    if (!traced_.causal && only_looks_back(traced_.model))
        return fail("non-causal attention is not supported with windows, sparse attention or recurrent layers");
    return std::move(traced_);
}

std::string ModelBuilder::full_key(std::string_view key) const { return fmt::format("{}.{}", family_, key); }

int64_t ModelBuilder::integer(std::string_view key, std::optional<int64_t> fallback, int64_t least, int64_t most,
                              std::optional<int64_t> block) {
    const Result<int64_t> value = fallback && !has(key) ? *fallback
                                  : block && is_array(key)
                                      ? element_of(source_.integers(full_key(key)), full_key(key), *block)
                                      : source_.integer(full_key(key));
    if (const Status status = value ? check_range(full_key(key), *value, least, most) : value.error(); !status)
        set_error(status.error());
    return ok() ? *value : least;
}

int64_t ModelBuilder::size(std::string_view key, std::optional<int64_t> fallback) {
    return integer(key, fallback, 1, max_size);
}

int64_t ModelBuilder::count(std::string_view key, int64_t fallback) { return integer(key, fallback, 0, INT32_MAX); }

float ModelBuilder::real(std::string_view key, std::optional<float> fallback, std::optional<int64_t> block) {
    const Result<float> value = fallback && !has(key) ? *fallback
                                : block && is_array(key)
                                    ? element_of(source_.numbers(full_key(key)), full_key(key), *block)
                                    : source_.number(full_key(key));
    if (!value)
        set_error(value.error());
    else if (!std::isfinite(*value) || *value < 0)
        set_error(fail("{} is {}, which is negative or not finite", full_key(key), *value));
    return ok() ? *value : 1;
}

float ModelBuilder::number(std::string_view key, std::optional<float> fallback) { return real(key, fallback, {}); }

int64_t ModelBuilder::block_size(std::string_view key, int64_t block, std::optional<int64_t> fallback) {
    return integer(key, fallback, 1, max_size, block);
}

int64_t ModelBuilder::block_count(std::string_view key, int64_t block, std::optional<int64_t> fallback) {
    return integer(key, fallback, 0, max_size, block);
}

float ModelBuilder::block_number(std::string_view key, int64_t block, std::optional<float> fallback) {
    return real(key, fallback, block);
}

std::vector<int64_t> ModelBuilder::integers(std::string_view key) {
    Result<std::vector<int64_t>> values = source_.integers(full_key(key));
    if (!values) set_error(values.error());
    return ok() ? *std::move(values) : std::vector<int64_t>();
}

std::vector<float> ModelBuilder::numbers(std::string_view key) {
    Result<std::vector<float>> values = source_.numbers(full_key(key));
    if (!values)
        set_error(values.error());
    else if (!std::ranges::all_of(*values, [](float value) { return std::isfinite(value); }))
        set_error(fail("{} has a value that is not finite", full_key(key)));
    return ok() ? *std::move(values) : std::vector<float>();
}

std::string ModelBuilder::word(std::string_view key, std::string_view fallback) {
    if (!has(key)) return std::string(fallback);
    const Result<std::string> value = source_.word(full_key(key));
    if (!value) set_error(value.error());
    return value ? *value : std::string(fallback);
}

int64_t ModelBuilder::rows_of(const std::string& name) {
    const std::optional<SourceTensor> tensor = source_.tensor(name);
    if (!tensor)
        set_error(fail("tensor {} is missing", name));
    else if (tensor->shape.size() < 2 || tensor->shape.end()[-2] < 1)
        set_error(fail("tensor {} has shape {}, which is not a matrix", name, describe(tensor->shape)));
    return ok() ? tensor->shape.end()[-2] : 1;
}

int64_t ModelBuilder::elements_of(const std::string& name) const {
    const std::optional<SourceTensor> tensor = source_.tensor(name);
    return tensor ? std::reduce(tensor->shape.begin(), tensor->shape.end(), int64_t{1}, std::multiplies()) : 0;
}

std::optional<SourceTensor> ModelBuilder::take(const std::string& name, const std::vector<int64_t>& shape,
                                               Holds holds) {
    std::optional<SourceTensor> tensor = source_.tensor(name);
    if (!tensor)
        set_error(fail("tensor {} is missing", name));
    else if (describe(tensor->shape) != describe(shape))
        set_error(fail("tensor {} has shape {}, but the model's settings need {}", name, describe(tensor->shape),
                       describe(shape)));
    else if (holds == Holds::integers && tensor->format != Format::i32)
        set_error(fail("tensor {} has type {}, not i32", name, info(tensor->format).name));
    else if (holds == Holds::reals && !can_decode(tensor->format))
        set_error(fail("tensor {} has type {}, which Skiff cannot decode", name, info(tensor->format).name));
    if (!ok()) return std::nullopt;
    traced_.tensors.insert(name);
    return tensor;
}

Value ModelBuilder::input(std::string name, TensorType type, InputSource source) {
    if (ok() && !graph().outputs().empty()) {
        const auto same = std::ranges::find(graph().inputs(), input_prefix_ + name, &Graph::Input::name);
        if (same != graph().inputs().end() && same->value.type == type) return same->value;
    }
    return new_input(std::move(name), std::move(type), std::move(source));
}

Value ModelBuilder::new_input(std::string name, TensorType type, InputSource source) {
    Value value = graph().input(input_prefix_ + std::move(name), std::move(type));
    if (value) traced_.model.sources.push_back(std::move(source));
    return value;
}

Value ModelBuilder::note_rows(const Value& weight, const std::string& name, std::function<int64_t(int64_t)> stored_row,
                              bool transposed) {
    // Adapters are the model's, and not an attached drafter's.
    if (!ok() || !input_prefix_.empty()) return weight;
    const std::vector<Graph::Input>& inputs = graph().inputs();
    const auto is_it = [&](const Graph::Input& candidate) { return candidate.value.id == weight.id; };
    const size_t index = std::find_if(inputs.rbegin(), inputs.rend(), is_it).base() - inputs.begin() - 1;
    const auto is_known = [&](const RowOrigin& origin) { return origin.input == index && origin.tensor == name; };
    if (const std::optional<SourceTensor> tensor = source_.tensor(name);
        tensor && std::ranges::none_of(traced_.origins, is_known))
        traced_.origins.push_back({index, name, tensor->shape, std::move(stored_row), transposed});
    return weight;
}

std::vector<Value> ModelBuilder::split(const std::string& name, Format format, WeightLoader load,
                                       const std::vector<Shape>& shapes) {
    const WeightLoader whole = load_once(std::move(load));
    std::vector<Value> parts;
    int64_t offset = 0;
    for (const Shape& shape : shapes) {
        const TensorType type = {format, shape};
        const int64_t bytes = stored_bytes(format, type.elements({}));
        const WeightLoader part = [whole, offset, bytes]() -> Result<SharedBytes> {
            SKIFF_ASSIGN(const SharedBytes all, whole());
            return all.slice(offset, bytes);
        };
        parts.push_back(input(shapes.size() > 1 ? fmt::format("{}[{}]", name, parts.size()) : name, type, part));
        offset += bytes;
    }
    return parts;
}

std::vector<Value> ModelBuilder::matrices(const std::string& name, const std::vector<int64_t>& rows, int64_t columns) {
    const std::optional<SourceTensor> tensor = take(name, {std::reduce(rows.begin(), rows.end()), columns});
    // The file need not have an axis of one element, so its blocks may run down a single column.
    if (tensor && columns % info(tensor->format).block_elements != 0)
        set_error(fail("tensor {} has type {}, whose blocks do not divide rows of {}", name, info(tensor->format).name,
                       columns));
    if (!tensor || !ok()) return std::vector<Value>(rows.size());
    std::vector<Shape> shapes(rows.size());
    std::ranges::transform(rows, shapes.begin(), [&](int64_t count) { return Shape{count, columns}; });
    std::vector<Value> parts = split(name, tensor->format, tensor->load, shapes);
    for (int64_t i = 0, first = 0; i < std::ssize(parts); first += rows[i++])
        note_rows(parts[i], name, [first](int64_t row) { return first + row; });
    return parts;
}

std::vector<Value> ModelBuilder::vectors(const std::string& name, const std::vector<int64_t>& sizes) {
    const int64_t total = std::reduce(sizes.begin(), sizes.end());
    const std::optional<SourceTensor> tensor = take(name, {total});
    if (!tensor) return std::vector<Value>(sizes.size());
    std::vector<Shape> shapes(sizes.size());
    std::ranges::transform(sizes, shapes.begin(), [](int64_t size) { return Shape{Dim(size)}; });
    return split(name, Format::f32, widened(*tensor), shapes);
}

Value ModelBuilder::weight(const std::string& name, const std::vector<int64_t>& shape) {
    const std::optional<SourceTensor> tensor = take(name, shape);
    if (!tensor) return {};
    return note_rows(input(name, {tensor->format, Shape(shape.begin(), shape.end())}, tensor->load), name);
}

Value ModelBuilder::floats(const std::string& name, const std::vector<int64_t>& shape) {
    const std::optional<SourceTensor> tensor = take(name, shape);
    return tensor ? input(name, {Format::f32, Shape(shape.begin(), shape.end())}, widened(*tensor)) : Value{};
}

Value ModelBuilder::matrix(const std::string& name, int64_t rows, int64_t columns) {
    return matrices(name, {rows}, columns)[0];
}

Value ModelBuilder::vector(const std::string& name, int64_t size) { return vectors(name, {size})[0]; }

std::vector<float> ModelBuilder::read_vector(const std::string& name, int64_t size) {
    const std::optional<SourceTensor> tensor = take(name, {size});
    if (!tensor) return {};
    traced_.built_in.insert(name);
    Result<std::vector<float>> values = load_floats(*tensor, size);
    if (!values) set_error(values.error());
    return values ? *std::move(values) : std::vector<float>();
}

Value ModelBuilder::constant(std::string name, Shape shape, std::vector<float> values) {
    return new_input(std::move(name), {Format::f32, std::move(shape)}, holding(std::move(values)));
}

void ModelBuilder::set_for_long_contexts(int64_t threshold, std::vector<float> values) {
    if (ok())
        traced_.long_context_inputs.push_back(
            {traced_.model.sources.size() - 1, threshold, holding(std::move(values))});
}

int ModelBuilder::group_of(const Paging& paging) {
    std::vector<Paging>& groups = traced_.model.groups;
    const auto index = std::ranges::find(groups, paging) - groups.begin();
    if (index < std::ssize(groups)) return static_cast<int>(index);
    if (paging.window < 0 || paging.window > INT32_MAX || paging.tokens_per_entry < 1 ||
        paging.tokens_per_entry > max_size)
        set_error(
            fail("no cache has a window of {} and {} tokens in an entry", paging.window, paging.tokens_per_entry));
    else if (index == max_groups)
        set_error(fail("the model's layers have more than {} kinds of cache", max_groups));
    if (!ok()) return 0;
    groups.push_back(paging);
    return static_cast<int>(index);
}

Value ModelBuilder::step(StepInput which, const Paging& paging) {
    struct Description {
        const char* name;
        Shape shape;
    };
    const std::array<Description, step_input_count> descriptions = {{
        {"sequences", {Symbol::sequences, int64_t{sizeof(op::SequenceSpan) / sizeof(int32_t)}}},
        {"tokens", {Symbol::tokens}},
        {"positions", {Symbol::tokens}},
        {"token_types", {Symbol::tokens}},
        {"output_rows", {Symbol::outputs}},
        {"state_reads", {Symbol::sequences}},
        {"state_writes", {Symbol::tokens}},
        {"slots", {Symbol::tokens}},
        {"page_table", {Symbol::page_entries}},
    }};
    const auto index = static_cast<size_t>(which);
    const int group = which >= StepInput::slots ? group_of(paging) : 0;
    steps_.resize(traced_.model.groups.size());
    Value& value = steps_[group][index];
    if (value) return value;
    const auto& [name, shape] = descriptions[index];
    return value = input(group == 0 ? name : fmt::format("{}.{}", name, group), {Format::i32, shape},
                         StepSource{which, group});
}

Value ModelBuilder::cache(std::string name, CachePlane plane, int64_t heads, int64_t width, const Paging& paging,
                          std::optional<Format> format) {
    if (!format) format = plane == CachePlane::keys ? formats_.keys : formats_.values;
    return input(std::move(name), {*format, {1, heads, page_tokens, width}}, PageSource{plane, group_of(paging)});
}

Value ModelBuilder::state(std::string name, const std::vector<int64_t>& shape) {
    Shape with_slots = {Dim(1)};
    with_slots.insert(with_slots.end(), shape.begin(), shape.end());
    return input(std::move(name), {Format::f32, std::move(with_slots)}, SlotSource{});
}

}  // namespace skiff
