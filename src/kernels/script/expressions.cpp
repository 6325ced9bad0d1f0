#include "kernels/script/expressions.h"

#include <algorithm>
#include <charconv>
#include <locale>
#include <sstream>

#include "base/strings.h"

namespace skiff::kl::script {
namespace {

constexpr int max_depth = 64;

struct Operator {
    std::string_view sign;
    size_t level;  // a higher one binds tighter
    Opcode opcode;
    enum Takes { numbers, integers, truths } takes;
    bool compares = false, swaps = false;
};

constexpr size_t levels = 9;
constexpr Operator operators[] = {
    {"||", 0, Opcode::bit_or, Operator::truths},           {"&&", 1, Opcode::bit_and, Operator::truths},
    {"==", 2, Opcode::equal, Operator::numbers, true},     {"!=", 2, Opcode::not_equal, Operator::numbers, true},
    {"<", 2, Opcode::less, Operator::numbers, true},       {"<=", 2, Opcode::less_equal, Operator::numbers, true},
    {">", 2, Opcode::less, Operator::numbers, true, true}, {">=", 2, Opcode::less_equal, Operator::numbers, true, true},
    {"|", 3, Opcode::bit_or, Operator::integers},          {"^", 4, Opcode::bit_xor, Operator::integers},
    {"&", 5, Opcode::bit_and, Operator::integers},         {"<<", 6, Opcode::shift_left, Operator::integers},
    {">>", 6, Opcode::shift_right, Operator::integers},    {"+", 7, Opcode::add, Operator::numbers},
    {"-", 7, Opcode::subtract, Operator::numbers},         {"*", 8, Opcode::multiply, Operator::numbers},
    {"/", 8, Opcode::divide, Operator::numbers},           {"%", 8, Opcode::remainder, Operator::integers},
    {"min", levels, Opcode::minimum, Operator::numbers},   {"max", levels, Opcode::maximum, Operator::numbers},
};

const Operator* find_operator(std::string_view sign) {
    const auto* found = std::ranges::find(operators, sign, &Operator::sign);
    return found == std::end(operators) ? nullptr : found;
}

struct FloatFunction {
    std::string_view name;
    F32 (*call)(F32);
};

constexpr FloatFunction float_functions[] = {
    {"float", [](F32 x) { return x; }},
    {"abs", abs},
    {"round", round},
    {"sqrt", sqrt},
    {"exp", exp},
    {"log", log},
    {"tanh", tanh},
    {"sin", sin},
    {"cos", cos},
    {"sigmoid", sigmoid},
    {"group_sum", [](F32 x) { return team_reduce(Reduction::sum, workgroup_size(), x); }},
    {"group_max", [](F32 x) { return team_reduce(Reduction::max, workgroup_size(), x); }},
};

std::string_view spelled(Type type) {
    return type == Type::f32 ? "a float" : type == Type::i32 ? "an int" : "a condition";
}

Term compute(Opcode opcode, Type type, std::initializer_list<int> operands) {
    return {type, Recording::current().compute(opcode, type, operands)};
}

Type wider(Term a, Term b) { return a.type == Type::f32 || b.type == Type::f32 ? Type::f32 : Type::i32; }

}  // namespace

Term Place::load() const {
    const Term loaded = {type, Recording::current().new_register(type)};
    Recording::current().append({Opcode::load, loaded.id, {position}, {memory}});
    return loaded;
}

Term Expressions::refuse(const Error& error) {
    tokens.set_error(error);
    return Term::of(I32(0));
}

void Expressions::enter() {
    if (++depth_ > max_depth) tokens.set_error(fail("it is nested more than {} deep", max_depth));
}

Term Expressions::as(Type type, Term term) {
    if (term.type == type) return term;
    if (type == Type::f32 && term.type == Type::i32) return compute(Opcode::convert, type, {term.id});
    tokens.set_error(fail("{} is needed, not {}", spelled(type), spelled(term.type)));
    return {type, Recording::current().constant(type, 0)};
}

Name Expressions::read_known_name() {
    const std::string_view text = tokens.name();
    if (const auto found = std::ranges::find(names, text, &Name::text); found != names.end()) return *found;
    return {Name::value, text, Type::i32, refuse(fail("'{}' is not defined", text)).id};
}

void Expressions::define(Name name) {
    if (std::ranges::count(names, name.text, &Name::text) > 0)
        tokens.set_error(fail("'{}' is defined twice", name.text));
    names.push_back(std::move(name));
}

Place Expressions::read_place(const Name& name) {
    if (!name.has_elements()) return {name.type, name.id, U32(0).id()};
    tokens.expect("[");
    I32 position = read_integer();
    size_t count = 1;
    for (; count < name.sizes.size() && tokens.accept(","); count++)
        position = position * I32(name.sizes[count]) + read_integer();
    if (tokens.peek() == "," || (count > 1 && count < name.sizes.size()))
        tokens.set_error(fail("'{}' takes one index, or one for each of its {} axes", name.text, name.sizes.size()));
    tokens.expect("]");
    return {name.type, name.id, name.kind == Name::shared ? U32(position).id() : Index(U32(position)).id()};
}

Term Expressions::combine(std::string_view sign, Term a, Term b) {
    const Operator& op = *find_operator(sign);
    const Type type = op.takes == Operator::truths     ? Type::boolean
                      : op.takes == Operator::integers ? Type::i32
                                                       : wider(a, b);
    a = as(type, a);
    b = as(type, b);
    if (op.swaps) std::swap(a, b);
    return compute(op.opcode, op.compares ? Type::boolean : type, {a.id, b.id});
}

Term Expressions::read_binary(size_t level) {
    if (level == levels) return read_unary();
    Term left = read_binary(level + 1);
    for (const Operator* op = find_operator(tokens.peek()); op && op->level == level;
         op = find_operator(tokens.peek())) {
        tokens.take();
        left = combine(op->sign, left, read_binary(level + 1));
    }
    return left;
}

Term Expressions::read_unary() {
    enter();
    Term term = {};
    if (tokens.accept("!")) {
        term = Term::of(!Bool::in_register(as(Type::boolean, read_unary()).id));
    } else if (tokens.accept("-")) {
        term = read_unary();
        term = term.type == Type::f32 ? Term::of(-as_float(term)) : combine("-", Term::of(I32(0)), term);
    } else {
        term = read_primary();
    }
    leave();
    return term;
}

Term Expressions::read_primary() {
    if (tokens.accept("(")) {
        const Term inner = read();
        tokens.expect(")");
        return inner;
    }
    const std::string_view word = tokens.peek();
    if (!word.empty() && is_digit(word[0])) return read_number();
    if (word.empty() || !starts_name(word[0])) tokens.refuse_next("a value");
    if (std::ranges::count(names, word, &Name::text) == 0) {
        tokens.take();
        if (!tokens.accept("(")) return refuse(fail("'{}' is not defined", word));
        return word == "size" ? read_size() : read_call(word);
    }
    const Name name = read_known_name();
    return name.kind == Name::value ? Term{name.type, name.id} : read_place(name).load();
}

Term Expressions::read_number() {
    const std::string_view word = tokens.take();
    if (std::ranges::all_of(word, is_digit)) {
        int32_t integer = 0;
        if (std::from_chars(word.data(), word.data() + word.size(), integer).ec != std::errc())
            return refuse(fail("{} is too large for an int", word));
        return Term::of(I32(integer));
    }
    std::istringstream text{std::string(word)};
    text.imbue(std::locale::classic());
    float number = 0;
    if (!(text >> number) || !text.eof()) return refuse(fail("'{}' is not a float", word));
    return Term::of(F32(number));
}

int64_t Expressions::read_constant() {
    const int id = read_integer().id();
    const std::optional<uint64_t> bits = Recording::current().program().registers[id].constant;
    if (!bits) tokens.set_error(fail("a number, a size or group_size is needed, without arithmetic"));
    return static_cast<int64_t>(bits.value_or(0));
}

Term Expressions::read_size() {
    const Name name = read_known_name();
    if (!name.has_elements()) return refuse(fail("'{}' has no size", name.text));
    int64_t size = 1;
    for (const int64_t factor : name.sizes) size *= factor;
    if (tokens.accept(",")) {
        const bool from_end = tokens.accept("-");
        const int64_t number = read_constant(), axis = from_end ? std::ssize(name.sizes) - number : number;
        if (axis < 0 || axis >= std::ssize(name.sizes))
            return refuse(fail("'{}' has {} axes", name.text, name.sizes.size()));
        size = name.sizes[axis];
    }
    tokens.expect(")");
    return Term::of(I32(size));
}

Term Expressions::read_call(std::string_view function) {
    std::vector<Term> arguments = {read()};
    while (tokens.accept(",")) arguments.push_back(read());
    tokens.expect(")");
    return call(function, arguments);
}

Term Expressions::call(std::string_view function, const std::vector<Term>& arguments) {
    const auto* const known = std::ranges::find(float_functions, function, &FloatFunction::name);
    const size_t wanted = known != std::end(float_functions) || function == "int" ? 1
                          : find_operator(function)                               ? 2
                          : function == "choose"                                  ? 3
                                                                                  : 0;
    if (wanted == 0) return refuse(fail("there is no function '{}'", function));
    if (arguments.size() != wanted)
        return refuse(fail("{} takes {}, not {} arguments", function, wanted, arguments.size()));
    if (function == "int") return arguments[0].type == Type::i32 ? arguments[0] : Term::of(I32(as_float(arguments[0])));
    if (wanted == 1) return Term::of(known->call(as_float(arguments[0])));
    if (wanted == 2) return combine(function, arguments[0], arguments[1]);
    const Type type = wider(arguments[1], arguments[2]);
    return compute(Opcode::choose, type,
                   {as(Type::boolean, arguments[0]).id, as(type, arguments[1]).id, as(type, arguments[2]).id});
}

}  // namespace skiff::kl::script
