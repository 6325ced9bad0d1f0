#include <algorithm>
#include <bit>
#include <cmath>

#include "base/result.h"
#include "kernels/narrow.h"
#include "kernels/print_wgsl.h"
#include "kernels/wgsl/memory.h"

namespace skiff {
namespace wgsl {
namespace {

using namespace kl;

// WGSL allows a barrier only under conditions that its compiler can prove equal for the whole workgroup. The kernel
// language asks only that they are equal, so where the proof would fail, all take the first invocation's.
constexpr std::string_view agreement = R"(var<workgroup> first_value: u32;
fn agreed(value: u32, invocation: u32) -> u32 {
    if invocation == 0u { first_value = value; }
    return workgroupUniformLoad(&first_value);
}
fn trips(begin: u32, end: u32, stride: u32) -> u32 { return select(0u, (end - begin - 1u) / stride + 1u, begin < end); }
)";

// Subgroup calls are reached by whole subgroups, which is less than a browser's compiler would ask for.
std::string_view subgroup_directives(const WgslFeatures& features) {
    return features.enables_subgroups ? "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n" : "";
}

// WGSL's own reductions run over the device's subgroup, whose size cannot be fixed.
std::string subgroup_reductions(int size, bool is_exact) {
    std::string sum = is_exact ? "    x = subgroupAdd(x);\n" : "",
                maximum = is_exact ? "    x = subgroupMax(x);\n" : "";
    for (int distance = size / 2; distance > 0 && !is_exact; distance /= 2) {
        sum += fmt::format("    x += subgroupShuffleXor(x, {}u);\n", distance);
        maximum += fmt::format("    x = max(x, subgroupShuffleXor(x, {}u));\n", distance);
    }
    const auto function = [](std::string_view name, const std::string& steps) {
        return fmt::format("fn {}(own: f32) -> f32 {{\n    var x = own;\n{}    return x;\n}}\n", name, steps);
    };
    return function("subgroup_sum", sum) + function("subgroup_max", maximum);
}

std::string_view type_name(Type type) {
    return std::array<std::string_view, 4>{"bool", "i32", "u32", "f32"}.at(static_cast<int>(type));
}

bool has_barrier(const Instruction& instruction) {
    return instruction.opcode == Opcode::barrier || std::ranges::any_of(instruction.body, has_barrier) ||
           std::ranges::any_of(instruction.otherwise, has_barrier);
}

// {3} is the result's type.
std::string_view pattern_of(Opcode opcode, Type type) {
    switch (opcode) {
        case Opcode::invocation: return "invocation";
        case Opcode::workgroup_id: return "workgroup[{}]";
        case Opcode::workgroup_count: return "workgroups[{}]";
        case Opcode::add: return "{} + {}";
        case Opcode::subtract: return "{} - {}";
        case Opcode::multiply: return "{} * {}";
        case Opcode::divide: return "{} / {}";
        case Opcode::remainder: return "{} % {}";
        case Opcode::minimum: return "min({}, {})";
        case Opcode::maximum: return "max({}, {})";
        case Opcode::bit_and: return "{} & {}";
        case Opcode::bit_or: return "{} | {}";
        case Opcode::bit_xor: return "{} ^ {}";
        case Opcode::shift_left: return type == Type::i32 ? "{} << u32({})" : "{} << {}";
        case Opcode::shift_right: return type == Type::i32 ? "{} >> u32({})" : "{} >> {}";
        case Opcode::equal: return "{} == {}";
        case Opcode::not_equal: return "{} != {}";
        case Opcode::less: return "{} < {}";
        case Opcode::less_equal: return "{} <= {}";
        case Opcode::choose: return "select({2}, {1}, {0})";
        case Opcode::convert: return "{3}({0})";
        case Opcode::reinterpret: return "bitcast<{3}>({0})";
        case Opcode::negate: return "-({})";
        case Opcode::abs: return "abs({})";
        case Opcode::sqrt: return "sqrt({})";
        case Opcode::exp: return "exp({})";
        case Opcode::log: return "log({})";
        case Opcode::fma: return "fma({}, {}, {})";
        case Opcode::unpack_f16: return "unpack2x16float({}).x";
        case Opcode::dot_i8: return "dot4I8Packed({}, {}) + {}";
        case Opcode::subgroup_sum: return "subgroup_sum({})";
        case Opcode::subgroup_max: return "subgroup_max({})";
        case Opcode::shuffle: return "subgroupShuffle({}, first_lane | {})";
        default: broken_invariant("the opcode is an expression that lower() leaves", __FILE__, __LINE__);
    }
}

class Printer {
public:
    Printer(const Program& program, const WgslLayout& layout, const WgslFeatures& features)
        : program_(program), features_(features), memories_(program, layout, features) {
        for (const Register& value : program.registers) is_uniform_.push_back(value.constant.has_value());
    }

