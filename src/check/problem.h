// A graph with its data, for no device in particular.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "device/device.h"
#include "graph/graph.h"

namespace skiff::checks {

// The real size of each symbol, in Symbol's order.
using Counts = std::array<int32_t, symbol_count>;

// The size of a type's first axis.
int64_t real_rows(const TensorType& type, const Counts& counts);

// Where one input of the graph gets its contents.
struct Source {
    enum Kind { constant, step, cache } kind;
    std::optional<Use> use;      // lets the device choose a layout
    SharedBytes bytes;           // a constant's plain bytes, or the f32[slots, H, D] that a cache starts with
    std::vector<int32_t> slots;  // of a cache
    int64_t columns = 0;         // if set, a step input is fed only this much of each row, and may be vast
};

struct Launch {
    Counts counts;
    std::map<int, SharedBytes> feeds;          // by value id: the real rows of each step input
    std::vector<std::vector<float>> expected;  // by output; if empty, the evaluator says
};

// One plan, launched several times. Caches keep their contents from launch to launch.
struct Problem {
    Graph graph;  // not fused, with plain layouts
    Bounds bounds;
    std::vector<Source> sources;  // by input
    std::vector<Launch> launches;
    double tolerance = 0;

    Value constant(Format format, Shape shape, SharedBytes bytes, std::optional<Use> use = {});
    Value constant(Shape shape, std::vector<float> values);
    Value step_input(Format format, Shape shape, int64_t columns = 0);
    // `rows` are rounded to the format here, so that no device has a rounding to decide.
    Value cache(Format format, Shape shape, Use use, std::vector<int32_t> slots, std::vector<float> rows);

    void add_launch(const Counts& counts) { launches.push_back({counts}); }
    // Gives data to the latest launch.
    template <class T>
    void feed(const Value& input, std::vector<T> data) {
        launches.back().feeds[input.id] = SharedBytes::adopt(std::move(data));
    }
};

// Replaces the values with those that `format` would store.
void round_to(Format format, std::span<float> values);
// The same for heads of a cache, each guided by its share of the queries, if there are any.
void round_heads(Format format, int64_t width, std::span<float> heads, std::span<const float> queries);

}  // namespace skiff::checks
