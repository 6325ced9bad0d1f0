#include "kernels/print_opencl.h"

#include "base/result.h"
#include "kernels/lower.h"
#include "kernels/print_c.h"

namespace skiff {
namespace {

using namespace kl;

constexpr std::string_view standard_halves = R"(
static inline float unpack_f16(unsigned word) {
    const ushort bits = (ushort)word;
    return vload_half(0, (const half*)&bits);
}
static inline unsigned pack_f16(float low, float high) {
    unsigned word;
    vstore_half2_rte((float2)(low, high), 0, (half*)&word);
    return word;
}
)";

constexpr std::string_view no_subgroups = R"(
#define subgroup_sum(x) (x)
#define subgroup_max(x) (x)
#define subgroup_shuffle(x, lane) (x)
)";

constexpr std::string_view intel_subgroups = R"(
#define subgroup_sum sub_group_reduce_add
#define subgroup_max sub_group_reduce_max
#define subgroup_shuffle intel_sub_group_shuffle
)";

// DPAS takes the left factor's rows spread evenly over the lanes, as parts of 32 or 16 bits, and a column of the right
// factor from each lane.
constexpr std::string_view intel_row_dots = R"(
#define SKIFF_JOIN(a, b) a##b
#define SKIFF_EIGHT(type) SKIFF_JOIN(type, 8)
// Some versions of the compiler have these and do not declare them.
int8 __attribute__((overloadable)) intel_sub_group_i8_i8_matrix_mad_k32(SKIFF_EIGHT(SKIFF_PART), int8, int8);
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(SKIFF_EIGHT(SKIFF_PART), int8, float8);
static inline SKIFF_EIGHT(SKIFF_PART) row_parts(local const unsigned* rows, unsigned stride) {
    SKIFF_PART parts[8];
#pragma unroll
    for (int r = 0; r < 8; r++) parts[r] = ((local const SKIFF_PART*)(rows + r * stride))[get_sub_group_local_id()];
    return vload8(0, parts);
}
static inline void row_dots_int(int* sums, local const unsigned* rows, unsigned stride, const unsigned* own) {
    vstore8(intel_sub_group_i8_i8_matrix_mad_k32(row_parts(rows, stride), as_int8(vload8(0, own)), vload8(0, sums)),
            0, sums);
}
static inline void row_dots_float(float* sums, local const unsigned* rows, unsigned stride, const unsigned* own) {
    vstore8(intel_sub_group_f16_f16_matrix_mad_k16(row_parts(rows, stride), as_int8(vload8(0, own)), vload8(0, sums)),
            0, sums);
}
)";

// NVIDIA's compiler has no functions for these, but takes PTX.
constexpr std::string_view nvidia_functions = R"(
static inline float unpack_f16(unsigned word) {
    float value;
    __asm__("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }" : "=f"(value) : "r"(word));
    return value;
}
static inline unsigned pack_f16(float low, float high) {
    unsigned word;
    __asm__("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
            : "=r"(word) : "f"(low), "f"(high));
    return word;
}
static inline int dot_i8(unsigned a, unsigned b, int sum) {
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
static inline float subgroup_shuffle(float x, unsigned lane) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(x) : "r"(lane));
    return x;
}
static inline float subgroup_sum(float x) {
    for (unsigned distance = 16; distance > 0; distance /= 2) x += subgroup_shuffle(x, get_local_id(0) % 32 ^ distance);
    return x;
}
static inline float subgroup_max(float x) {
    for (unsigned distance = 16; distance > 0; distance /= 2)
        x = fmax(x, subgroup_shuffle(x, get_local_id(0) % 32 ^ distance));
    return x;
}
)";

std::string_view opencl_expression(Opcode opcode, Type type) {
    if (opcode == Opcode::invocation) return "get_local_id(0)";
    if (opcode == Opcode::reinterpret) return type == Type::f32 ? "as_float({})" : "as_uint({})";
    return opcode == Opcode::shuffle ? "subgroup_shuffle({}, {})" : "";
}

constexpr Dialect opencl = {.index_type = "ulong",
                            .index_suffix = "ul",
                            .workgroup_memory = "local {} {}[{}] __attribute__((aligned(16)));",
                            .table = "constant unsigned {}[] = {{{}}};",
                            .load4 = "*(const {} {}*)({})",
                            .store4 = "*({0} {1}*)({2}) = ({1})({3}, {4}, {5}, {6});",
                            .store_half = "((global ushort*){})[{}] = (ushort){};",
                            .barrier = "barrier(CLK_LOCAL_MEM_FENCE);",
                            .address_spaces = {"global", "local"},
                            .workgroup_ids = {"get_group_id(0)", "get_group_id(1)", "get_group_id(2)"},
                            .workgroup_counts = {"get_num_groups(0)", "get_num_groups(1)", "get_num_groups(2)"},
                            .expression = opencl_expression};

}  // namespace

std::string print_opencl(const Program& program, const OpenClFeatures& features) {
    const bool is_nvidia = features.vendor == OpenClFeatures::nvidia,
               is_intel = features.vendor == OpenClFeatures::intel;
    const int subgroup_size = program.target.subgroup_size;
    SKIFF_ASSERT(!program.target.matrix_tiles && (is_intel || subgroup_size == (is_nvidia ? 32 : 1)));
    std::string parameters, pointers;
    for (size_t id = 0; id < program.memories.size(); id++) {
        const Memory& memory = program.memories[id];
        if (!memory.is_buffer()) continue;
        const std::string_view access = memory.space == Space::input ? "global const" : "global";
        parameters += fmt::format("{0}{1} char* restrict b{2}, ulong o{2}", parameters.empty() ? "" : ", ", access, id);
        pointers +=
            fmt::format("    {0} {1}* m{2} = ({0} {1}*)(b{2} + o{2});\n", access, opencl.type_name(memory.type), id);
    }
    const std::string body = print_body(
        lower(program, {.exact_division = features.exact_division, .nearest_f16 = true, .integer_dot = is_nvidia}),
        opencl);
    std::string subgroups(is_nvidia ? "" : is_intel ? intel_subgroups : no_subgroups);
    if (body.find("row_dots_") != std::string::npos) {
        SKIFF_ASSERT(is_intel && (subgroup_size == 8 || subgroup_size == 16));
        subgroups += fmt::format("#define SKIFF_PART {}{}", subgroup_size == 8 ? "int" : "short", intel_row_dots);
    }

    return fmt::format(
        "// {}\n#pragma OPENCL FP_CONTRACT OFF\n{}{}\n__attribute__((reqd_work_group_size({}, 1, 1))){}\n"
        "kernel void {}({}) {{\n{}{}}}\n",
        program.name, is_nvidia ? nvidia_functions : standard_halves, subgroups, program.workgroup_size,
        is_intel ? fmt::format(" __attribute__((intel_reqd_sub_group_size({})))", subgroup_size) : "", opencl_entry,
        parameters, pointers, body);
}

}  // namespace skiff
