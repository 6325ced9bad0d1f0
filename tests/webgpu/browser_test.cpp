// The back end on Chromium's WebGPU, whose compiler and rules for bindings are stricter than wgpu's. These need
// chromium, and take minutes without a GPU. Run them with --gtest_also_run_disabled_tests after changing the printer.
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <atomic>
#include <fstream>
#include <sstream>

#include "backends/webgpu/device.h"
#include "support/portable_backend.h"
#include "webgpu/chromium.h"

namespace skiff::webgpu {
namespace {

using namespace test;

constexpr const char* script_path = "tests/webgpu/gpu.js";

std::string to_base64(const void* bytes, size_t count) {
    std::string text((count + 2) / 3 * 4, '\0');
    EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), static_cast<const uint8_t*>(bytes), count);
    return text;
}

// Passes each call to gpu.js.
class BrowserGpu : public Gpu {
public:
    BrowserGpu() : Gpu({.kind = Adapter::software}), page_(script_path) {
        const std::string script(std::istreambuf_iterator<char>(std::ifstream(script_path).rdbuf()), {});
        page_.evaluate(fmt::format("eval(atob('{}')), 'done'", to_base64(script.data(), script.size())));
        int widest = 0;
        std::istringstream(must(call("'open'"))) >> adapter.least_subgroup_size >> widest >> adapter.largest_binding >>
            adapter.largest_uniform_binding >> adapter.storage_bindings >> adapter.uniform_bindings >>
            adapter.workgroup_memory_bytes >> adapter.largest_workgroup >> adapter.name;
        adapter.features = {.native = {.integer_dot = true},
                            .enables_subgroups = true,
                            .exact_subgroups = widest == adapter.least_subgroup_size};
    }

    Result<Owned> create_buffer(int64_t bytes) override { return make("createBuffer", std::to_string(bytes)); }
    Result<Owned> compile(const std::string& source, std::span<const WgslBinding> bindings) override {
        std::string kinds;
        for (const WgslBinding& binding : bindings) kinds += fmt::format("{},", static_cast<int>(binding.kind));
        return make("compile", fmt::format("'{}', [{}]", to_base64(source.data(), source.size()), kinds));
    }
    Result<Owned> bind(const Object& pipeline, std::span<const Range> ranges) override {
        std::string list;
        for (const Range& range : ranges) list += written(range) + ",";
        return make("bind", fmt::format("{}, [{}]", id_of(&pipeline), list));
    }
    Status write(const Range& destination, const std::byte* source) override {
        return order(fmt::format("'write', {}, '{}'", written(destination), to_base64(source, destination.bytes)));
    }
    Status copy(const Range& destination, const Range& source) override {
        return order(fmt::format("'copy', {}, {}", written(destination), written(source)));
    }
    Status run(std::span<const Dispatch> dispatches) override {
        std::string list;
        for (const auto& [pipeline, group, workgroups] : dispatches)
            list += fmt::format("[{}, {}, {}],", id_of(pipeline), id_of(group), fmt::join(workgroups, ", "));
        return order(fmt::format("'run', [{}]", list));
    }
    Status read(std::byte* destination, const Range& source) override {
        SKIFF_ASSIGN(const std::string text, call("'read', " + written(source)));
        std::vector<uint8_t> bytes(text.size());
        EVP_DecodeBlock(bytes.data(), reinterpret_cast<const uint8_t*>(text.data()), text.size());
        std::memcpy(destination, bytes.data(), source.bytes);
        return {};
    }
    Status wait() override { return order("'wait'"); }

private:
    struct Numbered : Object {
        Numbered(BrowserGpu& owner, int number) : gpu(owner), id(number) {}
        ~Numbered() override { EXPECT_TRUE(gpu.order(fmt::format("'release', {}", id))); }
        BrowserGpu& gpu;
        int id;
    };

    static int id_of(const Object* object) { return static_cast<const Numbered*>(object)->id; }
    static std::string written(const Range& range) {
        return fmt::format("[{}, {}, {}]", id_of(range.buffer), range.offset, range.bytes);
    }

    Result<std::string> call(const std::string& operands) {
        const std::string answer = page_.evaluate("gpu.call(" + operands + ")");
        if (answer.starts_with('-')) return Error{answer.substr(1)};
        return answer.substr(1);
    }
    Status order(const std::string& operands) {
        SKIFF_TRY(call(operands));
        return {};
    }
    Result<Owned> make(std::string_view function, const std::string& operands) {
        auto object = std::make_unique<Numbered>(*this, ++count_);
        SKIFF_TRY(call(fmt::format("'{}', {}, {}", function, object->id, operands)));
        return object;
    }

    Chromium page_;
    std::atomic<int> count_ = 0;
};

void expect_pass_in_chromium(const std::vector<checks::Case>& cases, int64_t largest_binding = INT64_MAX) {
    auto gpu = std::make_unique<BrowserGpu>();
    gpu->adapter.largest_binding = std::min(gpu->adapter.largest_binding, largest_binding);
    const auto device = must(make_device(std::move(gpu), {}));
    fmt::print("{}\n", device->description());
    for (const checks::Case& test : cases) {
        const checks::Outcome outcome = test.run(*device);
        EXPECT_EQ(outcome.verdict, checks::Outcome::passed);
        fmt::print("{}\n", describe(test, outcome));
        std::fflush(stdout);
    }
}

TEST(Browser, DISABLED_RunsTheFirstCaseOfEachOp) { expect_pass_in_chromium(first_case_of_each_op()); }

// In these, kernels read and write one workspace.
TEST(Browser, DISABLED_RunsChainsOfKernels) {
    expect_pass_in_chromium(cases_named({"attention/chain/q4_0-q4_0/d64", "experts/layer/softmax/f32+f32/4x16x32/",
                                         "matmul/rms_silu_gated/q4_K+q4_K/60+60x256/t2", "elementwise/every_function/",
                                         "gather/matrix/iq2_xs/"}));
}

TEST(Browser, DISABLED_RunsOnTensorsLargerThanABinding) {
    expect_pass_in_chromium(cases_named({"matmul/tiny/q8_0/19x96/t1"}), 4096);
}

}  // namespace
}  // namespace skiff::webgpu
