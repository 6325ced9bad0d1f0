#include "capi/model.h"
#include "capi/tensor.h"

namespace skiff::capi {
namespace {

constexpr size_t first_embed_options_size = offsetof(skiff_embed_options, user_data) + sizeof(void*);

Result<JoinedTexts> read_embedding_input(const Embedder& embedder, const char* text, const size_t* size) {
    if (!size) SKIFF_TRY(require(text, "it"));
    SKIFF_ASSIGN(const std::string_view given, read_text(text, size ? *size : std::strlen(text), "it"));
    SKIFF_ASSIGN(JoinedTexts input, embedder.tokenize({&given, 1}));
    SKIFF_TRY(embedder.check(input));
    return input;
}

// As many as one step takes, so that a stop, or another thread's texts, need not wait for all.
std::span<const JoinedTexts> first_step(std::span<const JoinedTexts> inputs, const ContextOptions& options) {
    int64_t count = 1, tokens = std::ssize(inputs[0].tokens);
    for (; count < std::min<int64_t>(std::ssize(inputs), options.sequences); count++) {
        tokens += std::ssize(inputs[count].tokens);
        if (tokens > options.micro_batch_tokens) break;
    }
    return inputs.first(count);
}

Result<std::vector<std::vector<float>>> embed_in_turn(skiff_model& model, std::span<const JoinedTexts> inputs) {
    const std::lock_guard lock(model.embedding);
    if (!std::exchange(model.embedder_is_intact, false)) return fail("an earlier call broke off: load the model again");
    auto rows = model.embedder->embed(inputs);
    model.embedder_is_intact = true;  // unless an exception has passed
    return rows;
}

Outcome embed_all(skiff_model& model, std::span<const JoinedTexts> inputs, StopCheck should_stop, float* vectors) {
    while (!inputs.empty()) {
        if (should_stop()) return StopCheck::outcome();
        auto rows = embed_in_turn(model, first_step(inputs, model.embedder->context().options()));
        SKIFF_TRY(outcome_of(rows, SKIFF_ERROR_COMPUTE));
        for (std::vector<float>& row : *rows) {
            normalize(row, model.embedder->settings().norm);
            vectors = std::ranges::copy(row, vectors).out;
        }
        inputs = inputs.subspan(rows->size());
    }
    return {};
}

}  // namespace
}  // namespace skiff::capi

using namespace skiff;
using namespace skiff::capi;

void skiff_embed_options_init(skiff_embed_options* options, size_t size) { init_options(options, size, {}); }

skiff_status skiff_embed(skiff_model* model, const char* const* texts, const size_t* sizes, size_t count,
                         const skiff_embed_options* options, skiff_tensor** vectors) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(vectors, "vectors"));
        SKIFF_TRY(require(model, "model"));
        SKIFF_TRY(model->check_process());
        if (!model->embedder)
            return {fail("the model generates text: to embed with it, load it with a pooling"),
                    SKIFF_ERROR_UNSUPPORTED};
        SKIFF_ASSIGN(const skiff_embed_options given, read_options(options, {}, first_embed_options_size));
        SKIFF_TRY(read_array(texts, count, "texts"));
        StopCheck should_stop = {given.should_stop, given.user_data};

        constexpr size_t texts_between_checks = 256;
        std::vector<JoinedTexts> inputs;
        for (size_t i = 0; i < count; i++) {
            if ((i + 1) % texts_between_checks == 0 && should_stop()) return StopCheck::outcome();
            Result<JoinedTexts> input = read_embedding_input(*model->embedder, texts[i], sizes ? sizes + i : nullptr);
            if (!input) return input.error().within(fmt::format("text {}", i));
            inputs.push_back(*std::move(input));
        }
        auto result =
            std::make_unique<skiff_tensor>(std::vector<int64_t>{std::ssize(inputs), model->embedder->width()});
        SKIFF_TRY(embed_all(*model, inputs, should_stop, result->floats().data()));
        *vectors = result.release();
        return {};
    });
}
