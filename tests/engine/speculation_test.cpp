#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "engine/fixtures.h"
#include "engine/session.h"
#include "engine/speculation/attached_drafters.h"
#include "engine/speculation/draft_model.h"
#include "engine/speculation/prompt_lookup.h"
#include "engine/watched_device.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Asks a function for the guess at each position.
class ScriptedDrafter : public Drafter {
public:
    using Script = std::function<Result<Token>(std::span<const Token> history, int64_t position)>;
    explicit ScriptedDrafter(Script script) : script_(std::move(script)) {}

    Status propose(Context& /*target*/, std::span<Draft> drafts) override {
        for (Draft& draft : drafts) {
            for (int64_t i = 0; i < draft.limit; i++) {
                SKIFF_ASSIGN(draft.guesses.emplace_back(), script_(draft.history, std::ssize(draft.history) + i));
            }
        }
        return {};
    }

private:
    Script script_;
};

constexpr int64_t draft_tokens = 5;

Speculator speculator_of(std::unique_ptr<Drafter> drafter) {
    Speculator speculator;
    speculator.add(std::move(drafter), draft_tokens);
    return speculator;
}

Speculator following(ScriptedDrafter::Script script) {
    return speculator_of(std::make_unique<ScriptedDrafter>(std::move(script)));
}

// Knows each request's text by its first token, and is wrong at some positions, so that drafts break at every length.
std::unique_ptr<Drafter> fallible_oracle(const std::vector<Request>& requests, const std::vector<Reply>& replies) {
    return std::make_unique<ScriptedDrafter>([=](std::span<const Token> history, int64_t position) -> Result<Token> {
        size_t i = 0;
        while (requests[i].prompt[0] != history[0]) i++;
        const Token right = replies[i].tokens.at(position - requests[i].prompt.size());
        return position % 7 == 0 || position % 11 == 0 ? right ^ 1 : right;
    });
}

// The plain kernels give a token the same logits in any batch, so replies must be equal.
std::unique_ptr<Context> load_plain(const ModelFile& file, ContextOptions options = {}) {
    options.device = watched_device();
    options.draft_tokens = draft_tokens;
    return must(Context::load(file, options));
}

void expect_same_replies(const ModelFile& file, const ContextOptions& options, const std::vector<Request>& requests) {
    Session plain(load_plain(file, options));
    const std::vector<Reply> wanted = plain.run_together(requests);
    const int64_t plain_launches = watch().launches;
    Session session(load_plain(file, options), speculator_of(fallible_oracle(requests, wanted)));
    const std::vector<Reply> got = session.run_together(requests);
    EXPECT_LT(watch().launches, plain_launches * 2 / 3);
    for (size_t i = 0; i < requests.size(); i++) {
        EXPECT_EQ(got[i].tokens, wanted[i].tokens) << "request " << i;
        EXPECT_EQ(got[i].pieces, wanted[i].pieces);
        EXPECT_EQ(got[i].completion->reason, wanted[i].completion->reason);
        EXPECT_GT(got[i].completion->accepted_tokens, 0);
        EXPECT_GT(got[i].completion->drafted_tokens, got[i].completion->accepted_tokens);
    }
}

Request seeded(std::vector<Token> prompt, int64_t max_tokens) {
    Request request = greedy(std::move(prompt), max_tokens);
    request.sampling = {.repeat_penalty = 1.2f, .seed = 7};
    return request;
}

TEST(Speculation, ChangesNoReplyEvenWhenRequestsArePreempted) {
    const std::vector requests = {greedy(random_tokens(50, 1), 30), seeded(random_tokens(55, 2), 30),
                                  seeded(random_tokens(40, 3), -1)};
    expect_same_replies(TinyModel().open(), {.context_tokens = 90, .sequences = 3, .cache_tokens = 192}, requests);
}

TEST(Speculation, ChangesNoConstrainedReply) {
    std::vector requests = {greedy(random_tokens(50, 1), 30), seeded(random_tokens(55, 2), 30)};
    for (Request& request : requests)
        request.grammar = must(GrammarCompiler(byte_tokenizer()).from_gbnf("root ::= ([a-z] [0-9]{2})+"));
    expect_same_replies(TinyModel().open(), {.context_tokens = 90, .sequences = 2, .cache_tokens = 128}, requests);
}

