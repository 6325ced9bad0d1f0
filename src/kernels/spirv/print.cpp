#include <spirv/unified1/GLSL.std.450.h>

#include <algorithm>
#include <utility>

#include "base/result.h"
#include "kernels/print_spirv.h"
#include "kernels/spirv/module.h"

namespace skiff {
namespace spirv {
namespace {

using namespace kl;

// SPV_KHR_cooperative_matrix, which is newer than the headers of some systems.
namespace matrices {
constexpr auto capability = static_cast<spv::Capability>(6022);
constexpr auto type = static_cast<spv::Op>(4456), load = static_cast<spv::Op>(4457), store = static_cast<spv::Op>(4458),
               multiply_add = static_cast<spv::Op>(4459);
constexpr uint32_t row_major = 0, column_major = 1;
}  // namespace matrices

bool is_tile(const Memory& memory) {
    return memory.space == Space::left_tile || memory.space == Space::right_tile || memory.space == Space::sum_tile;
}

// A tile is a grid of the device's own matrices, each in a variable.
struct Tile {
    Id type;
    int piece_rows, piece_columns;
    std::vector<Id> pieces;

    Id at(int row, int column) const {
        return pieces[row / piece_rows * (tile_size / piece_columns) + column / piece_columns];
    }
};

// Signed and unsigned integers share their SPIR-V type; the instructions tell them apart.
class Printer {
public:
    Printer(const Program& program, const SpirvFeatures& features)
        : program_(program),
          features_(features),
          has_tiles_(std::ranges::any_of(program.memories, is_tile)),
          values_(program.registers.size()),
          memories_(program.memories.size()),
          in_fours_(program.memories.size()) {}

    Words print() {
        module_.require(spv::CapabilityShader);
        module_.require(spv::CapabilityInt64);
        module_.require(spv::CapabilityPhysicalStorageBufferAddresses);
        module_.add(Section::imports, spv::OpExtInstImport, with_text({library_}, "GLSL.std.450"));
        const Id nothing = module_.type(spv::OpTypeVoid);
        const Id function = module_.value(spv::OpFunction, nothing, {0, module_.type(spv::OpTypeFunction, {nothing})},
                                          Section::variables);
        module_.add(Section::variables, spv::OpLabel, {module_.new_id()});
        find_wide_accesses(program_.body);
        declare_memories();
        block(program_.body);
        emit(spv::OpReturn, {});
        emit(spv::OpFunctionEnd, {});
        declare_entry(function);
        return module_.finish();
    }

private:
    // ---- Types and values

    Id type_of(Type type) const {
        return type == Type::boolean ? bool_ : type == Type::f32 ? float_ : type == Type::index ? long_ : word_;
    }
    Type type_at(int id) const { return program_.registers[id].type; }
    Id vector_of(Id type, uint32_t count) { return module_.type(spv::OpTypeVector, {type, count}); }
    Id array_of(Id type, uint32_t count) { return module_.type(spv::OpTypeArray, {type, number(count)}); }
    Id pointer_to(spv::StorageClass storage, Id type) { return module_.type(spv::OpTypePointer, {storage, type}); }
    Id half() { return module_.require(spv::CapabilityFloat16), module_.type(spv::OpTypeFloat, {16}); }

    Id constant(Type type, uint64_t bits) {
        if (type == Type::boolean) return module_.constant(bits ? spv::OpConstantTrue : spv::OpConstantFalse, bool_);
        Words words = {static_cast<uint32_t>(bits)};
        if (type == Type::index) words.push_back(bits >> 32);
        return module_.constant(spv::OpConstant, type_of(type), words);
    }
    Id number(uint32_t value) { return constant(Type::u32, value); }

    Id use(int id) {
        const Register& source = program_.registers[id];
        if (!values_[id]) values_[id] = constant(source.type, *source.constant);
        return values_[id];
    }

