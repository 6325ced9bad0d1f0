#include "text/grammar/gbnf.h"

#include <algorithm>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/grammar/scanner.h"

namespace skiff::grammar {
namespace {

class GbnfReader {
public:
    GbnfReader(Rules& rules, std::string_view source, const Tokenizer& tokenizer)
        : rules_(rules), tokenizer_(tokenizer), in_(source, [source](size_t offset) {
              return fmt::format("grammar: line {}", 1 + std::ranges::count(source.substr(0, offset), '\n'));
          }) {}

    Rule read() {
        for (skip_space(); !in_.at_end(); skip_space()) {
            const std::string_view name = in_.take_run_of(name_bytes);
            if (name.empty()) complain_of_next("the name of a rule");
            Named& named = mention(name);
            if (std::exchange(named.defined, true)) in_.complain(fmt::format("'{}' is defined twice", printable(name)));
            skip_space();
            in_.expect("::=");
            rules_.define(named.rule, alternatives(0));
        }
        for (const auto& [name, named] : names_) {
            if (!named.defined) in_.complain_at(named.first_use, fmt::format("'{}' is not defined", printable(name)));
        }
        if (!names_.contains("root")) refuse("grammar: no rule is called 'root'");
        return names_["root"].rule;
    }

private:
    static constexpr std::string_view name_bytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";

    struct Named {
        Rule rule;
        size_t first_use;
        bool defined = false;
    };

    [[noreturn]] void complain_of_next(std::string_view expected) const {
        in_.complain(fmt::format("expected {} at '{}'", expected, printable(in_.rest(), 20)));
    }

    Named& mention(std::string_view name) {
        const auto [named, is_new] = names_.try_emplace(name);
        if (is_new) named->second = {rules_.declare(std::string(name)), in_.offset()};
        return named->second;
    }

    void skip_space() {
        for (in_.take_run_of(" \t\r\n"); in_.take("#"); in_.take_run_of(" \t\r\n")) in_.take_until_one_of("\r\n");
    }

    // A rule reaches to the next one, so it may span lines.
    bool at_definition() {
        const size_t start = in_.offset();
        const bool has_name = !in_.take_run_of(name_bytes).empty();
        skip_space();
        const bool found = has_name && in_.take("::=");
        in_.rewind(start);
        return found;
    }

    Rule alternatives(int depth) {
        in_.check_depth(depth);
        std::vector<Rule> ways;
        do {
            std::vector<Rule> parts;
            for (skip_space(); !in_.at_end() && !in_.at_one_of("|)") && !at_definition(); skip_space()) {
                const std::optional<Rule> repeated =
                    parts.empty() ? std::nullopt : in_.take_repetition(rules_, parts.back());
                if (repeated)
                    parts.back() = *repeated;
                else
                    parts.push_back(item(depth));
            }
            ways.push_back(rules_.sequence(std::move(parts)));
        } while (in_.take("|"));
        return rules_.choice(std::move(ways));
    }

    Rule item(int depth) {
        if (in_.take("\"")) return literal();
        if (in_.take("[")) return character_class();
        if (in_.take(".")) return rules_.characters(CharacterSet::all());
        if (in_.take("!")) return rules_.token(token(), true);
        if (in_.at_one_of("<")) return rules_.token(token(), false);
        if (in_.take("(")) {
            const Rule group = alternatives(depth + 1);
            in_.expect(")");
            return group;
        }
        const std::string_view name = in_.take_run_of(name_bytes);
        if (name.empty()) complain_of_next("a string, a class, a group or a name");
        return mention(name).rule;
    }

    char32_t character() {
        if (!in_.take("\\")) return in_.take_character();
        if (in_.take("x")) return in_.take_hex(2);
        if (in_.take("u")) return in_.take_hex(4);
        if (in_.take("U")) return in_.take_hex(8);
        if (in_.take("n")) return '\n';
        if (in_.take("r")) return '\r';
        if (in_.take("t")) return '\t';
        if (!in_.at_one_of("\\\"[]-^")) complain_of_next("a known escape");
        return in_.take_character();
    }

    Rule literal() {
        std::string text;
        while (!in_.take("\"")) append_utf8(text, character());
        if (valid_utf8_prefix(text) != text.size()) in_.complain("a surrogate is not a character");
        return rules_.text(text);
    }

    Rule character_class() {
        const bool negated = in_.take("^");
        std::vector<CharacterRange> ranges;
        while (!in_.take("]")) {
            const char32_t first = character();
            const char32_t last = !in_.rest().starts_with("-]") && in_.take("-") ? character() : first;
            if (last < first) in_.complain("a range of characters runs backwards");
            ranges.push_back({first, last});
        }
        const CharacterSet set(std::move(ranges));
        return rules_.characters(negated ? set.complement() : set);
    }

    // <[1000]>, or <think>
    Token token() {
        in_.expect("<");
        if (in_.take("[")) {
            const std::optional<uint32_t> number = in_.take_count();
            if (!number || std::cmp_greater_equal(*number, tokenizer_.size()))
                in_.complain(fmt::format("expected a token's number, below {}", tokenizer_.size()));
            in_.expect("]>");
            return static_cast<Token>(*number);
        }
        const std::string spelling = fmt::format("<{}>", in_.take_until_one_of(">\n"));
        in_.expect(">");
        if (bracketed_.empty()) {
            for (Token token = 0; token < tokenizer_.size(); ++token) {
                const std::string_view bytes = tokenizer_.bytes(token, ControlTokens::shown);
                if (bytes.starts_with('<')) bracketed_[bytes] = token;
            }
        }
        const auto found = bracketed_.find(spelling);
        if (found == bracketed_.end()) in_.complain(fmt::format("the model has no token {}", printable(spelling)));
        return found->second;
    }

    Rules& rules_;
    const Tokenizer& tokenizer_;
    Scanner in_;
    std::map<std::string_view, Named> names_;
    std::map<std::string_view, Token> bracketed_;
};

}  // namespace

Rule read_gbnf(Rules& rules, std::string_view source, const Tokenizer& tokenizer) {
    return GbnfReader(rules, source, tokenizer).read();
}

}  // namespace skiff::grammar
