// The routes of every API that need an Embedder.
#include <openssl/evp.h>

#include <numeric>

#include "formats/file_order.h"
#include "server/api/routes.h"

namespace skiff::server {
namespace {

using Rows = EmbeddingQueue::Rows;
using Wording = std::function<Json(Rows& rows, int64_t tokens)>;

constexpr size_t max_embedding_inputs = 2048;
constexpr int64_t max_unpooled_values = 1 << 26;

Result<std::vector<JoinedTexts>> read_inputs(const Call& call, const Field& field) {
    std::vector<JoinedTexts> inputs;
    for (const Field& input : split_prompts(field)) {
        if (!input.is_text()) {
            inputs.push_back({read_tokens(call, input, {false, false})});
            continue;
        }
        const std::string_view text = input.json().get_ref<const std::string&>();
        SKIFF_ASSIGN(inputs.emplace_back(), call.service.embeddings->embedder().tokenize({&text, 1}));
    }
    return inputs;
}

Status embed(Call& call, std::vector<JoinedTexts> inputs, Wording wording) {
    SKIFF_TRY(call.fields);
    if (inputs.size() > max_embedding_inputs) return fail("there are more than {} inputs", max_embedding_inputs);
    const Embedder& embedder = call.service.embeddings->embedder();
    int64_t tokens = 0;
    for (size_t i = 0; i < inputs.size(); i++) {
        if (const Status fits = embedder.check(inputs[i]); !fits)
            return fits.error().within(fmt::format("input {}", i));
        tokens += std::ssize(inputs[i].tokens);
    }
    if (embedder.settings().pooling == Pooling::none && tokens * embedder.width() > max_unpooled_values)
        return fail("a vector for each of {} tokens makes more than {} values: send fewer at once", tokens,
                    max_unpooled_values);
    EmbeddingQueue::Order order = {std::move(inputs)};
    order.done = [exchange = call.exchange, api = call.api, wording = std::move(wording), tokens](Result<Rows> rows) {
        exchange->respond(rows ? json_response(wording(*rows, tokens))
                               : error_response(api, {500, rows.error().message}));
    };
    call.exchange->on_abandon([abandoned = order.abandoned] { *abandoned = true; });
    return call.service.embeddings->submit(std::move(order)) ? Status() : call.refuse(queue_is_full());
}

// How a request wants its vectors.
struct VectorForm {
    static Result<VectorForm> read(const Call& call, bool needs_pooling) {
        const Embedder& embedder = call.service.embeddings->embedder();
        const Pooling pooling = embedder.settings().pooling;
        if (pooling == Pooling::rank) return fail("this server scores documents: use /v1/rerank");
        if (pooling == Pooling::none && needs_pooling)
            return fail("the model gives a vector for each token: start the server with --pooling mean, cls or last");
        const int usual_norm = pooling == Pooling::none ? no_norm : embedder.settings().norm;
        return VectorForm{embedder.width(), call.body["dimensions"].integer(embedder.width(), 1, embedder.width()),
                          static_cast<int>(call.body["embd_normalize"].integer(usual_norm, no_norm, INT32_MAX))};
    }

    std::vector<float> of(std::span<const float> rows, size_t row = 0) const {
        std::vector<float> values(&rows[row * width], &rows[row * width] + dimensions);
        normalize(values, norm);
        return values;
    }

    int64_t width, dimensions;
    int norm;
};

std::string to_base64(std::vector<float> numbers) {
    const std::span values(numbers);
    swap_file_order(Format::f32, std::as_writable_bytes(values));
    std::string text((values.size_bytes() + 2) / 3 * 4 + 1, '\0');
    text.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()),
                                reinterpret_cast<const uint8_t*>(values.data()),
                                static_cast<int>(values.size_bytes())));
    return text;
}

Json list_with_usage(const ServedModel& model, const char* key, Json list, int64_t tokens) {
    return {{"object", "list"},
            {"model", model.name},
            {key, std::move(list)},
            {"usage", {{"prompt_tokens", tokens}, {"total_tokens", tokens}}}};
}

}  // namespace

