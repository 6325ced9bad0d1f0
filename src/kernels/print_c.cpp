#include "kernels/print_c.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/result.h"

namespace skiff {
namespace {

using namespace kl;

template <class... Operands>
std::string filled(std::string_view pattern, const Operands&... operands) {
    return fmt::vformat(pattern, fmt::make_format_args(operands...));
}

std::string_view vector_name(Type type) { return type == Type::f32 ? "float4" : type == Type::i32 ? "int4" : "uint4"; }

// {3} is the result's type.
std::string_view plain_expression(Opcode opcode, Type type) {
    const bool is_float = type == Type::f32, is_signed = type == Type::i32;
    switch (opcode) {
        // Signed overflow would be undefined.
        case Opcode::add: return is_signed ? "(int)((unsigned){} + (unsigned){})" : "{} + {}";
        case Opcode::subtract: return is_signed ? "(int)((unsigned){} - (unsigned){})" : "{} - {}";
        case Opcode::multiply: return is_signed ? "(int)((unsigned){} * (unsigned){})" : "{} * {}";
        case Opcode::divide: return "{} / {}";
        case Opcode::remainder: return "{} % {}";
        case Opcode::minimum: return is_float ? "fmin({}, {})" : "min({}, {})";
        case Opcode::maximum: return is_float ? "fmax({}, {})" : "max({}, {})";
        case Opcode::bit_and: return "{} & {}";
        case Opcode::bit_or: return "{} | {}";
        case Opcode::bit_xor: return "{} ^ {}";
        case Opcode::shift_left: return is_signed ? "(int)((unsigned){} << {})" : "{} << {}";
        case Opcode::shift_right: return "{} >> {}";
        case Opcode::equal: return "{} == {}";
        case Opcode::not_equal: return "{} != {}";
        case Opcode::less: return "{} < {}";
        case Opcode::less_equal: return "{} <= {}";
        case Opcode::choose: return "{} ? {} : {}";
        case Opcode::convert: return "({3}){0}";
        case Opcode::negate: return "-({})";
        case Opcode::abs: return "fabs({})";
        case Opcode::sqrt: return "sqrt({})";
        case Opcode::log: return "log({})";
        case Opcode::exp: return "exp({})";
        case Opcode::fma: return "fma({}, {}, {})";
        case Opcode::pack_f16: return "pack_f16({}, {})";
        case Opcode::unpack_f16: return "unpack_f16({})";
        case Opcode::dot_i8: return "dot_i8({}, {}, {})";
        case Opcode::subgroup_sum: return "subgroup_sum({})";
        case Opcode::subgroup_max: return "subgroup_max({})";
        default: broken_invariant("the dialect has a form for the opcode", __FILE__, __LINE__);
    }
}

class Printer {
public:
    Printer(const Program& program, const Dialect& dialect) : program_(program), dialect_(dialect) {}

    std::string print() {
        for (size_t id = 0; id < program_.memories.size(); id++) {
            const Memory& memory = program_.memories[id];
            const std::string_view type = dialect_.type_name(memory.type);
            if (memory.space == Space::workgroup) {
                line(dialect_.workgroup_memory, type, fmt::format("m{}", id), memory.size);
            } else if (memory.space == Space::table) {
                line(dialect_.table, fmt::format("m{}", id), fmt::format("{}u", fmt::join(memory.words, "u, ")));
            } else if (!memory.is_buffer()) {
                const int size = memory.space == Space::local      ? memory.size
                                 : memory.space == Space::sum_tile ? 8
                                                                   : dialect_.factor_tile_words;
                line("{} m{}[{}];", type, id, size);
            }
        }
        for (const Instruction& instruction : program_.body) statement(instruction);
        return std::move(text_);
    }

private:
    template <class... Operands>
    void line(std::string_view pattern, const Operands&... operands) {
        text_.append(4 * depth_, ' ').append(filled(pattern, operands...)).push_back('\n');
    }

    std::string_view pattern_of(Opcode opcode, Type type) const {
        const std::string_view own = dialect_.expression(opcode, type);
        return own.empty() ? plain_expression(opcode, type) : own;
    }

