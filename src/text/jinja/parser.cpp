#include "text/jinja/parser.h"

#include <algorithm>

namespace skiff::jinja {
namespace {

constexpr int max_depth = 200;

}  // namespace

Parser::Deeper::Deeper(Parser& parser) : parser_(parser) {
    if (++parser.depth_ > max_depth) reject_at(parser.peek().line, "nesting is deeper than {} levels", max_depth);
}

const Token& Parser::peek(size_t ahead) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

const Token& Parser::advance() {
    const Token& token = peek();
    ++position_;
    return token;
}

bool Parser::at(std::string_view word, size_t ahead) const {
    const Token& token = peek(ahead);
    return (token.kind == TokenKind::name || token.kind == TokenKind::symbol) && token.text == word;
}

bool Parser::at_any(Words words, size_t ahead) const {
    for (const std::string_view word : words) {
        if (at(word, ahead)) return true;
    }
    return false;
}

bool Parser::accept(std::string_view word) {
    if (!at(word)) return false;
    advance();
    return true;
}

void Parser::expect(std::string_view word) {
    if (!accept(word)) reject_token(fmt::format("'{}'", word));
}

const Token& Parser::expect(TokenKind kind, std::string_view description) {
    if (peek().kind != kind) reject_token(description);
    return advance();
}

void Parser::reject_token(std::string_view expected) const {
    if (peek().kind == TokenKind::string) reject_at(peek().line, "expected {}, found a string", expected);
    reject_at(peek().line, "expected {}, found '{}'", expected, peek().text);
}

Body Parser::parse_template() {
    Body body;
    while (peek().kind != TokenKind::end) body.push_back(parse_statement());
    return body;
}

Body Parser::parse_body(Words closers) {
    const Deeper deeper(*this);
    accept(":");
    const int line = expect(TokenKind::tag_end, "'%}'").line;
    Body body;
    while (peek().kind != TokenKind::tag_begin || !at_any(closers, 1)) {
        if (peek().kind == TokenKind::end) reject_at(line, "the closing '{}' is missing", *closers.begin());
        body.push_back(parse_statement());
    }
    advance();
    return body;
}

Body Parser::parse_final_body(std::string_view closer) {
    Body body = parse_body({closer});
    expect(closer);
    return body;
}

void Parser::parse_callable_body(Statement& statement, std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    const int varargs_before = varargs_uses_;
    const int kwargs_before = kwargs_uses_;
    statement.body = parse_final_body(closer);
    statement.takes_varargs = varargs_uses_ > varargs_before;
    statement.takes_kwargs = kwargs_uses_ > kwargs_before;
    in_loop_ = was_in_loop;
}

Statement Parser::parse_statement() {
    const Token& token = advance();
    Statement statement{Tag::output, token.line};
    if (token.kind == TokenKind::text) {
        statement.values.push_back(make(Form::constant, Value::literal(token.text)));
    } else if (token.kind == TokenKind::output_begin) {
        statement.values.push_back(parse_tuple(&Parser::parse_expression));
        expect(TokenKind::output_end, "'}}'");
    } else {
        parse_tag(statement);
        expect(TokenKind::tag_end, "'%}'");
    }
    return statement;
}

void Parser::parse_tag(Statement& statement) {
    const std::string& name = expect(TokenKind::name, "a tag's name").text;
    if (name == "if") return parse_if(statement);
    if (name == "for") return parse_for(statement);
    if (name == "set") return parse_set(statement);
    if (name == "with") return parse_with(statement);
    if (name == "call") return parse_call_block(statement);
    if (name == "macro") {
        statement.tag = Tag::macro;
        statement.targets.push_back(make(Form::variable, parse_name()));
        statement.parameters = parse_parameters();
        parse_callable_body(statement, "endmacro");
    } else if (name == "filter") {
        statement.tag = Tag::filter;
        statement.values.push_back(
            parse_filters_and_tests(parse_filter(make(Form::variable, Value::literal(block_variable)))));
        statement.body = parse_final_body("endfilter");
    } else if (name == "generation") {
        statement.tag = Tag::generation;
        parse_callable_body(statement, "endgeneration");
    } else if (name == "break" || name == "continue") {
        if (!in_loop_) reject_at(statement.line, "'{}' is outside a loop", name);
        statement.tag = name == "break" ? Tag::break_loop : Tag::continue_loop;
    } else {
        reject_at(statement.line, "unexpected tag '{}'", name);
    }
}

void Parser::parse_if(Statement& statement) {
    statement.tag = Tag::if_chain;
    do {
        Expression condition = parse_tuple(&Parser::parse_or);
        statement.branches.push_back({std::move(condition), parse_body({"endif", "elif", "else"})});
    } while (accept("elif"));
    if (accept("else")) statement.otherwise = parse_body({"endif"});
    expect("endif");
}

void Parser::parse_for(Statement& statement) {
    statement.tag = Tag::for_loop;
    statement.targets.push_back(parse_target());
    expect("in");
    statement.values.push_back(parse_tuple(&Parser::parse_or));
    if (accept("if")) statement.loop_filter = parse_expression();
    statement.recursive = accept("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.body = parse_body({"endfor", "else"});
    in_loop_ = was_in_loop;
    if (accept("else")) statement.otherwise = parse_body({"endfor"});
    expect("endfor");
}

void Parser::parse_set(Statement& statement) {
    statement.tag = Tag::set;
    statement.targets.push_back(parse_target());
    if (accept("=")) {
        statement.values.push_back(parse_tuple(&Parser::parse_expression));
        return;
    }
    statement.captures_body = true;
    statement.values.push_back(parse_filters_and_tests(make(Form::variable, Value::literal(block_variable))));
    statement.body = parse_final_body("endset");
}

void Parser::parse_with(Statement& statement) {
    statement.tag = Tag::with;
    while (peek().kind != TokenKind::tag_end) {
        if (!statement.targets.empty()) expect(",");
        statement.targets.push_back(parse_target());
        expect("=");
        statement.values.push_back(parse_expression());
    }
    statement.body = parse_final_body("endwith");
}

void Parser::parse_call_block(Statement& statement) {
    statement.tag = Tag::call;
    if (at("(")) statement.parameters = parse_parameters();
    statement.values.push_back(parse_expression());
    if (statement.values[0].form != Form::call) reject_at(statement.line, "a call block needs a call");
    parse_callable_body(statement, "endcall");
}

std::vector<Parameter> Parser::parse_parameters() {
    std::vector<Parameter> parameters;
    expect("(");
    while (!accept(")")) {
        parameters.push_back({expect(TokenKind::name, "a parameter's name").text});
        if (accept("=")) parameters.back().fallback = parse_expression();
        if (!at(")")) expect(",");
    }
    return parameters;
}

Expression Parser::parse_target() { return parse_tuple(&Parser::parse_target_item); }

Expression Parser::parse_target_item() {
    const Deeper deeper(*this);
    if (accept("(")) {
        Expression target = parse_target();
        expect(")");
        return target;
    }
    Expression target = make(Form::variable, parse_name());
    if (!accept(".")) return target;
    return wrap(Form::attribute, std::move(target), parse_name());
}

}  // namespace skiff::jinja
