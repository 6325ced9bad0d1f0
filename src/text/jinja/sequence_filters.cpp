// Filters on lists, dicts and whatever else can be iterated over.
#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

Value generator(Items items) { return Value::sequence(Kind::generator, std::move(items)); }

// `path` is none for the item itself, an index, or names and indices between dots: "function.name".
Value follow(Value item, const Value& path, const Value& fallback = Value::none()) {
    if (path.is(Kind::none)) return item;
    const Items keys = path.is(Kind::string) ? split(path.text(), Value::literal("."), -1, Side::left) : Items{path};
    for (const Value& key : keys) {
        const bool is_index =
            key.is(Kind::string) && key.truthy() && key.bytes().find_first_not_of("0123456789") == std::string::npos;
        item = get_item(item, is_index ? apply_filter("int", key, {}) : key);
        if (!item.is_defined() && !fallback.is(Kind::none)) item = fallback;
    }
    return item;
}

Items follow_each(Items items, const Value& path) {
    for (Value& item : items) item = follow(item, path);
    return items;
}

Items sort_keys(const Items& items, const Value& path, bool case_sensitive, const Value& fallback = Value::none()) {
    Items keys;
    for (const Value& item : items) {
        const Value key = follow(item, path, fallback);
        keys.push_back(key.is(Kind::string) && !case_sensitive ? Value(change_case(key.text(), LetterCase::lower))
                                                               : key);
    }
    return keys;
}

Value length(const Call& call) { return Value::integer(call.self.length()); }

Value first(const Call& call) {
    const Items items = call.self.iterate(1);
    return items.empty() ? Value() : items[0];
}

Value last(const Call& call) {
    if (call.self.is(Kind::generator)) call.self.reject_as_not("a list");
    const Items items = call.self.iterate();
    return items.empty() ? Value() : items.back();
}

Value reversed(const Call& call) {
    Items items = call.self.iterate();
    std::reverse(items.begin(), items.end());
    if (call.self.is(Kind::string)) return join(items, {});
    return call.self.is(Kind::generator) ? Value::list(std::move(items)) : generator(std::move(items));
}

Value joined(const Call& call) {
    Items items = follow_each(call.self.iterate(), call.value_or_none(1));
    for (Value& item : items) item = to_string(item);
    return join(items, to_string(call.value_or(0, Text())).text());
}

Value sorted(const Call& call) {
    const Items items = call.self.iterate();
    const Value attribute = call.value_or_none(2);
    const Items paths =
        attribute.is(Kind::string) ? split(attribute.text(), Value::literal(","), -1, Side::left) : Items{attribute};
    Items keys;
    for (const Value& item : items) {
        Items key;
        for (const Value& path : paths) key.push_back(sort_keys({item}, path, call.flag(1))[0]);
        keys.push_back(Value::list(std::move(key)));
    }
    return Value::list(sorted_by(items, keys, call.flag(0))).with_trust(call.self.trusted());
}

Value dict_sorted(const Call& call) {
    const Value by = call.value_or(1, Value::literal("key"));
    if (by.bytes() != "key" && by.bytes() != "value") reject("dictsort sorts by 'key' or 'value'");
    const Items pairs = entry_pairs(call.self);
    const Items keys = sort_keys(pairs, Value::integer(by.bytes() == "key" ? 0 : 1), call.flag(0));
    return Value::list(sorted_by(pairs, keys, call.flag(2))).with_trust(call.self.trusted());
}

Value unique(const Call& call) {
    const Items items = call.self.iterate();
    const Items keys = sort_keys(items, call.value_or_none(1), call.flag(0));
    Entries seen;
    Items result;
    for (size_t i = 0; i < items.size(); ++i) {
        set_entry(seen, keys[i], {});
        if (seen.size() > result.size()) result.push_back(items[i]);
    }
    return generator(std::move(result));
}

template <Operator beats>
Value extreme(const Call& call) {
    const Items items = call.self.iterate();
    const Items keys = sort_keys(items, call.value_or_none(1), call.flag(0));
    size_t best = 0;
    for (size_t i = 1; i < items.size(); ++i) {
        if (apply_operator(beats, keys[i], keys[best]).truthy()) best = i;
    }
    return items.empty() ? Value() : items[best];
}

Value sum(const Call& call) {
    Value total = call.value_or(1, Value::integer(0));
    for (const Value& item : follow_each(call.self.iterate(), call.value_or_none(0))) {
        total = apply_operator(Operator::add, total, item);
    }
    return total;
}

