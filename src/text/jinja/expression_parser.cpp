#include <algorithm>
#include <charconv>

#include "base/strings.h"
#include "text/jinja/parser.h"

namespace skiff::jinja {
namespace {

// A long chain such as a + b + c + ... is as deep to evaluate and to free as nested parentheses are.
constexpr int max_height = 400;

struct BinaryOperator {
    Operator op;
    int precedence;
};

constexpr BinaryOperator binary_operators[] = {
    {Operator::add, 0},    {Operator::subtract, 0},     {Operator::concatenate, 1}, {Operator::multiply, 2},
    {Operator::divide, 2}, {Operator::floor_divide, 2}, {Operator::modulo, 2},      {Operator::power, 3},
};

constexpr Operator comparisons[] = {Operator::equal,   Operator::not_equal,     Operator::less, Operator::less_equal,
                                    Operator::greater, Operator::greater_equal, Operator::in};

}  // namespace

Expression Parser::make(Form form, Value value) const {
    return {form, tokens_[std::min(position_, tokens_.size()) - 1].line, std::move(value)};
}

Expression Parser::wrap(Form form, Expression operand, Value value) const {
    Expression parent = make(form, std::move(value));
    add_operand(parent, std::move(operand));
    return parent;
}

void Parser::add_operand(Expression& parent, Expression operand) {
    if (operand.height >= max_height) reject_at(operand.line, "an expression is deeper than {} levels", max_height);
    parent.height = std::max(parent.height, operand.height + 1);
    parent.operands.push_back(std::move(operand));
}

Value Parser::parse_name() { return Value::literal(expect(TokenKind::name, "a name").text); }

Expression Parser::parse_tuple(Expression (Parser::*parse_item)()) {
    Expression first = (this->*parse_item)();
    if (!at(",")) return first;
    Expression tuple = wrap(Form::tuple, std::move(first));
    while (accept(",") && !at(")") && peek().kind != TokenKind::tag_end && peek().kind != TokenKind::output_end) {
        add_operand(tuple, (this->*parse_item)());
    }
    return tuple;
}

Expression Parser::parse_expression() {
    const Deeper deeper(*this);
    Expression result = parse_or();
    while (accept("if")) {
        Expression choice = wrap(Form::conditional, parse_or());
        add_operand(choice, std::move(result));
        add_operand(choice, accept("else") ? parse_expression() : make(Form::constant));
        result = std::move(choice);
    }
    return result;
}

Expression Parser::parse_or() {
    Expression result = parse_and();
    while (accept("or")) {
        result = wrap(Form::logical_or, std::move(result));
        add_operand(result, parse_and());
    }
    return result;
}

Expression Parser::parse_and() {
    Expression result = parse_not();
    while (accept("and")) {
        result = wrap(Form::logical_and, std::move(result));
        add_operand(result, parse_not());
    }
    return result;
}

Expression Parser::parse_not() {
    if (!accept("not")) return parse_comparison();
    const Deeper deeper(*this);
    return wrap(Form::logical_not, parse_not());
}

Expression Parser::parse_comparison() {
    const auto accept_operator = [&]() -> std::optional<Operator> {
        if (at("not") && at("in", 1)) {
            position_ += 2;
            return Operator::not_in;
        }
        for (const Operator op : comparisons) {
            if (accept(spelling(op))) return op;
        }
        return std::nullopt;
    };
    Expression first = parse_binary(0);
    std::optional<Operator> op = accept_operator();
    if (!op) return first;
    Expression chain = wrap(Form::comparison, std::move(first));
    for (; op; op = accept_operator()) {
        chain.operators.push_back(*op);
        add_operand(chain, parse_binary(0));
    }
    return chain;
}

Expression Parser::parse_binary(int lowest_precedence) {
    Expression result = parse_filters_and_tests(parse_unary());
    while (true) {
        const auto* next = std::find_if(std::begin(binary_operators), std::end(binary_operators),
                                        [&](BinaryOperator candidate) { return at(spelling(candidate.op)); });
        if (next == std::end(binary_operators) || next->precedence < lowest_precedence) return result;
        advance();
        result = wrap(Form::binary, std::move(result));
        result.operators.push_back(next->op);
        add_operand(result, parse_binary(next->precedence + 1));
    }
}

Expression Parser::parse_unary() {
    const Deeper deeper(*this);
    if (accept("-")) return wrap(Form::negative, parse_unary());
    if (accept("+")) return wrap(Form::positive, parse_unary());
    return parse_postfix(parse_primary());
}

Expression Parser::parse_primary() {
    if (peek().kind == TokenKind::integer || peek().kind == TokenKind::floating) return parse_number();
    if (peek().kind == TokenKind::string) {
        Text text;
        while (peek().kind == TokenKind::string) text.append(advance().text, true);
        return make(Form::constant, std::move(text));
    }
    if (accept("[")) return parse_collection(Form::list, "]");
    if (accept("{")) return parse_collection(Form::dict, "}");
    if (accept("(")) {
        Expression inner = at(")") ? make(Form::tuple) : parse_tuple(&Parser::parse_expression);
        expect(")");
        return inner;
    }
    const std::string& name = expect(TokenKind::name, "an expression").text;
    if (name == "true" || name == "True") return make(Form::constant, Value::boolean(true));
    if (name == "false" || name == "False") return make(Form::constant, Value::boolean(false));
    if (name == "none" || name == "None") return make(Form::constant, Value::none());
    varargs_uses_ += name == "varargs";
    kwargs_uses_ += name == "kwargs";
    return make(Form::variable, Value::literal(name));
}

Expression Parser::parse_number() {
    const Token& token = advance();
    const std::string_view text = token.text;
    const auto check = [&](bool is_read) {
        if (!is_read) reject_at(token.line, "the number {} is malformed or does not fit in 64 bits", text);
    };
    if (token.kind == TokenKind::floating) {
        const std::optional<double> number = parse_double(text);
        check(number.has_value());
        return make(Form::constant, Value::floating(*number));
    }
    const int letter = text.size() > 1 ? text[1] | 0x20 : 0;
    const int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    int64_t number = 0;
    const auto [end, error] =
        std::from_chars(text.data() + (base == 10 ? 0 : 2), text.data() + text.size(), number, base);
    check(error == std::errc() && end == text.data() + text.size());
    return make(Form::constant, Value::integer(number));
}

Expression Parser::parse_collection(Form form, std::string_view closer) {
    Expression collection = make(form);
    while (!accept(closer)) {
        add_operand(collection, parse_expression());
        if (form == Form::dict) {
            expect(":");
            add_operand(collection, parse_expression());
        }
        if (!at(closer) && !accept(",")) reject_token(fmt::format("',' or '{}'", closer));
    }
    return collection;
}

Expression Parser::parse_postfix(Expression subject) {
    while (true) {
        if (accept("[")) {
            subject = parse_subscript(std::move(subject));
        } else if (at("(")) {
            subject = wrap(Form::call, std::move(subject));
            parse_arguments(subject);
        } else if (!accept(".")) {
            return subject;
        } else if (peek().kind == TokenKind::integer) {
            subject = wrap(Form::item, std::move(subject));
            add_operand(subject, parse_number());
        } else {
            subject = wrap(Form::attribute, std::move(subject), parse_name());
        }
    }
}

Expression Parser::parse_subscript(Expression subject) {
    const auto parse_bound = [&] {
        return at_any({":", "]"}) ? make(Form::constant, Value::none()) : parse_expression();
    };
    Expression result = wrap(Form::item, std::move(subject));
    add_operand(result, parse_bound());
    if (accept(":")) {
        result.form = Form::slice;
        add_operand(result, parse_bound());
        add_operand(result, accept(":") ? parse_bound() : make(Form::constant, Value::none()));
    }
    expect("]");
    return result;
}

Expression Parser::parse_filters_and_tests(Expression subject) {
    while (at_any({"|", "is"})) {
        subject = advance().text == "|" ? parse_filter(std::move(subject)) : parse_test(std::move(subject));
    }
    return subject;
}

Expression Parser::parse_filter(Expression subject) {
    Expression filter = wrap(Form::filter, std::move(subject), parse_name());
    if (at("(")) parse_arguments(filter);
    return filter;
}

Expression Parser::parse_test(Expression subject) {
    const bool negated = accept("not");
    Expression test = wrap(Form::test, std::move(subject), parse_name());
    const TokenKind next = peek().kind;
    if (at("(")) {
        parse_arguments(test);
    } else if (next == TokenKind::string || next == TokenKind::integer || next == TokenKind::floating ||
               at_any({"[", "{"}) || (next == TokenKind::name && !at_any({"else", "or", "and", "if"}))) {
        add_operand(test, parse_unary());  // n is divisibleby 3
    }
    if (negated) return wrap(Form::logical_not, std::move(test));
    return test;
}

void Parser::parse_arguments(Expression& call) {
    expect("(");
    while (!accept(")")) {
        if (at_any({"*", "**"})) {
            const Form form = advance().text == "*" ? Form::spread : Form::spread_named;
            add_operand(call, wrap(form, parse_expression()));
        } else if (at("=", 1)) {
            Value name = parse_name();
            advance();
            add_operand(call, wrap(Form::keyword, parse_expression(), std::move(name)));
        } else {
            add_operand(call, parse_expression());
        }
        if (!at(")") && !accept(",")) reject_token("',' or ')'");
    }
}

}  // namespace skiff::jinja
