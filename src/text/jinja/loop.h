#pragma once

#include <functional>

#include "text/jinja/value.h"

namespace skiff::jinja {

// The state of a for loop, which its body sees as `loop`.
class Loop : public Object {
public:
    struct Source {
        Value items;
        // Empty without an `if`. As in Jinja it runs as late as it can, so it sees what the body has set so far.
        std::function<bool(const Value&)> filter;
        // Renders the loop again for other items; empty unless the loop is recursive.
        std::function<Value(const Value&)> recurse;
    };

    Loop(Source source, int depth) : source_(std::move(source)), depth_(depth) {}

    std::optional<Value> next();
    // Frees the items. The object itself lives as long as the sandbox.
    void finish();

    std::string_view type_name() const override { return "loop"; }
    std::optional<Value> attribute(std::string_view name) override;
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) override;

private:
    class Method;

    std::optional<Value> item(int64_t index);
    int64_t length();
    Value cycle(const Items& choices);
    Value changed(const Items& values);

    std::optional<Source> source_;
    int depth_;
    int64_t index_ = -1;
    size_t examined_ = 0;
    std::vector<uint32_t> accepted_;  // positions in the source's items
    Value last_seen_;                 // by changed()
};

}  // namespace skiff::jinja
