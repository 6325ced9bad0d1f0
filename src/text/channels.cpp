#include "text/channels.h"

#include <utility>

#include "text/text_stream.h"

namespace skiff {

// gpt-oss:  <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
// Gemma 4:  <|channel>thought\n...<channel|>...
// Files differ on whether these are control tokens, so they are known by their spelling.
ChannelDecoder::Piece ChannelDecoder::next(Token token) {
    const std::string_view spelling = tokenizer_.bytes(token, ControlTokens::shown);
    const bool in_channel = place_ == Place::reasoning || place_ == Place::message;
    if (spelling == "<|channel|>") return begin_header(Place::header);
    if (spelling == "<|message|>" && place_ == Place::header) return open_channel();
    if (spelling == "<|end|>" && in_channel) return close_channel(Place::header, "\n</think>\n\n");
    if (spelling == "<|channel>") return begin_header(Place::line_header);
    if (spelling == "<channel|>") return close_channel(Place::outside, "</think>\n\n");

    const std::string_view bytes = tokenizer_.bytes(token);
    if (in_channel || place_ == Place::outside) return {bytes, place_ == Place::reasoning};
    name_ += bytes;
    return place_ == Place::line_header && bytes.ends_with('\n') ? open_channel() : Piece();
}

ChannelDecoder::Piece ChannelDecoder::begin_header(Place kind) {
    name_.clear();
    return close_channel(kind, "\n</think>\n\n");
}

ChannelDecoder::Piece ChannelDecoder::open_channel() {
    const bool reasons = name_.starts_with("analysis") || name_.starts_with("thought");
    place_ = reasons ? Place::reasoning : Place::message;
    return {reasons ? "<think>\n" : "", reasons};
}

ChannelDecoder::Piece ChannelDecoder::close_channel(Place next, std::string_view after_reasoning) {
    const Place closed = std::exchange(place_, next);
    if (closed == Place::reasoning) return {after_reasoning, true};
    return {closed == Place::message ? "\n\n" : ""};
}

std::string answer_to_keep(const Tokenizer& tokenizer, std::span<const Token> tokens,
                           const std::vector<std::string>& stop_strings) {
    ChannelDecoder decoder(tokenizer);
    TextStream stream(stop_strings);
    std::string text;
    for (const Token token : tokens) {
        if (tokenizer.is_end_of_generation(token)) break;
        if (const ChannelDecoder::Piece piece = decoder.next(token); !piece.is_reasoning)
            text += stream.push(piece.bytes);
    }
    return text + stream.finish();
}

}  // namespace skiff
