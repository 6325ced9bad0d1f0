#include <sys/wait.h>
#include <unistd.h>

#include <numeric>
#include <thread>

#include "fixtures.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;

TEST(Library, HasTheVersionOfItsHeader) { EXPECT_STREQ(skiff_version(), SKIFF_VERSION); }

TEST(Library, KeepsAnErrorForEachThread) {
    EXPECT_TRUE(is_refusal(skiff_set_log_level(17), "no log level 17"));
    std::thread([] {
        EXPECT_STREQ(skiff_last_error(), "");
        EXPECT_TRUE(is_refusal(skiff_conversation_create(nullptr), "conversation is NULL"));
    }).join();
    EXPECT_STREQ(skiff_last_error(), "there is no log level 17");
}

TEST(Library, RefusesNullAndClearsResults) {
    const Model model = open_model("random");
    const Conversation conversation;
    skiff_model* loaded = model.handle();
    skiff_stream* stream = nullptr;
    skiff_tensor* tensor = nullptr;
    skiff_kv_cache* cache = nullptr;
    skiff_token* tokens = nullptr;
    char* text = nullptr;
    const skiff_piece* piece = nullptr;
    const skiff_reply* reply = nullptr;
    size_t size = 0;

    EXPECT_TRUE(is_refusal(skiff_model_load(nullptr, nullptr, &loaded), "source is NULL"));
    EXPECT_EQ(loaded, nullptr);
    EXPECT_TRUE(is_refusal(skiff_model_load("x", nullptr, nullptr), "model is NULL"));
    EXPECT_TRUE(is_refusal(skiff_tokenize(nullptr, "x", 1, 0, &tokens, &size), "model is NULL"));
    EXPECT_TRUE(is_refusal(skiff_tokenize(model.handle(), nullptr, 1, 0, &tokens, &size), "text is NULL"));
    EXPECT_TRUE(is_refusal(skiff_tokenize(model.handle(), "x", SIZE_MAX, 0, &tokens, &size), "size of text"));
    EXPECT_TRUE(is_refusal(skiff_detokenize(model.handle(), nullptr, 1, 0, &text, &size), "tokens is NULL"));
    EXPECT_TRUE(is_refusal(skiff_embed(nullptr, nullptr, nullptr, 0, nullptr, &tensor), "model is NULL"));
    EXPECT_TRUE(is_refusal(skiff_conversation_add(nullptr, "user", "x", 1), "conversation is NULL"));
    EXPECT_TRUE(is_refusal(skiff_conversation_add(conversation.handle(), nullptr, "x", 1), "role is NULL"));
    EXPECT_TRUE(is_refusal(skiff_conversation_add_json(conversation.handle(), nullptr), "message is NULL"));
    EXPECT_TRUE(is_refusal(skiff_generate(nullptr, "x", 1, nullptr, &stream), "model is NULL"));
    EXPECT_TRUE(is_refusal(skiff_generate(model.handle(), "x", 1, nullptr, nullptr), "stream is NULL"));
    EXPECT_TRUE(is_refusal(skiff_generate_from_tokens(model.handle(), nullptr, 1, nullptr, &stream), "prompt is NULL"));
    EXPECT_TRUE(is_refusal(skiff_chat(model.handle(), nullptr, nullptr, &stream), "conversation is NULL"));
    EXPECT_TRUE(is_refusal(skiff_stream_next(nullptr, 0, &piece), "stream is NULL"));
    EXPECT_TRUE(is_refusal(skiff_stream_finish(nullptr, &reply), "stream is NULL"));
    EXPECT_TRUE(is_refusal(skiff_kv_cache_create(nullptr, &cache), "options is NULL"));
    EXPECT_TRUE(is_refusal(skiff_kv_cache_append(nullptr, nullptr, nullptr, nullptr), "cache is NULL"));
    EXPECT_EQ(skiff_model_describe(nullptr), nullptr);
    EXPECT_EQ(skiff_tensor_describe(nullptr), nullptr);
    skiff_model_options_init(nullptr, sizeof(skiff_model_options));
    skiff_stream_cancel(nullptr);
    skiff_stream_free(nullptr);
    skiff_model_free(nullptr);
    skiff_kv_cache_free(nullptr);
}

