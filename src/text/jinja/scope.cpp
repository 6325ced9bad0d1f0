#include "text/jinja/scope.h"

namespace skiff::jinja {

std::shared_ptr<Scope> Scope::inner() { return std::make_shared<Scope>(shared_from_this()); }

const Value* Scope::find(std::string_view name) const {
    size_t searched = 0;
    for (const Scope* scope = this; scope; scope = scope->parent_.get()) {
        if (++searched % 8 == 0) Sandbox::spend(1);
        for (const auto& variable : scope->variables_) {
            if (variable.first == name) return &variable.second;
            if (++searched % 8 == 0) Sandbox::spend(1);
        }
    }
    return nullptr;
}

void Scope::set(std::string_view name, Value value) {
    Sandbox::spend(variables_.size() / 8);
    for (auto& variable : variables_) {
        if (variable.first == name) {
            variable.second = std::move(value);
            return;
        }
    }
    allocation_.grow(sizeof variables_[0]);
    variables_.emplace_back(name, std::move(value));
}

}  // namespace skiff::jinja
