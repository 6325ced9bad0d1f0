#include "ggml_rpc/executor.h"

#include <algorithm>

namespace skiff::ggml_rpc {
namespace {

// A client that keeps parts of each layer sends a few small graphs for each, in turn.
constexpr size_t max_programs = 512, max_program_bytes = 8 << 20;

}  // namespace

// Brings the last graph's program to the front.
Status Executor::prepare_program() {
    const auto known = std::ranges::find(programs_, *last_graph_, &Program::graph);
    if (known != programs_.end()) {
        programs_.splice(programs_.begin(), programs_, known);
        return {};
    }
    size_t count = 0, bytes = 0;
    programs_.remove_if([&](const Program& program) {
        return ++count >= max_programs || (bytes += program.graph.size()) > max_program_bytes;
    });
    mirrors_.trim();

    Program program = {*last_graph_};
    SKIFF_ASSIGN(const std::vector<ClientNode> nodes, read_client_graph(program.graph, memory_, device_));
    SKIFF_ASSIGN(program.steps, translate(nodes, device(), mirrors_));
    launcher_.begin_program();
    program.plans.resize(program.steps.size());
    for (size_t i = 0; i < program.steps.size(); i++) {
        const auto* segment = std::get_if<Segment>(&program.steps[i]);
        if (!segment || segment->stores.empty()) continue;
        SKIFF_ASSIGN(program.plans[i], launcher_.compile(*segment));
    }
    programs_.push_front(std::move(program));
    return {};
}

Status Executor::compute(std::vector<std::byte> graph) {
    last_graph_ = std::move(graph);
    return recompute();
}

Status Executor::recompute() {
    if (!last_graph_) return fail("no graph was sent to device {}", device_);
    SKIFF_TRY(prepare_program());
    graphs_++;
    const Program& program = programs_.front();
    for (size_t i = 0; i < program.steps.size(); i++) {
        if (const auto* host = std::get_if<HostStep>(&program.steps[i])) {
            if (const Status done = host->op->run(host->node, mirrors_); !done)
                return done.error().within(host->node.label());
        } else if (program.plans[i]) {
            SKIFF_TRY(launcher_.run(std::get<Segment>(program.steps[i]), *program.plans[i], mirrors_));
            launches_++;
        }
    }
    return {};
}

// Programs point into buffers. A graph that comes again is therefore checked again, and its plans are still there.
void Executor::forget(uint64_t buffer) {
    programs_.clear();
    mirrors_.forget(buffer);
}

std::string Executor::summary() const {
    return fmt::format("{} graphs, {} launches of {} plans, and {} bytes of weights, caches and masks", graphs_,
                       launches_, launcher_.compilations(), lease_->sent_bytes());
}

}  // namespace skiff::ggml_rpc