    void emit(spv::Op op, const Words& operands) { module_.add(Section::code, op, operands); }
    Id value(spv::Op op, Id type, const Words& operands) { return module_.value(op, type, operands); }
    Id call(GLSLstd450 function, Id type, Words operands) {
        operands.insert(operands.begin(), {library_, function});
        return value(spv::OpExtInst, type, operands);
    }
    void decorate(const Words& operands) { module_.add(Section::decorations, spv::OpDecorate, operands); }
    Id unfused(Id result) { return decorate({result, spv::DecorationNoContraction}), result; }

    // ---- Declarations

    Id global(spv::StorageClass storage, Id type) {
        return interface_.emplace_back(
            module_.value(spv::OpVariable, pointer_to(storage, type), {storage}, Section::globals));
    }
    Id local(Id type) {
        return module_.value(spv::OpVariable, pointer_to(spv::StorageClassFunction, type), {spv::StorageClassFunction},
                             Section::variables);
    }

    Id built_in(spv::BuiltIn kind, uint32_t axis) {
        Id& variable = built_ins_[kind];
        if (!variable) {
            variable = global(spv::StorageClassInput, vector_of(word_, 3));
            decorate({variable, spv::DecorationBuiltIn, kind});
        }
        return value(spv::OpCompositeExtract, word_, {value(spv::OpLoad, vector_of(word_, 3), {variable}), axis});
    }

    // Workgroup memory cannot be cast, so where four words move at once it is an array of vectors.
    void find_wide_accesses(const std::vector<Instruction>& body) {
        for (const Instruction& instruction : body) {
            const auto [first, second, third] = instruction.memories;
            if (instruction.opcode == Opcode::load4 || instruction.opcode == Opcode::store4) in_fours_[first] = true;
            if (second >= 0) in_fours_[second] = true;
            find_wide_accesses(instruction.body);
            find_wide_accesses(instruction.otherwise);
        }
    }

    std::vector<Id> load_addresses(int count) {
        if (count == 0) return {};
        const bool in_table = count > features_.most_pushed_addresses;
        const int pushed = in_table ? 1 : count;
        const Id layout = module_.type(spv::OpTypeStruct, Words(pushed, long_));
        decorate({layout, spv::DecorationBlock});
        const Id constants = global(spv::StorageClassPushConstant, layout);
        std::vector<Id> addresses;
        for (uint32_t i = 0; std::cmp_less(i, pushed); i++) {
            module_.add(Section::decorations, spv::OpMemberDecorate, {layout, i, spv::DecorationOffset, 8 * i});
            const Id member =
                value(spv::OpAccessChain, pointer_to(spv::StorageClassPushConstant, long_), {constants, number(i)});
            addresses.push_back(value(spv::OpLoad, long_, {member}));
        }
        if (!in_table) return addresses;
        const Id table = addresses[0];
        addresses.clear();
        for (int i = 0; i < count; i++) {
            const Id entry = buffer_pointer(table, constant(Type::index, i), 8, long_);
            addresses.push_back(value(spv::OpLoad, long_, {entry, spv::MemoryAccessAlignedMask, 8}));
        }
        return addresses;
    }

    Tile declare_tile(Space space) {
        const auto [m, n, k] = features_.matrix_shape;
        SKIFF_ASSERT(m > 0);
        module_.require(matrices::capability, "SPV_KHR_cooperative_matrix");
        const uint32_t role = space == Space::left_tile ? 0 : space == Space::right_tile ? 1 : 2;
        Tile tile = {0, space == Space::right_tile ? k : m, space == Space::left_tile ? k : n};
        tile.type =
            module_.type(matrices::type, {space == Space::sum_tile ? float_ : half(), number(spv::ScopeSubgroup),
                                          number(tile.piece_rows), number(tile.piece_columns), number(role)});
        tile.pieces.resize(tile_size * tile_size / (tile.piece_rows * tile.piece_columns));
        for (Id& piece : tile.pieces) piece = local(tile.type);
        return tile;
    }

    Id declare_table(std::span<const uint32_t> words) {
        Words entries;
        for (const uint32_t word : words) entries.push_back(number(word));
        const Id type = array_of(word_, entries.size());
        return interface_.emplace_back(module_.value(
            spv::OpVariable, pointer_to(spv::StorageClassPrivate, type),
            {spv::StorageClassPrivate, module_.constant(spv::OpConstantComposite, type, entries)}, Section::globals));
    }

