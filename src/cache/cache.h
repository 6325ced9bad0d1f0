// What each sequence holds in every group of pages and in the slots. It is bookkeeping only; docs/cache.md explains.
#pragma once

#include <list>
#include <optional>
#include <span>
#include <vector>

#include "cache/cache_shape.h"
#include "cache/paged_cache.h"
#include "cache/pool.h"

namespace skiff {

using SlotId = int32_t;
constexpr SlotId no_slot = -1;

// Ids lie below these.
struct CacheExtent {
    std::vector<int64_t> pages;  // by group
    int64_t slots = 0;
};

struct GroupCopy {
    int group;
    PageCopy pages;
};

enum class SnapshotKind {
    prompt,    // near the end of one
    landmark,  // the end of a sequence, a place where prompts part, or the caller's choice
    periodic,  // these give way to the others
};

// The first group is a PagedCache, which can go back to any length. Windows and slots forget, so they go back only to
// what a sequence or a snapshot still holds. A snapshot shares its pages and its slot, and so costs no copy.
class Cache {
public:
    explicit Cache(CacheShape shape);
    const CacheShape& shape() const { return shape_; }
    // Whether going back needs snapshots.
    bool forgets() const { return has_slots() || group_count() > 1; }

    SequenceId create();
    // Starts with the longest prefix of `prompt` that every group can restore. As the sequence grows it leaves
    // snapshots where later prompts are likely to part from it.
    SequenceId create_from_prefix(std::span<const int32_t> prompt);
    SequenceId fork(SequenceId sequence);
    // Also drops the snapshots that it left.
    void free(SequenceId sequence);
    // Like free(), but create_from_prefix() finds its tokens until their room is needed.
    void retire(SequenceId sequence);

    // The greatest length up to `length` that truncate() can go back to.
    int64_t restorable_length(SequenceId sequence, int64_t length) const;
    void truncate(SequenceId sequence, int64_t length);
    // Gives up what the windows hold beyond their need.
    void drop_margin(SequenceId sequence);

    // Makes the present length restorable, for as long as the budget allows.
    void snapshot(SequenceId sequence, SnapshotKind kind);
    // The most tokens to append at once, so as not to pass a snapshot that create_from_prefix() planned.
    int64_t tokens_to_snapshot(SequenceId sequence) const;
    // The length of the longest snapshot of a prompt before the sequence's end, or 0.
    int64_t prompt_snapshot(SequenceId sequence) const;

    bool contains(SequenceId sequence) const { return tree_.contains(sequence); }
    int64_t length(SequenceId sequence) const { return tree_.length(sequence); }
    std::span<const int32_t> tokens(SequenceId sequence) const { return at(sequence).tokens; }
    // Reserved ones included. Those behind a window are stale, and not to be read.
    std::span<const PageId> pages(SequenceId sequence, int group) const;
    // The state at length(); no_slot stands for zeros.
    SlotId slot(SequenceId sequence) const;
    // For the states after the last reserved tokens: one, and one more for each draft among them.
    std::span<const SlotId> reserved_slots(SequenceId sequence) const { return at(sequence).reserved_slots; }

    // What reserve() would need memory for, until the next call. Null if some group has no room.
    const CacheExtent* extent_after(std::span<const Growth> growth);
    // Reserves in all groups, or without room in none. The copies must be made in order, before any write. A window
    // uses its new pages in a ring, so the tokens must then be run in order, at most `step_tokens` at a time.
    std::optional<std::vector<GroupCopy>> reserve(std::span<const Growth> growth);
    // Takes all the reserved tokens, or none.
    void commit(SequenceId sequence, std::span<const int32_t> tokens);

    // These give each idle prefix once, so that it can be saved: those that the growth may push out, or all.
    std::optional<IdlePrefix> next_to_be_evicted(std::span<const Growth> growth);
    std::optional<IdlePrefix> next_idle_prefix() { return tree_.next_idle_prefix(tree_.idle_pages()); }

    // By sequences, not by idle prefixes or snapshots.
    int64_t used_pages(int group = 0) const { return group == 0 ? tree_.used_pages() : pools_[group].used(); }
    int64_t used_slots() const { return has_slots() ? slots_.used() - carry_slots : 0; }
    int64_t snapshot_count() const { return std::ssize(snapshots_); }

private:
    struct Table {
        int64_t first = 0;  // earlier pages are no longer held
        std::vector<PageId> pages;
    };
    struct Point {
        int64_t length;
        SlotId slot;
    };
    // All but the first group.
    struct State {
        std::vector<int32_t> tokens;
        std::vector<Table> tables;  // by group
        std::vector<Point> points;  // ascending; the last is at the end
    };
    struct Stop {
        int64_t length;
        SnapshotKind kind;
    };
    struct Sequence : State {
        Growth reserved = {};
        std::vector<SlotId> reserved_slots;
        std::vector<Stop> stops;  // planned snapshots, the next one last
        std::optional<int64_t> next_periodic;
        // The snapshot of the last prompt that did not simply go on from an earlier sequence's end, by its length.
        int64_t turn_start = 0;
    };
    struct Snapshot : State {
        SnapshotKind kind;
        std::optional<SequenceId> owner;
        int64_t turn_start = 0;  // that of the sequence which ended here, if one did
        bool reported = false;   // by next_to_be_evicted()
    };
    struct Source {
        const State* state;
        int64_t length;
    };

    int group_count() const { return static_cast<int>(shape_.groups.size()); }
    bool has_slots() const { return shape_.slots > 0; }
    const Sequence& at(SequenceId sequence) const;
    Sequence& at(SequenceId sequence);
    SequenceId add(SequenceId id, State state);
    void remove(SequenceId id);

    int64_t restorable(const State& state, int64_t limit) const;
    Source best_source(std::span<const int32_t> tokens, Source best) const;
    State share(const Source& source, Holder holder);
    void release(State& state, Holder holder);
    void release_pages(State& state, int64_t from_length, int64_t to_length);
    void release_points(Sequence& sequence, int64_t from_length, int64_t to_length);

    // Makes the snapshot of exactly these tokens the most recently used. Null if there is none.
    Snapshot* touch(std::span<const int32_t> tokens);
    void keep(SequenceId id, int64_t length, SnapshotKind kind);
    void take_due_snapshots(SequenceId id, int64_t settled_length);
    void evict_snapshot();
    std::optional<IdlePrefix> prefix_that_needs(const Snapshot& snapshot) const;

    bool must_copy(const Growth& growth, int group) const;
    int64_t pages_wanted(std::span<const Growth> growth, int group) const;
    void reserve_pages(std::span<const Growth> growth, int group, std::vector<GroupCopy>& copies);
    void reserve_slots(std::span<const Growth> growth);

    CacheShape shape_;
    PagedCache tree_;
    std::vector<Pool> pools_;  // by group; the first is not used
    Pool slots_;
    std::vector<Sequence> sequences_;  // by id
    std::list<Snapshot> snapshots_;    // least recently used first
    CacheExtent extent_;
};

}  // namespace skiff
