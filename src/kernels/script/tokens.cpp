#include "kernels/script/tokens.h"

#include <algorithm>

#include "base/strings.h"

namespace skiff::kl::script {
namespace {

size_t length_of_word(std::string_view text) {
    for (const std::string_view pair : {"->", "..", "==", "!=", "<=", ">=", "&&", "||", "+=", "-=", "*=", "<<", ">>"})
        if (text.starts_with(pair)) return 2;
    const bool is_number = is_digit(text[0]);
    size_t end = 1;
    for (; end < text.size() && (is_number || starts_name(text[0])); end++) {
        const char c = text[end];
        const bool is_in_number = (c == '.' && !text.substr(end).starts_with("..")) ||
                                  ((c == '-' || c == '+') && (text[end - 1] == 'e' || text[end - 1] == 'E'));
        if (!is_digit(c) && !starts_name(c) && !(is_number && is_in_number)) break;
    }
    return end;
}

}  // namespace

void Tokens::skip_blanks() {
    while (!rest_.empty()) {
        if (rest_.starts_with("//")) {
            rest_.remove_prefix(std::min(rest_.size(), rest_.find('\n')));
        } else if (std::string_view(" \t\r\n").find(rest_[0]) != std::string_view::npos) {
            line_ += rest_[0] == '\n';
            rest_.remove_prefix(1);
        } else {
            return;
        }
    }
}

std::string_view Tokens::take() {
    const std::string_view taken = next_;
    line_of_last_ = line_;
    skip_blanks();
    next_ = rest_.substr(0, rest_.empty() ? 0 : length_of_word(rest_));
    rest_.remove_prefix(next_.size());
    return taken;
}

bool Tokens::accept(std::string_view word) {
    if (next_ != word) return false;
    take();
    return true;
}

void Tokens::expect(std::string_view word) {
    if (!accept(word)) refuse_next(fmt::format("'{}'", word));
}

std::string_view Tokens::name() {
    if (next_.empty() || !starts_name(next_[0])) refuse_next("a name");
    return take();
}

void Tokens::refuse_next(std::string_view wanted) {
    line_of_last_ = line_;
    set_error(next_.empty() ? fail("expected {}, not the end", wanted)
                            : fail("expected {}, not '{}'", wanted, printable(next_)));
}

void Tokens::set_error(const Error& error) {
    if (status_) status_ = error.within(fmt::format("line {}", line_of_last_));
    rest_ = next_ = {};
}

}  // namespace skiff::kl::script