    void declare_memories() {
        const std::vector<Id> addresses = load_addresses(std::ranges::count_if(program_.memories, &Memory::is_buffer));
        auto address = addresses.begin();
        for (int id = 0; id < std::ssize(program_.memories); id++) {
            const Memory& memory = program_.memories[id];
            const Id element = type_of(memory.type);
            if (memory.is_buffer()) {
                memories_[id] = *address++;
            } else if (is_tile(memory)) {
                tiles_.emplace(id, declare_tile(memory.space));
            } else if (memory.space == Space::table) {
                memories_[id] = declare_table(memory.words);
            } else if (memory.space == Space::local) {
                memories_[id] = local(array_of(element, memory.size));
            } else {
                memories_[id] = global(spv::StorageClassWorkgroup,
                                       in_fours_[id] ? array_of(vector_of(element, 4), (memory.size + 3) / 4)
                                                     : array_of(element, memory.size));
            }
        }
    }

    void declare_entry(Id function) {
        if (has_tiles_) module_.require(spv::CapabilityVulkanMemoryModel);
        module_.add(Section::header, spv::OpMemoryModel,
                    {spv::AddressingModelPhysicalStorageBuffer64,
                     has_tiles_ ? spv::MemoryModelVulkan : spv::MemoryModelGLSL450});
        Words entry = with_text({spv::ExecutionModelGLCompute, function}, "main");
        entry.insert(entry.end(), interface_.begin(), interface_.end());
        module_.add(Section::header, spv::OpEntryPoint, entry);
        module_.add(Section::header, spv::OpExecutionMode,
                    {function, spv::ExecutionModeLocalSize, static_cast<uint32_t>(program_.workgroup_size), 1, 1});
        const auto control = [&](spv::Capability capability, spv::ExecutionMode mode, uint32_t bits) {
            module_.require(capability);
            module_.add(Section::header, spv::OpExecutionMode, {function, mode, bits});
        };
        if (features_.keeps_specials)
            control(spv::CapabilitySignedZeroInfNanPreserve, spv::ExecutionModeSignedZeroInfNanPreserve, 32);
        if (packs_halves_) control(spv::CapabilityRoundingModeRTE, spv::ExecutionModeRoundingModeRTE, 16);
        if (features_.native.nearest_f16 && (packs_halves_ || unpacks_halves_))
            control(spv::CapabilityDenormPreserve, spv::ExecutionModeDenormPreserve, 16);
        module_.add(Section::names, spv::OpName, with_text({function}, program_.name));
    }

    // ---- Memory

    Id buffer_pointer(Id address, Id position, uint32_t unit_bytes, Id type) {
        const Id offset = value(spv::OpIMul, long_, {position, constant(Type::index, unit_bytes)});
        return value(spv::OpConvertUToPtr, pointer_to(spv::StorageClassPhysicalStorageBuffer, type),
                     {value(spv::OpIAdd, long_, {address, offset})});
    }

    Id quarter(Id position) { return value(spv::OpShiftRightLogical, word_, {position, number(2)}); }

    // Of one word, or of four.
    struct Access {
        Id type, pointer;
        Words flags;

        Words then(Words operands) const {
            operands.insert(operands.begin(), pointer);
            operands.insert(operands.end(), flags.begin(), flags.end());
            return operands;
        }
    };

    Access access(int id, Id position, uint32_t words) {
        const Memory& memory = program_.memories[id];
        const Id type = words == 1 ? type_of(memory.type) : vector_of(type_of(memory.type), words);
        if (memory.is_buffer())
            return {type, buffer_pointer(memories_[id], position, 4, type), {spv::MemoryAccessAlignedMask, 4 * words}};
        if (memory.space == Space::table)
            return {type,
                    value(spv::OpAccessChain, pointer_to(spv::StorageClassPrivate, type), {memories_[id], position})};
        const bool is_local = memory.space == Space::local;
        Words chain = {memories_[id], in_fours_[id] ? quarter(position) : position};
        if (in_fours_[id] && words == 1) chain.push_back(value(spv::OpBitwiseAnd, word_, {position, number(3)}));
        const Id pointer = pointer_to(is_local ? spv::StorageClassFunction : spv::StorageClassWorkgroup, type);
        return {type, value(spv::OpAccessChain, pointer, chain),
                has_tiles_ && !is_local ? Words{spv::MemoryAccessNonPrivatePointerMask} : Words{}};
    }

