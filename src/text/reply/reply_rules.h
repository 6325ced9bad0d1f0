// The grammar of a whole reply: reasoning, then content or calls.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/grammar/rules.h"
#include "text/reply/syntax.h"

namespace skiff {

struct Tool {
    std::string name;
    const nlohmann::ordered_json* parameters;
};

struct ReplyDemands {
    std::vector<Tool> tools;  // that may be called
    bool needs_call = false;
    bool parallel_calls = false;
    std::optional<grammar::Rule> content;  // otherwise it is free, up to what begins a call
};

Result<grammar::Rule> reply_rule(grammar::Rules& rules, const ReplySyntax& syntax, const ReplyDemands& demands);

Result<ArgumentTypes> argument_types(const Tool& tool, size_t& schema_steps);

}  // namespace skiff