    std::string print() {
        for (size_t id = 0; id < program_.memories.size(); id++)
            if (const Memory& memory = program_.memories[id]; memory.space == Space::local)
                line(memory.size == 1
                         ? fmt::format("var m{}: {};", id, type_name(memory.type))
                         : fmt::format("var m{}: array<{}, {}>;", id, type_name(memory.type), memory.size));
        for (const Instruction& instruction : program_.body) statement(instruction);

        const int lanes = program_.target.subgroup_size;
        std::string text = fmt::format("// {}\n{}{}{}{}", program_.name,
                                       uses_subgroups_ ? subgroup_directives(features_) : "", memories_.declarations(),
                                       uses_subgroups_ ? subgroup_reductions(lanes, features_.exact_subgroups) : "",
                                       agrees_ ? agreement : "");
        text += fmt::format(
            "@compute @workgroup_size({})\nfn main(@builtin(local_invocation_index) invocation: u32, "
            "@builtin(workgroup_id) workgroup: vec3u,\n        @builtin(num_workgroups) workgroups: vec3u{}) {{\n",
            program_.workgroup_size, uses_subgroups_ ? ", @builtin(subgroup_invocation_id) lane: u32" : "");
        if (uses_subgroups_) text += fmt::format("    let first_lane = lane & ~{}u;\n", lanes - 1);
        return text + "    let hidden_zero = workgroups.z >> 31u;\n" + body_ + "}\n";
    }

private:
    using Names = std::array<std::string, 5>;

    void line(const std::string& text) { body_.append(4 * depth_, ' ').append(text).push_back('\n'); }

    // WGSL refuses a constant that is infinite, and lets compilers reason as if no value were.
    static std::string literal(Type type, uint32_t bits) {
        if (type == Type::boolean) return bits ? "true" : "false";
        if (type == Type::i32) return fmt::format("i32({})", static_cast<int32_t>(bits));
        if (type == Type::u32) return fmt::format("{}u", bits);
        const float value = std::bit_cast<float>(bits);
        if (std::isnormal(value) || bits == 0) return fmt::format("{}f", static_cast<double>(value));
        return fmt::format("bitcast<f32>({:#x}u | hidden_zero)", bits);
    }

    std::string name(int id) const {
        const Register& value = program_.registers[id];
        return value.constant ? literal(value.type, *value.constant) : fmt::format("v{}", id);
    }

    void define(int id, const std::string& expression, bool is_uniform) {
        line(fmt::format("let v{} = {};", id, expression));
        is_uniform_[id] = is_uniform;
    }

    bool has_uniform_operands(const Instruction& instruction) const {
        return std::ranges::all_of(instruction.operands, [&](int id) { return is_uniform_[id]; });
    }

    bool needs_agreement(const Instruction& instruction) {
        const bool needs = !has_uniform_operands(instruction) && has_barrier(instruction);
        agrees_ |= needs;
        return needs;
    }

    void expression(const Instruction& instruction, Names in) {
        const auto constant = [&](int id) { return program_.registers[id].constant; };
        const int result = instruction.result;
        const Type type = program_.registers[result].type;
        Opcode opcode = instruction.opcode;
        const bool crosses_lanes =
            opcode == Opcode::subgroup_sum || opcode == Opcode::subgroup_max || opcode == Opcode::shuffle;
        if (crosses_lanes && program_.target.subgroup_size == 1) return define(result, in[0], false);
        uses_subgroups_ |= crosses_lanes;

        // In an expression of constants alone, overflow would be an error.
        if (opcode != Opcode::invocation && opcode != Opcode::workgroup_id && opcode != Opcode::workgroup_count &&
            std::ranges::all_of(instruction.operands, [&](int id) { return constant(id).has_value(); })) {
            line(fmt::format("let c{} = {};", result, in[0]));
            in[0] = fmt::format("c{}", result);
        }
        // Compilers make a guarded call of every division, which is slow to compile.
        if (type == Type::u32 && (opcode == Opcode::divide || opcode == Opcode::remainder)) {
            if (const uint64_t divisor = constant(instruction.operands[1]).value_or(0); std::has_single_bit(divisor)) {
                in[1] = literal(type, opcode == Opcode::divide ? std::countr_zero(divisor) : divisor - 1);
                opcode = opcode == Opcode::divide ? Opcode::shift_right : Opcode::bit_and;
            }
        }
        define(result, fmt::format(fmt::runtime(pattern_of(opcode, type)), in[0], in[1], in[2], type_name(type)),
               opcode != Opcode::invocation && !crosses_lanes && has_uniform_operands(instruction));
    }