TEST(Options, OfALaterReleaseWorkUnlessANewOneIsSet) {
    struct Later {
        skiff_generate_options known;
        int64_t added = 7;
    } options;
    skiff_generate_options_init(&options.known, sizeof options);
    EXPECT_EQ(options.added, 0);
    options.known.max_tokens = 3;

    const Model model = open_model("agent");
    skiff_stream* stream = nullptr;
    ASSERT_EQ(skiff_generate(model.handle(), "z", 1, &options.known, &stream), SKIFF_OK);
    EXPECT_EQ(Stream(stream).finish().tokens.size(), 3);
    options.added = 1;
    EXPECT_TRUE(is_refusal(skiff_generate(model.handle(), "z", 1, &options.known, &stream), "newer than this library"));
    options.known = {};
    EXPECT_TRUE(is_refusal(skiff_generate(model.handle(), "z", 1, &options.known, &stream), "_init function"));
}

// Programs that were built against a release depend on these for ever. Sizes may only grow.
TEST(Options, KeepTheirLayout) {
    if (sizeof(void*) != 8) GTEST_SKIP() << "the figures are for 64-bit pointers";
    EXPECT_EQ(offsetof(skiff_model_options, user_data), 80);
    EXPECT_EQ(offsetof(skiff_embed_options, user_data), 16);
    EXPECT_EQ(offsetof(skiff_generate_options, template_variables), 112);
    EXPECT_EQ(offsetof(skiff_kv_cache_options, window), 64);
    EXPECT_EQ(offsetof(skiff_model_info, embedding_size), 40);
    EXPECT_EQ(offsetof(skiff_tensor_info, data), 24);
    EXPECT_EQ(offsetof(skiff_piece, text_size), 16);
    EXPECT_EQ(offsetof(skiff_reply, cached_tokens), 88);
}

TEST(Loading, DescribesTheModel) {
    const Model model = open_model("random", {.context_tokens = 128, .key_type = "q4_0", .value_type = "q8_0"});
    EXPECT_STREQ(model.info().family, "llama");
    EXPECT_EQ(model.info().context_tokens, 128);
    EXPECT_EQ(model.info().vocabulary_size, 259);
    EXPECT_EQ(model.info().embedding_size, 0);
}

TEST(Loading, NamesWhatIsWrong) {
    const auto load = [](const ModelOptions& options) { return [=] { Model(model_path("random"), options); }; };
    EXPECT_TRUE(throws(load({.key_type = "q4_K"}), SKIFF_ERROR_ARGUMENT, "cannot be stored as 'q4_K'"));
    EXPECT_TRUE(throws(load({.pooling = "rank"}), SKIFF_ERROR_ARGUMENT, "pooling 'rank'"));
    EXPECT_TRUE(throws(load({.threads = -1}), SKIFF_ERROR_ARGUMENT, "threads is -1"));
    EXPECT_TRUE(throws(load({.gpu_layers = -2}), SKIFF_ERROR_ARGUMENT, "gpu_layers is -2"));
    EXPECT_TRUE(throws(load({.context_tokens = -5}), SKIFF_ERROR_ARGUMENT, "context length is -5"));
    EXPECT_TRUE(throws(load({.sequences = -1}), SKIFF_ERROR_ARGUMENT, "sequences is -1"));
    EXPECT_TRUE(throws(load({.device = "abacus"}), SKIFF_ERROR_LOAD, "abacus"));
    EXPECT_TRUE(throws(load({.chat_template = "{% for"}), SKIFF_ERROR_LOAD, "template"));
    EXPECT_TRUE(throws([] { open_model("truncated"); }, SKIFF_ERROR_LOAD, "truncated.gguf"));
}

TEST(Loading, AsksTheHubOnlyForWhatLooksLikeARepository) {
    const auto load = [](const char* source) { return [=] { Model(source, {.offline = true}); }; };
    EXPECT_TRUE(throws(load("nobody/nothing:Q4_0"), SKIFF_ERROR_LOAD, "offline mode"));
    for (const char* path : {"models/absent.gguf", "./absent", "absent", "a/b/c", "absent/"})
        EXPECT_TRUE(throws(load(path), SKIFF_ERROR_LOAD, "No such file")) << path;
}

TEST(Loading, StopsBetweenTensors) {
    int calls = 0;
    skiff_model_options options;
    skiff_model_options_init(&options, sizeof options);
    options.device = "cpu";
    options.user_data = &calls;
    options.should_stop = [](void* count) -> int { return ++*static_cast<int*>(count) == 3; };
    skiff_model* model = nullptr;
    EXPECT_EQ(skiff_model_load(model_path("random").c_str(), &options, &model), SKIFF_ERROR_STOPPED);
    EXPECT_EQ(calls, 3);
}