    std::string literal(Type type, uint64_t bits) const {
        if (type == Type::boolean) return bits ? "true" : "false";
        if (type == Type::i32) return fmt::format("((int){})", static_cast<int32_t>(bits));
        if (type != Type::f32) return fmt::format("{}{}", bits, type == Type::u32 ? "u" : dialect_.index_suffix);
        const float value = std::bit_cast<float>(static_cast<uint32_t>(bits));
        if (std::isfinite(value)) return fmt::format("{:.8e}f", value);
        return filled(pattern_of(Opcode::reinterpret, type), fmt::format("{:#x}u", bits));
    }

    // Fills the pattern of an access to four words.
    std::string wide_access(std::string_view pattern, int id, const std::array<std::string, 5>& in) const {
        const Memory& memory = program_.memories[id];
        return filled(pattern, dialect_.address_spaces[!memory.is_buffer()], vector_name(memory.type),
                      fmt::format("m{} + {}", id, in[0]), in[1], in[2], in[3], in[4]);
    }

    std::string name(int id) const {
        const Register& value = program_.registers[id];
        return value.constant ? literal(value.type, *value.constant) : fmt::format("v{}", id);
    }

    void define(int id, std::string_view expression) {
        line("const {} v{} = {};", dialect_.type_name(program_.registers[id].type), id, expression);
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
                const bool is_id = instruction.opcode == Opcode::workgroup_id;
                const uint64_t axis = *program_.registers[instruction.operands[0]].constant;
                return define(result, (is_id ? dialect_.workgroup_ids : dialect_.workgroup_counts)[axis]);
            }
            case Opcode::load: return define(result, fmt::format("m{}[{}]", memory, in[0]));
            case Opcode::load4:
                line("const {} w{} = {};", vector_name(program_.memories[memory].type), result,
                     wide_access(dialect_.load4, memory, in));
                for (int i = 0; i < 4; i++) define(result + i, fmt::format("w{}.{}", result, "xyzw"[i]));
                return;
            case Opcode::store: return line("m{}[{}] = {};", memory, in[0], in[1]);
            case Opcode::store4: return line("{}", wide_access(dialect_.store4, memory, in));
            case Opcode::store_half: return line(dialect_.store_half, fmt::format("m{}", memory), in[0], in[1]);
            case Opcode::barrier: return line(dialect_.barrier);
            case Opcode::tile_clear: return line("tile_clear(m{});", memory);
            case Opcode::tile_load: return line("tile_load(m{}, m{} + {}, {});", memory, second, in[0], in[1]);
            case Opcode::tile_multiply_add: return line("tile_multiply_add(m{}, m{}, m{});", memory, second, third);
            case Opcode::tile_scale_rows: return line("tile_scale_rows(m{}, m{} + {});", memory, second, in[0]);
            case Opcode::tile_store:
                return line("tile_store(m{}, (float*)m{} + {}, {});", memory, second, in[0], in[1]);
            case Opcode::row_dots:
                return line("row_dots_{}(m{}, m{} + {}, {}, m{});", dialect_.type_name(program_.memories[memory].type),
                            memory, second, in[0], in[1], third);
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
                return define(result, filled(pattern_of(instruction.opcode, type), in[0], in[1], in[2],
                                             dialect_.type_name(type)));
            }
        }
    }

    const Program& program_;
    const Dialect& dialect_;
    std::string text_;
    int depth_ = 1;
};

}  // namespace

std::string_view Dialect::type_name(Type type) const {
    return std::array<std::string_view, 5>{"bool", "int", "unsigned", "float", index_type}[static_cast<int>(type)];
}

bool has_tiles(const Program& program) {
    return std::ranges::any_of(program.memories, [](const Memory& memory) { return memory.space >= Space::left_tile; });
}

std::string print_pointers(const Program& program, const Dialect& dialect) {
    std::string parameters;
    for (size_t id = 0; id < program.memories.size(); id++) {
        const Memory& memory = program.memories[id];
        if (memory.is_buffer())
            parameters += fmt::format("{}{}{}* __restrict__ m{}", parameters.empty() ? "" : ", ",
                                      memory.space == Space::input ? "const " : "", dialect.type_name(memory.type), id);
    }
    return parameters;
}

std::string print_body(const Program& program, const Dialect& dialect) { return Printer(program, dialect).print(); }

}  // namespace skiff
