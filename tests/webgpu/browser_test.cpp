// The back end on Chromium's WebGPU, whose compiler and rules for bindings are stricter than wgpu's. These need
// chromium, and take minutes without a GPU. Run them with --gtest_also_run_disabled_tests after changing the printer.
#include <openssl/evp.h>

#include <algorithm>
#include <fstream>

#include "backends/webgpu/device.h"
#include "backends/webgpu/script/script_gpu.h"
#include "support/portable_backend.h"
#include "webgpu/chromium.h"

namespace skiff::webgpu {
namespace {

using namespace test;

constexpr const char* script_path = "src/backends/webgpu/script/gpu.js";

std::string to_base64(const void* bytes, size_t count) {
    std::string text((count + 2) / 3 * 4, '\0');
    EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), static_cast<const uint8_t*>(bytes), count);
    return text;
}

std::string to_base64(const std::string& text) { return to_base64(text.data(), text.size()); }

std::string from_base64(const std::string& text) {
    std::string bytes(text.size(), '\0');
    const int count = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                      reinterpret_cast<const uint8_t*>(text.data()), text.size());
    bytes.resize(count - std::ranges::count(text, '='));
    return bytes;
}

// gpu.js in a page of its own. All that passes to and from it is base64.
ScriptCall start_script() {
    const auto page = std::make_shared<Chromium>(script_path);
    const std::string script(std::istreambuf_iterator<char>(std::ifstream(script_path).rdbuf()), {});
    page->evaluate(
        fmt::format("import('data:text/javascript;base64,{}').then(module => module.Gpu.find())"
                    ".then(found => (globalThis.gpu = found, gpu.refusesWarnings = true, 'done'))",
                    to_base64(script)));
    return [page](const std::string& request, std::span<const std::byte> input, std::span<std::byte> output) {
        const std::string bytes =
            output.empty() ? fmt::format("Uint8Array.fromBase64('{}')", to_base64(input.data(), input.size()))
                           : fmt::format("new Uint8Array({})", output.size());
        const std::string both = page->evaluate(fmt::format(
            "(async bytes => new TextEncoder().encode(await gpu.call(atob('{}'), bytes)).toBase64() + ' ' + "
            "bytes.subarray(0, {}).toBase64())({})",
            to_base64(request), output.size(), bytes));
        std::ranges::copy(from_base64(both.substr(both.find(' ') + 1)), reinterpret_cast<char*>(output.data()));
        return from_base64(both.substr(0, both.find(' ')));
    };
}

void expect_pass_in_chromium(const std::vector<checks::Case>& cases, int64_t largest_binding = INT64_MAX) {
    const ScriptCall call = start_script();
    Adapter adapter = must(describe_script_adapter(call));
    adapter.largest_binding = std::min(adapter.largest_binding, largest_binding);
    const auto device = must(make_device(must(open_script_gpu(call, adapter)), {}));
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
