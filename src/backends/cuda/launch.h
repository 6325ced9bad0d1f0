// Kernels as descriptions: what to compile and how to start it. Nothing here needs a GPU.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "backends/cuda/target.h"
#include "base/numeric.h"
#include "device/device.h"
#include "kernels/portable.h"

namespace skiff::cuda {

// Every kernel parameter has 64 bits: a pointer, null for an absent input, or a number.
using Parameter = std::variant<Argument, uint64_t>;

inline Parameter input(int slot) { return Argument{Argument::input, slot}; }
inline Parameter output(int index) { return Argument{Argument::output, index}; }
inline Parameter scratch(int64_t offset) { return Argument{Argument::scratch, 0, offset}; }
// A part of `bytes` at the end of the scratch, which grows by it.
inline Parameter take_scratch(int64_t& end, int64_t bytes) {
    return scratch(std::exchange(end, end + round_up(bytes, tensor_alignment)));
}
inline Parameter counts() { return Argument{Argument::counts}; }
inline Parameter number(int64_t value) { return static_cast<uint64_t>(value); }

struct Launch {
    std::string source;
    std::string entry;
    std::array<int64_t, 3> blocks = {1, 1, 1};
    int threads = 0;
    int64_t shared_bytes = 0;
    std::vector<Parameter> parameters;
    // The kernel follows the rules for dependent launch in ptx.cuh, provided that no kernel of the plan writes the
    // inputs that it reads early.
    bool may_start_early = true;
    std::vector<int> read_early;
};

// `print` gives a program's source, as print_cuda() or print_hip() does.
std::vector<Launch> printed_launches(const PortableKernel& kernel,
                                     const std::function<std::string(const kl::Program&)>& print);

// The text of a hand-written kernel: the constants that it asks of the host, then its file.
class Source {
public:
    Source& include(std::string_view file);
    Source& line(std::string_view text);
    Source& set(std::string_view name, int64_t value);
    Source& set_float(std::string_view name, float value);
    // Defines `int function(const int* counts)`, the real size of an axis.
    Source& count(std::string_view function, const Dim& dim);

    // Of the kernel `entry` in the file of that name.
    Launch launch(const std::string& entry, int threads, int64_t shared_bytes = 0) const;

private:
    std::string text_;
};

std::string float_literal(float value);

// The functions that warpgroup.cuh asks for, with `columns` sums in each row.
std::string print_wgmma_from_registers(int columns, bool bf16, bool transposed);
std::string print_wgmma_from_shared(int columns, bool bf16);

}  // namespace skiff::cuda
