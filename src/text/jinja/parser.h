#pragma once

#include <initializer_list>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace skiff::jinja {

// Recursive descent. parser.cpp reads statements, and expression_parser.cpp expressions.
class Parser {
public:
    explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

    Body parse_template();

private:
    class Deeper {
    public:
        explicit Deeper(Parser& parser);
        ~Deeper() { --parser_.depth_; }

    private:
        Parser& parser_;
    };

    using Words = std::initializer_list<std::string_view>;

    const Token& peek(size_t ahead = 0) const;
    const Token& advance();
    // A word is a name or a symbol.
    bool at(std::string_view word, size_t ahead = 0) const;
    bool at_any(Words words, size_t ahead = 0) const;
    bool accept(std::string_view word);
    void expect(std::string_view word);
    const Token& expect(TokenKind kind, std::string_view description);
    [[noreturn]] void reject_token(std::string_view expected) const;

    // Reads the end of the opening tag, the statements, and the start of the tag that has one of `closers`.
    Body parse_body(Words closers);
    Body parse_final_body(std::string_view closer);
    void parse_callable_body(Statement& statement, std::string_view closer);
    Statement parse_statement();
    void parse_tag(Statement& statement);
    void parse_if(Statement& statement);
    void parse_for(Statement& statement);
    void parse_set(Statement& statement);
    void parse_with(Statement& statement);
    void parse_call_block(Statement& statement);
    std::vector<Parameter> parse_parameters();
    Expression parse_target();
    Expression parse_target_item();

    Expression make(Form form, Value value = {}) const;
    Expression wrap(Form form, Expression operand, Value value = {}) const;
    static void add_operand(Expression& parent, Expression operand);

    Value parse_name();
    // Expressions between commas make a tuple even without parentheses.
    Expression parse_tuple(Expression (Parser::*parse_item)());
    Expression parse_expression();
    Expression parse_or();
    Expression parse_and();
    Expression parse_not();
    Expression parse_comparison();
    Expression parse_binary(int lowest_precedence);
    Expression parse_unary();
    Expression parse_primary();
    Expression parse_number();
    Expression parse_collection(Form form, std::string_view closer);
    Expression parse_postfix(Expression subject);
    Expression parse_subscript(Expression subject);
    Expression parse_filters_and_tests(Expression subject);
    Expression parse_filter(Expression subject);
    Expression parse_test(Expression subject);
    void parse_arguments(Expression& call);

    std::vector<Token> tokens_;
    size_t position_ = 0;
    int depth_ = 0;
    bool in_loop_ = false;
    // Only a macro that mentions these accepts extra arguments.
    int varargs_uses_ = 0;
    int kwargs_uses_ = 0;
};

}  // namespace skiff::jinja
