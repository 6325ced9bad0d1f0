#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace skiff::jinja {

// The variables of the template, of a macro call, or of one pass through a loop or block. Macros hold on to the
// scope that defines them; that makes no cycle, because values do not own Objects.
class Scope : public std::enable_shared_from_this<Scope> {
public:
    explicit Scope(std::shared_ptr<Scope> parent) : parent_(std::move(parent)) {}

    std::shared_ptr<Scope> inner();
    const Value* find(std::string_view name) const;
    // `name` must outlive the scope.
    void set(std::string_view name, Value value);

private:
    std::shared_ptr<Scope> parent_;
    std::vector<std::pair<std::string_view, Value>> variables_;
    Allocation allocation_{sizeof(Scope)};
};

}  // namespace skiff::jinja
