#include "text/grammar/grammar.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "text/grammar/automaton.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/json_rules.h"
#include "text/json.h"

namespace skiff {

class Grammar {
public:
    grammar::Rules rules;
    std::shared_ptr<const grammar::TokenIndex> index;
    size_t most_state_bytes = 0;

    // Guards every automaton of the grammar. One that has grown too large is replaced, and lives until the last
    // constraint has moved on.
    mutable std::mutex mutex;
    mutable std::shared_ptr<grammar::Automaton> automaton;
    mutable std::atomic<size_t> state_bytes = 0;
};

struct GrammarCompiler::Shared {
    Shared(Tokenizer vocabulary, size_t bytes) : tokenizer(std::move(vocabulary)), state_bytes(bytes) {}

    // Moves what it finds to the front.
    std::shared_ptr<const Grammar> find(const std::string& key) {
        const std::lock_guard lock(mutex);
        drop_oldest();
        const auto found = std::ranges::find_if(latest, [&](const auto& entry) { return entry.first == key; });
        if (found == latest.end()) return nullptr;
        latest.splice(latest.begin(), latest, found);
        return found->second;
    }

    void drop_oldest() {
        constexpr size_t most_kept = 16;
        size_t kept = 0, bytes = 0;
        latest.remove_if([&](const auto& entry) {
            bytes += entry.second->state_bytes;
            return ++kept > most_kept || bytes > state_bytes;
        });
    }

    const Tokenizer tokenizer;
    const size_t state_bytes;
    std::mutex mutex;
    std::shared_ptr<const grammar::TokenIndex> index;
    std::list<std::pair<std::string, std::shared_ptr<const Grammar>>> latest;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, size_t state_bytes)
    : shared_(std::make_shared<Shared>(std::move(tokenizer), state_bytes)) {}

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
    auto made = std::make_shared<Grammar>();
    SKIFF_TRY(grammar::catching_refusals([&]() -> Status {
        SKIFF_ASSIGN(const grammar::Rule root, write(made->rules));
        made->rules.finish(root);
        return {};
    }));
    const std::lock_guard lock(shared_->mutex);
    if (!shared_->index) shared_->index = std::make_shared<grammar::TokenIndex>(shared_->tokenizer);
    made->index = shared_->index;
    made->most_state_bytes = shared_->state_bytes / 4;
    shared_->latest.emplace_front(key, made);
    shared_->drop_oldest();
    return made;
}

Constraint::Constraint(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) {}

void Constraint::catch_up() {
    std::shared_ptr<grammar::Automaton>& latest = grammar_->automaton;
    if (!latest || latest->bytes_held() > grammar_->most_state_bytes)
        latest = std::make_shared<grammar::Automaton>(grammar_->rules, *grammar_->index);
    grammar_->state_bytes = latest->bytes_held();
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
