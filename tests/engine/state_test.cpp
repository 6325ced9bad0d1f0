// Models whose layers forget: going back, reusing prefixes, and saved states.
#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/crc64.h"
#include "base/files.h"
#include "engine/engine.h"
#include "engine/tiny_model.h"
#include "engine/watched_device.h"

namespace skiff::test {
namespace {

using Tokens = std::vector<Token>;

TinyModel plain_model() { return TinyModel({.blocks = 1}).set("context_length", 2000); }
TinyModel windowed_model() { return plain_model().set("attention.sliding_window", 20); }

std::vector<ModelFile> forgetful_models() {
    return {windowed_model().open(), TinyModel({.family = "qwen35"}).set("context_length", 2000).open(),
            TinyModel({.family = "mamba2", .blocks = 1}).set("context_length", 2000).open()};
}

Tokens joined(Tokens first, size_t count, const Tokens& second) {
    first.resize(count);
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

void feed(Context& context, SequenceId sequence, std::span<const Token> tokens, int64_t drafts = 0) {
    const Chunk chunk = {sequence, tokens, 0, drafts};
    must(context.evaluate({&chunk, 1}, {}));
}

// The sequence must give the logits that its tokens give when they are run from nothing.
void expect_goes_on(Context& context, SequenceId sequence, const Tokens& tokens) {
    const Tokens more = random_tokens(3, 99);
    const Logits wanted = logits_alone(context, joined(tokens, context.length(sequence), more), more.size());
    const SequenceId copy = context.fork(sequence);
    EXPECT_LT(distance(append(context, copy, more), wanted), batching_tolerance) << context.length(sequence);
    context.free(copy);
}

struct Reply {
    Tokens tokens;
    int64_t cached = 0;
};

Reply ask(Engine& engine, const Tokens& prompt, int64_t max_tokens = 4) {
    must(engine.submit({prompt, SamplingParams::greedy(), max_tokens, {}, true}));
    Reply reply;
    while (!engine.idle()) {
        for (const Event& event : engine.step()) {
            if (event.token) reply.tokens.push_back(*event.token);
            if (event.completion) must(event.completion->status);
            if (event.completion) reply.cached = event.completion->cached_tokens;
        }
    }
    return reply;
}

class StateTest : public OnEachDevice {
protected:
    TemporaryFolder folder;
    const std::string path = folder / "state";
};

TEST_P(StateTest, ALongChunkGoesRoundItsWindow) {
    const Tokens tokens = random_tokens(400, 1);
    for (const ModelFile& file : forgetful_models()) {
        const auto context = load(file, {.micro_batch_tokens = 48});
        const SequenceId sequence = context->create_sequence();
        const Logits logits = append(*context, sequence, tokens);
        EXPECT_LT(distance(logits, logits_alone(*load(file), tokens)), batching_tolerance);
        EXPECT_LE(context->cache().used_pages(context->cache().shape().groups.size() - 1),
                  context->cache().used_slots() == 0 ? 2 : 7);
    }
}

TEST_P(StateTest, DraftsRollBack) {
    const Tokens tokens = random_tokens(130, 1);
    for (const ModelFile& file : forgetful_models()) {
        // The drafts end a long chunk, in one step with it or cut by the end of a step.
        for (const int64_t step : {512, 61}) {
            const auto context = load(file, {.sequences = 2, .draft_tokens = 16, .micro_batch_tokens = step});
            const SequenceId sequence = context->create_sequence();
            feed(*context, sequence, tokens, 16);
            for (const int64_t length : {130, 123, 121, 114}) {
                must(context->truncate(sequence, length));
                expect_goes_on(*context, sequence, tokens);
            }
            const Chunk chunk = {sequence, tokens, 0, 17};
            EXPECT_TRUE(fails_with(context->evaluate({&chunk, 1}, {}), "17 tokens are drafts"));
        }
    }
}

TEST_P(StateTest, OnlyASnapshotGoesFarBack) {
    const Tokens tokens = random_tokens(250, 1);
    for (const ModelFile& file : forgetful_models()) {
        const auto context = load(file, {.sequences = 2});
        const SequenceId sequence = context->create_sequence();
        feed(*context, sequence, std::span(tokens).first(70));
        context->snapshot(sequence);
        for (int repetition = 0; repetition < 2; repetition++) {
            feed(*context, sequence, std::span(tokens).subspan(70));
            EXPECT_TRUE(fails_with(context->truncate(sequence, 100), "the latest before it is after 70"));
            must(context->truncate(sequence, 70));
            expect_goes_on(*context, sequence, tokens);
        }
    }
}

TEST_P(StateTest, AFailedBatchLeavesTheStateAsItWas) {
    const Tokens tokens = random_tokens(400, 1);
    for (const ModelFile& file : forgetful_models()) {
        const auto context = load(file, {.sequences = 2, .micro_batch_tokens = 48});
        const SequenceId sequence = context->create_sequence();
        feed(*context, sequence, std::span(tokens).first(70));
        const Chunk chunk = {sequence, std::span(tokens).subspan(70)};
        const LogitsSink refuse = [](size_t, std::span<float>) -> Status { return fail("the disk is full"); };
        EXPECT_FALSE(context->evaluate({&chunk, 1}, refuse));
        ASSERT_EQ(context->length(sequence), 70);
        expect_goes_on(*context, sequence, tokens);
    }
}

TEST_P(StateTest, TheNextTurnReusesThePromptWhateverBecameOfTheAnswer) {
    const Tokens prompt = random_tokens(300, 1), question = random_tokens(20, 2);
    for (const ModelFile& file : forgetful_models()) {
        Engine engine(load(file), byte_tokenizer());
        const Tokens chat = joined(prompt, prompt.size(), ask(engine, prompt, 120).tokens);
        for (const auto& [kept, least] : {std::pair{420, 419}, {295, 283}}) {
            const Tokens next = joined(chat, kept, question);
            Engine cold(load(file), byte_tokenizer());
            const Reply reply = ask(engine, next);
            EXPECT_GE(reply.cached, least);
            EXPECT_EQ(reply.tokens, ask(cold, next).tokens);
        }
    }
}

// llama.cpp's issue 25913: restoring reported success, and the next request computed everything again.
TEST_P(StateTest, ARestoredStateServesTheSamePromptAndALongerOne) {
    const Tokens prompt = random_tokens(256, 1), longer = joined(prompt, 256, random_tokens(8, 2));
    for (const ModelFile& file : forgetful_models()) {
        Engine first(load(file), byte_tokenizer());
        const Reply cold = ask(first, prompt, 1);
        EXPECT_EQ(must(first.save_state(prompt, path)), 256);

        Engine second(load(file), byte_tokenizer());
        EXPECT_EQ(must(second.restore_state(path)), 256);
        const Reply again = ask(second, prompt, 1);
        EXPECT_GE(again.cached, 239);
        EXPECT_EQ(again.tokens, cold.tokens);
        EXPECT_EQ(ask(second, longer).cached, 256);

        const auto context = load(file, {.sequences = 2});
        context->retire(must(context->restore_state(path)));
        for (const int64_t length : {255, 256})
            expect_goes_on(*context, context->reuse_prefix(std::span(prompt).first(length)), prompt);

        Engine forgetful(load(file, {.snapshots = 0}), byte_tokenizer());
        EXPECT_TRUE(fails_with(forgetful.restore_state(path), "the context has room for none"));
    }
}

// The reference kernels keep the plain layout, and so see whether a device's own is rearranged rightly.
TEST_P(StateTest, AStateMovesBetweenLayouts) {
    const Tokens tokens = random_tokens(70, 1), more = random_tokens(2, 2);
    const ModelFile file = TinyModel({.key_size = 72, .value_size = 64, .blocks = 1}).open();
    using enum Format;
    for (const Format format : {f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl}) {
        ContextOptions options = {.sequences = 2, .key_format = format, .value_format = format};
        const auto context = load(file, options);
        const SequenceId sequence = context->create_sequence();
        feed(*context, sequence, tokens);
        must(context->save_state(sequence, path));
        const std::string saved = must(read_file(path));
        const Logits wanted = append(*context, sequence, more);
        context->free(sequence);

        const SequenceId restored = must(context->restore_state(path));
        must(context->save_state(restored, path));
        EXPECT_TRUE(must(read_file(path)) == saved) << info(format).name;
        EXPECT_EQ(append(*context, restored, more), wanted) << info(format).name;

        options.device = "cpu";
        options.reference_attention = true;
        const auto plain = must(Context::load(file, options));
        EXPECT_LT(distance(append(*plain, must(plain->restore_state(path)), more), wanted), 0.02) << info(format).name;
    }
}

// The models have random weights, and the first release saved their states with `-ctk q8_0 --prompt-cache`. Never
// write them again: if this test fails, users' files no longer open.
TEST_P(StateTest, FilesOfVersionOneStillOpen) {
    for (const std::string stem : {"tests/engine/data/windowed", "tests/engine/data/hybrid"}) {
        const auto context = load(must(ModelFile::open(stem + ".gguf")), {.sequences = 2, .key_format = Format::q8_0});
        const SequenceId sequence = must(context->restore_state(stem + ".v1.state"));
        const std::string text =
            "A saved state must open in every later release, on any device. This text fills two pages and a part of a "
            "third, so a window has moved on.";
        const Tokens tokens(text.begin(), text.end());
        ASSERT_TRUE(std::ranges::equal(context->cache().tokens(sequence), tokens));
        for (const int64_t length : {std::ssize(tokens), std::ssize(tokens) - 17}) {
            must(context->truncate(sequence, length));
            expect_goes_on(*context, sequence, tokens);
        }
    }
}

RUN_ON_EACH_DEVICE(StateTest);

TEST(SavedState, OfARandomSequenceGoesOnAndIsSavedAlike) {
    const TemporaryFolder folder;
    std::vector<ModelFile> files = forgetful_models();
    files.push_back(plain_model().open());
    const std::vector<Format> formats = {Format::f16, Format::bf16, Format::q8_0, Format::q5_1, Format::q4_0};
    for (unsigned seed = 0; seed < 16; seed++) {
        SCOPED_TRACE(seed);
        std::mt19937 random(seed);
        const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
        const ContextOptions options = {.device = "cpu",
                                        .threads = 1,
                                        .micro_batch_tokens = 16 + below(100),
                                        .key_format = formats[below(std::ssize(formats))],
                                        .value_format = formats[below(std::ssize(formats))]};
        const int64_t length = below(3) == 0 ? page_tokens * (1 + below(4)) : 1 + below(300);
        const Tokens tokens = random_tokens(length, seed), more = random_tokens(3, 99);

        // A model that forgets keeps a snapshot near the end of the prompt, and saves that too.
        const auto first = must(Context::load(files[seed % files.size()], options));
        const SequenceId saved = first->reuse_prefix(std::span(tokens).first(below(length)));
        while (first->length(saved) < length) {
            const int64_t done = first->length(saved), most = 1 + below(150);
            const int64_t count = std::min({length - done, most, first->cache().tokens_to_snapshot(saved)});
            feed(*first, saved, std::span(tokens).subspan(done, count));
        }
        must(first->save_state(saved, folder / "first"));

        const auto second = must(Context::load(files[seed % files.size()], options));
        const SequenceId restored = must(second->restore_state(folder / "first"));
        EXPECT_TRUE(std::ranges::equal(second->cache().tokens(restored), tokens));
        must(second->save_state(restored, folder / "second"));
        EXPECT_TRUE(must(read_file(folder / "second")) == must(read_file(folder / "first")));
        EXPECT_LT(distance(append(*second, restored, more), append(*first, saved, more)), batching_tolerance);
    }
}

class SavedFile : public testing::Test {
protected:
    SavedFile() {
        feed(*context, sequence, tokens);
        must(context->save_state(sequence, path));
        bytes = must(read_file(path));
    }

    static std::unique_ptr<Context> load(const TinyModel& model, ContextOptions options = {.sequences = 2}) {
        options.device = watched_device();
        return must(Context::load(model.open(), options));
    }
    Result<SequenceId> restore(const std::string& content) {
        std::filesystem::remove(path);
        std::ofstream(path, std::ios::binary) << content;  // write_file() would wait for the disk each time
        return context->restore_state(path);
    }
    // As another program might write it: with one number changed, and a checksum that holds.
    std::string with_number(size_t at, int64_t number) const {
        std::string content = bytes;
        std::memcpy(&content[at], &number, sizeof number);
        const uint64_t sum = crc64(std::as_bytes(std::span(content)).first(content.size() - sizeof sum));
        std::memcpy(&content[content.size() - sizeof sum], &sum, sizeof sum);
        return content;
    }

    const Tokens tokens = random_tokens(70, 1);
    std::unique_ptr<Context> context = load(plain_model());
    SequenceId sequence = context->create_sequence();
    TemporaryFolder folder;
    const std::string path = folder / "state";
    std::string bytes;
};

TEST_F(SavedFile, IsRefusedWhenCutOrDamaged) {
    for (const size_t size : {size_t{0}, size_t{5}, size_t{24}, size_t{100}, bytes.size() / 2, bytes.size() - 1})
        EXPECT_TRUE(fails_with(restore(bytes.substr(0, size)), path + ": it is cut short")) << size;
    for (size_t at = 24; at < bytes.size(); at += 997) {
        std::string damaged = bytes;
        damaged[at] ^= 4;
        EXPECT_TRUE(fails_with(restore(damaged), "checksum does not match")) << at;
    }
    EXPECT_TRUE(fails_with(restore(bytes + "x"), "it is damaged"));
    EXPECT_TRUE(fails_with(restore("GGUF" + bytes), "not a state that Skiff saved"));
    EXPECT_TRUE(fails_with(restore(with_number(8, 2)), "version 2"));
    EXPECT_TRUE(fails_with(context->restore_state(folder / "missing"), "cannot open"));
    EXPECT_EQ(context->cache().used_pages(), 2);
    expect_goes_on(*context, sequence, tokens);
}

TEST_F(SavedFile, IsRefusedWhateverItsHeaderClaims) {
    const size_t data_bytes = tokens.size() * 2 * 2 * 32 * 2, header_bytes = bytes.size() - data_bytes - 8;
    for (size_t at = 8; at + 8 <= header_bytes; at += 3)
        for (const int64_t number : {INT64_MIN, int64_t{-1}, int64_t{1} << 40})
            if (const auto restored = restore(with_number(at, number))) context->free(*restored);
    EXPECT_TRUE(fails_with(restore(with_number(32, INT64_MAX)), "its header runs past its end"));
    EXPECT_TRUE(fails_with(restore(with_number(header_bytes - 8, 71)), "do not ascend to its 70 tokens"));
    EXPECT_TRUE(fails_with(restore(with_number(header_bytes - 24, 260)), "token id 260"));
    EXPECT_EQ(context->cache().used_pages(), 2);
}

TEST_F(SavedFile, IsRefusedByAnotherModelOrCache) {
    TinyModel tuned = plain_model();
    tuned.add("blk.0.ffn_up.weight", {TinyShape::hidden_width, TinyShape::width});
    for (const TinyModel& other : {tuned, plain_model().set("rope.freq_base", 500.0f), windowed_model()})
        EXPECT_TRUE(fails_with(load(other)->restore_state(path), "saved from another model"));
    EXPECT_TRUE(fails_with(load(plain_model(), {.value_format = Format::q8_0})->restore_state(path),
                           "another cache type: blk.0.values is f16 there and q8_0 here"));
    EXPECT_TRUE(fails_with(load(plain_model(), {.context_tokens = 64})->restore_state(path), "70 tokens do not fit"));

    const auto full = load(plain_model(), {.context_tokens = 128});
    feed(*full, full->create_sequence(), random_tokens(70, 2));
    EXPECT_TRUE(fails_with(full->restore_state(path), "no room for its 70 tokens"));

    TinyModel renamed = plain_model();
    renamed.metadata.set("general.name", "The same weights");
    EXPECT_TRUE(load(renamed)->restore_state(path));
}

TEST_F(SavedFile, IsRefusedWhereKeysTurnByOtherRopeFactors) {
    TinyModel model = plain_model().set("rope.scaling.original_context_length", 100);
    model.add("rope_factors_short.weight", {16}, std::vector<float>(16, 1));
    model.add("rope_factors_long.weight", {16}, std::vector<float>(16, 4));
    for (const auto& [saving, same, other] : {std::tuple{100, 80, 101}, {101, 500, 100}}) {
        const auto first = load(model, {.context_tokens = saving});
        const SequenceId saved = first->create_sequence();
        feed(*first, saved, tokens);
        must(first->save_state(saved, path));
        EXPECT_TRUE(load(model, {.context_tokens = same})->restore_state(path));
        EXPECT_TRUE(fails_with(load(model, {.context_tokens = other})->restore_state(path), "other side of 100"));
    }
}

TEST_F(SavedFile, StaysWholeWhenSavingFails) {
    feed(*context, sequence, tokens);
    watch().launches_fail = true;
    EXPECT_TRUE(fails_with(context->save_state(sequence, path), "the device is lost"));
    EXPECT_TRUE(must(read_file(path)) == bytes);
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
    EXPECT_TRUE(fails_with(context->save_state(context->create_sequence(), path), "no state to save"));
}

TEST(Checksum, IsCrc64Xz) {
    const auto digits = std::as_bytes(std::span(std::string_view("123456789")));
    EXPECT_EQ(crc64(digits), 0x995DC9BBDF1939FA);
    EXPECT_EQ(crc64(digits.subspan(2), crc64(digits.first(2))), 0x995DC9BBDF1939FA);
}

TEST(Sizing, AWindowNeedsNoMemoryForALongContext) {
    const ContextOptions options = {.device = watched_device(), .context_tokens = 1'000'000};
    watch().free_bytes = 8 << 20;
    EXPECT_TRUE(fails_with(Context::load(plain_model().open(), options), "not enough memory"));
    const auto context = must(Context::load(windowed_model().set("context_length", 1'000'000).open(), options));
    EXPECT_EQ(context->options().snapshots, 8);
    EXPECT_LT(watch().reserved_bytes, 1 << 20);
    EXPECT_EQ(context->traffic().sequence_bytes(5000), 20 * 2 * 2 * 32 * 2);
}

}  // namespace
}  // namespace skiff::test
