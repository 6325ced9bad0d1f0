#include "backends/cuda/launch.h"

#include <bit>
#include <cmath>

#include "kernels/program.h"

namespace skiff::cuda {
namespace {

// An asm statement lists each register, so its text depends on the size.
std::string print_wgmma(std::string_view name, std::string_view parameters, int columns, bool bf16,
                        std::string_view accumulate, std::string_view operands, std::string_view inputs) {
    const int count = columns / 2;
    std::string registers, outputs;
    for (int i = 0; i < count; i++) {
        registers += fmt::format("{}%{}", i ? ", " : "", i);
        outputs += fmt::format("{}\"+f\"(d[{}])", i ? ", " : "", i);
    }
    return fmt::format(
        "__device__ __forceinline__ void {0}(float (&d)[{1}], {2}) {{\n"
        "  asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{1}, 0; wgmma.mma_async.sync.aligned.m64n{3}k16.f32.{4}.{4} "
        "{{{5}}}, {6}; }}\" : {7} : \"r\"({8}), {9});\n}}",
        name, count, parameters, columns, bf16 ? "bf16" : "f16", registers, operands, outputs, accumulate, inputs);
}

}  // namespace

std::vector<Launch> printed_launches(const PortableKernel& kernel,
                                     const std::function<std::string(const kl::Program&)>& print) {
    std::vector<Launch> launches;
    launches.reserve(kernel.launches.size());
    for (const PortableLaunch& portable : kernel.launches)
        launches.push_back({.source = print(*portable.program),
                            .entry = "skiff_" + portable.program->name,
                            .blocks = {portable.workgroups[0], portable.workgroups[1], portable.workgroups[2]},
                            .threads = portable.program->workgroup_size,
                            .parameters = {portable.arguments.begin(), portable.arguments.end()},
                            .may_start_early = false});
    return launches;
}

std::string float_literal(float value) {
    // Bits keep a value that is not finite, which a file may hold, from becoming a syntax error.
    if (!std::isfinite(value)) return fmt::format("__builtin_bit_cast(float, {}u)", std::bit_cast<uint32_t>(value));
    return fmt::format("({:a}f)", static_cast<double>(value));
}

Source& Source::line(std::string_view text) {
    text_.append(text).push_back('\n');
    return *this;
}

Source& Source::include(std::string_view file) { return line(fmt::format("#include \"{}\"", file)); }

Source& Source::set(std::string_view name, int64_t value) {
    return line(fmt::format("constexpr int {} = {};", name, value));
}

Source& Source::set_float(std::string_view name, float value) {
    return line(fmt::format("constexpr float {} = {};", name, float_literal(value)));
}

Source& Source::count(std::string_view function, const Dim& dim) {
    const std::string size =
        dim.is_symbol() ? fmt::format("__ldg(counts + {})", static_cast<int>(dim.symbol)) : std::to_string(dim.size);
    return line(fmt::format("__device__ __forceinline__ int {}(const int* counts) {{ return {}; }}", function, size));
}

Launch Source::launch(const std::string& entry, int threads, int64_t shared_bytes) const {
    Source whole = *this;
    whole.set("SHARED_BYTES", shared_bytes).include(entry + ".cu");
    return {.source = std::move(whole.text_), .entry = entry, .threads = threads, .shared_bytes = shared_bytes};
}

std::string print_wgmma_from_registers(int columns, bool bf16, bool transposed) {
    const int n = columns / 2;
    return print_wgmma(
        "wgmma_from_registers", "const unsigned (&a)[4], unsigned long long b", columns, bf16, "1",
        fmt::format("{{%{}, %{}, %{}, %{}}}, %{}, p, 1, 1, {:d}", n + 1, n + 2, n + 3, n + 4, n + 5, transposed),
        R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))");
}

std::string print_wgmma_from_shared(int columns, bool bf16) {
    const int n = columns / 2;
    return print_wgmma("wgmma_from_shared", "unsigned long long a, unsigned long long b, int accumulate", columns, bf16,
                       "accumulate", fmt::format("%{}, %{}, p, 1, 1, 0, 0", n + 1, n + 2), R"("l"(a), "l"(b))");
}

}  // namespace skiff::cuda
