// The functions every template can call: Jinja's, and the two that transformers adds.
#include <array>
#include <ctime>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace skiff::jinja {
namespace {

constexpr int64_t max_range = 100'000;  // as in Jinja's sandbox

class Namespace : public Object {
public:
    explicit Namespace(Entries entries) : allocation_(entries.size() * entry_bytes), entries_(std::move(entries)) {}

    std::string_view type_name() const override { return "namespace"; }

    std::optional<Value> attribute(std::string_view name) override {
        Sandbox::spend(entries_.size() * (1 + name.size() / 64));
        for (const auto& [key, value] : entries_) {
            if (key.is(Kind::string) && key.bytes() == name) return value;
        }
        return std::nullopt;
    }

    void set_attribute(const Value& name, const Value& value) override {
        const size_t before = entries_.size();
        set_entry(entries_, name, value);
        allocation_.grow((entries_.size() - before) * entry_bytes);
    }

private:
    static constexpr size_t entry_bytes = 2 * sizeof(Entries::value_type);

    Allocation allocation_;
    Entries entries_;
};

class Joiner : public Object {
public:
    explicit Joiner(Value separator) : separator_(std::move(separator)) {}

    std::string_view type_name() const override { return "joiner"; }
    bool callable() const override { return true; }
    Value call(const Arguments& /*arguments*/) override { return std::exchange(used_, true) ? separator_ : Text(); }

private:
    Value separator_;
    bool used_ = false;
};

class Cycler : public Object {
public:
    explicit Cycler(const Items& items) : items_(Value::tuple(items)) {
        if (items.empty()) reject("a cycler needs at least one item");
    }

    std::string_view type_name() const override { return "cycler"; }

    std::optional<Value> attribute(std::string_view name) override {
        if (name == "current") return current();
        if (name == "next" || name == "reset") return Value::object(std::make_unique<Method>(*this, name == "reset"));
        return std::nullopt;
    }

private:
    struct Method : Object {
        Method(Cycler& cycler, bool resets) : cycler(cycler), resets(resets) {}

        std::string_view type_name() const override { return "function"; }
        bool callable() const override { return true; }
        Value call(const Arguments& /*arguments*/) override {
            Value result = resets ? Value::none() : cycler.current();
            cycler.turns_ = resets ? 0 : cycler.turns_ + 1;
            return result;
        }

        Cycler& cycler;
        bool resets;
    };

    const Value& current() const { return items_.items()[turns_ % items_.items().size()]; }

    Value items_;
    size_t turns_ = 0;
};

// The arguments of Python's dict(): a dict or a list of pairs, and then keywords.
Entries collect_entries(const Arguments& arguments) {
    if (arguments.positional.size() > 1) reject("too many arguments for a dict or namespace");
    Entries entries;
    for (const Value& source : arguments.positional) {
        if (source.is(Kind::dict)) {
            Sandbox::spend(source.entries().size());
            entries = source.entries();
            continue;
        }
        for (const Value& item : source.iterate()) {
            const Items pair = item.iterate(3);
            if (pair.size() != 2) reject("a dict is made from pairs");
            set_entry(entries, pair[0], pair[1]);
        }
    }
    for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
    return entries;
}

Value make_range(const Call& call) {
    const int64_t start = call.has(1) ? call[0].as_integer() : 0;
    const int64_t stop = call[call.has(1) ? 1 : 0].as_integer();
    const int64_t step = call.integer_or(2, 1);
    if (step == 0) reject("a range's step cannot be zero");
    Items items;
    for (int64_t i = start; step > 0 ? i < stop : i > stop;) {
        if (std::ssize(items) == max_range) reject("a range is longer than {} items", max_range);
        items.push_back(Value::integer(i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return Value::sequence(Kind::range, std::move(items));
}

Value make_namespace(const Call& call) {
    return Value::object(std::make_unique<Namespace>(collect_entries(call.rest)));
}
Value make_cycler(const Call& call) { return Value::object(std::make_unique<Cycler>(call.rest.positional)); }
Value make_joiner(const Call& call) {
    return Value::object(std::make_unique<Joiner>(call.value_or(0, Value::literal(", "))));
}

Value raise_exception(const Call& call) {
    throw TemplateError{.message = std::string(to_string(call[0]).bytes()), .refusal = true};
}

Value strftime_now(const Call& call) {
    // The leading space tells an empty result from one that does not fit.
    std::string format = " ";
    const std::string_view pattern = call[0].bytes();
    for (size_t i = 0; i < pattern.size(); ++i) {
        const std::string_view directive = pattern.substr(i, pattern[i] == '%' ? 2 : 1);
        i += directive.size() - 1;
        // Python's datetime.now() has no time zone, and our clock has no microseconds.
        if (directive != "%z" && directive != "%Z") format += directive == "%f" ? "000000" : directive;
    }
    std::array<char, 1024> buffer{};
    Sandbox::spend_scanning(pattern.size() + buffer.size());
    const std::tm now = Sandbox::now();
    const size_t size = std::strftime(buffer.data(), buffer.size(), format.c_str(), &now);
    if (size == 0) reject("a formatted time is longer than {} bytes", buffer.size() - 2);
    return Text({buffer.data() + 1, size - 1}, call[0].trusted());
}

constexpr Builtin globals[] = {
    {"range", "start stop step", make_range},
    {"namespace", "*", make_namespace},
    {"dict", "*", [](const Call& call) { return Value::dict(collect_entries(call.rest)); }},
    {"cycler", "*", make_cycler},
    {"joiner", "sep", make_joiner},
    {"raise_exception", "message", raise_exception},
    {"strftime_now", "format", strftime_now},
};

}  // namespace

const Builtin* find_global(std::string_view name) { return find_builtin(globals, name); }

}  // namespace skiff::jinja
