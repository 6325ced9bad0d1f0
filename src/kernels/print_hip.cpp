#include "kernels/print_hip.h"

#include <algorithm>

#include "base/result.h"
#include "kernels/lower.h"
#include "kernels/print_c.h"

namespace skiff {
namespace {

using namespace kl;

// hipRTC includes a header of its own. In a namespace, these names hide those that it defines.
constexpr std::string_view hip_scalar_prelude = R"(
#define SKIFF_INLINE static inline __attribute__((device, always_inline))
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
using float4 = Vector<float, 4>;
using int4 = Vector<int, 4>;
using uint4 = Vector<unsigned, 4>;

template <class T> SKIFF_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> SKIFF_INLINE T max(T a, T b) { return a < b ? b : a; }
SKIFF_INLINE unsigned lane() { return __builtin_amdgcn_workitem_id_x() % wave_size; }
SKIFF_INLINE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
SKIFF_INLINE float unpack_f16(unsigned word) { return __builtin_bit_cast(_Float16, (unsigned short)word); }
SKIFF_INLINE unsigned pack_f16(float low, float high) {
    return __builtin_bit_cast(unsigned, Vector<_Float16, 2>{(_Float16)low, (_Float16)high});
}
SKIFF_INLINE float shuffle(float x, unsigned source) {
    return __builtin_bit_cast(float, __builtin_amdgcn_ds_bpermute(source * 4, __builtin_bit_cast(int, x)));
}
SKIFF_INLINE float subgroup_sum(float x) {
    for (unsigned distance = wave_size / 2; distance > 0; distance /= 2) x += shuffle(x, lane() ^ distance);
    return x;
}
SKIFF_INLINE float subgroup_max(float x) {
    for (unsigned distance = wave_size / 2; distance > 0; distance /= 2)
        x = __builtin_fmaxf(x, shuffle(x, lane() ^ distance));
    return x;
}
)";

// By HipFeatures::Dot.
constexpr std::string_view dot_preludes[] = {
    "", "#define dot_i8(a, b, sum) __builtin_amdgcn_sdot4(a, b, sum, false)\n",
    "#define dot_i8(a, b, sum) __builtin_amdgcn_sudot4(true, a, true, b, sum, false)\n"};

// Lane 16g + i holds consecutive words of a factor's row i, and some rows of a sum's column i.
struct MatrixUnit {
    std::string_view instruction;
    int factor_words;             // of a lane; where that is a whole row, both halves of the wave hold it
    std::string_view row_of_sum;  // in register r
};

// By HipFeatures::Matrices.
constexpr MatrixUnit matrix_units[] = {{"", 4, ""},
                                       {"__builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)", 2, "4 * g + r"},
                                       {"__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c)", 8, "2 * r + g"},
                                       {"__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)", 4, "8 * g + r"}};

constexpr std::string_view hip_tile_prelude = R"(
constexpr int sum_words = 256 / wave_size;
SKIFF_INLINE unsigned row_of_sum(unsigned r) {
    const unsigned g = lane() / 16;
    return SKIFF_ROW_OF_SUM;
}
SKIFF_INLINE void tile_clear(float* sum) {
#pragma unroll
    for (int r = 0; r < sum_words; r++) sum[r] = 0;
}
SKIFF_INLINE void tile_load(unsigned* tile, const unsigned* source, unsigned stride) {
    const Vector<unsigned, 2>* pairs =
        (const Vector<unsigned, 2>*)(source + lane() % 16 * stride + lane() / 16 * factor_words % 8);
#pragma unroll
    for (int i = 0; i < factor_words; i++) tile[i] = pairs[i / 2][i % 2];
}
SKIFF_INLINE void tile_multiply_add(float* sum, const unsigned* left, const unsigned* right) {
    Vector<_Float16, 2 * factor_words> a, b;
    Vector<float, sum_words> c;
    __builtin_memcpy(&a, left, sizeof a);
    __builtin_memcpy(&b, right, sizeof b);
    __builtin_memcpy(&c, sum, sizeof c);
    c = SKIFF_MULTIPLY_ADD;
    __builtin_memcpy(sum, &c, sizeof c);
}
SKIFF_INLINE void tile_scale_rows(float* sum, const float* factors) {
#pragma unroll
    for (int r = 0; r < sum_words; r++) sum[r] *= factors[row_of_sum(r)];
}
SKIFF_INLINE void tile_store(const float* sum, float* destination, unsigned stride) {
#pragma unroll
    for (int r = 0; r < sum_words; r++) destination[row_of_sum(r) * stride + lane() % 16] = sum[r];
}
)";

