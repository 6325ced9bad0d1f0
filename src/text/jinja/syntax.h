// The tree that the parser builds and the evaluator walks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace skiff::jinja {

// Each comment names the operands.
enum class Form {
    constant,
    variable,
    list,          // items
    tuple,         // items
    dict,          // key, value, key, value...
    attribute,     // owner
    item,          // owner, key
    slice,         // owner, start, stop, step
    call,          // function, arguments
    filter,        // subject, arguments
    test,          // subject, arguments
    keyword,       // an argument's value: name=value
    spread,        // an argument's value: *items
    spread_named,  // an argument's value: **entries
    negative,      // number
    positive,      // number
    logical_not,   // value
    logical_and,   // left, right
    logical_or,    // left, right
    conditional,   // condition, then, otherwise
    binary,        // left, right
    comparison,    // two or more values, as in a < b <= c
};

struct Expression {
    Form form;
    int line;
    Value value;  // a constant, or the name of a variable, attribute, filter, test or keyword
    std::vector<Expression> operands;
    std::vector<Operator> operators;  // between the operands of a binary or a comparison
    int height = 1;
};

// What a block's output is called in the filters applied to it. No template can spell it.
constexpr std::string_view block_variable = "<block>";

enum class Tag { output, if_chain, for_loop, set, with, macro, call, filter, generation, break_loop, continue_loop };

struct Statement;
using Body = std::vector<Statement>;

struct Branch {
    Expression condition;
    Body body;
};

struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
};

struct Statement {
    Tag tag;
    int line;
    std::vector<Expression> targets;  // what for, set and with assign, and a macro's name
    std::vector<Expression> values;   // one for each target, or what is printed or called
    Body body;
    Body otherwise;
    std::vector<Branch> branches;
    std::optional<Expression> loop_filter;
    std::vector<Parameter> parameters;  // of a macro or a call block
    bool captures_body = false;         // {% set x %}...{% endset %}
    bool recursive = false;
    bool takes_varargs = false;
    bool takes_kwargs = false;
};

}  // namespace skiff::jinja
