#include "ggml_rpc/program.h"

#include <algorithm>

#include "ggml_rpc/lowering.h"

namespace skiff::ggml_rpc {
namespace {

// A builder looks through all earlier nodes for each one.
constexpr size_t max_segment_nodes = 256;

class RangeSet {
public:
    bool covers(Range range) const {
        const auto after = ends_.upper_bound(range.begin);
        return after != ends_.begin() && std::prev(after)->second >= range.end;
    }

    void add(Range range) {
        remove(range);
        auto added = ends_.emplace(range.begin, range.end).first;
        if (added != ends_.begin() && std::prev(added)->second == range.begin) added = join_next(std::prev(added));
        if (std::next(added) != ends_.end() && std::next(added)->first == range.end) join_next(added);
    }

    void remove(Range range) {
        if (range.begin == range.end) return;
        cut_at(range.begin);
        cut_at(range.end);
        ends_.erase(ends_.lower_bound(range.begin), ends_.lower_bound(range.end));
    }

private:
    using Ends = std::map<uint64_t, uint64_t>;

    void cut_at(uint64_t address) {
        const auto after = ends_.lower_bound(address);
        if (after == ends_.begin() || std::prev(after)->second <= address) return;
        uint64_t& end = std::prev(after)->second;
        ends_.emplace(address, end);
        end = address;
    }

    Ends::iterator join_next(Ends::iterator first) {
        first->second = std::next(first)->second;
        ends_.erase(std::next(first));
        return first;
    }

    Ends ends_;  // by beginning
};

template <class Entry>
const Entry* find_op(std::span<const Entry> table, std::string_view op) {
    const auto found = std::ranges::find(table, op, &Entry::op);
    return found == table.end() ? nullptr : &*found;
}

const Lowering* find_lowering(std::string_view op) {
    for (const auto table : {product_lowerings(), attention_lowerings(), row_lowerings()})
        if (const Lowering* found = find_op(table, op)) return found;
    return nullptr;
}

Status lower_node(SegmentBuilder& builder, const ClientNode& node) {
    const Lowering* lowering = find_lowering(node.op);
    if (!lowering) return fail("Skiff does not have this op; keep its layers on the client");
    SKIFF_TRY(node.expect_sources(lowering->sources));
    for (const std::optional<Tensor>& source : node.sources)
        if (source && source->elements() == 0) return fail("its source {} is empty", to_string(*source));
    builder.begin(node);
    SKIFF_TRY(lowering->lower(builder, node));
    return builder.graph().status();
}

// Takes as many of the first nodes as fit into one segment.
Result<Segment> take_segment(std::span<const ClientNode>& nodes, const Device& device, Mirrors& mirrors) {
    SegmentBuilder builder(device, mirrors);
    size_t count = 0;
    for (; count < std::min(nodes.size(), max_segment_nodes) && !find_op(host_ops(), nodes[count].op); count++) {
        const Status lowered = lower_node(builder, nodes[count]);
        if (builder.is_blocked()) {
            SKIFF_ASSERT(count > 0);
            std::span<const ClientNode> fitting = nodes.first(count);
            nodes = nodes.subspan(count);
            return take_segment(fitting, device, mirrors);
        }
        if (!lowered) return lowered.error().within(nodes[count].label());
    }
    nodes = nodes.subspan(count);
    return builder.finish();
}

// Goes backwards, knowing the bytes that will be overwritten before they are read.
void choose_outputs(std::vector<ProgramStep>& steps) {
    RangeSet doomed;
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
        if (const auto* host = std::get_if<HostStep>(&*step)) {
            if (host->op->writes_whole_result && host->node.result.is_dense()) doomed.add(host->node.result.range());
            for (int slot = 0; slot < host->op->sources; slot++) doomed.remove(host->node.source(slot).range());
            continue;
        }
        auto& segment = std::get<Segment>(*step);
        std::vector<Segment::Store> kept;
        for (auto store = segment.stores.rbegin(); store != segment.stores.rend(); ++store) {
            if (!doomed.covers(store->target.range())) kept.push_back(*store);
            if (store->target.is_dense()) doomed.add(store->target.range());
        }
        segment.stores.assign(kept.rbegin(), kept.rend());
        for (const Segment::Store& store : segment.stores) segment.graph.add_output(store.value);
        for (const Range read : segment.reads) doomed.remove(read);
    }
}

}  // namespace

Result<std::vector<ProgramStep>> translate(std::span<const ClientNode> nodes, const Device& device, Mirrors& mirrors) {
    std::vector<ProgramStep> steps;
    while (!nodes.empty()) {
        if (const HostOp* op = find_op(host_ops(), nodes[0].op)) {
            if (const Status whole = nodes[0].expect_sources(op->sources); !whole)
                return whole.error().within(nodes[0].label());
            steps.emplace_back(HostStep{op, nodes[0]});
            nodes = nodes.subspan(1);
        } else {
            SKIFF_ASSIGN(Segment segment, take_segment(nodes, device, mirrors));
            steps.emplace_back(std::move(segment));
        }
    }
    choose_outputs(steps);
    return steps;
}

}  // namespace skiff::ggml_rpc
