// For tests of a model on several devices.
#pragma once

#include "engine/fixtures.h"
#include "engine/watched_device.h"

namespace skiff::test {

constexpr const char* three_devices = "watched0,watched1,watched2";

inline TensorOverride moving(const std::string& part, const std::string& device) {
    return {part, [part](std::string_view name) { return name.find(part) != std::string_view::npos; }, device};
}

inline TinyModel with_experts(int64_t blocks) {
    constexpr int64_t experts = 16, width = TinyShape::width, hidden = TinyShape::hidden_width;
    TinyModel model({.blocks = blocks});
    model.set("expert_count", experts).set("expert_used_count", 2);
    for (int64_t block = 0; block < blocks; block++) {
        const std::string prefix = fmt::format("blk.{}.ffn_", block);
        for (const std::string part : {"gate", "up", "down"}) {
            const int64_t rows = part == "down" ? width : hidden;
            model.remove(prefix + part + ".weight");
            model.add(prefix + part + "_exps.weight", {experts, rows, width + hidden - rows});
        }
        model.add(prefix + "gate_inp.weight", {experts, width});
    }
    return model;
}

class Placing : public testing::Test {
protected:
    // With the plain kernels on the CPU too.
    Result<std::unique_ptr<Context>> load(const std::string& devices, PlacementOptions placement = {}) {
        options.device = devices;
        options.placement = std::move(placement);
        testing::internal::CaptureStderr();
        Result<std::unique_ptr<Context>> context = Context::load(model.open(), options);
        report = testing::internal::GetCapturedStderr();
        return context;
    }

    // The report, without its sizes.
    std::vector<std::string> parts_of(const std::string& devices, PlacementOptions placement) {
        must(load(devices, std::move(placement)));
        std::vector<std::string> lines;
        for (size_t at = 0; at < report.size(); at = report.find('\n', at) + 1)
            lines.push_back(report.substr(at, report.find(':', at) - at));
        return lines;
    }

    // Of a prompt in several steps, and of the tokens after it.
    static Logits sample_logits(Context& context) {
        const std::vector<Token> tokens = fixture_tokens(21, 1);
        const SequenceId sequence = context.create_sequence();
        const Chunk silent = {sequence, std::span(tokens).first(18), 0};
        must(context.evaluate({&silent, 1}, {}));
        return append(context, sequence, std::span(tokens).subspan(18), 2);
    }

    void expect_same_logits(const std::string& devices, const PlacementOptions& placement) {
        const Logits wanted = sample_logits(*must(load(watched)));
        const auto split = must(load(devices, placement));
        EXPECT_GT(split->devices().size(), 1);
        EXPECT_TRUE(sample_logits(*split) == wanted);
    }

    static int64_t taken_bytes(int device) {
        return watch(device).loaded_bytes + watch(device).reserved_bytes + watch(device).allocated_bytes;
    }

    std::string watched = watched_device(), report;
    TinyModel model{{.blocks = 5}};
    ContextOptions options = {.threads = 1, .context_tokens = 128, .micro_batch_tokens = 4, .reference_kernels = true};
};

}  // namespace skiff::test
