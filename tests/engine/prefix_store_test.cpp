// Idle prefixes that leave the cache for RAM and disk, and come back.
#include <filesystem>
#include <fstream>

#include "engine/session.h"

namespace skiff::test {
namespace {

constexpr int64_t plenty = 1 << 30;

ModelFile spilling_model(const std::string& family) { return TinyModel({.family = family}).open(); }

// Its cache holds one of these chats, and no two.
std::unique_ptr<Session> tight_session(const std::string& family, SpillOptions options, int64_t cache_tokens = 256) {
    auto session = std::make_unique<Session>(must(Context::load(
        spilling_model(family), {.device = "cpu", .threads = 1, .context_tokens = 256, .cache_tokens = cache_tokens})));
    must(session->engine.spill_to(std::move(options)));
    return session;
}

Request chat_number(unsigned number) { return greedy(random_tokens(200, number), 6); }

int64_t cached_for(Session& session, const Request& request) { return session.run(request).completion->cached_tokens; }

std::vector<std::filesystem::path> files_in(const TemporaryFolder& folder) {
    return {std::filesystem::directory_iterator(folder.path()), {}};
}

TEST(PrefixStore, AnEvictedChatComesBackWithTheSameAnswer) {
    for (const std::string family : {"llama", "qwen35", "mamba2"}) {
        for (const bool on_disk : {false, true}) {
            SCOPED_TRACE(family + (on_disk ? " on disk" : " in RAM"));
            const TemporaryFolder folder;
            const auto session = tight_session(family, {on_disk ? 0 : plenty, on_disk ? plenty : 0, folder.path()});
            const auto first = session->run(chat_number(1));
            session->run(chat_number(2));
            const auto again = session->run(chat_number(1));
            EXPECT_EQ(again.completion->cached_tokens, family == "llama" ? 199 : 183);
            EXPECT_EQ(again.tokens, first.tokens);
            EXPECT_EQ(files_in(folder).size(), on_disk ? 2 : 0);
        }
    }
}

TEST(PrefixStore, AChatIsSavedBeforeItsSnapshotsGo) {
    const auto session = tight_session("mamba2", {plenty}, 4096);
    const auto first = session->run(chat_number(1));
    for (unsigned number = 2; number < 9; number++) session->run(chat_number(number));
    const auto again = session->run(chat_number(1));
    EXPECT_EQ(again.completion->cached_tokens, 183);
    EXPECT_EQ(again.tokens, first.tokens);
    EXPECT_EQ(session->engine.spill_counts().restored_tokens, 183);
}

TEST(PrefixStore, OnlyTheMissingPagesComeBack) {
    const auto session = tight_session("llama", {plenty});
    Request start = chat_number(1), parting = start;
    start.prompt.resize(70);
    parting.prompt[150] ^= 1;
    session->run(chat_number(1));
    session->run(chat_number(2));
    EXPECT_EQ(cached_for(*session, start), 69);
    const auto reply = session->run(parting);
    EXPECT_EQ(reply.completion->cached_tokens, 150);
    EXPECT_EQ(reply.tokens, tight_session("llama", {})->run(parting).tokens);
}

TEST(PrefixStore, BudgetsHoldAndTheOldestGoesFirst) {
    const TemporaryFolder folder;
    const auto probe = tight_session("llama", {plenty});
    probe->run_together({chat_number(1), chat_number(2)});
    const int64_t one = probe->engine.spill_counts().ram_bytes;
    ASSERT_GT(one, 0);

    const auto session = tight_session("llama", {one, 3 * one, folder.path()});
    for (unsigned number = 1; number <= 6; number++) session->run(chat_number(number));
    session->engine.save_idle_prefixes();
    EXPECT_EQ(session->engine.spill_counts().ram_bytes, one);
    int64_t on_disk = 0;
    for (const auto& file : files_in(folder)) on_disk += static_cast<int64_t>(std::filesystem::file_size(file));
    EXPECT_EQ(on_disk, 3 * one);
    EXPECT_EQ(cached_for(*session, chat_number(4)), 199);
    EXPECT_LT(cached_for(*session, chat_number(3)), 64);
}

TEST(PrefixStore, FilesServeTheNextRunUnlessTheyAreDamaged) {
    const TemporaryFolder folder;
    const SpillOptions options = {0, plenty, folder.path()};
    const auto earlier = tight_session("llama", options);
    const auto first = earlier->run(chat_number(1));
    earlier->engine.save_idle_prefixes();
    const std::filesystem::path file = files_in(folder).at(0);
    std::filesystem::copy(file, file.string() + ".0123abcd.part");

    EXPECT_EQ(cached_for(*tight_session("qwen3", options), chat_number(1)), 0);
    EXPECT_EQ(files_in(folder).size(), 2) << "another model's files stay";
    EXPECT_EQ(cached_for(*tight_session("llama", options), chat_number(1)), 199);
    EXPECT_EQ(files_in(folder).size(), 1) << "a killed run's part goes";

    std::fstream(file, std::ios::in | std::ios::out).seekp(5000) << "damage";
    const auto afresh = tight_session("llama", options)->run(chat_number(1));
    EXPECT_EQ(afresh.completion->cached_tokens, 0);
    EXPECT_EQ(afresh.tokens, first.tokens);
    EXPECT_TRUE(files_in(folder).empty());
}

}  // namespace
}  // namespace skiff::test
