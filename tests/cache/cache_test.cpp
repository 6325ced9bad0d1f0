#include "cache/cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

namespace skiff {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int64_t page_size = 4;

Tokens counting(int32_t first, size_t count) {
    Tokens tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return tokens;
}

Tokens joined(Tokens first, size_t count, const Tokens& second) {
    first.resize(count);
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

CacheShape hybrid(int64_t snapshots = 8) {
    return {.groups = {{0, 1, page_size, 5000}}, .slots = carry_slots + 10 + snapshots, .snapshots = snapshots};
}

CacheShape windowed() {
    return {
        .groups = {{0, 1, page_size, 5000}, {10, 1, page_size, 100}}, .snapshots = 8, .step_tokens = 8, .margin = 3};
}

bool append(Cache& cache, SequenceId sequence, std::span<const int32_t> tokens, int64_t drafts = 0) {
    const Growth growth = {sequence, std::ssize(tokens), drafts};
    if (!cache.reserve({&growth, 1})) return false;
    cache.commit(sequence, tokens);
    return true;
}

// As the engine serves a request. Gives the tokens that it found cached.
int64_t serve(Cache& cache, const Tokens& prompt, const Tokens& answer = {}) {
    const SequenceId sequence = cache.create_from_prefix(std::span(prompt).first(prompt.size() - 1));
    const int64_t cached = cache.length(sequence);
    while (cache.length(sequence) < std::ssize(prompt)) {
        const auto rest = std::span(prompt).subspan(cache.length(sequence));
        const int64_t count = std::min<int64_t>({std::ssize(rest), 512, cache.tokens_to_snapshot(sequence)});
        EXPECT_TRUE(append(cache, sequence, rest.first(count)));
    }
    for (const int32_t& token : answer) EXPECT_TRUE(append(cache, sequence, {&token, 1}));
    cache.retire(sequence);
    return cached;
}

TEST(Cache, AWindowHoldsOnlyItself) {
    Cache cache(windowed());
    const SequenceId sequence = cache.create();
    const Growth growth = {sequence, 1000};
    EXPECT_EQ(cache.extent_after({&growth, 1})->pages[1], 6);
    ASSERT_TRUE(append(cache, sequence, counting(0, 1000)));
    EXPECT_EQ(cache.used_pages(0), 250);
    EXPECT_EQ(cache.used_pages(1), 3);
    EXPECT_EQ(cache.restorable_length(sequence, 997), 997);
    EXPECT_EQ(cache.restorable_length(sequence, 996), 0);
}

TEST(Cache, ReservesInAllGroupsOrNone) {
    CacheShape shape = windowed();
    shape.slots = carry_slots + 2;
    Cache cache(shape);
    const SequenceId sequence = cache.create();
    EXPECT_FALSE(append(cache, sequence, counting(0, 5), 2));
    EXPECT_EQ(cache.used_pages(0) + cache.used_pages(1) + cache.used_slots(), 0);
    EXPECT_TRUE(append(cache, sequence, counting(0, 5), 1));
}

TEST(Cache, DraftsMayReachOverSeveralSteps) {
    Cache cache(hybrid());
    const SequenceId sequence = cache.create();
    ASSERT_TRUE(append(cache, sequence, counting(0, 20)));
    for (int32_t drafts = 1; drafts <= 5; drafts++) ASSERT_TRUE(append(cache, sequence, {&drafts, 1}, drafts));
    for (int64_t length = 20; length <= 25; length++) EXPECT_EQ(cache.restorable_length(sequence, length), length);
    EXPECT_EQ(cache.restorable_length(sequence, 19), 0);
    ASSERT_TRUE(append(cache, sequence, counting(0, 1)));
    EXPECT_EQ(cache.used_slots(), 1);
}

TEST(Cache, TheNextTurnRecomputesAtMost256OldTokens) {
    const Tokens prompt = counting(0, 1500), answer = counting(10000, 900), question = counting(20000, 30);
    const Tokens chat = joined(prompt, prompt.size(), answer);
    for (const CacheShape& shape : {hybrid(), windowed()}) {
        // The template may change the prompt's last tokens, all of the answer, some of it, or nothing.
        for (const int64_t kept : {1490, 1500, 1800, 2100, 2399, 2400}) {
            Cache cache(shape);
            for (int32_t other = 1; other <= 6; other++) serve(cache, counting(30000 + other, 40));
            serve(cache, prompt, answer);
            const int64_t cached = serve(cache, joined(chat, kept, question));
            EXPECT_LE(cached, kept);
            EXPECT_LE(kept - cached, kept == 2400 ? 0 : kept <= 1500 ? 17 : 256) << kept;
        }
    }
}

TEST(Cache, ATurnOfManyToolCallsMayBeRewrittenFromItsStart) {
    for (const CacheShape& shape : {hybrid(), windowed()}) {
        Cache cache(shape);
        Tokens chat = counting(0, 600);
        int64_t expected = 0;
        int32_t next = 1000;
        const auto fresh = [&](size_t count) { return counting(next += 1000, count); };
        for (int turn = 0; turn < 3; turn++) {
            Tokens calls = chat;
            for (int call = 0; call < 10; call++) {
                const Tokens answer = fresh(call == 4 ? 999 : 60);
                const int64_t cached = serve(cache, calls, answer);
                EXPECT_EQ(cached, expected) << "turn " << turn << ", call " << call;
                calls = joined(calls, calls.size(), answer);
                expected = std::ssize(calls);
                calls = joined(calls, calls.size(), fresh(call == 7 ? 5 : 40));
            }
            expected = std::ssize(chat) - 17;
            chat = joined(chat, chat.size(), fresh(200));
        }
    }
}

TEST(Cache, ALongAnswerLeavesItsPromptRestorable) {
    Cache cache(hybrid(2));
    const Tokens prompt = counting(0, 100);
    serve(cache, prompt, counting(1000, 3000));
    EXPECT_EQ(cache.snapshot_count(), 2);
    EXPECT_EQ(serve(cache, prompt), 83);
}

TEST(Cache, ACommonSystemPromptServesTheThirdChat) {
    Cache cache(hybrid());
    const Tokens system = counting(0, 300);
    EXPECT_EQ(serve(cache, joined(system, 300, counting(1000, 100))), 0);
    EXPECT_EQ(serve(cache, joined(system, 300, counting(2000, 100))), 0);
    EXPECT_EQ(serve(cache, joined(system, 300, counting(3000, 100))), 300);
}

TEST(Cache, FreeingASequenceDropsItsSnapshots) {
    Cache cache(hybrid());
    const SequenceId sequence = cache.create();
    ASSERT_TRUE(append(cache, sequence, counting(0, 9)));
    cache.snapshot(sequence, SnapshotKind::landmark);
    ASSERT_TRUE(append(cache, sequence, counting(0, 9)));
    EXPECT_EQ(cache.restorable_length(sequence, 17), 9);
    cache.free(sequence);
    EXPECT_EQ(cache.snapshot_count(), 0);
}

// Plays the device. An entry or a state is a hash of all the tokens up to the one that wrote it.
class Simulation {
public:
    Simulation(unsigned seed, const CacheShape& shape)
        : random_(seed), shape_(shape), cache_(shape), planes_(shape.groups.size()) {}

    void act() {
        const int64_t choice = below(12);
        if (sequences_.empty() || (choice == 0 && sequences_.size() < 4)) return start();
        const SequenceId id = std::next(sequences_.begin(), below(std::ssize(sequences_)))->first;
        if (choice == 1 && sequences_.size() < 4) {
            sequences_[cache_.fork(id)] = sequences_[id];
        } else if (choice == 2 || choice == 3) {
            go_back(id, below(choice == 2 ? 5 : 40));
        } else if (choice == 4) {
            end(id);
        } else if (choice == 5) {
            cache_.snapshot(id, SnapshotKind::landmark);
        } else {
            grow();
        }
    }

    void verify() const {
        for (const auto& [id, tokens] : sequences_) {
            const int64_t length = std::ssize(tokens);
            ASSERT_TRUE(std::ranges::equal(cache_.tokens(id), tokens));
            ASSERT_EQ(cache_.length(id), length);
            check_entries(id, length, length);
            if (shape_.slots == 0) continue;
            ASSERT_EQ(cache_.slot(id) == no_slot ? 0 : states_.at(cache_.slot(id)), hash(tokens, length));
        }
        for (int group = 1; group < groups(); group++) {
            if (shape_.groups[group].window == 0) continue;
            ASSERT_LE(cache_.used_pages(group), std::ssize(sequences_) * shape_.held_pages(shape_.groups[group]));
        }
        ASSERT_LE(cache_.snapshot_count(), shape_.snapshots);
        ASSERT_LE(cache_.used_slots(), std::ssize(sequences_) * (max_drafts + 1));
    }

    void end_all() {
        while (!sequences_.empty()) end(sequences_.begin()->first);
        for (int group = 0; group < groups(); group++) EXPECT_EQ(cache_.used_pages(group), 0);
        EXPECT_EQ(cache_.used_slots(), 0);
    }

    int64_t reused_tokens = 0, far_rollbacks = 0, copies = 0, refusals = 0;

private:
    static constexpr int64_t max_drafts = 3;

    int groups() const { return static_cast<int>(shape_.groups.size()); }
    int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
    static uint64_t hash(const Tokens& tokens, int64_t length) {
        uint64_t value = 0;
        for (const int32_t* token = tokens.data(); length > 0; length--) value = value * 1000003 + *token++ + 1;
        return value;
    }
    int64_t place(SequenceId id, int group, int64_t entry) const {
        return cache_.pages(id, group)[entry / page_size] * page_size + entry % page_size;
    }

    // All that a step from one length to another may read.
    void check_entries(SequenceId id, int64_t from, int64_t to) const {
        for (int group = 0; group < groups(); group++) {
            const GroupShape& shape = shape_.groups[group];
            for (int64_t length = shape.tokens_per_entry; length <= to; length += shape.tokens_per_entry) {
                if (shape.window > 0 && length - 1 <= from - shape.window) continue;
                const int64_t entry = length / shape.tokens_per_entry - 1;
                ASSERT_EQ(planes_[group].at(place(id, group, entry)), hash(sequences_.at(id), length)) << group;
            }
        }
    }

    // With two kinds of token, sequences often agree by chance.
    void add_tokens(Tokens& tokens, int64_t count) {
        for (; count > 0; count--) tokens.push_back(below(4) == 0);
    }

    void start() {
        Tokens tokens = last_retired_;
        if (below(2) == 0) tokens.resize(below(std::ssize(tokens) + 1));
        add_tokens(tokens, below(30));
        const SequenceId id = cache_.create_from_prefix(tokens);
        for (const auto& [other, held] : sequences_) {
            const int64_t common = std::ranges::mismatch(tokens, held).in1 - tokens.begin();
            EXPECT_GE(cache_.length(id), common == std::ssize(held) ? common : 0);
        }
        ASSERT_LE(cache_.length(id), std::ssize(tokens));
        tokens.resize(cache_.length(id));
        reused_tokens += std::ssize(tokens);
        sequences_[id] = tokens;
    }

    void go_back(SequenceId id, int64_t count) {
        const int64_t wanted = std::max<int64_t>(0, cache_.length(id) - count);
        const int64_t length = cache_.restorable_length(id, wanted);
        ASSERT_LE(length, wanted);
        far_rollbacks += length > 0 && cache_.length(id) - length > 10;
        cache_.truncate(id, length);
        sequences_[id].resize(length);
    }

    void end(SequenceId id) {
        if (below(3) == 0) {
            cache_.free(id);
        } else {
            cache_.retire(id);
            last_retired_ = sequences_[id];
            const SequenceId again = cache_.create_from_prefix(last_retired_);
            EXPECT_EQ(cache_.length(again), std::ssize(last_retired_));
            cache_.retire(again);
        }
        sequences_.erase(id);
    }

    void run(const Growth& growth) {
        const SequenceId id = growth.sequence;
        Tokens& tokens = sequences_[id];
        add_tokens(tokens, growth.tokens);
        const int64_t end = std::ssize(tokens);
        for (int64_t from = end - growth.tokens; from < end; from += shape_.step_tokens) {
            const int64_t to = std::min(end, from + shape_.step_tokens);
            for (int group = 0; group < groups(); group++) {
                const int64_t ratio = shape_.groups[group].tokens_per_entry;
                for (int64_t entry = from / ratio; entry < to / ratio; entry++)
                    planes_[group].at(place(id, group, entry)) = hash(tokens, (entry + 1) * ratio);
            }
            check_entries(id, from, to);
        }
        int64_t length = end - std::ssize(cache_.reserved_slots(id));
        for (const SlotId slot : cache_.reserved_slots(id)) {
            ASSERT_GE(slot, carry_slots);
            for (const auto& other : sequences_) ASSERT_NE(slot, cache_.slot(other.first));
            states_.at(slot) = hash(tokens, ++length);
        }
    }

    void grow() {
        std::vector<Growth> growth;
        for (const auto& entry : sequences_)
            if (below(2) == 0)
                growth.push_back({entry.first, 1 + below(below(4) == 0 ? 40 : 4), below(max_drafts + 1)});
        const CacheExtent* extent = cache_.extent_after(growth);
        for (int group = 0; extent && group < groups(); group++) {
            ASSERT_LE(extent->pages[group], shape_.groups[group].pages);
            planes_[group].resize(std::max<size_t>(planes_[group].size(), extent->pages[group] * page_size));
        }
        if (extent) states_.resize(std::max<size_t>(states_.size(), extent->slots));
        ASSERT_LE(std::ssize(states_), shape_.slots);
        const auto moves = cache_.reserve(growth);
        ASSERT_EQ(moves.has_value(), extent != nullptr);
        refusals += !moves;
        if (!moves) return;

        copies += std::ssize(*moves);
        for (const auto& [group, pages] : *moves)
            for (int64_t i = 0; i < page_size; i++)
                planes_[group].at(pages.to * page_size + i) = planes_[group].at(pages.from * page_size + i);
        for (const Growth& one : growth) run(one);
        for (const auto& [id, count, drafts] : growth) {
            Tokens& tokens = sequences_[id];
            const int64_t before = std::ssize(tokens) - count;
            if (below(6) == 0) tokens.resize(before);
            cache_.commit(id, std::span(tokens).subspan(before));
            for (int64_t length = std::max(before, std::ssize(tokens) - drafts); length <= std::ssize(tokens); length++)
                ASSERT_EQ(cache_.restorable_length(id, length), length);
        }
    }

    std::mt19937 random_;
    CacheShape shape_;
    Cache cache_;
    std::vector<std::vector<uint64_t>> planes_;  // by group
    std::vector<uint64_t> states_;
    std::map<SequenceId, Tokens> sequences_;
    Tokens last_retired_;
};

TEST(Cache, RandomUseNeverShowsASequenceAnothersState) {
    const GroupShape all = {0, 1, page_size, 40}, window = {6, 1, page_size, 14};
    const GroupShape compressed = {0, 3, page_size, 14}, both = {9, 2, page_size, 12};
    const std::vector<std::pair<std::vector<GroupShape>, int64_t>> kinds = {
        {{all}, 14}, {{all, window}, 0}, {{all, compressed}, 0}, {{all, window, compressed, both}, 16}};
    for (unsigned seed = 0; seed < 8; seed++) {
        const auto& [groups, slots] = kinds[seed % kinds.size()];
        Simulation simulation(seed, {.groups = groups, .slots = slots, .snapshots = 5, .step_tokens = 5, .margin = 3});
        for (int step = 0; step < 2000 && !HasFailure(); step++) {
            SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
            simulation.act();
            simulation.verify();
        }
        simulation.end_all();
        EXPECT_GT(simulation.reused_tokens, 100);
        EXPECT_GT(simulation.far_rollbacks, 5);
        EXPECT_GT(simulation.copies, 10);
        EXPECT_GT(simulation.refusals, 10);
    }
}

}  // namespace
}  // namespace skiff
