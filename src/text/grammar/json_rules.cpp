#include "text/grammar/json_rules.h"

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "text/grammar/string_rules.h"
#include "text/json.h"

namespace skiff::grammar {
namespace {

class ValueWriter {
public:
    ValueWriter(Rules& rules, const nlohmann::ordered_json& schema, const ArgumentNotation& notation, bool any_order)
        : rules_(rules),
          reader_(schema, rules.schema_steps),
          strings_(rules),
          tags_(notation.tags),
          any_order_(any_order) {
        // Room for any usual layout, but not for white space without end.
        const Rule indented = rules.sequence({rules.text("\n"), rules.repeat(rules.one_of(" \t"), 0, 40)});
        space_ = rules.choice({Rules::empty, rules.text(" "), indented});
        comma_ = rules.sequence({rules.text(","), space_});
        colon_ = rules.sequence({rules.text(":"), rules.optional(rules.text(" "))});
        quotes_ = key_quotes_ = strings_.json_quotes();
        const CharacterSet key_characters = {
            {'$', '$'}, {'-', '.'}, {'0', '9'}, {'@', 'Z'}, {'_', '_'}, {'a', 'z'}, {0xA1, last_code_point}};
        bare_ = {.raw = rules.repeat(rules.characters(key_characters), 1)};
        if (!notation.quote.empty()) {
            quotes_ = strings_.markers(notation.quote, "", notation.quote);
            key_quotes_ = bare_;
        }
        if (tags_) tagged_text_ = strings_.markers("", tags_->padding, tags_->close);
    }

    Rule write(Types types) {
        std::vector<Rule> ways;
        for (const Shape& shape : reader_.shapes({reader_.root()})) {
            if ((shape.written_types() & types) != 0)
                ways.push_back(tags_ ? tagged_object(shape) : of_shape(shape, types, quotes_));
        }
        if (ways.empty()) reader_.root().complain(types == object_type ? "it allows no object" : "it allows no value");
        // Nested values wait here, so that no schema can exhaust the stack.
        for (; !waiting_.empty(); waiting_.pop_front())
            rules_.define(waiting_.front().first,
                          of_shapes(reader_.shapes(waiting_.front().second), any_type, quotes_));
        return rules_.choice(std::move(ways));
    }

private:
    // Writes a member from its key's rule and its value's schemas.
    using MemberWriter = std::function<Rule(Rule key, const Subschemas& schemas)>;

    Rule value(const Subschemas& schemas) {
        std::set<const nlohmann::ordered_json*> key;
        for (const Subschema& schema : schemas) key.insert(schema.json);
        const auto [known, is_new] = values_.try_emplace(std::move(key));
        if (is_new) {
            known->second = rules_.declare();
            waiting_.emplace_back(known->second, schemas);
        }
        return known->second;
    }

    Rule of_shapes(const std::vector<Shape>& shapes, Types types, const Quoting& quotes) {
        std::vector<Rule> ways;
        ways.reserve(shapes.size());
        for (const Shape& shape : shapes) ways.push_back(of_shape(shape, types, quotes));
        return rules_.choice(std::move(ways));
    }

    Rule of_shape(const Shape& shape, Types types, const Quoting& quotes) {
        types &= shape.written_types();
        const auto values = shape.values();
        if (!values) return of_types(shape, types, quotes);
        std::map<Type, std::vector<Rule>> literals;
        for (const nlohmann::ordered_json* listed : *values) {
            if ((type_of(*listed) & types) != 0) literals[type_of(*listed)].push_back(literal(*listed, quotes));
        }
        std::vector<Rule> ways;
        for (auto& [type, listed] : literals) {
            const Rule rule = rules_.choice(std::move(listed));
            ways.push_back(limits_listed(shape, type) ? rules_.both(rule, of_types(shape, type, quotes)) : rule);
        }
        return rules_.choice(std::move(ways));
    }

    // Whether keywords that Shape::values() does not look at could rule out a value.
    static bool limits_listed(const Shape& shape, Type type) {
        const auto has_any = [&](std::initializer_list<std::string_view> names) {
            return std::ranges::any_of(names, [&](std::string_view name) { return shape.has(name); });
        };
        if (type == string_type) return shape.has("pattern");
        if (type == array_type) return has_any({"items", "prefixItems", "minItems", "maxItems"});
        if (type != object_type) return shape.has("multipleOf");
        return has_any(
            {"properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"});
    }

