// A script's expressions, which are recorded as they are read.
#pragma once

#include "kernels/script.h"
#include "kernels/script/tokens.h"

namespace skiff::kl::script {

// A register of the type boolean, i32 or f32.
struct Term {
    Type type;
    int id;

    template <class S>
    static Term of(S value) {
        return {S::type, value.id()};
    }
};

struct Name {
    enum Kind { value, variable, input, result, shared } kind;
    std::string_view text;
    Type type;
    int id;  // a register for a value, and otherwise a memory
    std::vector<int64_t> sizes;

    bool has_elements() const { return kind >= input; }
};

// One element of a name's memory.
struct Place {
    Type type;
    int memory, position;

    Term load() const;
};

class Expressions {
public:
    explicit Expressions(std::string_view source) : tokens(source) {}

    Term read() { return read_binary(0); }
    // Only an int becomes a float by itself.
    Term as(Type type, Term term);
    I32 read_integer() { return I32::in_register(as(Type::i32, read()).id); }
    int64_t read_constant();
    // Reads what follows the name: an index, if it has elements.
    Place read_place(const Name& name);
    Term combine(std::string_view sign, Term a, Term b);

    Name read_known_name();
    void define(Name name);

    // Refuses what is nested too deeply for the stack. Each is followed by leave().
    void enter();
    void leave() { depth_--; }

    Tokens tokens;
    std::vector<Name> names;  // the innermost last

private:
    Term read_binary(size_t level);
    Term read_unary();
    Term read_primary();
    Term read_number();
    Term read_size();
    Term read_call(std::string_view function);
    Term call(std::string_view function, const std::vector<Term>& arguments);
    F32 as_float(Term term) { return F32::in_register(as(Type::f32, term).id); }
    Term refuse(const Error& error);

    int depth_ = 0;
};

}  // namespace skiff::kl::script
