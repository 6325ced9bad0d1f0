#include <cstdlib>

#include "capi/model.h"

using namespace skiff;
using namespace skiff::capi;

namespace {

// With a zero after the items, for skiff_free().
template <class T>
T* copy_for_caller(std::span<const T> items) {
    auto* const copy = static_cast<T*>(std::calloc(items.size() + 1, sizeof(T)));
    if (!copy) throw std::bad_alloc();
    std::ranges::copy(items, copy);
    return copy;
}

Status check_token_flags(uint32_t flags, uint32_t known) {
    return flags & ~known ? fail("this call does not take the flags {:#x}", flags & ~known) : Status();
}

}  // namespace

skiff_status skiff_tokenize(const skiff_model* model, const char* text, size_t text_size, uint32_t flags,
                            skiff_token** tokens, size_t* token_count) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(tokens, "tokens"));
        SKIFF_TRY(clear_result(token_count, "token_count"));
        SKIFF_TRY(require(model, "model"));
        SKIFF_TRY(check_token_flags(flags, SKIFF_TOKENS_ADD_SPECIAL | SKIFF_TOKENS_CONTROL));
        SKIFF_ASSIGN(const std::string_view given, read_text(text, text_size, "text"));
        const EncodeOptions options = {.add_special = (flags & SKIFF_TOKENS_ADD_SPECIAL) != 0,
                                       .parse_special = (flags & SKIFF_TOKENS_CONTROL) != 0};
        SKIFF_ASSIGN(const std::vector<Token> encoded, model->tokenizer.encode(given, options));
        *tokens = copy_for_caller<Token>(encoded);
        *token_count = encoded.size();
        return {};
    });
}

skiff_status skiff_detokenize(const skiff_model* model, const skiff_token* tokens, size_t token_count, uint32_t flags,
                              char** text, size_t* text_size) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(text, "text"));
        SKIFF_TRY(clear_result(text_size, "text_size"));
        SKIFF_TRY(require(model, "model"));
        SKIFF_TRY(check_token_flags(flags, SKIFF_TOKENS_CONTROL));
        SKIFF_ASSIGN(const std::span<const Token> given, read_array(tokens, token_count, "tokens"));
        const int64_t limit = std::max<int64_t>(model->info.vocabulary_size, model->tokenizer.size());
        for (const Token token : given)
            if (token < 0 || token >= limit)
                return fail("token id {} is outside the model's vocabulary of {}", token, limit);
        const std::string decoded =
            model->tokenizer.decode(given, flags & SKIFF_TOKENS_CONTROL ? ControlTokens::shown : ControlTokens::hidden);
        *text = copy_for_caller<char>(decoded);
        *text_size = decoded.size();
        return {};
    });
}
