// A script's header and statements.
#include <algorithm>

#include "kernels/interpret.h"
#include "kernels/script/expressions.h"

namespace skiff::kl {
namespace script {
namespace {

// What every GPU has. Subgroups have up to 64 invocations.
constexpr int64_t max_shared_bytes = 16 << 10, least_group_size = 64, max_group_size = 256;
constexpr size_t max_source_bytes = 64 << 10;

class Statements {
public:
    explicit Statements(const Script::Definition& definition) : definition_(definition), values_(definition.source) {}

    Status read_kernel(U32 group) {
        const auto predefine = [&](std::string_view name, I32 value) {
            values_.define({Name::value, name, Type::i32, value.id()});
        };
        predefine("group", I32(group));
        predefine("lane", I32(invocation()));
        predefine("group_size", workgroup_size());
        predefine("index", I32(group * workgroup_size() + invocation()));
        read_header();
        when(group < definition_.groups, [&] { read_block(); });
        if (!tokens_.peek().empty()) tokens_.refuse_next("the end");
        return tokens_.status();
    }

private:
    void read_header() {
        std::vector<std::string_view> names;
        tokens_.expect("(");
        if (tokens_.peek() != ")") {
            names.push_back(tokens_.name());
            while (tokens_.accept(",")) names.push_back(tokens_.name());
        }
        tokens_.expect(")");
        if (names.size() + 1 != definition_.tensors.size())
            return tokens_.set_error(
                fail("the kernel names {} inputs, and is given {}", names.size(), definition_.tensors.size() - 1));
        tokens_.expect("->");
        names.push_back(tokens_.name());
        for (size_t i = 0; i < names.size(); i++) {
            const bool is_result = i + 1 == names.size();
            const Type type = definition_.tensors[i].is_integer ? Type::i32 : Type::f32;
            values_.define({is_result ? Name::result : Name::input, names[i], type,
                            Recording::current().declare({is_result ? Space::output : Space::input, type}),
                            definition_.tensors[i].sizes});
        }
    }

    void read_block() {
        const size_t outer_names = values_.names.size();
        tokens_.expect("{");
        values_.enter();
        while (!tokens_.peek().empty() && tokens_.peek() != "}") read_statement();
        values_.leave();
        tokens_.expect("}");
        values_.names.resize(outer_names);
    }

    void read_statement() {
        if (tokens_.accept("if")) return read_branch();
        if (tokens_.accept("for")) return read_loop();
        if (tokens_.accept("let"))
            read_definition(Name::value);
        else if (tokens_.accept("var"))
            read_definition(Name::variable);
        else if (tokens_.accept("shared"))
            read_shared();
        else if (tokens_.accept("barrier"))
            barrier();
        else
            read_assignment();
        tokens_.expect(";");
    }

    void read_branch() {
        Recording& recording = Recording::current();
        Instruction branch = {Opcode::branch, -1, {values_.as(Type::boolean, values_.read()).id}};
        values_.enter();
        branch.body = recording.record_block([&] { read_block(); });
        if (tokens_.accept("else"))
            branch.otherwise = recording.record_block([&] { tokens_.accept("if") ? read_branch() : read_block(); });
        values_.leave();
        recording.append(std::move(branch));
    }

    // The language's loops are unsigned, so this one counts from its start.
    void read_loop() {
        const std::string_view counter = tokens_.name();
        tokens_.expect("in");
        const I32 begin = values_.read_integer();
        tokens_.expect("..");
        const I32 end = values_.read_integer();
        const int64_t step = tokens_.accept("step") ? values_.read_constant() : 1;
        if (step == 0) tokens_.set_error(fail("a loop's step must be above 0"));
        loop(0, U32(max(end - begin, 0)), step, [&](U32 done) {
            values_.define({Name::value, counter, Type::i32, (begin + I32(done)).id()});
            read_block();
            values_.names.pop_back();
        });
    }

    void read_definition(Name::Kind kind) {
        const std::string_view name = tokens_.name();
        tokens_.expect("=");
        const Term value = values_.read();
        if (kind == Name::value) return values_.define({kind, name, value.type, value.id});
        if (value.type == Type::boolean) return tokens_.set_error(fail("a var holds an int or a float"));
        const int memory = Recording::current().declare({Space::local, value.type, 1});
        values_.define({kind, name, value.type, memory});
        store({value.type, memory, U32(0).id()}, value);
    }

    void read_shared() {
        const std::string_view name = tokens_.name();
        tokens_.expect("[");
        const int64_t size = values_.read_constant();
        tokens_.expect("]");
        if (size < 1 || size > max_shared_bytes / 4)
            return tokens_.set_error(fail("a shared array has from 1 to {} floats", max_shared_bytes / 4));
        values_.define({Name::shared, name, Type::f32, Shared<F32>(static_cast<int>(size)).memory(), {size}});
    }

    void read_assignment() {
        const Name name = values_.read_known_name();
        if (name.kind == Name::value || name.kind == Name::input)
            return tokens_.set_error(fail("'{}' cannot be changed", name.text));
        const Place place = values_.read_place(name);
        for (const std::string_view sign : {"+=", "-=", "*="}) {
            if (!tokens_.accept(sign)) continue;
            const Term old = place.load();
            return store(place, values_.combine(sign.substr(0, 1), old, values_.read()));
        }
        tokens_.expect("=");
        store(place, values_.read());
    }

    void store(Place place, Term value) {
        Recording::current().append(
            {Opcode::store, -1, {place.position, values_.as(place.type, value).id}, {place.memory}});
    }

    const Script::Definition& definition_;
    Expressions values_;
    Tokens& tokens_ = values_.tokens;
};

Status check_sizes(const Script::Definition& definition) {
    if (definition.source.size() > max_source_bytes)
        return fail("the source is longer than {} bytes", max_source_bytes);
    const int64_t size = definition.group_size;
    if (size < least_group_size || size > max_group_size || !std::has_single_bit<uint64_t>(size))
        return fail("group_size is {}, not 64, 128 or 256", size);
    if (definition.groups > INT32_MAX / size)
        return fail("{} groups have more lanes than an int counts", definition.groups);
    for (const Script::Tensor& tensor : definition.tensors) {
        int64_t elements = 1;
        for (const int64_t factor : tensor.sizes) {
            elements *= std::min<int64_t>(factor, UINT32_MAX);
            if (elements > INT32_MAX) return fail("a tensor has more elements than an int counts");
        }
    }
    return {};
}

}  // namespace
}  // namespace script

// Without subgroups, which is when a group's sums take the most memory.
Result<std::shared_ptr<const Script>> Script::compile(Definition definition) {
    SKIFF_TRY(script::check_sizes(definition));
    auto made = std::make_shared<Script>();
    made->definition_ = std::move(definition);
    Recording recording("custom", static_cast<int>(made->definition_.group_size), {.subgroup_size = 1});
    SKIFF_TRY(made->record(workgroup_id(0)));
    made->on_host_ = recording.finish();
    if (const int64_t bytes = made->on_host_.workgroup_memory_bytes(); bytes > script::max_shared_bytes)
        return fail("it needs {} bytes of shared memory, and may have {}", bytes, script::max_shared_bytes);
    return made;
}

Status Script::record(U32 group) const { return script::Statements(definition_).read_kernel(group); }

Status Script::run(std::span<const std::span<std::byte>> tensors) const {
    std::ranges::fill(tensors.back(), std::byte{0xff});  // NaN, so that an element that is never written shows
    return interpret(on_host_, {static_cast<uint32_t>(definition_.groups), 1, 1}, tensors);
}

}  // namespace skiff::kl