TEST(Speculation, RollsBackAWindow) {
    const ModelFile file = TinyModel().set("attention.sliding_window", 5).open();
    expect_same_replies(file, {.sequences = 2}, {seeded(random_tokens(50, 1), 90), greedy(random_tokens(3, 2), 20)});
}

TEST(Speculation, RollsBackRecurrentState) {
    for (const char* family : {"qwen35", "mamba2"}) {
        SCOPED_TRACE(family);
        expect_same_replies(TinyModel({.family = family}).open(), {.sequences = 2},
                            {seeded(random_tokens(50, 1), 40), greedy(random_tokens(3, 2), 20)});
    }
}

TEST(Speculation, AnEndInsideADraftLeavesAReusablePrefix) {
    const ModelFile file = TinyModel().set("attention.sliding_window", 5).open();
    Request request = seeded({1, 2, 3, 4, 5, 6, 7}, 12);
    for (Token letter = 'a'; letter <= 'z'; letter++) request.sampling.logit_bias.push_back({letter, 20});
    const Reply whole = Session(load_plain(file)).run(request);
    Session session(load_plain(file), following([&](auto, int64_t position) { return whole.tokens.at(position - 7); }));
    request.stop_strings = {std::string(whole.tokens.begin() + 1, whole.tokens.begin() + 4)};
    const Reply cut = session.run(request);
    EXPECT_EQ(cut.completion->reason, FinishReason::stop_string);
    EXPECT_EQ(cut.tokens, std::vector(whole.tokens.begin(), whole.tokens.begin() + 4));

    request.prompt.insert(request.prompt.end(), cut.tokens.begin(), cut.tokens.end());
    request.prompt.push_back(9);
    request.max_tokens = 1;
    EXPECT_EQ(session.run(request).completion->cached_tokens, 10);
}

TEST(Speculation, KeepsTheDistribution) {
    constexpr int samples = 1000, letters = 3;
    const ModelFile file = TinyModel({.blocks = 1}).open();
    Request request = {.prompt = {9}, .sampling = {.top_k = letters, .top_p = 1, .min_p = 0, .temperature = 2}};
    request.max_tokens = 4;
    for (Token token = 0; token < letters; token++) request.sampling.logit_bias.push_back({token, 40});

    // The second and third tokens are guessed.
    Session session(load_plain(file),
                    following([](auto, int64_t position) { return static_cast<Token>(position % 2); }));
    std::map<std::vector<Token>, int> counts;
    int64_t accepted = 0;
    for (int seed = 0; seed < samples; seed++) {
        request.sampling.seed = seed;
        const Reply reply = session.run(request);
        counts[{reply.tokens.begin(), reply.tokens.end() - 1}]++;
        accepted += reply.completion->accepted_tokens;
    }
    EXPECT_GT(accepted, samples / 5);

    const std::unique_ptr<Context> context = load_plain(file);
    // With `after_guess`, against an engine that samples from the row after a guess even if that was wrong.
    const auto chi_square = [&](bool after_guess) {
        double sum = 0;
        for (Token cell = 0; cell < letters * letters * letters; cell++) {
            const std::vector<Token> text = {cell % letters, cell / letters % letters, cell / letters / letters};
            const Logits logits = logits_alone(*context, std::vector{9, text[0], after_guess ? 0 : text[1]});
            double expected = samples;
            for (size_t i = 0; i < text.size(); i++) {
                const auto weight = [&](Token token) {
                    return std::exp(logits[i * TinyShape::vocabulary + token] / 2);
                };
                expected *= weight(text[i]) / (weight(0) + weight(1) + weight(2));
            }
            sum += std::pow(counts[text] - expected, 2) / expected;
        }
        return sum;
    };
    constexpr double limit = 54.1;  // one right sampler in a thousand gets more, with 26 degrees of freedom
    EXPECT_LT(chi_square(false), limit);
    EXPECT_GT(chi_square(true), limit) << "the test is too weak to tell a wrong sampler";
}