    Rule of_types(const Shape& shape, Types types, const Quoting& quotes) {
        std::vector<Rule> ways;
        if (types & null_type) ways.push_back(rules_.text("null"));
        if (types & boolean_type) ways.push_back(rules_.choice({rules_.text("true"), rules_.text("false")}));
        if (types & (integer_type | fraction_type))
            ways.push_back(number_rule(rules_, shape.number_range(), (types & fraction_type) == 0));
        if (types & string_type) ways.push_back(strings_.of_shape(shape, quotes, &quotes == &key_quotes_));
        if (types & array_type) ways.push_back(array(shape));
        if (types & object_type) ways.push_back(object(shape));
        return rules_.choice(std::move(ways));
    }

    Rule literal(const nlohmann::ordered_json& json, const Quoting& quotes) {
        if (json.is_string()) return strings_.literal(json.get_ref<const std::string&>(), quotes);
        if (!json.is_structured()) return rules_.text(compact_json(json));
        std::vector<Rule> parts;
        for (const auto& entry : json.items()) {
            if (!parts.empty()) parts.push_back(comma_);
            if (json.is_object()) parts.insert(parts.end(), {strings_.literal(entry.key(), key_quotes_), colon_});
            parts.push_back(literal(entry.value(), quotes_));
        }
        return bracketed(json.is_object() ? "{}" : "[]", json.empty() ? Rules::nothing : rules_.sequence(parts),
                         json.empty());
    }

    Rule bracketed(std::string_view brackets, Rule content, bool may_be_empty) {
        const Rule inside =
            rules_.choice({may_be_empty ? space_ : Rules::nothing, rules_.sequence({space_, content, space_})});
        return rules_.sequence({rules_.text(brackets.substr(0, 1)), inside, rules_.text(brackets.substr(1))});
    }

    static uint32_t less_by(uint32_t count, size_t used) {
        return count == unbounded ? count : count - std::min<size_t>(count, used);
    }

    Rule array(const Shape& shape) {
        const uint32_t least = shape.least("minItems"), most = shape.most("maxItems");
        if (least > most) return Rules::nothing;
        if (most == 0) return bracketed("[]", Rules::nothing, true);
        const size_t listed = std::clamp<size_t>(shape.prefix_length(), 1, most);
        reader_.spend(listed * shape.parts.size());
        const auto next = [&](size_t index) { return rules_.sequence({comma_, value(shape.item(index))}); };
        Rule rest = rules_.repeat(next(listed), less_by(least, listed), less_by(most, listed));
        for (size_t index = listed - 1; index > 0; --index) {
            rest = rules_.sequence({next(index), rest});
            if (index >= least) rest = rules_.optional(rest);
        }
        return bracketed("[]", rules_.sequence({value(shape.item(0)), rest}), least == 0);
    }

    static bool may_be_empty(const Shape& shape) {
        return shape.required().empty() && shape.least("minProperties") == 0;
    }

    Rule object(const Shape& shape) {
        const auto member = [&](Rule key, const Subschemas& schemas) {
            return rules_.sequence({key, colon_, value(schemas)});
        };
        return bracketed("{}", members(shape, key_quotes_, comma_, member), may_be_empty(shape));
    }

    Rule tagged_object(const Shape& shape) {
        if (shape.values()) reader_.root().complain("enum and const are not supported for all of a tool's arguments");
        const auto member = [&](Rule key, const Subschemas& schemas) {
            const std::vector<Shape> shapes = reader_.shapes(schemas);
            const Rule text = rules_.sequence({tags_->string_infix, of_shapes(shapes, string_type, tagged_text_)});
            const Rule json =
                rules_.choice({of_shapes(shapes, any_type & ~string_type, quotes_), python_words(shapes)});
            const Rule other = rules_.sequence({tags_->value_infix, json, tagged_text_.close});
            return rules_.sequence({tags_->key_open, key, rules_.choice({text, other}), tags_->after});
        };
        const Rule content = members(shape, bare_, Rules::empty, member);
        return may_be_empty(shape) ? rules_.optional(content) : content;
    }