    void access(const Instruction& instruction, const Names& in) {
        const int id = instruction.memories[0], result = instruction.result;
        const Memory& memory = program_.memories[id];
        if (memory.space == Space::local) {
            const std::string place = memory.size == 1 ? fmt::format("m{}", id) : fmt::format("m{}[{}]", id, in[0]);
            return result >= 0 ? define(result, place, false) : line(fmt::format("{} = {};", place, in[1]));
        }
        const auto cast = [&](Type type, const std::string& value) {
            return memory.type == Type::u32 ? value : fmt::format("bitcast<{}>({})", type_name(type), value);
        };
        const auto word = [&](int i) { return cast(Type::u32, in[i]); };
        const std::string call = fmt::format("{}({}", memories_.function_for(instruction.opcode, id), in[0]);
        const bool is_uniform = memories_.is_read_only(id) && has_uniform_operands(instruction);
        switch (instruction.opcode) {
            case Opcode::load: return define(result, cast(memory.type, call + ")"), is_uniform);
            case Opcode::load4:
                line(fmt::format("let w{} = {});", result, call));
                for (int i = 0; i < 4; i++)
                    define(result + i, cast(memory.type, fmt::format("w{}.{}", result, "xyzw"[i])), is_uniform);
                return;
            case Opcode::store: return line(fmt::format("{}, {});", call, word(1)));
            case Opcode::store4:
                return line(fmt::format("{}, vec4u({}, {}, {}, {}));", call, word(1), word(2), word(3), word(4)));
            default: return line(fmt::format("{}, {}, {});", call, in[1], in[2]));
        }
    }

    void block(const std::vector<Instruction>& body) {
        depth_++;
        for (const Instruction& instruction : body) statement(instruction);
        depth_--;
    }

    void branch(const Instruction& instruction, const std::string& condition) {
        line(needs_agreement(instruction) ? fmt::format("if agreed(u32({}), invocation) != 0u {{", condition)
                                          : fmt::format("if {} {{", condition));
        block(instruction.body);
        if (!instruction.otherwise.empty()) line("} else {");
        block(instruction.otherwise);
        line("}");
    }

    void loop(const Instruction& instruction, const Names& in) {
        const int counter = instruction.result;
        if (needs_agreement(instruction)) {
            line(fmt::format("let n{} = agreed(trips({}, {}, {}), invocation);", counter, in[0], in[1], in[2]));
            line(fmt::format("for (var i{0} = 0u; i{0} < n{0}; i{0}++) {{", counter));
            line(fmt::format("    let v{0} = {1} + i{0} * {2};", counter, in[0], in[2]));
        } else {
            line(fmt::format("for (var v{0} = {1}; v{0} < {2}; v{0} += {3}) {{", counter, in[0], in[1], in[2]));
        }
        is_uniform_[counter] = has_uniform_operands(instruction);
        block(instruction.body);
        line("}");
    }

    void statement(const Instruction& instruction) {
        Names in;
        for (size_t i = 0; i < instruction.operands.size(); i++) in[i] = name(instruction.operands[i]);
        if (instruction.memories[0] >= 0) return access(instruction, in);
        switch (instruction.opcode) {
            case Opcode::barrier: return line("workgroupBarrier();");
            case Opcode::branch: return branch(instruction, in[0]);
            case Opcode::loop: return loop(instruction, in);
            default: return expression(instruction, std::move(in));
        }
    }

    const Program& program_;
    const WgslFeatures& features_;
    SharedMemories memories_;
    std::vector<bool> is_uniform_;  // by register: whether WGSL's analysis is sure to find it equal for all
    std::string body_;
    int depth_ = 1;
    bool uses_subgroups_ = false, agrees_ = false;
};

}  // namespace
}  // namespace wgsl

std::string print_wgsl(const kl::Program& program, const WgslLayout& layout, const WgslFeatures& features) {
    SKIFF_ASSERT(!program.target.matrix_tiles && !features.native.nearest_f16);
    constexpr uint32_t axis_limit = 65535;
    const kl::Program narrowed =
        kl::narrow(kl::lower(program, features.native), {axis_limit, layout.is_flat ? 1 : axis_limit, axis_limit});
    return wgsl::Printer(narrowed, layout, features).print();
}

std::string print_wgsl_subgroup_probe(const WgslFeatures& features) {
    return fmt::format(R"({}@group(0) @binding(0) var<storage, read_write> sizes: array<u32>;
@compute @workgroup_size({})
fn main(@builtin(local_invocation_index) invocation: u32, @builtin(subgroup_size) size: u32,
        @builtin(subgroup_invocation_id) lane: u32) {{
    let is_in_order = subgroupShuffleXor(invocation, size - 1u) == (invocation ^ (size - 1u));
    sizes[invocation] = select(1u, size, is_in_order && lane == invocation % size);
}}
)",
                       wgsl::subgroup_directives(features), wgsl_probe_size);
}

}  // namespace skiff
