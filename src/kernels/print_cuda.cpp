#include "kernels/print_cuda.h"

#include "kernels/print_c.h"

namespace skiff {
namespace {

using namespace kl;

constexpr std::string_view cuda_scalar_prelude = R"(#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__
#pragma nv_diag_suppress 177, 186, 550  // unused values and trivial comparisons
#endif
#define SKIFF_INLINE static __device__ __forceinline__

SKIFF_INLINE float unpack_f16(unsigned word) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)word));
    return value;
}
SKIFF_INLINE unsigned pack_f16(float low, float high) {
    unsigned word;
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(word) : "f"(low), "f"(high));
    return word;
}
SKIFF_INLINE int dot_i8(unsigned a, unsigned b, int sum) {
#if __CUDA_ARCH__ >= 610
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
#endif
    return sum;
}
SKIFF_INLINE float subgroup_sum(float x) {
    for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}
SKIFF_INLINE float subgroup_max(float x) {
    for (int distance = 16; distance > 0; distance /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}
)";

// Tiles are held as mma.m16n8k16 wants them, which needs sm_80. For lane 4g + t, a factor's register
// 2p + i is word t + 4p of row g + 8i, and a sum's register 4h + 2i + j is column 8h + 2t + j of row g + 8i.
constexpr std::string_view cuda_tile_prelude = R"(
SKIFF_INLINE void tile_clear(float (&sum)[8]) {
#pragma unroll
    for (int r = 0; r < 8; r++) sum[r] = 0;
}
SKIFF_INLINE void tile_load(unsigned (&tile)[4], const unsigned* source, unsigned stride) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned address = (unsigned)__cvta_generic_to_shared(source + lane % 16 * stride + lane / 16 * 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tile[0]), "=r"(tile[1]), "=r"(tile[2]), "=r"(tile[3]) : "r"(address) : "memory");
}
SKIFF_INLINE void tile_multiply_add(float (&sum)[8], const unsigned (&left)[4], const unsigned (&right)[4]) {
#pragma unroll
    for (int h = 0; h < 2; h++)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sum[4 * h]), "+f"(sum[4 * h + 1]), "+f"(sum[4 * h + 2]), "+f"(sum[4 * h + 3])
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[h]), "r"(right[h + 2]));
}
SKIFF_INLINE void tile_scale_rows(float (&sum)[8], const float* factors) {
#pragma unroll
    for (int r = 0; r < 8; r++) sum[r] *= factors[threadIdx.x % 32 / 4 + r / 2 % 2 * 8];
}
SKIFF_INLINE void tile_store(const float (&sum)[8], float* destination, unsigned stride) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 8; r++)
        destination[(lane / 4 + r / 2 % 2 * 8) * stride + r / 4 * 8 + lane % 4 * 2 + r % 2] = sum[r];
}
)";

// The _rn forms are neither fused nor approximated.
std::string_view cuda_expression(Opcode opcode, Type type) {
    const bool is_float = type == Type::f32;
    switch (opcode) {
        case Opcode::invocation: return "threadIdx.x";
        case Opcode::multiply: return is_float ? "__fmul_rn({}, {})" : "";
        case Opcode::divide: return is_float ? "__fdiv_rn({}, {})" : "";
        case Opcode::minimum: return is_float ? "fminf({}, {})" : "";
        case Opcode::maximum: return is_float ? "fmaxf({}, {})" : "";
        case Opcode::reinterpret: return is_float ? "__uint_as_float({})" : "__float_as_uint({})";
        case Opcode::abs: return "fabsf({})";
        case Opcode::round: return "roundf({})";
        case Opcode::sqrt: return "__fsqrt_rn({})";
        case Opcode::log: return "logf({})";
        case Opcode::exp: return "expf({})";
        case Opcode::tanh: return "tanhf({})";
        case Opcode::sin: return "sinf({})";
        case Opcode::cos: return "cosf({})";
        case Opcode::fma: return "fmaf({}, {}, {})";
        case Opcode::shuffle: return "__shfl_sync(~0u, {}, {})";
        default: return "";
    }
}

constexpr Dialect cuda = {.index_type = "unsigned long long",
                          .index_suffix = "ull",
                          .workgroup_memory = "__shared__ __align__(16) {} {}[{}];",
                          // Constant memory would serve a warp's different entries one after another.
                          .table = "static __device__ const unsigned {}[] = {{{}}};",
                          .load4 = "*(const {1}*)({2})",
                          .store4 = "*({1}*)({2}) = make_{1}({3}, {4}, {5}, {6});",
                          .store_half = "((unsigned short*){})[{}] = (unsigned short){};",
                          .barrier = "__syncthreads();",
                          .workgroup_ids = {"blockIdx.x", "blockIdx.y", "blockIdx.z"},
                          .workgroup_counts = {"gridDim.x", "gridDim.y", "gridDim.z"},
                          .expression = cuda_expression};

}  // namespace

PrintedKernel print_cuda(const kl::Program& program) {
    SKIFF_ASSERT(program.target.subgroup_size == 32);
    const std::string entry = "skiff_" + program.name;
    return {fmt::format("{}{}\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n{}}}\n",
                        cuda_scalar_prelude, has_tiles(program) ? cuda_tile_prelude : "", program.workgroup_size, entry,
                        print_pointers(program, cuda), print_body(program, cuda)),
            entry, program.workgroup_size};
}

}  // namespace skiff