    // Templates print a lone boolean as Python does, so models do too.
    Rule python_words(const std::vector<Shape>& shapes) {
        std::vector<Rule> words;
        for (const Shape& shape : shapes) {
            if (shape.written_types() & null_type) words.push_back(rules_.text("None"));
            if ((shape.written_types() & boolean_type) && !shape.values())
                words.insert(words.end(), {rules_.text("True"), rules_.text("False")});
        }
        return rules_.choice(std::move(words));
    }

    // At least one. Those that the schema does not list come last.
    Rule members(const Shape& shape, const Quoting& key_quotes, Rule separator, const MemberWriter& member) {
        const std::vector<std::string> names = shape.property_names(), required_list = shape.required();
        const std::set<std::string> required(required_list.begin(), required_list.end());
        reader_.spend(names.size() * shape.parts.size() * (1 + names.size() / 64));
        check_object_limits(shape, names.size(), required.size());
        std::vector<Rule> keys, listed;
        for (const std::string& name : names) {
            keys.push_back(strings_.literal(name, key_quotes));
            listed.push_back(member(keys.back(), shape.property(name)));
        }

        Rule first = Rules::nothing, later = Rules::empty;
        if (const uint32_t room = less_by(shape.most("maxProperties"), names.size());
            room > 0 && shape.writes_other_properties()) {
            Rule key = of_shapes(reader_.shapes(shape.keyword("propertyNames")), string_type, key_quotes);
            if (!keys.empty()) key = rules_.except(key, rules_.choice(keys));
            const Rule other = member(key, shape.property(std::nullopt));
            const Rule next = rules_.sequence({separator, other});
            first = rules_.sequence({other, rules_.repeat(next, 0, less_by(room, 1))});
            later = rules_.repeat(next, 0, room);
        }
        if (any_order_ && listed.size() <= Rules::most_shuffled) {
            uint32_t needed = 0;
            for (size_t i = 0; i < names.size(); ++i) needed |= static_cast<uint32_t>(required.count(names[i])) << i;
            return rules_.choice({rules_.sequence({rules_.shuffle(listed, needed, separator), later}),
                                  needed == 0 ? first : Rules::nothing});
        }
        for (size_t i = listed.size(); i-- > 0;) {
            const bool needed = required.contains(names[i]);
            first = rules_.choice({rules_.sequence({listed[i], later}), needed ? Rules::nothing : first});
            const Rule next = rules_.sequence({separator, listed[i]});
            later = rules_.sequence({needed ? next : rules_.optional(next), later});
        }
        return first;
    }

    static void check_object_limits(const Shape& shape, size_t listed, size_t required) {
        if (shape.least("minProperties") > std::max<size_t>(1, required))
            shape.keyword("minProperties")[0].complain(
                "it is supported only up to 1, or the number of required properties");
        if (shape.most("maxProperties") < listed)
            shape.keyword("maxProperties")[0].complain("it is not supported below the number of listed properties");
        for (const Subschema& names : shape.keyword("propertyNames")) {
            const bool asks_nothing = *names.json == true || compact_json(*names.json) == R"({"type":"string"})";
            if (listed > 0 && !asks_nothing) names.complain("it is not supported beside listed properties");
        }
    }

    Rules& rules_;
    SchemaReader reader_;
    StringWriter strings_;
    std::optional<ArgumentTags> tags_;
    bool any_order_;
    Rule space_, comma_, colon_;
    Quoting quotes_, key_quotes_, bare_, tagged_text_;
    std::map<std::set<const nlohmann::ordered_json*>, Rule> values_;
    std::deque<std::pair<Rule, Subschemas>> waiting_;
};

}  // namespace

Rule json_rule(Rules& rules, const nlohmann::ordered_json& schema) {
    return ValueWriter(rules, schema, {}, false).write(any_type);
}

Rule arguments_rule(Rules& rules, const nlohmann::ordered_json& schema, const ArgumentNotation& notation) {
    return ValueWriter(rules, schema, notation, true).write(object_type);
}

}  // namespace skiff::grammar