// map and select take any false value, even none, for an empty list.
Items items_if_any(const Value& value) { return value.truthy() ? value.iterate() : Items(); }

Arguments arguments_after(const Arguments& arguments, size_t skipped) {
    const Value* first = arguments.positional.data();
    return {Items(first + skipped, first + arguments.positional.size()), arguments.named};
}

Value map_attribute(const Call& call) {
    Items items = call.self.iterate();
    for (Value& item : items) item = follow(item, call[0], call.value_or_none(1));
    return generator(std::move(items));
}

Value mapped(const Call& call) {
    Items items = items_if_any(call.self);
    if (call.rest.positional.empty()) {
        return Builtin{"map", "attribute default", map_attribute}.invoke(Value::list(std::move(items)), call.rest);
    }
    const Arguments arguments = arguments_after(call.rest, 1);
    for (Value& item : items) item = apply_filter(call.rest.positional[0].bytes(), item, arguments);
    return generator(std::move(items));
}

Value keep_where(const Call& call, const Value& path, bool wanted) {
    const bool has_test = !call.rest.positional.empty();
    const Arguments arguments = arguments_after(call.rest, has_test ? 1 : 0);
    Items kept;
    for (const Value& item : items_if_any(call.self)) {
        const Value subject = follow(item, path);
        const bool passes =
            has_test ? apply_test(call.rest.positional[0].bytes(), subject, arguments) : subject.truthy();
        if (passes == wanted) kept.push_back(item);
    }
    return generator(std::move(kept));
}

Value batched(const Call& call) {
    const int64_t size = call[0].as_integer();
    if (size < 1) reject("a batch needs at least one item");
    const Value all = Value::list(call.self.iterate());
    Items batches;
    for (int64_t begin = 0; begin < all.length(); begin += size) {
        Value batch = get_slice(all, Value::integer(begin), Value::integer(begin + size), Value::none());
        if (call.has(1)) {
            const Value missing = Value::integer(size - batch.length());
            batch = apply_operator(Operator::add, batch,
                                   apply_operator(Operator::multiply, Value::list({call[1]}), missing));
        }
        batches.push_back(std::move(batch));
    }
    return generator(std::move(batches));
}

Value grouped(const Call& call) {
    const Value fallback = call.value_or_none(1);
    Items items = call.self.iterate();
    items = sorted_by(items, sort_keys(items, call[0], call.flag(2), fallback), false);
    const Items keys = sort_keys(items, call[0], call.flag(2), fallback);
    Items groups;
    for (size_t begin = 0, end = 0; begin < items.size(); begin = end) {
        for (end = begin + 1; end < items.size() && equal(keys[begin], keys[end]);) ++end;
        const Value members = Value::list(Items(items.data() + begin, items.data() + end));
        groups.push_back(Value::tuple({follow(items[begin], call[0], fallback), members}));
    }
    return Value::list(std::move(groups));
}

constexpr Builtin sequence_filters[] = {
    {"length", "", length},
    {"count", "", length},
    {"list", "", [](const Call& call) { return Value::list(call.self.iterate()).with_trust(call.self.trusted()); }},
    {"items", "",
     [](const Call& call) { return generator(call.self.is_defined() ? entry_pairs(call.self) : Items()); }},
    {"first", "", first},
    {"last", "", last},
    {"reverse", "", reversed},
    {"join", "d attribute", joined},
    {"sort", "reverse case_sensitive attribute", sorted},
    {"dictsort", "case_sensitive by reverse", dict_sorted},
    {"unique", "case_sensitive attribute", unique},
    {"min", "case_sensitive attribute", extreme<Operator::less>},
    {"max", "case_sensitive attribute", extreme<Operator::greater>},
    {"sum", "attribute start", sum},
    {"map", "*", mapped},
    {"select", "*", [](const Call& call) { return keep_where(call, Value::none(), true); }},
    {"reject", "*", [](const Call& call) { return keep_where(call, Value::none(), false); }},
    {"selectattr", "attribute *", [](const Call& call) { return keep_where(call, call[0], true); }},
    {"rejectattr", "attribute *", [](const Call& call) { return keep_where(call, call[0], false); }},
    {"batch", "linecount fill_with", batched},
    {"groupby", "attribute default case_sensitive", grouped},
};

}  // namespace

const Builtin* find_sequence_filter(std::string_view name) { return find_builtin(sequence_filters, name); }

}  // namespace skiff::jinja
