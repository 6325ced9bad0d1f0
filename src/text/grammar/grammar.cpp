#include "text/grammar/grammar.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "text/grammar/automaton.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/json_rules.h"
#include "text/json.h"

namespace skiff {
namespace {

constexpr size_t kept_grammars = 16;
constexpr size_t largest_automaton = size_t{16} << 20;

}  // namespace

class Grammar {
public:
    grammar::Rules rules;
    std::shared_ptr<const grammar::TokenIndex> index;

    // Guards every automaton of the grammar. One that has grown too large is replaced, and lives until the last
    // constraint has moved on.
    mutable std::mutex mutex;
    mutable std::shared_ptr<grammar::Automaton> automaton;
};

struct GrammarCompiler::Shared {
    explicit Shared(Tokenizer vocabulary) : tokenizer(std::move(vocabulary)) {}

    // Moves what it finds to the front.
    std::shared_ptr<const Grammar> find(const std::string& key) {
        const std::lock_guard lock(mutex);
        const auto found = std::ranges::find_if(latest, [&](const auto& entry) { return entry.first == key; });
        if (found == latest.end()) return nullptr;
        latest.splice(latest.begin(), latest, found);
        return found->second;
    }

    const Tokenizer tokenizer;
    std::mutex mutex;
    std::shared_ptr<const grammar::TokenIndex> index;
    std::list<std::pair<std::string, std::shared_ptr<const Grammar>>> latest;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer) : shared_(std::make_shared<Shared>(std::move(tokenizer))) {}

const Tokenizer& GrammarCompiler::tokenizer() const { return shared_->tokenizer; }

Result<std::shared_ptr<const Grammar>> GrammarCompiler::from_gbnf(std::string_view source) const {
    return from_rules(fmt::format("gbnf {}", source),
                      [&](grammar::Rules& rules) { return grammar::read_gbnf(rules, source, tokenizer()); });
}

Result<std::shared_ptr<const Grammar>> GrammarCompiler::from_json_schema(const nlohmann::ordered_json& schema) const {
    SKIFF_TRY(check_json_depth(schema, "the JSON Schema"));
    return from_rules("schema " + compact_json(schema),
                      [&](grammar::Rules& rules) { return grammar::json_rule(rules, schema); });
}

Result<std::shared_ptr<const Grammar>> GrammarCompiler::from_rules(const std::string& key,
                                                                   const RuleWriter& write) const {
    if (auto known = shared_->find(key)) return known;
    const auto made = std::make_shared<Grammar>();
    SKIFF_TRY(grammar::catching_refusals([&]() -> Status {
        SKIFF_ASSIGN(const grammar::Rule root, write(made->rules));
        made->rules.finish(root);
        return {};
    }));
    const std::lock_guard lock(shared_->mutex);
    if (!shared_->index) shared_->index = std::make_shared<grammar::TokenIndex>(shared_->tokenizer);
    made->index = shared_->index;
    shared_->latest.emplace_front(key, made);
    if (shared_->latest.size() > kept_grammars) shared_->latest.pop_back();
    return made;
}

Constraint::Constraint(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) {}

void Constraint::catch_up() {
    std::shared_ptr<grammar::Automaton>& latest = grammar_->automaton;
    if (!latest || latest->bytes_held() > largest_automaton)
        latest = std::make_shared<grammar::Automaton>(grammar_->rules, *grammar_->index);
    latest->renew_budget();
    if (automaton_ == latest) return;
    state_ = automaton_ ? latest->adopt(*automaton_, state_) : latest->start();
    automaton_ = latest;
}

Result<TokenMask> Constraint::allowed() {
    const std::lock_guard lock(grammar_->mutex);
    return grammar::catching_refusals([&]() -> Result<TokenMask> {
        catch_up();
        return TokenMask{automaton_->mask(state_)};
    });
}

Status Constraint::accept(Token token) {
    const std::lock_guard lock(grammar_->mutex);
    return grammar::catching_refusals([&]() -> Status {
        catch_up();
        const grammar::State next = automaton_->after_token(state_, token);
        if (next == grammar::Automaton::dead) return fail("the grammar does not allow token {} here", token);
        state_ = next;
        return {};
    });
}

}  // namespace skiff