TEST(Speculation, AUselessDrafterIsSeldomAskedAndAFailingOneEndsNothing) {
    const ModelFile file = TinyModel({.blocks = 1}).open();
    const Request request = greedy({1}, 200);
    const Reply wrong = Session(load_plain(file), following([](auto, int64_t) { return end_token; })).run(request);
    EXPECT_EQ(wrong.completion->accepted_tokens, 0);
    EXPECT_LT(wrong.completion->drafted_tokens, 2 * draft_tokens + 10);

    const auto failing = [](auto, int64_t) -> Result<Token> { return fail("no memory"); };
    EXPECT_EQ(Session(load_plain(file), following(failing)).run(request).tokens, wrong.tokens);
}

TEST(PromptLookup, ContinuesTheLongestAndThenLatestMatch) {
    const std::unique_ptr<Context> unused = load_plain(TinyModel({.blocks = 1}).open());
    const auto guesses = [&](const std::vector<Token>& history, int64_t limit = 9) {
        PromptLookup lookup(2);
        Draft draft;
        for (size_t size = 1; size <= history.size(); size++) {
            draft = {SequenceId{0}, std::span(history).first(size), limit};
            must(lookup.propose(*unused, {&draft, 1}));
        }
        return draft.guesses;
    };
    EXPECT_THAT(guesses({1, 2, 3, 4, 2}), IsEmpty());
    EXPECT_THAT(guesses({1, 2, 3, 4, 5, 1, 2}), ElementsAre(3, 4));
    EXPECT_THAT(guesses({1, 2, 3, 4, 1, 2, 5, 6, 1, 2}), ElementsAre(5, 6));
    EXPECT_THAT(guesses({0, 1, 2, 3, 4, 1, 2, 5, 0, 1, 2}), ElementsAre(3, 4, 1));
    EXPECT_THAT(guesses({1, 2, 1, 2, 1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
}

void expect_guesses_as_generated(const ModelFile& file) {
    DraftModel drafter(load_plain(file, {.context_tokens = 90, .sequences = 2}), 0);
    const std::unique_ptr<Context> alone = load_plain(file);
    std::array histories = {random_tokens(40, 1), random_tokens(3, 2)};
    for (int round = 0; round < 8; round++) {
        std::array drafts = {Draft{SequenceId{4}, histories[0], 5}, Draft{SequenceId{2}, histories[1], 3}};
        must(drafter.propose(*alone, drafts));
        for (size_t i = 0; i < drafts.size(); i++) {
            ASSERT_EQ(std::ssize(drafts[i].guesses), drafts[i].limit);
            std::vector<Token>& text = histories[i];
            const size_t kept = text.size() + round % (drafts[i].limit + 1);
            for (const Token guess : drafts[i].guesses) {
                const Logits logits = logits_alone(*alone, text, 1);
                ASSERT_EQ(guess, std::ranges::max_element(logits) - logits.begin()) << "round " << round;
                text.push_back(guess);
            }
            text.resize(kept);
            text.push_back(round);
        }
    }
    histories[0].resize(88);
    Draft too_long = {SequenceId{4}, histories[0], 5};
    must(drafter.propose(*alone, {&too_long, 1}));
    EXPECT_THAT(too_long.guesses, IsEmpty());
}

TEST(DraftModel, GuessesAsItWouldGenerateAfterAnyOutcome) {
    expect_guesses_as_generated(TinyModel().set("attention.sliding_window", 5).open());
    expect_guesses_as_generated(TinyModel({.family = "qwen35"}).open());
}

class SpeculationTest : public OnEachDevice {};

TEST_P(SpeculationTest, AModelAcceptsItsOwnDrafts) {
    const ContextOptions options = {.sequences = 2, .draft_tokens = draft_tokens};
    for (const char* family : {"llama", "qwen35"}) {
        const ModelFile file = TinyModel({.family = family}).open();
        Session session(load(file, options), speculator_of(std::make_unique<DraftModel>(load(file, options), 0)));
        std::vector requests = {greedy(random_tokens(60, 1), 25), greedy(random_tokens(5, 2), 19)};
        for (Request& request : requests) request.ignore_end_of_generation = false;
        const std::vector<Reply> replies = session.run_together(requests);
        for (size_t i = 0; i < requests.size(); i++) {
            expect_greedy_on(*load(file), requests[i], replies[i]);
            EXPECT_GT(replies[i].completion->accepted_tokens, requests[i].max_tokens * 2 / 3) << family;
        }
    }
}

void copy_tensors(TinyModel& model, const std::string& from, const std::string& to) {
    for (StoredTensor tensor : std::vector(model.tensors)) {
        if (!tensor.name.starts_with(from)) continue;
        tensor.name.replace(0, from.size(), to);
        model.tensors.push_back(tensor);
    }
}

// "blk.2."
std::string last_attending_block(const TinyModel& model) {
    std::string last;
    for (const StoredTensor& tensor : model.tensors)
        if (tensor.name.ends_with(".attn_output.weight")) last = std::max(last, tensor.name);
    return last.substr(0, last.find("attn_output"));
}

// Its block is a copy of that one.
std::string add_head(TinyModel& model) {
    const std::string family = must(model.metadata.get_string("general.architecture"));
    const int64_t blocks = must(model.metadata.get_int(family + ".block_count"));
    const int64_t width = must(model.metadata.get_int(family + ".embedding_length"));
    model.metadata.set(family + ".block_count", blocks + 1);
    model.metadata.set(family + ".nextn_predict_layers", 1);
    copy_tensors(model, last_attending_block(model), fmt::format("blk.{}.", blocks));
    std::string prefix = fmt::format("blk.{}.nextn.", blocks);
    model.add(prefix + "enorm.weight", {width}).add(prefix + "hnorm.weight", {width});
    model.add(prefix + "eh_proj.weight", {width, 2 * width});
    return prefix;
}

void pass_embedding_to_head(TinyModel& model, const std::string& prefix) {
    const int64_t width = std::ssize(model.values(prefix + "enorm.weight"));
    std::vector<float> table = model.values("token_embd.weight"), projection(2 * width * width);
    for (float& value : table) value = std::copysign(1.0f, value);
    for (int64_t i = 0; i < width; i++) projection[i * 2 * width + i] = 1;
    model.add("token_embd.weight", {std::ssize(table) / width, width}, table);
    model.add(prefix + "enorm.weight", {width}, std::vector<float>(width, 1));
    model.add(prefix + "eh_proj.weight", {width, 2 * width}, projection);
}

// Only the copied block adds anything, and the head hands its copy the plain embedding: so the two compute the same.
void add_faultless_head(TinyModel& model) {
    const std::string copied = last_attending_block(model);
    for (const StoredTensor& tensor : std::vector(model.tensors)) {
        const auto is = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
        if ((is(".attn_output") || is(".ssm_out") || is(".ffn_down")) && !tensor.name.starts_with(copied))
            model.add(tensor.name, tensor.shape, std::vector<float>(tensor.elements()));
    }
    pass_embedding_to_head(model, add_head(model));
}

const ContextOptions head_options = {.sequences = 2, .draft_tokens = draft_tokens, .task = {.prediction_head = true}};

void expect_accepted(std::unique_ptr<Context> context) {
    Session session(std::move(context), speculator_of(std::make_unique<HeadDrafter>(0)));
    for (const Reply& reply :
         session.run_together({greedy(fixture_tokens(50, 1), 31), greedy(fixture_tokens(3, 2), 31)})) {
        EXPECT_EQ(reply.tokens.size(), 31);
        EXPECT_GE(reply.completion->accepted_tokens, 23) << "of 25; a near tie may cost one";
    }
}

TEST_P(SpeculationTest, AFaultlessHeadIsAcceptedInEachFamily) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* name : {"qwen35", "qwen35moe", "qwen3next", "deepseek2", "deepseek32", "glm-dsa"}) {
        SCOPED_TRACE(name);
        TinyModel model = fixture(name);
        add_faultless_head(model);
        expect_accepted(load(model.open(), head_options));
    }
}

// A fixture of two blocks, and a head that is a copy of one and joins its streams as the model does.
TinyModel with_stream_head(const std::string& family) {
    const bool is_qwen = family == "qwen4exp";
    TinyModel model = fixture(is_qwen ? "qwen4exp-blocks" : family);
    std::erase_if(model.tensors, [](const StoredTensor& tensor) {
        return tensor.name.starts_with("blk.2.") || tensor.name.starts_with("blk.3.");
    });
    model.metadata.set(family + ".block_count", 3);
    model.metadata.set(family + ".nextn_predict_layers", 1);
    model.metadata.set(family + ".attention.compress_ratios", std::vector{0, is_qwen ? 4 : 0, is_qwen ? 4 : 0});
    if (!is_qwen) {
        for (const char* key : {".swiglu_clamp_exp", ".swiglu_clamp_shexp"}) model.metadata.set(family + key, 2.0f);
        std::erase_if(model.tensors, [](const StoredTensor& tensor) {
            return tensor.name.find("compressor") != std::string::npos ||
                   tensor.name.find("indexer") != std::string::npos;
        });
    }
    copy_tensors(model, "blk.1.", "blk.2.");
    copy_tensors(model, "output_hc", "blk.2.nextn.hc_head");
    return model.add("blk.2.nextn.enorm.weight", {64})
        .add("blk.2.nextn.hnorm.weight", {is_qwen ? 256 : 64})
        .add("blk.2.nextn.eh_proj.weight", {64, 128});
}

// With a silent first block and a head that is handed the plain embedding, the two compute the same.
TEST_P(SpeculationTest, AFaultlessHeadOfSeveralStreamsIsAccepted) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const std::string family : {"deepseek4", "qwen4exp"}) {
        SCOPED_TRACE(family);
        TinyModel model = with_stream_head(family);
        for (const StoredTensor& tensor : std::vector(model.tensors))
            for (const char* part : {"0.attn_output_b", "0.ssm_out", "0.ffn_down", "0.ple_value"})
                if (tensor.name.find(part) != std::string::npos)
                    model.add(tensor.name, tensor.shape, std::vector<float>(tensor.elements()));
        pass_embedding_to_head(model, "blk.2.nextn.");
        expect_accepted(load(model.open(), head_options));
    }
}