    void store_half(Id address, Id position, Id bits) {
        if (features_.half_stores) {
            module_.require(spv::CapabilityStorageBuffer16BitAccess);
            const Id type = module_.type(spv::OpTypeInt, {16, 0});
            return emit(spv::OpStore, {buffer_pointer(address, position, 2, type), value(spv::OpUConvert, type, {bits}),
                                       spv::MemoryAccessAlignedMask, 2});
        }
        const Id word =
            buffer_pointer(address, value(spv::OpShiftRightLogical, long_, {position, number(1)}), 4, word_);
        const Id side = value(spv::OpBitwiseAnd, word_, {value(spv::OpUConvert, word_, {position}), number(1)});
        const Id shift = value(spv::OpIMul, word_, {side, number(16)});
        const Id mask = value(spv::OpShiftLeftLogical, word_, {number(0xffff), shift});
        const Id own = value(spv::OpBitwiseAnd, word_, {value(spv::OpShiftLeftLogical, word_, {bits, shift}), mask});
        const Id scope = number(has_tiles_ ? spv::ScopeQueueFamily : spv::ScopeDevice), relaxed = number(0);
        value(spv::OpAtomicAnd, word_, {word, scope, relaxed, value(spv::OpNot, word_, {mask})});
        value(spv::OpAtomicOr, word_, {word, scope, relaxed, own});
    }

    void barrier() {
        uint32_t semantics = spv::MemorySemanticsAcquireReleaseMask | spv::MemorySemanticsWorkgroupMemoryMask;
        if (has_tiles_) semantics |= spv::MemorySemanticsMakeAvailableMask | spv::MemorySemanticsMakeVisibleMask;
        emit(spv::OpControlBarrier, {number(spv::ScopeWorkgroup), number(spv::ScopeWorkgroup), number(semantics)});
    }

    // ---- Tiles

    void move_tile(const Instruction& instruction) {
        const auto [id, shared, unused] = instruction.memories;
        const Tile& tile = tiles_.at(id);
        const bool is_store = instruction.opcode == Opcode::tile_store;
        const bool by_columns = program_.memories[id].space == Space::right_tile;
        const Id start = use(instruction.operands[0]),
                 layout = number(by_columns ? matrices::column_major : matrices::row_major);
        const auto stride = static_cast<uint32_t>(*program_.registers[instruction.operands[1]].constant);
        for (int row = 0; row < tile_size; row += tile.piece_rows) {
            for (int column = 0; column < tile_size; column += tile.piece_columns) {
                const int line = by_columns ? column : row, within = by_columns ? row : column;
                const Id offset = number(line * stride + (is_store ? within : within / 2));
                const Access place = access(shared, value(spv::OpIAdd, word_, {start, offset}), 4);
                if (is_store) {
                    const Id sums = value(spv::OpLoad, tile.type, {tile.at(row, column)});
                    emit(matrices::store, place.then({sums, layout, number(stride / 4)}));
                } else {
                    const Id piece = value(matrices::load, tile.type, place.then({layout, number(stride / 4)}));
                    emit(spv::OpStore, {tile.at(row, column), piece});
                }
            }
        }
    }

    // Read by columns with a stride of zero, the factors make a matrix with one in each row.
    void scale_rows(const Tile& sum, int factors, Id position) {
        for (int row = 0; row < tile_size; row += sum.piece_rows) {
            const Access place = access(factors, value(spv::OpIAdd, word_, {position, number(row)}), 4);
            const Id scales = value(matrices::load, sum.type, place.then({number(matrices::column_major), number(0)}));
            for (int column = 0; column < tile_size; column += sum.piece_columns) {
                const Id piece = value(spv::OpLoad, sum.type, {sum.at(row, column)});
                emit(spv::OpStore, {sum.at(row, column), value(spv::OpFMul, sum.type, {piece, scales})});
            }
        }
    }

