#include "text/word_piece.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/utf8.h"
#include "text/unicode.h"

namespace skiff {
namespace {

// The ranges of the tokenizers library, which begins Extension E late.
bool is_ideograph(char32_t code_point) {
    constexpr std::pair<char32_t, char32_t> ranges[] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                                        {0x2F800, 0x2FA1F}};
    return code_point >= ranges[0].first && std::ranges::any_of(ranges, [=](const auto& range) {
               return code_point >= range.first && code_point <= range.second;
           });
}

bool is_noise(char32_t code_point) {
    if (code_point == '\t' || code_point == '\n' || code_point == '\r') return false;
    return code_point == 0xFFFD || kind_of(code_point) == CharacterKind::control;
}

bool is_punctuation(char32_t code_point) {
    constexpr std::u32string_view ascii_symbols = U"$+<=>^`|~";
    return kind_of(code_point) == CharacterKind::punctuation || ascii_symbols.find(code_point) != ascii_symbols.npos;
}

}  // namespace

// Gathers characters into words, and spells each as it ends.
class WordPieceEncoder::Words {
public:
    Words(const WordPieceEncoder& encoder, const Pieces& pieces, std::vector<Token>& tokens)
        : encoder_(encoder), rules_(encoder.rules_), pieces_(pieces), tokens_(tokens) {}

    void add(char32_t code_point) {
        if (rules_.clean && is_noise(code_point)) return;
        if (is_white_space(code_point)) return end_word();
        const bool alone = rules_.split_ideographs && is_ideograph(code_point);
        if (alone) end_word();
        if (rules_.strip_accents && code_point >= 0x80) {
            for (const char32_t part : decomposed(code_point))
                if (kind_of(part) != CharacterKind::accent) add_cased(part);
        } else {
            add_cased(code_point);
        }
        if (alone) end_word();
    }

    void end_word() {
        if (characters_ == 0) return;
        const size_t before = tokens_.size();
        if (characters_ > rules_.longest_word || !spell()) {
            tokens_.resize(before);
            tokens_.push_back(encoder_.unknown_);
        }
        word_.resize(space_mark.size());
        characters_ = 0;
    }

private:
    void add_cased(char32_t code_point) {
        constexpr char32_t dotted_capital_i = 0x130, dot_above = 0x307;  // the one letter whose small form is two
        append(rules_.lowercase ? to_lower(code_point) : code_point);
        if (rules_.lowercase && code_point == dotted_capital_i) append(dot_above);
    }

    void append(char32_t code_point) {
        const bool alone = is_punctuation(code_point);
        if (alone) end_word();
        append_utf8(word_, code_point);
        characters_++;
        if (alone) end_word();
    }

    bool spell() {
        for (std::string_view rest = word_; !rest.empty();) {
            // The first piece is more than the mark. A U+2581 in the text itself must not pass for the mark.
            const bool first = rest.size() == word_.size();
            const size_t shortest = first ? space_mark.size() + 1 : 1;
            size_t size = !first && rest.starts_with(space_mark) ? space_mark.size()
                                                                 : std::min(rest.size(), encoder_.longest_piece_);
            std::optional<Token> token;
            while (size >= shortest && !(token = pieces_.find_text(rest.substr(0, size)))) size--;
            if (!token) return false;
            tokens_.push_back(*token);
            rest.remove_prefix(size);
        }
        return true;
    }

    const WordPieceEncoder& encoder_;
    const WordPieceRules& rules_;
    const Pieces& pieces_;
    std::vector<Token>& tokens_;
    std::string word_{space_mark};
    size_t characters_ = 0;
};

Result<WordPieceEncoder> WordPieceEncoder::create(const Vocabulary& vocabulary) {
    if (!vocabulary.unknown) return fail("WordPiece needs an unknown token, and the vocabulary names none");
    size_t longest_piece = 0;
    for (const std::string& piece : vocabulary.pieces) longest_piece = std::max(longest_piece, piece.size());
    return WordPieceEncoder(vocabulary.word_piece, *vocabulary.unknown, longest_piece);
}

Status WordPieceEncoder::encode(std::string_view text, const Pieces& pieces, std::vector<Token>& tokens) const {
    Words words(*this, pieces, tokens);
    while (!text.empty()) {
        const Utf8Character character = first_character(text);
        if (!character.valid()) {
            return fail("the text is not UTF-8, and WordPiece has no token for its byte 0x{:02X}",
                        static_cast<uint8_t>(text[0]));
        }
        words.add(character.code_point);
        text.remove_prefix(character.size);
    }
    words.end_word();
    return {};
}

}  // namespace skiff
