#include "cli/bench/profile.h"

#include <algorithm>
#include <map>

#include "base/numeric.h"
#include "base/strings.h"
#include "cli/bench/record.h"
#include "cli/table.h"

namespace skiff::cli {
namespace {

int64_t dense_bytes(const Value& value, const ProfiledStep& step) {
    const Bounds sizes = {step.size.tokens, step.size.sequences, step.size.outputs,
                          ceil_div(step.cached_tokens, page_tokens)};
    return value ? stored_bytes(value.type.format, value.type.elements(sizes)) : 0;
}

int64_t bytes_per_token(const Value& cache) {
    return stored_bytes(cache.type.format, cache.type.inner_elements()) / page_tokens;
}

// The weights or the cache that set a kernel's cost, which tell apart its uses.
std::string operands_of(const Node& node) {
    if (node.as<op::Attention>()) {
        return fmt::format("{} {} cache", info(node.inputs[op::Attention::keys].type.format).name,
                           info(node.inputs[op::Attention::values].type.format).name);
    }
    if (!node.as<op::MatMul>()) return "";
    std::string text;
    for (int i = 0; i < op::MatMul::weight_count(node.inputs); ++i) {
        const TensorType& weight = node.inputs[op::MatMul::weight + i].type;
        text += fmt::format("{}{} {}", i > 0 ? " + " : "", info(weight.format).name, weight.size(0));
    }
    return fmt::format("{} x {}", text, node.inputs[op::MatMul::weight].type.width());
}

struct Total {
    std::string kernel;
    std::string operands;
    int64_t calls = 0;
    double seconds = 0;
    int64_t bytes = 0;
};

}  // namespace

int64_t bytes_moved(const Node& node, const ProfiledStep& step) {
    // Tables and caches are touched only in part, so their inputs are counted apart from the dense ones.
    std::map<int, int64_t> partial;
    int64_t bytes = 0;
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
        if (const std::optional<int> cache = aliased_input(node, output); cache && writes_in_place(node)) {
            partial[*cache] = step.size.tokens * bytes_per_token(node.inputs[*cache]);
        } else {
            bytes += dense_bytes(node.outputs[output], step);
        }
    }
    // With no rows to give, as before a prompt's last step, not even the weights are read.
    if (bytes == 0 && partial.empty()) return 0;
    if (node.as<op::Attention>()) {
        for (const int cache : {op::Attention::keys, op::Attention::values}) {
            partial[cache] = step.cached_tokens * bytes_per_token(node.inputs[cache]);
        }
    } else if (node.as<op::ExpertMatMul>()) {
        using op::ExpertMatMul;
        // At most: tokens may share experts.
        const int64_t experts = node.inputs[ExpertMatMul::weight].type.size(0);
        const int64_t read =
            std::min(experts, dense_bytes(node.inputs[ExpertMatMul::ids], step) / int64_t{sizeof(int32_t)});
        for (const int slot :
             {ExpertMatMul::weight, ExpertMatMul::up_weight, ExpertMatMul::bias, ExpertMatMul::up_bias})
            partial[slot] = dense_bytes(node.inputs[slot], step) / experts * read;
    } else if (node.as<op::Gather>()) {
        const int64_t elements = dense_bytes(node.outputs[0], step) / int64_t{sizeof(float)};
        partial[op::Gather::table] = stored_bytes(node.inputs[op::Gather::table].type.format, elements);
    }
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
        bytes += partial.contains(input) ? partial[input] : dense_bytes(node.inputs[input], step);
    }
    return bytes;
}

std::string profile_table(std::span<const ProfiledStep> steps, double bandwidth) {
    std::vector<Total> totals;
    Total all = {"total"};
    for (const ProfiledStep& step : steps) {
        for (const KernelTime& time : step.kernels) {
            const std::string operands = operands_of(time.node);
            auto total = std::find_if(totals.begin(), totals.end(), [&](const Total& entry) {
                return entry.kernel == time.kernel && entry.operands == operands;
            });
            if (total == totals.end()) total = totals.insert(total, {time.kernel, operands});
            for (Total* sum : {&*total, &all}) {
                ++sum->calls;
                sum->seconds += time.seconds;
                sum->bytes += bytes_moved(time.node, step);
            }
        }
    }
    std::sort(totals.begin(), totals.end(), [](const Total& a, const Total& b) { return a.seconds > b.seconds; });
    totals.push_back(all);

    const auto step_count = static_cast<double>(steps.size());
    std::vector<Row> rows;
    for (const Total& total : totals) {
        const auto calls = static_cast<double>(total.calls);
        const double rate = static_cast<double>(total.bytes) / std::max(total.seconds, 1e-9);
        rows.push_back({total.kernel, total.operands, fmt::format("{:.4g}", calls / step_count),
                        fmt::format("{:.1f}", total.seconds * 1e6 / calls), format_bytes(total.bytes / total.calls),
                        fmt::format("{:.3f}", total.seconds * 1e3 / step_count),
                        fmt::format("{:.1f}%", 100 * total.seconds / all.seconds), fmt::format("{:.1f}", rate / 1e9),
                        fmt::format("{:.0f}%", 100 * rate / bandwidth)});
    }
    std::vector<Column> columns = {{"kernel"}, {"operands"}};
    for (const char* title : {"calls/step", "µs/call", "bytes/call", "ms/step", "of time", "GB/s", "of limit"}) {
        columns.push_back({title, Column::right});
    }
    return markdown_table(columns, rows);
}

void ChromeTrace::add_track(const std::string& name, std::span<const ProfiledStep> steps) {
    ++tracks_;
    events_ += fmt::format(R"({}{{"ph":"M","name":"thread_name","pid":1,"tid":{},"args":{{"name":{}}}}})",
                           events_.empty() ? "" : ",\n", tracks_, json_string(name));
    double microseconds = 0;
    for (const ProfiledStep& step : steps) {
        for (const KernelTime& time : step.kernels) {
            events_ +=
                ",\n" +
                fmt::format(
                    R"({{"ph":"X","name":{},"cat":{},"pid":1,"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"operands":{},"bytes":{}}}}})",
                    json_string(time.kernel), json_string(op_name(time.node.op)), tracks_, microseconds,
                    time.seconds * 1e6, json_string(operands_of(time.node)), bytes_moved(time.node, step));
            microseconds += time.seconds * 1e6;
        }
    }
}

std::string ChromeTrace::text() const { return "{\"traceEvents\":[\n" + events_ + "\n]}\n"; }

}  // namespace skiff::cli