    void multiply_tiles(const Tile& sum, const Tile& left, const Tile& right) {
        const auto piece = [&](const Tile& tile, int row, int column) {
            return value(spv::OpLoad, tile.type, {tile.at(row, column)});
        };
        for (int row = 0; row < tile_size; row += sum.piece_rows) {
            for (int column = 0; column < tile_size; column += sum.piece_columns) {
                Id total = piece(sum, row, column);
                for (int k = 0; k < tile_size; k += left.piece_columns)
                    total =
                        value(matrices::multiply_add, sum.type, {piece(left, row, k), piece(right, k, column), total});
                emit(spv::OpStore, {sum.at(row, column), total});
            }
        }
    }

    // ---- Expressions

    Id convert(Type from, Type to, Id x) {
        if (type_of(from) == type_of(to)) return x;
        if (to == Type::f32) return value(from == Type::i32 ? spv::OpConvertSToF : spv::OpConvertUToF, float_, {x});
        if (from == Type::f32) return value(to == Type::i32 ? spv::OpConvertFToS : spv::OpConvertFToU, word_, {x});
        return value(from == Type::i32 ? spv::OpSConvert : spv::OpUConvert, type_of(to), {x});
    }

    Id unpack_f16(Id word) {
        unpacks_halves_ = true;
        if (!features_.native.nearest_f16)
            return value(spv::OpCompositeExtract, float_,
                         {call(GLSLstd450UnpackHalf2x16, vector_of(float_, 2), {word}), 0});
        const Id halves = value(spv::OpBitcast, vector_of(half(), 2), {word});
        return value(spv::OpFConvert, float_, {value(spv::OpCompositeExtract, half(), {halves, 0})});
    }

    Id pack_f16(const Words& floats) {
        packs_halves_ = true;
        const Id pair = value(spv::OpCompositeConstruct, vector_of(float_, 2), floats);
        return value(spv::OpBitcast, word_, {value(spv::OpFConvert, vector_of(half(), 2), {pair})});
    }

    Id dot_i8(const Words& in) {
        module_.require(spv::CapabilityDotProductKHR, "SPV_KHR_integer_dot_product");
        module_.require(spv::CapabilityDotProductInput4x8BitPackedKHR);
        const Id dot = value(spv::OpSDotKHR, word_, {in[0], in[1], spv::PackedVectorFormatPackedVectorFormat4x8BitKHR});
        return value(spv::OpIAdd, word_, {dot, in[2]});
    }

    Id across_subgroup(spv::Op op, const Words& in) {
        if (program_.target.subgroup_size == 1) return in[0];
        const Id scope = number(spv::ScopeSubgroup);
        if (op == spv::OpGroupNonUniformShuffle) {
            module_.require(spv::CapabilityGroupNonUniformShuffle);
            return value(op, float_, {scope, in[0], in[1]});
        }
        module_.require(spv::CapabilityGroupNonUniformArithmetic);
        return value(op, float_, {scope, spv::GroupOperationReduce, in[0]});
    }