TEST(Loading, LetsNoExceptionOut) {
    skiff_model_options options;
    skiff_model_options_init(&options, sizeof options);
    options.device = "cpu";
    skiff_model* model = nullptr;
    const auto load = [&] { return skiff_model_load(model_path("random").c_str(), &options, &model); };
    options.should_stop = [](void*) -> int { throw std::bad_alloc(); };
    EXPECT_TRUE(is_failure(load(), SKIFF_ERROR_MEMORY, "out of memory"));
    options.should_stop = [](void*) -> int { throw std::runtime_error("a surprise"); };
    EXPECT_TRUE(is_failure(load(), SKIFF_ERROR_INTERNAL, "a surprise"));
}

TEST(Tokens, GoThereAndBack) {
    const Model model = open_model("random");
    const std::string text("a\0\xc3\xa9<|end|>", 11);
    EXPECT_THAT(model.tokenize("a"), ElementsAre(256, 'a'));
    EXPECT_THAT(model.tokenize(text, SKIFF_TOKENS_CONTROL), ElementsAre('a', 0, 0xc3, 0xa9, 257));
    EXPECT_EQ(model.detokenize(model.tokenize(text)), text);
    EXPECT_EQ(model.detokenize({'a', 257}), "a");
    EXPECT_EQ(model.detokenize({'a', 257}, SKIFF_TOKENS_CONTROL), "a<|end|>");
    EXPECT_THAT(model.tokenize({}, 0), ElementsAre());
    EXPECT_TRUE(throws([&] { model.detokenize({259}); }, SKIFF_ERROR_ARGUMENT, "token id 259"));
    EXPECT_TRUE(throws([&] { model.tokenize("a", 4); }, SKIFF_ERROR_ARGUMENT, "flags 0x4"));
}

TEST(Embedding, GivesTheSameRowsInAnyCompany) {
    Model model = open_model("random", {.sequences = 2, .pooling = "mean"});
    const std::vector<std::string> texts = {"one", "and two", "three more", "4", "the fifth"};
    const Tensor all = model.embed(texts);
    ASSERT_THAT(all.shape(), ElementsAre(5, model.info().embedding_size));
    const int64_t width = all.shape()[1];
    std::vector<std::jthread> threads(texts.size());
    for (size_t row = 0; row < texts.size(); row++) {
        threads[row] = std::jthread([&, row] {
            const Tensor alone = model.embed({texts[row]});
            const float* among = all.floats() + row * width;
            EXPECT_NEAR(std::inner_product(among, among + width, alone.floats(), 0.0), 1, 1e-4);
        });
    }
    EXPECT_THAT(model.embed({}).shape(), ElementsAre(0, width));
}

TEST(Embedding, RefusesAndStops) {
    Model model = open_model("random", {.pooling = "last"});
    const std::atomic<bool> stop = true;
    EXPECT_TRUE(throws([&] { model.embed({"a", std::string(600, 'b')}); }, SKIFF_ERROR_ARGUMENT, "text 1: it has 601"));
    EXPECT_TRUE(throws([&] { model.embed({"a"}, &stop); }, SKIFF_ERROR_STOPPED, "stopped"));
    EXPECT_TRUE(throws([&] { model.generate("a"); }, SKIFF_ERROR_UNSUPPORTED, "generates none"));
    EXPECT_TRUE(throws([] { open_model("random").embed({"a"}); }, SKIFF_ERROR_UNSUPPORTED, "with a pooling"));
    const char* texts[] = {"a", nullptr};
    skiff_tensor* vectors = nullptr;
    EXPECT_TRUE(is_refusal(skiff_embed(model.handle(), texts, nullptr, 2, nullptr, &vectors), "text 1: it is NULL"));
    ASSERT_EQ(skiff_embed(model.handle(), texts, nullptr, 1, nullptr, &vectors), SKIFF_OK);
    EXPECT_EQ(Tensor(vectors).floats()[0], model.embed({"a"}).floats()[0]);
}

TEST(Fork, LeavesTheChildAnErrorAndNoHang) {
    const Model model = open_model("agent");
    const pid_t child = fork();
    if (child == 0) {
        skiff_stream* stream = nullptr;
        const bool refused = is_refusal(skiff_generate(model.handle(), "z", 1, nullptr, &stream), "before fork()");
        skiff_model_free(model.handle());
        _exit(refused ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace skiff::test