Status openai_embeddings(Call& call) {
    SKIFF_ASSIGN(const VectorForm form, VectorForm::read(call, true));
    SKIFF_ASSIGN(std::vector<JoinedTexts> inputs, read_inputs(call, call.body["input"]));
    const bool base64 = call.body["encoding_format"].choice({"float", "base64"}) == "base64";
    return embed(call, std::move(inputs), [&model = call.model, form, base64](Rows& rows, int64_t tokens) {
        Json data = Json::array();
        for (const std::vector<float>& row : rows) {
            const std::vector<float> values = form.of(row);
            data.push_back({{"object", "embedding"},
                            {"index", data.size()},
                            {"embedding", base64 ? Json(to_base64(values)) : Json(values)}});
        }
        return list_with_usage(model, "data", std::move(data), tokens);
    });
}

Status ollama_embed(Call& call) {
    SKIFF_ASSIGN(const VectorForm form, VectorForm::read(call, true));
    SKIFF_ASSIGN(std::vector<JoinedTexts> inputs, read_inputs(call, call.body["input"]));
    // Ollama cuts a long input unless it is told not to; this only if it is told to. The last token may be a separator.
    if (const int64_t limit = call.model.options.context_tokens; call.body["truncate"].boolean()) {
        for (auto& [tokens, second_text] : inputs)
            if (std::ssize(tokens) > limit) tokens.erase(tokens.begin() + limit - 1, tokens.end() - 1);
    }
    const std::string name = call.body["model"].text(call.model.name);
    return embed(call, std::move(inputs), [name, form](Rows& rows, int64_t tokens) -> Json {
        for (std::vector<float>& row : rows) row = form.of(row);
        return {{"model", name}, {"embeddings", rows}, {"prompt_eval_count", tokens}};
    });
}

Status ollama_embedding(Call& call) {
    SKIFF_ASSIGN(const VectorForm form, VectorForm::read(call, true));
    call.body["prompt"].text();
    SKIFF_ASSIGN(std::vector<JoinedTexts> inputs, read_inputs(call, call.body["prompt"]));
    return embed(call, std::move(inputs),
                 [form](Rows& rows, int64_t /*tokens*/) -> Json { return {{"embedding", form.of(rows[0])}}; });
}

Status llama_embedding(Call& call) {
    SKIFF_ASSIGN(const VectorForm form, VectorForm::read(call, false));
    SKIFF_ASSIGN(std::vector<JoinedTexts> inputs, read_inputs(call, call.body.either({"content", "input"})));
    return embed(call, std::move(inputs), [form](Rows& results, int64_t /*tokens*/) {
        Json list = Json::array();
        for (const std::vector<float>& result : results) {
            Rows rows(result.size() / form.width);
            for (size_t i = 0; i < rows.size(); i++) rows[i] = form.of(result, i);
            list.push_back({{"index", list.size()}, {"embedding", rows}});
        }
        return list;
    });
}

Status llama_rerank(Call& call) {
    const Embedder& embedder = call.service.embeddings->embedder();
    if (embedder.settings().pooling != Pooling::rank)
        return call.refuse({501, "this server does not score documents: start it with a reranker and --reranking"});
    const std::string query = call.body["query"].required().text();
    std::vector<std::string> documents;
    const Field list = call.body["documents"].required();
    for (const Field& item : list.items())
        documents.push_back((item.is_object() ? item["text"] : item).required().text());
    if (documents.empty()) list.reject("is empty");
    if (documents.size() * query.size() > max_body_bytes) list.reject("has too many entries for so long a query");
    const size_t top = std::min<size_t>(call.body["top_n"].integer(std::ssize(documents), 1), documents.size());
    const bool with_texts = call.body["return_documents"].boolean();
    SKIFF_TRY(call.fields);

    std::vector<JoinedTexts> inputs;
    for (const std::string& document : documents) {
        SKIFF_ASSIGN(inputs.emplace_back(), embedder.tokenize(std::array<std::string_view, 2>{query, document}));
    }
    if (!with_texts) documents.clear();
    const auto wording = [&model = call.model, documents = std::move(documents), top](Rows& rows, int64_t tokens) {
        std::vector<size_t> order(rows.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::sort(order, {}, [&](size_t index) { return std::pair(-rows[index][0], index); });
        Json results = Json::array();
        for (const size_t index : std::span(order).first(top)) {
            results.push_back({{"index", index}, {"relevance_score", rows[index][0]}});
            if (!documents.empty()) results.back()["document"]["text"] = documents[index];
        }
        return list_with_usage(model, "results", std::move(results), tokens);
    };
    return embed(call, std::move(inputs), wording);
}

}  // namespace skiff::server
