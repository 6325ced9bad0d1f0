// What the readers of GBNF and of regular expressions have in common.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/grammar/rules.h"

namespace skiff::grammar {

class Scanner {
public:
    // `describe` says where an offset is, for errors.
    Scanner(std::string_view text, std::function<std::string(size_t offset)> describe)
        : text_(text), describe_(std::move(describe)) {}

    [[noreturn]] void complain(std::string_view cause) const { complain_at(offset_, cause); }
    [[noreturn]] void complain_at(size_t offset, std::string_view cause) const;

    size_t offset() const { return offset_; }
    void rewind(size_t offset) { offset_ = offset; }
    std::string_view rest() const { return text_.substr(offset_); }
    bool at_end() const { return offset_ == text_.size(); }
    bool at_one_of(std::string_view bytes) const { return !at_end() && bytes.find(text_[offset_]) != bytes.npos; }

    bool take(std::string_view expected);
    void expect(std::string_view expected);
    std::string_view take_run_of(std::string_view bytes);
    std::string_view take_until_one_of(std::string_view bytes);
    char32_t take_character();
    char32_t take_hex(size_t digits);
    std::optional<uint32_t> take_count();

    // `part` under the *, +, ? or {m,n} that follows. Without one it takes nothing.
    std::optional<Rule> take_repetition(Rules& rules, Rule part);
    // Refuses groups that are nested too deep.
    void check_depth(int depth) const;

private:
    std::string_view text_;
    size_t offset_ = 0;
    std::function<std::string(size_t)> describe_;
};

}  // namespace skiff::grammar
