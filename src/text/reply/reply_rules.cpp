#include "text/reply/reply_rules.h"

#include "base/strings.h"
#include "text/grammar/json_rules.h"

namespace skiff {
namespace {

using grammar::Rule;
using grammar::Rules;

template <class Work>
auto for_tool(const Tool& tool, const Work& work) -> Result<decltype(work())> {
    auto result = grammar::catching_refusals([&]() -> Result<decltype(work())> { return work(); });
    if (!result) return result.error().within(fmt::format("tool '{}'", printable(tool.name)));
    return result;
}

class ReplyWriter {
public:
    ReplyWriter(Rules& rules, const ReplySyntax& syntax, const ReplyDemands& demands)
        : rules_(rules), syntax_(syntax), style_(*syntax.style), demands_(demands) {}

    Result<Rule> write() {
        grammar::ArgumentNotation notation = {.quote = style_.quote};
        if (const auto& tags = style_.tags) {
            notation.tags = {glue(tags->key_open), glue(tags->string_infix), glue(tags->value_infix), tags->padding,
                             tags->close,          glue(tags->after)};
        }
        std::vector<Rule> calls;
        for (const Tool& tool : demands_.tools) {
            SKIFF_ASSIGN(const Rule arguments,
                         for_tool(tool, [&] { return grammar::arguments_rule(rules_, *tool.parameters, notation); }));
            calls.push_back(rules_.sequence({naming(tool.name), arguments}));
        }
        const Rule call = rules_.choice(std::move(calls));
        return style_.has_channels ? messages(call) : reply(rules_.sequence({call, any_glue(style_.call_ends)}));
    }

private:
    Rule glue(Glue text) {
        std::vector<Rule> parts;
        for (const char& byte : text) {
            parts.push_back(byte == glue_space ? rules_.optional(rules_.one_of(" \n"))
                            : byte == glue_id  ? rules_.repeat(rules_.one_of(call_id_bytes), 1, call_id_length)
                                               : rules_.text({&byte, 1}));
        }
        return rules_.sequence(std::move(parts));
    }

    Rule any_glue(const std::vector<Glue>& glues) {
        std::vector<Rule> ways;
        ways.reserve(glues.size());
        for (const Glue text : glues) ways.push_back(glue(text));
        return rules_.choice(std::move(ways));
    }

    // From the name to the arguments. A channel's header may name the tool before the channel or after it.
    Rule naming(const std::string& name) {
        if (!style_.has_channels) return rules_.sequence({rules_.text(name), any_glue(style_.name_ends)});
        const Rule recipient = rules_.text(fmt::format(" {}{}", harmony::recipient, name));
        const Rule channel = rules_.text(fmt::format("{}commentary", harmony::channel));
        return rules_.sequence(
            {rules_.choice({rules_.sequence({channel, recipient}), rules_.sequence({recipient, channel})}),
             json_header_end()});
    }

    Rule json_header_end() {
        const std::string constrained = fmt::format("\v{}json", harmony::constrain);
        return rules_.sequence({any_glue({"", " json", constrained}), rules_.text(harmony::message)});
    }

    Rule messages(Rule call) {
        const auto text_then = [&](Rule after_end, bool may_end) {
            return free_text(
                rules_,
                {{harmony::end, after_end}, {harmony::start, Rules::nothing}, {harmony::channel, Rules::nothing}},
                may_end);
        };
        const Rule to_next = text_then(rules_.text(fmt::format("{}assistant", harmony::start)), false);
        const auto message = [&](std::string_view channel) {
            return rules_.sequence(
                {rules_.text(fmt::format("{}{}{}", harmony::channel, channel, harmony::message)), to_next});
        };
        const Rule answer = rules_.sequence({rules_.text(fmt::format("{}final", harmony::channel)), json_header_end(),
                                             demands_.content.value_or(text_then(Rules::nothing, true))});
        const Rule preamble = demands_.content ? Rules::empty : rules_.optional(message("commentary"));
        return rules_.sequence(
            {rules_.optional(message("analysis")),
             rules_.choice({demands_.needs_call ? Rules::nothing : answer, rules_.sequence({preamble, call})})});
    }

    Rule reply(Rule call) {
        const bool repeats = demands_.parallel_calls && !style_.next_call.empty();
        const Rule more = repeats ? rules_.repeat(rules_.sequence({glue(style_.next_call), call})) : Rules::empty;
        const Rule calls = rules_.sequence({call, more, glue(style_.calls_end), rules_.optional(rules_.text("\n"))});
        std::vector<grammar::Exit> exits;
        for (const ReplyStyle::Opener& opener : style_.openers) {
            if (exits.empty() || exits.back().marker != opener.trigger)
                exits.push_back({opener.trigger, Rules::nothing, opener.only_at_start});
            exits.back().then = rules_.choice({exits.back().then, rules_.sequence({glue(opener.rest), calls})});
        }

        if (!demands_.needs_call && !demands_.content) {
            const Rule reasoning = reasoning_then(free_text(rules_, exits, true));
            if (syntax_.starts_in_reasoning) return reasoning;
            exits.push_back({style_.reasoning_open, reasoning, true});
            return free_text(rules_, exits, true);
        }
        std::vector<Rule> ways = {demands_.needs_call ? Rules::nothing : *demands_.content};
        const Rule gap = rules_.repeat(rules_.text("\n"), 0, 2);
        for (const grammar::Exit& exit : exits)
            ways.push_back(rules_.sequence({gap, rules_.text(exit.marker), exit.then}));
        const Rule answer = rules_.choice(std::move(ways));
        const Rule reasoning = reasoning_then(rules_.sequence({gap, answer}));
        if (syntax_.starts_in_reasoning) return reasoning;
        if (!syntax_.may_open_reasoning) return answer;
        return rules_.choice({answer, rules_.sequence({rules_.text(style_.reasoning_open), reasoning})});
    }

    Rule reasoning_then(Rule rest) { return free_text(rules_, {{style_.reasoning_close, rest}}, false); }

    Rules& rules_;
    const ReplySyntax& syntax_;
    const ReplyStyle& style_;
    const ReplyDemands& demands_;
};

}  // namespace

Result<Rule> reply_rule(Rules& rules, const ReplySyntax& syntax, const ReplyDemands& demands) {
    return ReplyWriter(rules, syntax, demands).write();
}

Result<ArgumentTypes> argument_types(const Tool& tool, size_t& schema_steps) {
    return for_tool(tool, [&] {
        grammar::SchemaReader reader(*tool.parameters, schema_steps);
        ArgumentTypes types = {.others = 0};
        const auto add = [&](grammar::Types& sum, const grammar::Subschemas& schemas) {
            for (const grammar::Shape& shape : reader.shapes(schemas)) sum |= shape.written_types();
        };
        for (const grammar::Shape& shape : reader.shapes({reader.root()})) {
            const std::vector<std::string> names = shape.property_names();
            reader.spend(names.size() * (1 + names.size() / 64));
            for (const std::string& name : names) add(types.listed[name], shape.property(name));
            add(types.others, shape.property(std::nullopt));
        }
        return types;
    });
}

}  // namespace skiff