RUN_ON_EACH_DEVICE(SpeculationTest);

// Has a drafter guess, and notes what it says after each history. The verifier gets another's guesses.
class Eavesdropper : public Drafter {
public:
    using Notes = std::map<std::vector<Token>, std::vector<Token>>;
    Eavesdropper(Drafter& heard, std::unique_ptr<Drafter> used, Notes& notes)
        : heard_(heard), used_(std::move(used)), notes_(notes) {}

    Status propose(Context& target, std::span<Draft> drafts) override {
        std::vector<Draft> copies(drafts.begin(), drafts.end());
        must(heard_.propose(target, copies));
        for (const Draft& copy : copies)
            if (!copy.guesses.empty()) notes_[{copy.history.begin(), copy.history.end()}] = copy.guesses;
        return used_->propose(target, drafts);
    }

private:
    Drafter& heard_;
    std::unique_ptr<Drafter> used_;
    Notes& notes_;
};

// After batches, rollbacks, preemption and a reused prefix, it must guess as after the history alone.
void expect_guesses_to_depend_on_the_history_only(const ModelFile& file, ContextOptions options, Drafter& drafter) {
    std::vector requests = {greedy(random_tokens(50, 1), 25), seeded(random_tokens(55, 2), 25)};
    const std::vector<Reply> wanted = Session(load_plain(file, {.sequences = 2})).run_together(requests);
    const auto fresh = load_plain(file, options);

    options.context_tokens = 90;
    options.cache_tokens = 192;
    options.sequences = 2;
    options.micro_batch_tokens = 32;
    Eavesdropper::Notes notes;
    Session session(load_plain(file, options),
                    speculator_of(std::make_unique<Eavesdropper>(drafter, fallible_oracle(requests, wanted), notes)));
    const std::vector<Reply> got = session.run_together(requests);
    for (size_t i = 0; i < requests.size(); i++) EXPECT_EQ(got[i].tokens, wanted[i].tokens);
    EXPECT_GT(session.engine.preemptions(), 0);
    const Reply again = session.run(requests[1]);
    EXPECT_EQ(again.tokens, wanted[1].tokens);
    EXPECT_GT(again.completion->cached_tokens, 0);

    EXPECT_GT(notes.size(), 8);
    for (const auto& [history, guesses] : notes) {
        Draft draft = {fresh->create_sequence(), history, std::ssize(guesses)};
        const Chunk chunk = {draft.sequence, draft.history.first(history.size() - 1), 0};
        must(fresh->evaluate({&chunk, 1}, {}));
        must(drafter.propose(*fresh, {&draft, 1}));
        EXPECT_EQ(draft.guesses, guesses) << "after " << history.size() << " tokens";
        fresh->free(draft.sequence);
    }
}