std::string_view hip_expression(Opcode opcode, Type type) {
    const bool is_float = type == Type::f32;
    switch (opcode) {
        case Opcode::invocation: return "__builtin_amdgcn_workitem_id_x()";
        case Opcode::minimum: return is_float ? "__builtin_fminf({}, {})" : "";
        case Opcode::maximum: return is_float ? "__builtin_fmaxf({}, {})" : "";
        case Opcode::reinterpret:
            return is_float ? "__builtin_bit_cast(float, {})" : "__builtin_bit_cast(unsigned, {})";
        case Opcode::abs: return "__builtin_fabsf({})";
        case Opcode::sqrt: return "__builtin_sqrtf({})";
        case Opcode::log: return "__builtin_logf({})";
        case Opcode::exp: return "__builtin_expf({})";
        case Opcode::fma: return "__builtin_fmaf({}, {}, {})";
        case Opcode::shuffle: return "shuffle({}, {})";
        default: return "";
    }
}

constexpr Dialect hip = {.index_type = "unsigned long long",
                         .index_suffix = "ull",
                         .workgroup_memory = "static __attribute__((shared, aligned(16))) {} {}[{}];",
                         .table = "static constexpr unsigned {}[] = {{{}}};",
                         .load4 = "*(const {1}*)({2})",
                         .store4 = "*({1}*)({2}) = {1}{{{3}, {4}, {5}, {6}}};",
                         .store_half = "((unsigned short*){})[{}] = (unsigned short){};",
                         .barrier = "barrier();",
                         .workgroup_ids = {"__builtin_amdgcn_workgroup_id_x()", "__builtin_amdgcn_workgroup_id_y()",
                                           "__builtin_amdgcn_workgroup_id_z()"},
                         // The grid is counted in invocations.
                         .workgroup_counts = {"__builtin_amdgcn_grid_size_x() / workgroup_size",
                                              "__builtin_amdgcn_grid_size_y()", "__builtin_amdgcn_grid_size_z()"},
                         .expression = hip_expression,
                         .factor_tile_words = 8};

}  // namespace

HipFeatures hip_features(std::string_view architecture) {
    const auto is = [&](std::initializer_list<std::string_view> starts) {
        return std::ranges::any_of(starts, [&](std::string_view start) { return architecture.starts_with(start); });
    };
    if (is({"gfx908", "gfx90a", "gfx94", "gfx95"})) return {HipFeatures::signed_dot, HipFeatures::mfma, 64};
    if (is({"gfx906"})) return {HipFeatures::signed_dot, HipFeatures::no_matrices, 64};
    if (is({"gfx8", "gfx9"})) return {.wave_size = 64};
    if (is({"gfx1011", "gfx1012", "gfx103"})) return {HipFeatures::signed_dot};
    if (is({"gfx110", "gfx115"})) return {HipFeatures::mixed_dot, HipFeatures::wmma_gfx11};
    if (is({"gfx120"})) return {HipFeatures::mixed_dot, HipFeatures::wmma_gfx12};
    return {};
}

std::string print_hip(const Program& program, const HipFeatures& features) {
    SKIFF_ASSERT(program.target.subgroup_size == features.wave_size);
    std::string prelude = fmt::format("constexpr unsigned wave_size = {}, workgroup_size = {};{}{}", features.wave_size,
                                      program.workgroup_size, hip_scalar_prelude, dot_preludes[features.dot]);
    if (has_tiles(program)) {
        const MatrixUnit& unit = matrix_units[features.matrices];
        SKIFF_ASSERT(!unit.instruction.empty());
        prelude += fmt::format(
            "#define SKIFF_MULTIPLY_ADD {}\n#define SKIFF_ROW_OF_SUM {}\nconstexpr int factor_words = {};{}",
            unit.instruction, unit.row_of_sum, unit.factor_words, hip_tile_prelude);
    }
    const NativeOps native = {
        .exact_division = true, .nearest_f16 = true, .integer_dot = features.dot != HipFeatures::no_dot};
    return fmt::format(
        "#pragma clang fp contract(off)\nnamespace skiff {{\n{0}\n"
        "extern \"C\" __attribute__((global, amdgpu_flat_work_group_size({1}, {1}))) void skiff_{2}({3}) "
        "{{\n{4}}}\n}}\n",
        prelude, program.workgroup_size, program.name, print_pointers(program, hip),
        print_body(lower(program, native), hip));
}

}  // namespace skiff
