#include "kernels/print_cuda.h"

#include <bit>
#include <cmath>

#include "kernels/program.h"

namespace skiff {
namespace {

using namespace kl;

constexpr std::string_view scalar_prelude = R"(#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__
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

// Tiles are held as mma.m16n8k16 wants them, with or without that instruction. For lane 4g + t, a factor's register
// 2p + i is word t + 4p of row g + 8i, and a sum's register 4h + 2i + j is column 8h + 2t + j of row g + 8i.
constexpr std::string_view tile_prelude = R"(
SKIFF_INLINE void tile_clear(float (&sum)[8]) {
#pragma unroll
    for (int r = 0; r < 8; r++) sum[r] = 0;
}
SKIFF_INLINE void tile_load(unsigned (&tile)[4], const unsigned* source, unsigned stride) {
    const unsigned lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 800
    const unsigned address = (unsigned)__cvta_generic_to_shared(source + lane % 16 * stride + lane / 16 * 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tile[0]), "=r"(tile[1]), "=r"(tile[2]), "=r"(tile[3]) : "r"(address) : "memory");
#else
#pragma unroll
    for (int r = 0; r < 4; r++) tile[r] = source[(lane / 4 + r % 2 * 8) * stride + lane % 4 + r / 2 * 4];
#endif
}
SKIFF_INLINE void tile_multiply_add(float (&sum)[8], const unsigned (&left)[4], const unsigned (&right)[4]) {
#if __CUDA_ARCH__ >= 800
#pragma unroll
    for (int h = 0; h < 2; h++)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sum[4 * h]), "+f"(sum[4 * h + 1]), "+f"(sum[4 * h + 2]), "+f"(sum[4 * h + 3])
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[h]), "r"(right[h + 2]));
#else
    const unsigned lane = threadIdx.x % 32;
#pragma unroll 1
    for (unsigned t = 0; t < 4; t++) {
#pragma unroll
        for (int p = 0; p < 2; p++) {
            unsigned rows[2], columns[4];
#pragma unroll
            for (int i = 0; i < 2; i++) rows[i] = __shfl_sync(~0u, left[2 * p + i], lane / 4 * 4 + t);
#pragma unroll
            for (int c = 0; c < 4; c++) columns[c] = __shfl_sync(~0u, right[2 * p + c / 2], lane % 4 * 8 + c % 2 * 4 + t);
#pragma unroll
            for (int r = 0; r < 8; r++) {
                const unsigned a = rows[r / 2 % 2], b = columns[r / 4 * 2 + r % 2];
                sum[r] = fmaf(unpack_f16(a >> 16), unpack_f16(b >> 16), fmaf(unpack_f16(a), unpack_f16(b), sum[r]));
            }
        }
    }
#endif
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

std::string_view type_name(Type type) {
    constexpr std::array names = {"bool", "int", "unsigned", "float", "unsigned long long"};
    return names[static_cast<int>(type)];
}

std::string_view vector_name(Type type) { return type == Type::f32 ? "float4" : type == Type::i32 ? "int4" : "uint4"; }

std::string literal(Type type, uint64_t bits) {
    if (type == Type::boolean) return bits ? "true" : "false";
    if (type == Type::i32) return fmt::format("int({})", static_cast<int32_t>(bits));
    if (type != Type::f32) return fmt::format("{}{}", bits, type == Type::u32 ? "u" : "ull");
    const float value = std::bit_cast<float>(static_cast<uint32_t>(bits));
    return std::isfinite(value) ? fmt::format("{:.8e}f", value) : fmt::format("__uint_as_float({:#x}u)", bits);
}

// An expression with {} for the operands, and {3} for the result's type.
std::string_view pattern(Opcode opcode, Type type) {
    const bool is_float = type == Type::f32, is_signed = type == Type::i32;
    switch (opcode) {
        case Opcode::invocation: return "threadIdx.x";
        // Signed overflow would be undefined. The _rn forms are neither fused nor approximated.
        case Opcode::add: return is_signed ? "int(unsigned({}) + unsigned({}))" : "{} + {}";
        case Opcode::subtract: return is_signed ? "int(unsigned({}) - unsigned({}))" : "{} - {}";
        case Opcode::multiply:
            return is_float ? "__fmul_rn({}, {})" : is_signed ? "int(unsigned({}) * unsigned({}))" : "{} * {}";
        case Opcode::divide: return is_float ? "__fdiv_rn({}, {})" : "{} / {}";
        case Opcode::remainder: return "{} % {}";
        case Opcode::minimum: return is_float ? "fminf({}, {})" : "min({}, {})";
        case Opcode::maximum: return is_float ? "fmaxf({}, {})" : "max({}, {})";
        case Opcode::bit_and: return "{} & {}";
        case Opcode::bit_or: return "{} | {}";
        case Opcode::bit_xor: return "{} ^ {}";
        case Opcode::shift_left: return is_signed ? "int(unsigned({}) << {})" : "{} << {}";
        case Opcode::shift_right: return "{} >> {}";
        case Opcode::equal: return "{} == {}";
        case Opcode::not_equal: return "{} != {}";
        case Opcode::less: return "{} < {}";
        case Opcode::less_equal: return "{} <= {}";
        case Opcode::choose: return "{} ? {} : {}";
        case Opcode::convert: return "({3}){0}";
        case Opcode::reinterpret: return is_float ? "__uint_as_float({})" : "__float_as_uint({})";
        case Opcode::negate: return "-({})";
        case Opcode::abs: return "fabsf({})";
        case Opcode::round: return "roundf({})";
        case Opcode::sqrt: return "__fsqrt_rn({})";
        case Opcode::log: return "logf({})";
        case Opcode::exp: return "expf({})";
        case Opcode::tanh: return "tanhf({})";
        case Opcode::sin: return "sinf({})";
        case Opcode::cos: return "cosf({})";
        case Opcode::fma: return "fmaf({}, {}, {})";
        case Opcode::pack_f16: return "pack_f16({}, {})";
        case Opcode::unpack_f16: return "unpack_f16({})";
        case Opcode::dot_i8: return "dot_i8({}, {}, {})";
        case Opcode::subgroup_sum: return "subgroup_sum({})";
        case Opcode::subgroup_max: return "subgroup_max({})";
        case Opcode::shuffle: return "__shfl_sync(~0u, {}, {})";
        default: broken_invariant("the opcode is an expression", __FILE__, __LINE__);
    }
}