TEST(HeadDrafter, GuessesByTheHistoryOnly) {
    TinyModel model({.blocks = 1});
    add_head(model);
    HeadDrafter drafter(0);
    expect_guesses_to_depend_on_the_history_only(model.open(), {.task = {.prediction_head = true}}, drafter);
}

// A silent head that is handed only the streams before its token says what the model said there: that token.
TEST(HeadDrafter, ReadsEachOfSeveralStreams) {
    SKIP_WITHOUT_SHARED("conformance/models");
    TinyModel model = with_stream_head("qwen4exp");
    for (const StoredTensor& tensor : std::vector(model.tensors))
        if (tensor.name.starts_with("blk.2.attn_output") || tensor.name.starts_with("blk.2.ffn_down"))
            model.add(tensor.name, tensor.shape, std::vector<float>(tensor.elements()));
    std::vector<float> projection(64 * 128);
    for (int i = 0; i < 64; i++) projection[i * 128 + 64 + i] = 1;
    model.add("blk.2.nextn.eh_proj.weight", {64, 128}, projection);
    model.add("blk.2.nextn.hnorm.weight", {256}, std::vector<float>(256, 1));
    const auto context = load_plain(model.open(), head_options);
    for (unsigned seed = 1; seed <= 4; seed++) {
        std::vector<Token> history = fixture_tokens(9, seed);
        const SequenceId sequence = context->create_sequence();
        const Logits logits = append(*context, sequence, history);
        const auto last = std::span(logits).last(logits.size() / history.size());
        history.push_back(0);
        Draft draft = {sequence, history, 3};
        must(HeadDrafter(0).propose(*context, {&draft, 1}));
        EXPECT_EQ(draft.guesses, std::vector<Token>(3, std::ranges::max_element(last) - last.begin()));
        context->free(sequence);
    }
}

TEST(BlockDrafter, GuessesByTheHistoryOnly) {
    constexpr int64_t width = TinyShape::width;
    constexpr Token mask = 258;
    TinyModel dflash({.family = "dflash"});
    dflash.remove("token_embd.weight").remove("output.weight");
    dflash.add("fc.weight", {width, 2 * width}).add("enc.output_norm.weight", {width});
    for (const char* name : {"0.attn_q", "0.attn_k", "1.attn_q", "1.attn_k"})
        dflash.add(fmt::format("blk.{}_norm.weight", name), {32}, std::vector<float>(32, 2));
    dflash.set("target_layers", std::vector<int32_t>{0, 1}).set("attention.sliding_window", 9);
    dflash.set("attention.sliding_window_pattern", std::vector<int32_t>{1, 0});
    dflash.metadata.set("tokenizer.ggml.mask_token_id", mask);
    BlockDrafter drafter(mask, 0);
    expect_guesses_to_depend_on_the_history_only(
        TinyModel().open(), {.attached_file = std::make_shared<ModelFile>(dflash.open())}, drafter);
}

}  // namespace
}  // namespace skiff::test
