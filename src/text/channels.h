// gpt-oss and Gemma 4 part their reasoning from their answer with channels: a marker, a name, and then the text.
// With only the markers hidden, the names and the texts would run together.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace skiff {

// The bytes to show for each generated token. Control tokens are hidden, and reasoning stands between <think> and
// </think>, as other models write it.
class ChannelDecoder {
public:
    struct Piece {
        std::string_view bytes;
        bool is_reasoning = false;
    };

    explicit ChannelDecoder(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

    Piece next(Token token);

private:
    enum class Place { outside, header, line_header, reasoning, message };

    Piece begin_header(Place kind);
    Piece open_channel();
    Piece close_channel(Place next, std::string_view after_reasoning);

    const Tokenizer& tokenizer_;
    Place place_ = Place::outside;
    std::string name_;
};

// What a chat keeps of the generated tokens: no control token, no channel's reasoning, and nothing from a stop string
// on.
std::string answer_to_keep(const Tokenizer& tokenizer, std::span<const Token> tokens,
                           const std::vector<std::string>& stop_strings);

}  // namespace skiff
