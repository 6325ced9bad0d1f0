#include "text/grammar/pattern.h"

#include "text/grammar/scanner.h"

namespace skiff::grammar {
namespace {

class PatternReader {
public:
    PatternReader(Rules& rules, std::string_view pattern, const Spelling& spell, const std::string& where)
        : rules_(rules), spell_(spell), in_(pattern, [&where](size_t) { return where; }) {}

    Rule read() {
        const Rule anything = rules_.repeat(spell_(CharacterSet::all()));
        std::vector<Rule> ways;
        do {
            const Piece way = sequence(0, true);
            ways.push_back(
                rules_.sequence({way.starts ? Rules::empty : anything, way.rule, way.ends ? Rules::empty : anything}));
        } while (in_.take("|"));
        if (!in_.at_end()) in_.complain("a ')' closes no group");
        return rules_.choice(std::move(ways));
    }

private:
    // An anchor in one alternative of a group holds for all of them, which only leaves out some matches.
    struct Piece {
        Rule rule = Rules::empty;
        bool starts = false, ends = false;  // it has ^, or $
    };

    Piece sequence(int depth, bool at_start) {
        in_.check_depth(depth);
        Piece whole;
        std::vector<Rule> parts;
        while (!in_.at_end() && !in_.at_one_of("|)")) {
            const bool first = at_start && parts.empty();
            Piece part = atom(depth, first);
            const std::optional<Rule> repeated = in_.take_repetition(rules_, part.rule);
            if (repeated) in_.take("?");  // a lazy one matches the same texts
            if (whole.ends || (part.starts && !first) || (repeated && (part.starts || part.ends)))
                in_.complain("^ and $ are supported only at the start and the end");
            whole.starts |= part.starts;
            whole.ends = part.ends;
            parts.push_back(repeated.value_or(part.rule));
        }
        whole.rule = rules_.sequence(std::move(parts));
        return whole;
    }

    Piece atom(int depth, bool at_start) {
        if (in_.take("^")) return {.starts = true};
        if (in_.take("$")) return {.ends = true};
        if (in_.take("(")) return group(depth, at_start);
        if (in_.take("[")) return {spell_(character_class())};
        if (in_.take(".")) return {spell_(CharacterSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}.complement())};
        if (in_.at_one_of("*+?")) in_.complain("a repetition follows nothing");
        return {spell_(element())};
    }

    Piece group(int depth, bool at_start) {
        if (in_.take("?") && !in_.take(":")) {
            const bool named = (in_.take("<") || in_.take("P<")) && !in_.at_one_of("=!");
            if (!named) in_.complain("lookarounds and flags are not supported");
            in_.take_until_one_of(">");
            in_.expect(">");
        }
        Piece whole;
        std::vector<Rule> ways;
        do {
            const Piece way = sequence(depth + 1, at_start);
            whole.starts |= way.starts;
            whole.ends |= way.ends;
            ways.push_back(way.rule);
        } while (in_.take("|"));
        in_.expect(")");
        whole.rule = rules_.choice(std::move(ways));
        return whole;
    }

    static std::optional<char32_t> single(const CharacterSet& set) {
        const auto& ranges = set.ranges();
        return ranges.size() == 1 && ranges[0].first == ranges[0].last ? std::optional(ranges[0].first) : std::nullopt;
    }

    CharacterSet character_class() {
        const bool negated = in_.take("^");
        std::vector<CharacterRange> ranges;
        while (!in_.take("]")) {
            const CharacterSet set = element();
            ranges.insert(ranges.end(), set.ranges().begin(), set.ranges().end());
            if (!single(set) || in_.rest().starts_with("-]") || !in_.take("-")) continue;
            const std::optional<char32_t> last = single(element());
            if (last < single(set)) in_.complain("a range of characters is not valid");
            ranges.back().last = *last;
        }
        const CharacterSet set(std::move(ranges));
        return negated ? set.complement() : set;
    }

    CharacterSet element() {
        if (!in_.take("\\")) return CharacterSet::of(in_.take_character());
        const char32_t letter = in_.take_character();
        const auto or_others = [&](const CharacterSet& set) { return letter >= 'a' ? set : set.complement(); };
        switch (letter) {
            case 'd':
            case 'D': return or_others({{'0', '9'}});
            case 'w':
            case 'W': return or_others({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
            case 's':
            case 'S':
                return or_others({{'\t', '\r'},
                                  {' ', ' '},
                                  {0xA0, 0xA0},
                                  {0x1680, 0x1680},
                                  {0x2000, 0x200A},
                                  {0x2028, 0x2029},
                                  {0x202F, 0x202F},
                                  {0x205F, 0x205F},
                                  {0x3000, 0x3000},
                                  {0xFEFF, 0xFEFF}});
            case 'x': return CharacterSet::of(in_.take_hex(2));
            case 'u': return CharacterSet::of(in_.take_hex(4));
            case '0': return CharacterSet::of(0);
            default: break;
        }
        if (const size_t index = std::u32string_view(U"tnvfr").find(letter); index != std::u32string_view::npos)
            return CharacterSet::of('\t' + index);
        if (CharacterSet{{'1', '9'}, {'A', 'Z'}, {'a', 'z'}}.contains(letter))
            in_.complain(fmt::format("\\{} is not supported", static_cast<char>(letter)));
        return CharacterSet::of(letter);
    }

    Rules& rules_;
    const Spelling& spell_;
    Scanner in_;
};

}  // namespace

Rule pattern_rule(Rules& rules, std::string_view pattern, const Spelling& spell, const std::string& where) {
    return PatternReader(rules, pattern, spell, where).read();
}

}  // namespace skiff::grammar
