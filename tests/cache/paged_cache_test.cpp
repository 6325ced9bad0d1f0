#include "cache/paged_cache.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "base/numeric.h"

namespace skiff {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<int32_t>;

constexpr int64_t tokens_in_page = 4;

Tokens counting_from(int32_t first, size_t count) {
    Tokens tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return tokens;
}

bool append(PagedCache& cache, SequenceId sequence, const Tokens& tokens) {
    const Growth growth = {sequence, std::ssize(tokens)};
    if (!cache.reserve({&growth, 1})) return false;
    cache.commit(sequence, tokens);
    return true;
}

SequenceId sequence_of(PagedCache& cache, const Tokens& tokens) {
    const SequenceId sequence = cache.create();
    EXPECT_TRUE(append(cache, sequence, tokens));
    return sequence;
}

std::vector<PageId> pages_of(const PagedCache& cache, SequenceId sequence) {
    return {cache.pages(sequence).begin(), cache.pages(sequence).end()};
}

int64_t cached_length(PagedCache& cache, const Tokens& tokens) {
    const SequenceId sequence = cache.create_from_prefix(tokens);
    const int64_t length = cache.length(sequence);
    cache.retire(sequence);
    return length;
}

TEST(PagedCache, TakesTheLowestFreePage) {
    PagedCache cache(100, tokens_in_page);
    const SequenceId first = sequence_of(cache, counting_from(0, 8));
    sequence_of(cache, counting_from(10, 1));
    cache.free(first);
    EXPECT_THAT(pages_of(cache, sequence_of(cache, counting_from(20, 9))), ElementsAre(0, 1, 3));
}

TEST(PagedCache, ReservesAllOrNothing) {
    PagedCache cache(3, tokens_in_page);
    const SequenceId first = cache.create(), second = cache.create();
    EXPECT_FALSE(cache.reserve(std::vector<Growth>{{first, 5}, {second, 5}}));
    EXPECT_EQ(cache.used_pages(), 0);
    EXPECT_TRUE(cache.reserve(std::vector<Growth>{{first, 8}, {second, 4}}));
    cache.commit(first, counting_from(0, 3));
    cache.commit(second, {});
    EXPECT_EQ(cache.used_pages(), 1);
}

TEST(PagedCache, TheLastWriterOfASharedPageKeepsIt) {
    PagedCache cache(3, tokens_in_page);
    const SequenceId first = sequence_of(cache, counting_from(0, 6)), second = cache.fork(first);
    const auto copies = cache.reserve(std::vector<Growth>{{first, 1}, {second, 1}});
    ASSERT_TRUE(copies);
    EXPECT_THAT(*copies, ElementsAre(testing::FieldsAre(1, 2)));
    EXPECT_THAT(pages_of(cache, first), ElementsAre(0, 2));
    EXPECT_THAT(pages_of(cache, second), ElementsAre(0, 1));
}

TEST(PagedCache, EvictsTheEndOfTheLeastRecentPrefix) {
    PagedCache cache(4, tokens_in_page);
    const Tokens first = counting_from(0, 8), second = counting_from(10, 7);
    cache.retire(sequence_of(cache, first));
    cache.retire(sequence_of(cache, second));
    EXPECT_EQ(cached_length(cache, first), 8);
    sequence_of(cache, counting_from(20, 1));
    EXPECT_EQ(cached_length(cache, first), 8);
    EXPECT_EQ(cached_length(cache, second), 4);
}

TEST(PagedCache, FindsPrefixesBehindEqualPages) {
    PagedCache cache(10, tokens_in_page);
    const Tokens first = {1, 2, 3, 4, 5, 5}, second = {1, 2, 3, 4, 6, 6};
    cache.retire(sequence_of(cache, first));
    cache.retire(sequence_of(cache, second));
    EXPECT_EQ(cached_length(cache, first), 6);
    EXPECT_EQ(cached_length(cache, second), 6);
    EXPECT_EQ(cached_length(cache, {1, 2, 9}), 2);
    EXPECT_EQ(cached_length(cache, {}), 0);
}

// Plays the device. A slot holds a hash of all the tokens up to its own, as a key depends on all of them.
class PageSimulation {
public:
    static constexpr int64_t page_count = 14;

    explicit PageSimulation(unsigned seed) : random_(seed) {}

    void act() {
        const int64_t choice = below(10);
        if (sequences_.empty() || (choice == 0 && sequences_.size() < 6)) return start();
        const SequenceId id = std::next(sequences_.begin(), below(std::ssize(sequences_)))->first;
        if (choice == 1 && sequences_.size() < 6) {
            sequences_[cache_.fork(id)] = sequences_[id];
        } else if (choice == 2) {
            sequences_[id].resize(below(std::ssize(sequences_[id]) + 1));
            cache_.truncate(id, std::ssize(sequences_[id]));
        } else if (choice == 3) {
            end(id);
        } else {
            grow();
        }
    }

