// llama-server's own routes for text.
#include "base/utf8.h"
#include "server/api/routes.h"

namespace skiff::server {
namespace {

class LlamaWriter : public Writer {
public:
    explicit LlamaWriter(const Call& call) : model_(call.model), with_tokens_(call.body["return_tokens"].boolean()) {}

    Json whole(std::span<const Answer> answers) override {
        Json all = Json::array();
        for (const Answer& answer : answers) {
            Json json = piece(all.size(), answer, answer.text(Block::Kind::content), answer.tokens);
            if (!with_tokens_) json["tokens"].clear();
            all.push_back(with_totals(std::move(json), answer));
        }
        return all.size() == 1 ? all[0] : all;
    }

    std::string update(const Update& update) override {
        if (update.additions.empty() && update.tokens.empty()) return {};
        const std::string text = update.additions.empty() ? "" : update.additions[0].text;
        return data_event(piece(update.choice, update.answer, text, update.tokens));
    }

    std::string finish(size_t choice, const Answer& answer) override {
        return data_event(with_totals(piece(choice, answer, "", {}), answer));
    }

    std::string close(std::span<const Answer> /*answers*/) override { return {}; }

private:
    Json piece(size_t choice, const Answer& answer, const std::string& text,
               std::span<const SampledToken> tokens) const {
        Json json = {{"index", choice},
                     {"content", text},
                     {"tokens", Json::array()},
                     {"id_slot", answer.slot},
                     {"stop", false},
                     {"tokens_predicted", answer.completion.generated_tokens},
                     {"tokens_evaluated", answer.completion.prompt_tokens}};
        for (const SampledToken& sampled : tokens) json["tokens"].push_back(sampled.token);
        if (!tokens.empty() && tokens[0].log_probabilities)
            json["completion_probabilities"] = log_probabilities_json(model_.tokenizer, tokens);
        return json;
    }

    Json with_totals(Json json, const Answer& answer) const {
        const Completion& counts = answer.completion;
        json.update({{"stop", true},
                     {"model", model_.name},
                     {"stop_type", answer.cut_off()                             ? "limit"
                                   : counts.reason == FinishReason::stop_string ? "word"
                                                                                : "eos"},
                     {"stopping_word", counts.stop_string},
                     {"truncated", counts.reason == FinishReason::context_full},
                     {"tokens_cached", counts.cached_tokens},
                     {"timings", timings_of(counts)}});
        return json;
    }

    const ServedModel& model_;
    bool with_tokens_;
};

Status complete_prompts(Call& call, Generation generation) {
    const Field& body = call.body;
    generation.answers_per_prompt = body.either({"n_cmpl", "n"}).integer(1, 1, call.service.scheduler->capacity());
    if (const int64_t top = body["n_probs"].integer(0, 0, max_top_log_probabilities); top > 0)
        generation.settings.top_log_probabilities = top;
    SKIFF_TRY(constrain(call, read_shape(body), generation));
    return generate(call, generation, std::make_unique<LlamaWriter>(call));
}

}  // namespace

Status llama_completion(Call& call) {
    Generation generation = read_settings(call, call.body);
    generation.prompts = read_prompts(call, call.body["prompt"]);
    return complete_prompts(call, std::move(generation));
}

Status llama_infill(Call& call) {
    const Field& body = call.body;
    Gap gap = {body["input_prefix"].required().text(), body["input_suffix"].required().text(), body["prompt"].text()};
    for (const Field& file : body["input_extra"].items())
        gap.files.emplace_back(file["filename"].text("file"), file["text"].required().text());
    Generation generation = read_settings(call, body);
    SKIFF_TRY(set_gap(call, gap, generation));
    return complete_prompts(call, std::move(generation));
}

Status llama_tokenize(Call& call) {
    const Field& body = call.body;
    const std::vector<Token> tokens =
        read_tokens(call, body["content"], {body["add_special"].boolean(), body["parse_special"].boolean(true)});
    const bool with_pieces = body["with_pieces"].boolean();
    SKIFF_TRY(call.fields);
    if (!with_pieces) return call.reply({{"tokens", tokens}});
    Json list = Json::array();
    for (const Token token : tokens) {
        const std::string_view bytes = call.model.tokenizer.bytes(token, ControlTokens::shown);
        const bool is_text = valid_utf8_prefix(bytes) == bytes.size();
        list.push_back(
            {{"id", token}, {"piece", is_text ? Json(bytes) : Json(std::vector<uint8_t>(bytes.begin(), bytes.end()))}});
    }
    return call.reply({{"tokens", std::move(list)}});
}

Status llama_detokenize(Call& call) {
    std::vector<Token> tokens;
    for (const Field& item : call.body["tokens"].items()) tokens.push_back(item.token(call.model.info.vocabulary_size));
    SKIFF_TRY(call.fields);
    return call.reply({{"content", call.model.tokenizer.decode(tokens, ControlTokens::shown)}});
}

Status llama_apply_template(Call& call) {
    SKIFF_ASSIGN(const PreparedChat prepared, render(call, read_openai_chat(call)));
    std::string prompt;
    for (const TextSegment& segment : prepared.prompt) prompt += segment.text;
    return call.reply({{"prompt", prompt}});
}

}  // namespace skiff::server
