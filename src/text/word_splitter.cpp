#include "text/word_splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "base/utf8.h"
#include "text/pieces.h"

namespace skiff {
namespace {

using Words = std::vector<std::string_view>;

template <auto release>
struct Releaser {
    void operator()(auto* object) const { release(object); }
};
template <class T, auto release>
using Owned = std::unique_ptr<T, Releaser<release>>;

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe_error(int code) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(code, message.data(), message.size());
    return reinterpret_cast<const char*>(message.data());
}

// Tokenizers' patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's adds U+180E.
std::string to_pcre2_dialect(std::string_view pattern) {
    // As written, this is tried again from each space of a run that does not end the line.
    if (pattern == R"(\s+$)") pattern = R"(\s+$|\s+(*SKIP)(*FAIL))";

    const std::string white_space = R"(\t-\r\x{85}\p{Z})";
    std::string result;
    bool in_class = false;
    while (!pattern.empty()) {
        const std::string_view unit = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
        pattern.remove_prefix(unit.size());
        if (unit == "[" || unit == "]") in_class = unit == "[";
        if (unit == R"(\s)") {
            result += in_class ? white_space : "[" + white_space + "]";
        } else if (unit == R"(\S)" && !in_class) {
            result += "[^" + white_space + "]";
        } else {
            result += unit;
        }
    }
    return result;
}

// What one thread needs for matching.
class Matcher {
public:
    explicit Matcher(size_t text_size) {
        // Enough to back out of the whole text many times over, yet an exponential pattern ends in an error.
        const size_t steps = std::min<size_t>(10'000'000 + 32 * text_size, UINT32_MAX);
        if (context_) pcre2_set_match_limit(context_.get(), static_cast<uint32_t>(steps));
    }

    struct Range {
        size_t begin;
        size_t end;
    };

    Result<std::optional<Range>> find(const pcre2_code* code, std::string_view text, size_t offset) {
        if (!data_ || !context_) return fail("out of memory");
        // The text is known to be valid. Checking it again for each match would take quadratic time.
        const auto match = [&] {
            return pcre2_match(code, code_units(text), text.size(), offset, PCRE2_NO_UTF_CHECK, data_.get(),
                               context_.get());
        };
        int outcome = match();
        if (outcome == PCRE2_ERROR_JIT_STACKLIMIT && !stack_) {
            // Only a repeated group needs stack, so most patterns never get here.
            stack_.reset(pcre2_jit_stack_create(size_t{1} << 20, size_t{256} << 20, nullptr));
            pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
            outcome = match();
        }
        if (outcome == PCRE2_ERROR_NOMATCH) return std::optional<Range>();
        if (outcome < 0) return fail("the pre-tokenizer's pattern failed on this text: {}", describe_error(outcome));
        const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
        return std::optional(Range{offsets[0], offsets[1]});
    }

private:
    Owned<pcre2_match_data, pcre2_match_data_free> data_{pcre2_match_data_create(1, nullptr)};
    Owned<pcre2_match_context, pcre2_match_context_free> context_{pcre2_match_context_create(nullptr)};
    Owned<pcre2_jit_stack, pcre2_jit_stack_free> stack_;
};

// Takes the matched and unmatched parts of one text in order, and makes words of them.
class WordBuilder {
public:
    WordBuilder(const SplitRule& rule, Words& words) : rule_(rule), words_(words) {}

    void add(std::string_view part, bool matched) {
        if (part.empty()) return;
        matched = matched != rule_.invert;
        if (matched && rule_.match == SplitRule::Match::removed) return;
        if (started_ && continues_word(matched)) {
            words_.back() = {words_.back().data(), words_.back().size() + part.size()};
        } else {
            words_.push_back(part);
        }
        started_ = true;
        previous_matched_ = matched;
    }

private:
    bool continues_word(bool matched) const {
        switch (rule_.match) {
            case SplitRule::Match::joins_previous: return matched && !previous_matched_;
            case SplitRule::Match::joins_next: return !matched && previous_matched_;
            case SplitRule::Match::contiguous: return matched == previous_matched_;
            default: return false;
        }
    }

    const SplitRule& rule_;
    Words& words_;
    bool started_ = false;
    bool previous_matched_ = false;
};

}  // namespace

class WordSplitter::Rule {
public:
    Rule(SplitRule rule, pcre2_code* code) : rule_(std::move(rule)), code_(code) {}

    Status split(std::string_view text, Matcher& matcher, Words& words) const {
        if (!rule_.sees_spelling) return cut(text, matcher, words);
        std::string spelling;
        append_byte_spelling(spelling, text);
        const size_t first = words.size();
        SKIFF_TRY(cut(spelling, matcher, words));
        const char* spelled = spelling.data();
        const char* plain = text.data();
        const auto advance_to = [&](const char* end) {
            for (; spelled < end; plain++) spelled += first_character({spelled, end}).size;
            return plain;
        };
        for (std::string_view& word : std::span(words).subspan(first)) {
            const char* begin = advance_to(word.data());
            word = {begin, advance_to(word.data() + word.size())};
        }
        return {};
    }

private:
    Status cut(std::string_view text, Matcher& matcher, Words& words) const {
        WordBuilder builder(rule_, words);
        size_t done = 0;
        for (size_t offset = 0; offset < text.size();) {
            SKIFF_ASSIGN(const auto match, matcher.find(code_.get(), text, offset));
            if (!match) break;
            builder.add(text.substr(done, match->begin - done), false);
            builder.add(text.substr(match->begin, match->end - match->begin), true);
            done = offset = match->end;
            // An empty match cuts the text, and the search goes on from the next character.
            if (match->begin == match->end && done < text.size()) offset += first_character(text.substr(done)).size;
        }
        builder.add(text.substr(done), false);
        return {};
    }

    SplitRule rule_;
    Owned<pcre2_code, pcre2_code_free> code_;
};

Result<WordSplitter> WordSplitter::create(std::span<const SplitRule> rules) {
    WordSplitter splitter;
    for (const SplitRule& rule : rules) {
        const std::string pattern = to_pcre2_dialect(rule.pattern);
        int error = 0;
        PCRE2_SIZE error_offset = 0;
        pcre2_code* code = pcre2_compile(code_units(pattern), pattern.size(),
                                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
                                         &error_offset, nullptr);
        if (!code) {
            return fail("the pre-tokenizer's pattern '{:.200}' is not valid: {}", replace_invalid_utf8(rule.pattern),
                        describe_error(error));
        }
        // Where executable memory is forbidden this fails, and matching is interpreted.
        pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
        splitter.rules_.push_back(std::make_shared<const Rule>(rule, code));
    }
    return splitter;
}

Result<Words> WordSplitter::split(std::string_view text) const {
    if (rules_.empty()) return Words{text};

    Matcher matcher(text.size());
    Words words;
    Words parts;
    Words finer_parts;
    while (!text.empty()) {
        const size_t valid = valid_utf8_prefix(text);
        parts = {text.substr(0, valid > 0 ? valid : first_character(text).size)};
        text.remove_prefix(parts[0].size());
        for (size_t pass = 0; valid > 0 && pass < rules_.size(); ++pass) {
            finer_parts.clear();
            for (const std::string_view part : parts) SKIFF_TRY(rules_[pass]->split(part, matcher, finer_parts));
            parts.swap(finer_parts);
        }
        words.insert(words.end(), parts.begin(), parts.end());
    }
    return words;
}

}  // namespace skiff
