#pragma once

#include <string_view>

#include "base/result.h"

namespace skiff::kl::script {

// Reads a script word by word. It keeps the first error, and from then on is at its end.
class Tokens {
public:
    explicit Tokens(std::string_view source) : rest_(source) { take(); }

    std::string_view peek() const { return next_; }  // empty at the end
    std::string_view take();
    bool accept(std::string_view word);
    void expect(std::string_view word);
    std::string_view name();

    void set_error(const Error& error);
    void refuse_next(std::string_view wanted);
    const Status& status() const { return status_; }

private:
    void skip_blanks();

    std::string_view rest_, next_;
    int line_ = 1, line_of_last_ = 1;
    Status status_;
};

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool starts_name(char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

}  // namespace skiff::kl::script