    Id expression(const Instruction& instruction, const Words& in) {
        using namespace spv;
        using spv::Op;
        const Type result = type_at(instruction.result);
        const Type operand = in.empty() ? result : type_at(instruction.operands[0]);
        const Id type = type_of(result);
        const bool is_float = operand == Type::f32, is_signed = operand == Type::i32,
                   is_bool = operand == Type::boolean;
        const auto pick = [&](auto for_float, auto for_signed, auto for_unsigned) {
            return is_float ? for_float : is_signed ? for_signed : for_unsigned;
        };
        const auto arithmetic = [&](Op for_float, Op for_integer) {
            return is_float ? unfused(value(for_float, type, in)) : value(for_integer, type, in);
        };
        const auto axis = [&] { return static_cast<uint32_t>(*program_.registers[instruction.operands[0]].constant); };
        switch (instruction.opcode) {
            case Opcode::invocation: return built_in(BuiltInLocalInvocationId, 0);
            case Opcode::workgroup_id: return built_in(BuiltInWorkgroupId, axis());
            case Opcode::workgroup_count: return built_in(BuiltInNumWorkgroups, axis());
            case Opcode::add: return arithmetic(OpFAdd, OpIAdd);
            case Opcode::subtract: return arithmetic(OpFSub, OpISub);
            case Opcode::multiply: return arithmetic(OpFMul, OpIMul);
            case Opcode::divide: return arithmetic(OpFDiv, is_signed ? OpSDiv : OpUDiv);
            case Opcode::remainder:
                // Vulkan leaves OpSRem undefined for negative operands, and NVIDIA's driver 580 gets some 64-bit OpUMod
                // wrong.
                return value(OpISub, type,
                             {in[0], value(OpIMul, type, {value(is_signed ? OpSDiv : OpUDiv, type, in), in[1]})});
            case Opcode::minimum: return call(pick(GLSLstd450NMin, GLSLstd450SMin, GLSLstd450UMin), type, in);
            case Opcode::maximum: return call(pick(GLSLstd450NMax, GLSLstd450SMax, GLSLstd450UMax), type, in);
            case Opcode::bit_and: return value(is_bool ? OpLogicalAnd : OpBitwiseAnd, type, in);
            case Opcode::bit_or: return value(is_bool ? OpLogicalOr : OpBitwiseOr, type, in);
            case Opcode::bit_xor: return value(OpBitwiseXor, type, in);
            case Opcode::shift_left: return value(OpShiftLeftLogical, type, in);
            case Opcode::shift_right: return value(is_signed ? OpShiftRightArithmetic : OpShiftRightLogical, type, in);
            case Opcode::equal: return value(is_bool ? OpLogicalEqual : is_float ? OpFOrdEqual : OpIEqual, type, in);
            case Opcode::not_equal:
                return value(is_bool ? OpLogicalNotEqual : is_float ? OpFUnordNotEqual : OpINotEqual, type, in);
            case Opcode::less: return value(pick(OpFOrdLessThan, OpSLessThan, OpULessThan), type, in);
            case Opcode::less_equal:
                return value(pick(OpFOrdLessThanEqual, OpSLessThanEqual, OpULessThanEqual), type, in);
            case Opcode::choose: return value(OpSelect, type, in);
            case Opcode::convert: return convert(operand, result, in[0]);
            case Opcode::reinterpret: return value(OpBitcast, type, in);
            case Opcode::negate: return value(OpFNegate, type, in);
            case Opcode::abs: return call(GLSLstd450FAbs, type, in);
            case Opcode::sqrt: return call(GLSLstd450Sqrt, type, in);
            case Opcode::exp: return call(GLSLstd450Exp, type, in);
            case Opcode::log: return call(GLSLstd450Log, type, in);
            case Opcode::fma: return unfused(call(GLSLstd450Fma, type, in));
            case Opcode::pack_f16: return pack_f16(in);
            case Opcode::unpack_f16: return unpack_f16(in[0]);
            case Opcode::dot_i8: return dot_i8(in);
            case Opcode::subgroup_sum: return across_subgroup(OpGroupNonUniformFAdd, in);
            case Opcode::subgroup_max: return across_subgroup(OpGroupNonUniformFMax, in);
            case Opcode::shuffle: return across_subgroup(OpGroupNonUniformShuffle, in);
            default: broken_invariant("the opcode is an expression that lower() leaves", __FILE__, __LINE__);
        }
    }

    // ---- Statements

    void block(const std::vector<Instruction>& body) {
        for (const Instruction& instruction : body) statement(instruction);
    }

    void continue_at(Id target, Id next_label) {
        emit(spv::OpBranch, {target});
        emit(spv::OpLabel, {next_label});
    }

    void branch(const Instruction& instruction, Id condition) {
        const Id taken = module_.new_id(), skipped = module_.new_id(), end = module_.new_id();
        emit(spv::OpSelectionMerge, {end, spv::SelectionControlMaskNone});
        emit(spv::OpBranchConditional, {condition, taken, skipped});
        emit(spv::OpLabel, {taken});
        block(instruction.body);
        continue_at(end, skipped);
        block(instruction.otherwise);
        continue_at(end, end);
    }

