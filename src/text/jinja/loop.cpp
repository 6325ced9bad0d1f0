#include "text/jinja/loop.h"

namespace skiff::jinja {

class Loop::Method : public Object {
public:
    Method(Loop& loop, Value (Loop::*method)(const Items&)) : loop_(loop), method_(method) {}

    std::string_view type_name() const override { return "function"; }
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) override { return (loop_.*method_)(arguments.positional); }

private:
    Loop& loop_;
    Value (Loop::*method_)(const Items&);
};

std::optional<Value> Loop::item(int64_t index) {
    if (!source_) reject("a loop is used after its end");
    const Items& items = source_->items.items();
    while (std::ssize(accepted_) <= index && examined_ < items.size()) {
        const size_t position = examined_++;
        if (!source_->filter || source_->filter(items[position])) accepted_.push_back(position);
    }
    if (index < 0 || index >= std::ssize(accepted_)) return std::nullopt;
    return items[accepted_[index]];
}

int64_t Loop::length() {
    item(INT64_MAX);
    return std::ssize(accepted_);
}

std::optional<Value> Loop::next() { return item(++index_); }

void Loop::finish() {
    source_.reset();
    accepted_ = std::vector<uint32_t>();
}

Value Loop::cycle(const Items& choices) {
    if (choices.empty()) reject("loop.cycle needs at least one item");
    return choices[index_ % std::ssize(choices)];
}

Value Loop::changed(const Items& values) {
    const Value previous = std::exchange(last_seen_, Value::tuple(values));
    return Value::boolean(!equal(previous, last_seen_));
}

std::optional<Value> Loop::attribute(std::string_view name) {
    if (name == "index0") return Value::integer(index_);
    if (name == "index") return Value::integer(index_ + 1);
    if (name == "first") return Value::boolean(index_ == 0);
    if (name == "last") return Value::boolean(!item(index_ + 1));
    if (name == "previtem") return item(index_ - 1);
    if (name == "nextitem") return item(index_ + 1);
    if (name == "length") return Value::integer(length());
    if (name == "revindex") return Value::integer(length() - index_);
    if (name == "revindex0") return Value::integer(length() - index_ - 1);
    if (name == "depth") return Value::integer(depth_ + 1);
    if (name == "depth0") return Value::integer(depth_);
    if (name == "cycle") return Value::object(std::make_unique<Method>(*this, &Loop::cycle));
    if (name == "changed") return Value::object(std::make_unique<Method>(*this, &Loop::changed));
    return std::nullopt;
}

Value Loop::call(const Arguments& arguments) {
    if (!source_ || !source_->recurse) reject("only a running loop marked 'recursive' can be called");
    if (arguments.positional.size() != 1 || !arguments.named.empty()) reject("a loop is called with one argument");
    return source_->recurse(arguments.positional[0]);
}

}  // namespace skiff::jinja
