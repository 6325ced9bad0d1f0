#include "tensor/evaluator.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/numeric.h"
#include "device/compile.h"
#include "graph/replay.h"

namespace skiff::tensor {
namespace {

using Origins = std::span<const Tensor::Origin* const>;

constexpr size_t max_programs = 64;

// All that a plan depends on.
std::string signature_of(Origins origins, std::span<const Tensor> results) {
    std::unordered_map<const Tensor::Origin*, size_t> numbers;
    std::string text;
    const auto list = [&](std::span<const Tensor> tensors) {
        for (const Tensor& tensor : tensors)
            text += tensor ? fmt::format(" {}.{}", numbers[&tensor.origin()], tensor.output()) : " -";
        text += '\n';
    };
    for (const Tensor::Origin* origin : origins) {
        numbers.emplace(origin, numbers.size());
        text +=
            !origin->contents ? origin->key : to_string(origin->types[0]) + (origin->contents->is_weight() ? "w" : "");
        list(origin->inputs);
    }
    list(results);
    return text;
}

// The inputs are the origins that have contents. After the results comes one output for all checks, if there are any.
Status trace_all(Tracer& tracer, Origins origins, std::span<const Tensor> results) {
    Graph& graph = tracer.graph;
    std::unordered_map<const Tensor::Origin*, std::vector<Array>> traced;
    const auto array_of = [&](const Tensor& tensor) {
        return tensor ? traced[&tensor.origin()][tensor.output()] : Array();
    };
    for (const Tensor::Origin* origin : origins) {
        if (origin->contents) {
            traced[origin] = {
                Array(graph, graph.input("a tensor", origin->types[0].in_graph()), origin->types[0].sizes)};
            continue;
        }
        std::vector<Array> inputs(origin->inputs.size());
        std::ranges::transform(origin->inputs, inputs.begin(), array_of);
        const int first_new = graph.value_count();
        Result<std::vector<Array>> outputs = origin->trace(tracer, inputs);
        SKIFF_TRY(graph.status());
        SKIFF_TRY(outputs);
        // Each tensor needs a value of its own, or it would share another's gradient.
        for (Array& output : *outputs)
            if (const Value& value = output.value(); value.id < first_new)
                output = Array(graph, graph.view(value, value.type.shape), output.sizes());
        traced[origin] = *std::move(outputs);
    }

    std::vector<Value> outputs;
    for (const Tensor& result : results) outputs.push_back(array_of(result).value());
    std::vector<Array> verdicts;
    verdicts.reserve(tracer.checks.size());
    for (const Tracer::Check& check : tracer.checks) verdicts.push_back(check.has_failed);
    if (!verdicts.empty()) outputs.push_back(concat(verdicts, 0).value());
    SKIFF_TRY(graph.status());

    const std::vector<int> roots = memory_roots(graph);
    std::set<int> taken;
    for (const Graph::Input& input : graph.inputs()) taken.insert(input.value.id);
    for (const Value& output : outputs)
        graph.add_output(taken.insert(roots[output.id]).second
                             ? output
                             : graph.apply(op::Clone{output.type.format, output.type.shape}, {output}));
    return graph.status();
}

std::optional<Use> use_in(const Node& node, int slot) {
    if (node.as<op::MatMul>() && slot == op::MatMul::weight) return Use::matrix;
    if (node.as<op::ExpertMatMul>() && slot == op::ExpertMatMul::weight) return Use::experts;
    if (node.as<op::Gather>() && slot == op::Gather::table) return Use::table;
    if (node.as<op::Convolution>() && slot == op::Convolution::weight) return Use::filters;
    return std::nullopt;
}

// A weight gets the device's layout if nothing needs it plain.
Graph with_layouts(const Graph& plain, Origins origins, const Device& device) {
    std::vector<std::set<std::optional<Use>>> uses(plain.value_count());
    for (const Node& node : plain.nodes())
        for (int slot = 0; slot < std::ssize(node.inputs); slot++)
            if (node.inputs[slot]) uses[node.inputs[slot].id].insert(use_in(node, slot));
    Graph graph;
    std::vector<Value> values(plain.value_count());
    for (const Tensor::Origin* origin : origins) {
        if (!origin->contents) continue;
        const auto& [name, value] = plain.inputs()[graph.inputs().size()];
        TensorType type = value.type;
        // No use sorts first, and a matrix before a table.
        if (const auto& own = uses[value.id]; origin->contents->is_weight() && !own.empty() && *own.begin()) {
            type.layout = own.contains(Use::filters) ? filters_layout_in(device, plain, value, {})
                                                     : device.layout_for(type, **own.begin());
        }
        values[value.id] = graph.input(name, type);
    }
    for (const Node& node : plain.nodes()) replay(node, graph, values);
    for (const Value& output : plain.outputs()) graph.add_output(values[output.id]);
    return graph;
}

// Kernels are built before memory is taken, and none can be for a tensor of terabytes. Ordinary sizes are left to the
// allocation, since some devices only guess at their free memory.
Status check_memory(const Graph& graph, const Device& device) {
    for (const Node& node : graph.nodes()) {
        for (const Value& output : node.outputs) {
            const int64_t elements = output.type.elements({});
            if (elements > INT32_MAX && !node.as<op::View>() &&
                stored_bytes(output.type.format, elements) > device.free_memory())
                return fail("a tensor of {} elements does not fit in the memory of {}", elements, device.description());
        }
    }
    return {};
}

}  // namespace

struct Evaluator::Program {
    std::string signature;
    std::shared_ptr<Plan> plan;
    std::vector<Layout> layouts;        // by input
    std::vector<std::string> messages;  // by check
};

Result<std::unique_ptr<Evaluator>> Evaluator::open(std::string_view device, const DeviceOptions& options) {
    std::unique_ptr<Evaluator> evaluator(new Evaluator);
    OpenDevice& own = *(evaluator->open_ = std::make_shared<OpenDevice>());
    own.process = getpid();
    SKIFF_ASSIGN(own.device, open_device(device, options));
    SKIFF_ASSIGN(own.stream, own.device->create_stream());
    SKIFF_ASSIGN(evaluator->counts_, own.adopt(own.device->allocate(tensor_alignment)));
    SKIFF_TRY(own.stream->fill({evaluator->counts_.get()}, {}, tensor_alignment));
    SKIFF_TRY(own.stream->finish());
    return evaluator;
}

Evaluator::~Evaluator() = default;

Result<std::shared_ptr<Evaluator::Program>> Evaluator::program_for(Origins origins, std::span<const Tensor> results) {
    std::string signature = signature_of(origins, results);
    const std::lock_guard lock(open_->mutex);
    const auto known =
        std::ranges::find_if(programs_, [&](const auto& program) { return program->signature == signature; });
    if (known != programs_.end()) {
        programs_.splice(programs_.begin(), programs_, known);
        return programs_.front();
    }
    Tracer tracer;
    SKIFF_TRY(trace_all(tracer, origins, results));
    const Graph graph = with_layouts(tracer.graph, origins, *open_->device);
    SKIFF_TRY(check_memory(graph, *open_->device));
    SKIFF_ASSIGN(std::unique_ptr<Plan> plan, compile(*open_->device, graph, {}));

    const auto program = std::make_shared<Program>();
    program->signature = std::move(signature);
    program->plan = {plan.release(), [open = open_](Plan* unused) {
                         const std::lock_guard freeing(open->mutex);
                         delete unused;
                     }};
    for (const Graph::Input& input : graph.inputs()) program->layouts.push_back(input.value.type.layout);
    for (Tracer::Check& check : tracer.checks) program->messages.push_back(std::move(check.message));
    if (programs_.size() == max_programs) programs_.pop_back();
    return programs_.emplace_front(program);
}

// `buffers` has the inputs.
Result<std::vector<Tensor>> Evaluator::run(const Program& program, std::vector<std::shared_ptr<Buffer>> buffers,
                                           std::span<const Tensor> results) {
    const std::lock_guard lock(open_->mutex);
    Device& device = *open_->device;
    Stream& stream = *open_->stream;
    if (const int64_t bytes = program.plan->schedule().workspace_bytes; bytes > workspace_bytes_) {
        workspace_.reset();
        workspace_bytes_ = -1;
        SKIFF_ASSIGN(workspace_, open_->adopt(device.allocate(std::max(bytes, tensor_alignment))));
        workspace_bytes_ = bytes;
    }
    Bindings bindings = {.workspace = {workspace_.get()}, .counts = {counts_.get()}};
    for (const auto& buffer : buffers) bindings.inputs.push_back({buffer.get()});
    std::vector<float> verdicts(program.messages.size());
    std::vector<Tensor> held;
    for (size_t i = 0; i < results.size() + !verdicts.empty(); i++) {
        const Type type = i < results.size() ? results[i].type() : Type{Format::f32, {std::ssize(verdicts)}};
        SKIFF_ASSIGN(auto buffer, open_->adopt(device.allocate(round_up(type.bytes(), tensor_alignment))));
        bindings.outputs.push_back({buffer.get()});
        if (i < results.size()) held.push_back(Tensor::holding(type, open_, buffer));
        buffers.push_back(std::move(buffer));
    }

    Status status = stream.launch(*program.plan, bindings);
    if (status && !verdicts.empty())
        status = stream.read(std::as_writable_bytes(std::span(verdicts)), bindings.outputs.back());
    SKIFF_TRY(stream.finish());
    SKIFF_TRY(status);
    for (size_t i = 0; i < verdicts.size(); i++)
        if (verdicts[i] > 0) return Error{program.messages[i]};
    return held;
}

Result<std::vector<Tensor>> Evaluator::evaluate(std::span<const Tensor> tensors) {
    SKIFF_TRY(open_->check_process());
    const auto is_held = [](const Tensor& tensor) { return tensor.origin().contents != nullptr; };
    std::vector<Tensor> all(tensors.begin(), tensors.end()), due = all;
    std::erase_if(due, is_held);
    if (due.empty()) return all;

    const std::vector<const Tensor::Origin*> origins = origins_of(due);
    SKIFF_ASSIGN(const std::shared_ptr<Program> program, program_for(origins, due));
    std::vector<std::shared_ptr<Buffer>> inputs;
    for (const Tensor::Origin* origin : origins) {
        if (!origin->contents) continue;
        SKIFF_ASSIGN(auto buffer, origin->contents->on_device(open_, program->layouts[inputs.size()]));
        inputs.push_back(std::move(buffer));
    }
    SKIFF_ASSIGN(const std::vector<Tensor> results, run(*program, std::move(inputs), due));
    auto next = results.begin();
    for (Tensor& tensor : all)
        if (!is_held(tensor)) tensor = *next++;
    return all;
}

}  // namespace skiff::tensor
