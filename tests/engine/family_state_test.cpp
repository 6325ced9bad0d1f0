// Rollback, prefix reuse and saved states for every conformance model. Each takes a detour over other
// tokens, comes back, and must then give the reference's logits.
#include <algorithm>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "engine/tiny_model.h"

namespace skiff::test {
namespace {

using Tokens = std::vector<Token>;

// Long enough that every window of these models gives up its first page.
constexpr int64_t detour_tokens = 130;
constexpr int64_t compared_rows = 12;

class Reference {
public:
    explicit Reference(const std::string& stem) {
        const auto expected = nlohmann::json::parse(must(read_file(stem + ".json")));
        tokens = expected["tokens"].get<Tokens>();
        tolerance_ = expected["tolerance"];
        rows_ = expected.value("rows", std::vector<int64_t>());
        const std::string bytes = must(read_file(stem + ".logits"));
        logits_.resize(bytes.size() / sizeof(float));
        std::memcpy(logits_.data(), bytes.data(), bytes.size());
        width_ = std::ssize(logits_) / std::ssize(tokens);
    }

    // The first `length` tokens, then `count` that differ from those that follow.
    Tokens with_detour(int64_t length, int64_t count) const {
        Tokens result(tokens.begin(), tokens.begin() + length);
        for (int64_t i = length; i < length + count; i++)
            result.push_back(static_cast<Token>((tokens[i % tokens.size()] + 1 + i % 7) % width_));
        return result;
    }

    testing::AssertionResult is_continued_by(Context& context, SequenceId sequence) const {
        const int64_t first = context.length(sequence);
        const SequenceId copy = context.fork(sequence);
        const Logits all = append(context, copy, std::span(tokens).subspan(first, compared_rows));
        context.free(copy);
        Logits got, wanted;
        for (int64_t row = 0; row < compared_rows; row++) {
            if (!rows_.empty() && !std::ranges::binary_search(rows_, first + row)) continue;
            std::copy_n(&all[row * width_], width_, std::back_inserter(got));
            std::copy_n(&logits_[(first + row) * width_], width_, std::back_inserter(wanted));
        }
        if (distance(got, wanted) < tolerance_) return testing::AssertionSuccess();
        return testing::AssertionFailure() << "after " << first << " tokens the error is " << distance(got, wanted);
    }

    Tokens tokens;

private:
    Logits logits_;
    int64_t width_;
    std::vector<int64_t> rows_;  // that may be compared; empty for all
    double tolerance_;
};

// Appends what the sequence lacks of `tokens`, stopping for snapshots as the engine does.
void fill(Context& context, SequenceId sequence, std::span<const Token> tokens, int64_t drafts = 0) {
    while (context.length(sequence) < std::ssize(tokens)) {
        const auto rest = tokens.subspan(context.length(sequence));
        const int64_t count = std::min(std::ssize(rest), context.cache().tokens_to_snapshot(sequence));
        const Chunk chunk = {sequence, rest.first(count), 0, drafts};
        must(context.evaluate({&chunk, 1}, {}));
    }
}

class FamilyState : public OnEachDevice {
protected:
    void check(const ModelFile& file, const Reference& reference) const {
        const ContextOptions options = {.sequences = 3, .draft_tokens = 7};
        const auto context = load(file, options);
        // Odd, so that it lies inside the blocks of compressed attention.
        const int64_t turn = std::ssize(reference.tokens) / 2 + 9;

        const SequenceId drafted = context->create_sequence();
        fill(*context, drafted, reference.with_detour(turn - 3, 0));
        fill(*context, drafted, reference.with_detour(turn, 5), 7);
        must(context->truncate(drafted, turn));
        EXPECT_TRUE(reference.is_continued_by(*context, drafted)) << "drafts taken back";
        context->snapshot(drafted);
        fill(*context, drafted, reference.with_detour(turn, detour_tokens));
        must(context->truncate(drafted, turn));
        EXPECT_TRUE(reference.is_continued_by(*context, drafted)) << "back at a snapshot";
        context->free(drafted);

        // A prompt whose last tokens the next one rewrites, and its answer.
        const SequenceId chat = context->reuse_prefix(reference.with_detour(turn, 4));
        ASSERT_EQ(context->length(chat), 0);
        const Tokens answered = reference.with_detour(turn, detour_tokens);
        fill(*context, chat, answered);
        const TemporaryFolder folder;
        must(context->save_state(chat, folder / "state"));
        const Logits after_answer = append(*context, chat, std::span(answered).first(2));
        context->retire(chat);
        const auto expect_reuse = [&](Context& holder, const char* what) {
            const SequenceId next = holder.reuse_prefix(reference.tokens);
            EXPECT_GE(holder.length(next), holder.cache().forgets() ? turn + 4 - 16 : turn) << what;
            EXPECT_TRUE(reference.is_continued_by(holder, next)) << what;
        };
        expect_reuse(*context, "the next turn");

        const auto second = load(file, options);
        const SequenceId restored = must(second->restore_state(folder / "state"));
        EXPECT_TRUE(append(*second, restored, std::span(answered).first(2)) == after_answer) << "restored";
        const auto plain = must(Context::load(file, {.device = "cpu", .sequences = 2, .reference_attention = true}));
        plain->retire(must(plain->restore_state(folder / "state")));
        expect_reuse(*plain, "restored into the plain layout");
    }
};

TEST_P(FamilyState, SurvivesRollbackReuseAndSaving) {
    SKIP_WITHOUT_SHARED("conformance/models");
    int checked = 0;
    for (const auto& entry : std::filesystem::directory_iterator(shared_path("conformance/models"))) {
        std::filesystem::path path = entry.path();
        if (path.extension() != ".gguf") continue;
        SCOPED_TRACE(path.string());
        const ModelFile file = must(ModelFile::open(path));
        EXPECT_NO_THROW(check(file, Reference(path.replace_extension())));
        checked++;
    }
    EXPECT_GT(checked, 0);
}

RUN_ON_EACH_DEVICE(FamilyState);

}  // namespace
}  // namespace skiff::test