    void loop(const Instruction& instruction, Id begin, Id end, Id step) {
        const Id variable = local(word_);
        const Id head = module_.new_id(), body = module_.new_id(), next = module_.new_id(), done = module_.new_id();
        emit(spv::OpStore, {variable, begin});
        continue_at(head, head);
        const Id counter = values_[instruction.result] = value(spv::OpLoad, word_, {variable});
        const Id goes_on = value(spv::OpULessThan, bool_, {counter, end});
        emit(spv::OpLoopMerge, {done, next, spv::LoopControlMaskNone});
        emit(spv::OpBranchConditional, {goes_on, body, done});
        emit(spv::OpLabel, {body});
        block(instruction.body);
        continue_at(next, next);
        emit(spv::OpStore, {variable, value(spv::OpIAdd, word_, {counter, step})});
        continue_at(head, done);
    }

    void statement(const Instruction& instruction) {
        Words in;
        for (const int operand : instruction.operands) in.push_back(use(operand));
        const int result = instruction.result;
        const auto [memory, second, third] = instruction.memories;
        switch (instruction.opcode) {
            case Opcode::load: {
                const Access place = access(memory, in[0], 1);
                values_[result] = value(spv::OpLoad, place.type, place.then({}));
                return;
            }
            case Opcode::load4: {
                const Access place = access(memory, in[0], 4);
                const Id four = value(spv::OpLoad, place.type, place.then({}));
                for (uint32_t i = 0; i < 4; i++)
                    values_[result + i] = value(spv::OpCompositeExtract, type_of(type_at(result)), {four, i});
                return;
            }
            case Opcode::store: return emit(spv::OpStore, access(memory, in[0], 1).then({in[1]}));
            case Opcode::store4: {
                const Access place = access(memory, in[0], 4);
                const Id four = value(spv::OpCompositeConstruct, place.type, {in[1], in[2], in[3], in[4]});
                return emit(spv::OpStore, place.then({four}));
            }
            case Opcode::store_half: return store_half(memories_[memory], in[0], in[1]);
            case Opcode::barrier: return barrier();
            case Opcode::tile_clear: {
                const Tile& tile = tiles_.at(memory);
                const Id zeros = module_.constant(spv::OpConstantComposite, tile.type, {constant(Type::f32, 0)});
                for (const Id piece : tile.pieces) emit(spv::OpStore, {piece, zeros});
                return;
            }
            case Opcode::tile_load:
            case Opcode::tile_store: return move_tile(instruction);
            case Opcode::tile_multiply_add:
                return multiply_tiles(tiles_.at(memory), tiles_.at(second), tiles_.at(third));
            case Opcode::tile_scale_rows: return scale_rows(tiles_.at(memory), second, in[0]);
            case Opcode::branch: return branch(instruction, in[0]);
            case Opcode::loop: return loop(instruction, in[0], in[1], in[2]);
            default: values_[result] = expression(instruction, in);
        }
    }

    const Program& program_;
    const SpirvFeatures& features_;
    const bool has_tiles_;  // cooperative matrices need Vulkan's memory model
    Module module_;
    const Id library_ = module_.new_id();
    const Id bool_ = module_.type(spv::OpTypeBool), float_ = module_.type(spv::OpTypeFloat, {32});
    const Id word_ = module_.type(spv::OpTypeInt, {32, 0}), long_ = module_.type(spv::OpTypeInt, {64, 0});
    std::vector<Id> values_;    // by register
    std::vector<Id> memories_;  // a buffer's address, or a variable
    std::vector<bool> in_fours_;
    std::map<int, Tile> tiles_;
    std::map<spv::BuiltIn, Id> built_ins_;
    std::vector<Id> interface_;
    bool packs_halves_ = false, unpacks_halves_ = false;
};

}  // namespace
}  // namespace spirv

std::vector<uint32_t> print_spirv(const kl::Program& program, const SpirvFeatures& features) {
    // NVIDIA's driver 580 miscompiles some chains of 64-bit divisions.
    kl::NativeOps native = features.native;
    native.index_division = false;
    return spirv::Printer(kl::lower(program, native), features).print();
}

}  // namespace skiff
