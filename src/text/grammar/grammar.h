// Holds generated text to a GBNF grammar or a JSON Schema. docs/constraints.md explains.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/result.h"
#include "text/grammar/token_mask.h"
#include "text/tokenizer.h"

namespace skiff {

namespace grammar {
class Automaton;
class Rules;
}  // namespace grammar

// Compiled for one vocabulary. Requests and threads may share it, and each profits from what the others worked out.
class Grammar;

// Safe to use from many threads, and cheap to copy. It keeps the latest grammars, so that a repeated one is warm.
class GrammarCompiler {
public:
    // The vocabulary is indexed on first use. The kept grammars' states take about `state_bytes` at most, and one
    // grammar's a quarter of that.
    explicit GrammarCompiler(Tokenizer tokenizer, size_t state_bytes = size_t{256} << 20);

    const Tokenizer& tokenizer() const;

    // Errors give the line.
    Result<std::shared_ptr<const Grammar>> from_gbnf(std::string_view source) const;
    // Errors name the keyword and its path.
    Result<std::shared_ptr<const Grammar>> from_json_schema(const nlohmann::ordered_json& schema) const;

    // `write` adds rules and gives their root. It is not called if `key`, which stands for those rules, is known.
    using RuleWriter = std::function<Result<uint32_t>(grammar::Rules& rules)>;
    Result<std::shared_ptr<const Grammar>> from_rules(const std::string& key, const RuleWriter& write) const;

private:
    struct Shared;
    std::shared_ptr<Shared> shared_;
};

// Where one answer stands in a grammar. Both calls fail if the grammar needs more than its bounds on work and depth.
class Constraint {
public:
    explicit Constraint(std::shared_ptr<const Grammar> grammar);

    // Tokens that end generation are allowed where the text is complete. The mask lasts until the next call.
    Result<TokenMask> allowed();
    // Fails, and changes nothing, for a token that is not allowed.
    Status accept(Token token);

private:
    void catch_up();

    std::shared_ptr<const Grammar> grammar_;
    std::shared_ptr<grammar::Automaton> automaton_;
    uint32_t state_ = 0;
};

}  // namespace skiff