    void verify() const {
        std::set<PageId> used;
        for (const auto& [id, tokens] : sequences_) {
            ASSERT_EQ(cache_.length(id), std::ssize(tokens));
            ASSERT_EQ(std::ssize(cache_.pages(id)), ceil_div(std::ssize(tokens), tokens_in_page));
            used.insert(cache_.pages(id).begin(), cache_.pages(id).end());
            for (int64_t i = 0; i < std::ssize(tokens); i++) ASSERT_EQ(slots_.at(slot(id, i)), hash(tokens, i));
        }
        ASSERT_EQ(cache_.used_pages(), std::ssize(used));
        ASSERT_LE(cache_.used_pages() + cache_.idle_pages(), page_count);
    }

    int64_t reused_tokens = 0, copies = 0, refusals = 0;

private:
    int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
    int64_t slot(SequenceId id, int64_t position) const {
        return cache_.pages(id)[position / tokens_in_page] * tokens_in_page + position % tokens_in_page;
    }
    static uint64_t hash(const Tokens& tokens, int64_t last) {
        uint64_t value = 1;
        for (int64_t i = 0; i <= last; i++) value = value * 1000003 + tokens[i];
        return value;
    }

    // With two kinds of token, sequences often agree by chance.
    void add_tokens(Tokens& tokens, int64_t count) {
        for (; count > 0; count--) tokens.push_back(below(4) == 0);
    }

    void start() {
        Tokens tokens = last_retired_;
        tokens.resize(below(std::ssize(tokens) + 1));
        add_tokens(tokens, below(9));
        const SequenceId id = cache_.create_from_prefix(tokens);
        for (const auto& [other, held] : sequences_)
            EXPECT_GE(cache_.length(id), std::ranges::mismatch(tokens, held).in1 - tokens.begin());
        ASSERT_LE(cache_.length(id), std::ssize(tokens));
        tokens.resize(cache_.length(id));
        reused_tokens += std::ssize(tokens);
        sequences_[id] = tokens;
    }

    void end(SequenceId id) {
        if (below(3) == 0) {
            cache_.free(id);
        } else {
            cache_.retire(id);
            last_retired_ = sequences_[id];
            EXPECT_EQ(cached_length(cache_, last_retired_), std::ssize(last_retired_));
        }
        sequences_.erase(id);
    }

    void grow() {
        std::vector<Growth> growth;
        for (const auto& entry : sequences_)
            if (below(2) == 0) growth.push_back({entry.first, below(7)});
        const std::optional<int64_t> extent = cache_.extent_after(growth);
        const auto moves = cache_.reserve(growth);
        ASSERT_EQ(moves.has_value(), extent.has_value());
        refusals += !moves;
        if (!moves) return;

        ASSERT_GE(*extent * tokens_in_page, std::ssize(slots_));
        slots_.resize(*extent * tokens_in_page);
        copies += std::ssize(*moves);
        for (const auto& [from, to] : *moves)
            for (int64_t i = 0; i < tokens_in_page; i++)
                slots_.at(to * tokens_in_page + i) = slots_.at(from * tokens_in_page + i);
        for (const auto& [id, count, drafts] : growth) {
            Tokens& tokens = sequences_[id];
            const int64_t before = std::ssize(tokens);
            add_tokens(tokens, count);
            for (int64_t i = before; i < before + count; i++) slots_.at(slot(id, i)) = hash(tokens, i);
            if (below(4) == 0) tokens.resize(before + below(count + 1));
            cache_.commit(id, std::span(tokens).subspan(before));
        }
    }

    std::mt19937 random_;
    PagedCache cache_{page_count, tokens_in_page};
    std::vector<uint64_t> slots_;
    std::map<SequenceId, Tokens> sequences_;
    Tokens last_retired_;
};

TEST(PagedCache, RandomUseNeverShowsASequenceAnothersTokens) {
    for (unsigned seed = 1; seed <= 8; seed++) {
        PageSimulation simulation(seed);
        for (int step = 0; step < 2000 && !HasFailure(); step++) {
            SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
            simulation.act();
            simulation.verify();
        }
        EXPECT_GT(simulation.reused_tokens, 100);
        EXPECT_GT(simulation.copies, 10);
        EXPECT_GT(simulation.refusals, 10);
    }
}

}  // namespace
}  // namespace skiff