class Printer {
public:
    explicit Printer(const Program& program) : program_(program) {}

    std::string print(const std::string& entry) {
        std::string parameters;
        bool has_tiles = false;
        for (size_t id = 0; id < program_.memories.size(); id++) {
            const Memory& memory = program_.memories[id];
            const std::string_view type = type_name(memory.type);
            has_tiles |= memory.space >= Space::left_tile;
            if (memory.is_buffer()) {
                parameters += fmt::format("{}{}{}* __restrict__ m{}", parameters.empty() ? "" : ", ",
                                          memory.space == Space::input ? "const " : "", type, id);
            } else if (memory.space == Space::workgroup) {
                line("__shared__ __align__(16) {} m{}[{}];", type, id, memory.size);
            } else {
                const int size = memory.space == Space::local ? memory.size : memory.space == Space::sum_tile ? 8 : 4;
                line("{} m{}[{}];", type, id, size);
            }
        }
        for (const Instruction& instruction : program_.body) statement(instruction);
        return fmt::format("{}{}\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n{}}}\n", scalar_prelude,
                           has_tiles ? tile_prelude : "", program_.workgroup_size, entry, parameters, text_);
    }

private:
    template <class... Args>
    void line(fmt::format_string<Args...> format, Args&&... args) {
        text_.append(4 * depth_, ' ').append(fmt::vformat(format, fmt::make_format_args(args...))).push_back('\n');
    }

    std::string name(int id) const {
        const Register& value = program_.registers[id];
        return value.constant ? literal(value.type, *value.constant) : fmt::format("v{}", id);
    }

    void define(int id, const std::string& expression) {
        line("const {} v{} = {};", type_name(program_.registers[id].type), id, expression);
    }

    void block(const std::vector<Instruction>& body) {
        depth_++;
        for (const Instruction& instruction : body) statement(instruction);
        depth_--;
    }

    void statement(const Instruction& instruction) {
        std::array<std::string, 5> in;
        for (size_t i = 0; i < instruction.operands.size(); i++) in[i] = name(instruction.operands[i]);
        const int result = instruction.result;
        const auto [memory, second, third] = instruction.memories;
        switch (instruction.opcode) {
            case Opcode::workgroup_id:
            case Opcode::workgroup_count: {
                const char axis = "xyz"[*program_.registers[instruction.operands[0]].constant];
                const bool is_id = instruction.opcode == Opcode::workgroup_id;
                return define(result, fmt::format("{}.{}", is_id ? "blockIdx" : "gridDim", axis));
            }
            case Opcode::load: return define(result, fmt::format("m{}[{}]", memory, in[0]));
            case Opcode::load4:
                line("const {0} w{1} = *(const {0}*)(m{2} + {3});", vector_name(program_.memories[memory].type), result,
                     memory, in[0]);
                for (int i = 0; i < 4; i++) define(result + i, fmt::format("w{}.{}", result, "xyzw"[i]));
                return;
            case Opcode::store: return line("m{}[{}] = {};", memory, in[0], in[1]);
            case Opcode::store4:
                return line("*({0}*)(m{1} + {2}) = make_{0}({3}, {4}, {5}, {6});",
                            vector_name(program_.memories[memory].type), memory, in[0], in[1], in[2], in[3], in[4]);
            case Opcode::store_half:
                return line("((unsigned short*)m{})[{}] = (unsigned short){};", memory, in[0], in[1]);
            case Opcode::barrier: return line("__syncthreads();");
            case Opcode::tile_clear: return line("tile_clear(m{});", memory);
            case Opcode::tile_load: return line("tile_load(m{}, m{} + {}, {});", memory, second, in[0], in[1]);
            case Opcode::tile_multiply_add: return line("tile_multiply_add(m{}, m{}, m{});", memory, second, third);
            case Opcode::tile_scale_rows: return line("tile_scale_rows(m{}, m{} + {});", memory, second, in[0]);
            case Opcode::tile_store:
                return line("tile_store(m{}, (float*)m{} + {}, {});", memory, second, in[0], in[1]);
            case Opcode::branch:
                line("if ({}) {{", in[0]);
                block(instruction.body);
                if (!instruction.otherwise.empty()) line("}} else {{");
                block(instruction.otherwise);
                return line("}}");
            case Opcode::loop:
                line("for (unsigned v{0} = {1}; v{0} < {2}; v{0} += {3}) {{", result, in[0], in[1], in[2]);
                block(instruction.body);
                return line("}}");
            default: {
                const Type type = program_.registers[result].type;
                const std::string_view cast = type_name(type);
                return define(result, fmt::vformat(pattern(instruction.opcode, type),
                                                   fmt::make_format_args(in[0], in[1], in[2], cast)));
            }
        }
    }

    const Program& program_;
    std::string text_;
    int depth_ = 1;
};

}  // namespace

PrintedKernel print_cuda(const kl::Program& program) {
    SKIFF_ASSERT(program.target.subgroup_size == 32);
    const std::string entry = "skiff_" + program.name;
    return {Printer(program).print(entry), entry, program.workgroup_size};
}

}  // namespace skiff
