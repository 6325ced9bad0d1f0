#include "cache/cache.h"

#include <algorithm>
#include <utility>

#include "base/result.h"

namespace skiff {
namespace {

// A chat template may end a prompt with a few tokens that it leaves out of the next turn.
constexpr int64_t prompt_tail = 16;
// With the drafts of one step, under 256.
constexpr int64_t snapshot_period = 224;

int64_t slots_wanted(const Growth& growth) { return std::min(growth.tokens, growth.drafts + 1); }

// No rollback goes before this, whether the reservation is committed or not.
int64_t oldest_kept(const Growth& growth, int64_t length) {
    return growth.tokens == 0 ? 0 : std::min(length, length + growth.tokens - growth.drafts);
}

}  // namespace

Cache::Cache(CacheShape shape)
    : shape_(std::move(shape)), tree_(shape_.groups[0].pages, shape_.groups[0].entries_per_page), slots_(shape_.slots) {
    for (const GroupShape& group : shape_.groups) pools_.emplace_back(group.pages);
    extent_.pages.resize(group_count());
    for (int i = 0; has_slots() && i < carry_slots; i++) slots_.take();
}

const Cache::Sequence& Cache::at(SequenceId sequence) const {
    SKIFF_ASSERT(contains(sequence));
    return sequences_[static_cast<size_t>(sequence)];
}

Cache::Sequence& Cache::at(SequenceId sequence) {
    SKIFF_ASSERT(contains(sequence));
    return sequences_[static_cast<size_t>(sequence)];
}

std::span<const PageId> Cache::pages(SequenceId sequence, int group) const {
    return group == 0 ? tree_.pages(sequence) : at(sequence).tables[group].pages;
}

SlotId Cache::slot(SequenceId sequence) const {
    const std::vector<Point>& points = at(sequence).points;
    return points.empty() ? no_slot : points.back().slot;
}

// Sequences

SequenceId Cache::add(SequenceId id, State state) {
    sequences_.resize(std::max(sequences_.size(), static_cast<size_t>(id) + 1));
    state.tables.resize(group_count());
    at(id) = {std::move(state)};
    return id;
}

SequenceId Cache::create() { return add(tree_.create(), {}); }

SequenceId Cache::create_from_prefix(std::span<const int32_t> prompt) {
    const SequenceId longest = tree_.create_from_prefix(prompt);
    const std::span<const int32_t> known = prompt.first(tree_.length(longest));
    if (!forgets()) return add(longest, {.tokens = {known.begin(), known.end()}});
    tree_.retire(longest);

    const Source source = best_source(known, {nullptr, 0});
    const auto hit = std::ranges::find_if(snapshots_, [&](const State& state) { return &state == source.state; });
    // Templates keep the reasoning between tool calls, and at the user's next message drop it from the whole turn.
    const int64_t turn_start =
        hit != snapshots_.end() && std::ssize(hit->tokens) == source.length ? hit->turn_start : 0;
    touch(known.first(turn_start));
    if (hit != snapshots_.end()) touch(hit->tokens);
    const SequenceId id = add(tree_.create_from_prefix(known.first(source.length)), share(source, Holder::sequence));
    if (shape_.snapshots == 0) return id;

    Sequence& sequence = at(id);
    const int64_t near_end = std::ssize(prompt) - prompt_tail, parting = std::ssize(known);
    if (near_end > source.length)
        sequence.stops.push_back({near_end, SnapshotKind::prompt});
    else
        keep(id, source.length, SnapshotKind::prompt);
    sequence.turn_start = turn_start > 0 ? turn_start : std::max(near_end, source.length);
    // Two prompts have parted here, as after a common system prompt, so a third may too.
    if (parting > source.length + snapshot_period && parting < near_end)
        sequence.stops.push_back({parting, SnapshotKind::landmark});
    sequence.next_periodic = source.length + snapshot_period;
    return id;
}

SequenceId Cache::fork(SequenceId sequence) {
    State state = share({&at(sequence), length(sequence)}, Holder::sequence);
    return add(tree_.fork(sequence), std::move(state));
}

void Cache::remove(SequenceId id) {
    Sequence& sequence = at(id);
    SKIFF_ASSERT(sequence.reserved.tokens == 0);
    release(sequence, Holder::sequence);
    for (Snapshot& snapshot : snapshots_)
        if (snapshot.owner == id) snapshot.owner.reset();
}

void Cache::free(SequenceId sequence) {
    for (Snapshot& snapshot : snapshots_)
        if (snapshot.owner == sequence) release(snapshot, Holder::snapshot);
    snapshots_.remove_if([&](const Snapshot& snapshot) { return snapshot.owner == sequence; });
    remove(sequence);
    tree_.free(sequence);
}

void Cache::retire(SequenceId sequence) {
    snapshot(sequence, SnapshotKind::landmark);
    if (Snapshot* end = touch(tokens(sequence)); end && at(sequence).turn_start < length(sequence))
        end->turn_start = at(sequence).turn_start;
    remove(sequence);
    tree_.retire(sequence);
}

// Going back

// The greatest length up to `limit` from which the state can go on.
int64_t Cache::restorable(const State& state, int64_t limit) const {
    int64_t length = has_slots() ? 0 : limit;
    for (const Point& point : state.points)
        if (point.length <= limit) length = point.length;
    for (int group = 1; length > 0 && group < group_count(); group++)
        if (shape_.groups[group].first_page(length) < state.tables[group].first) length = 0;
    return length;
}

// Whatever restores more of `tokens` than `best` does.
Cache::Source Cache::best_source(std::span<const int32_t> tokens, Source best) const {
    const auto consider = [&](const State& state) {
        if (std::min(std::ssize(tokens), std::ssize(state.tokens)) <= best.length) return;
        const int64_t length = restorable(state, common_length(tokens, state.tokens));
        if (length > best.length) best = {&state, length};
    };
    std::ranges::for_each(snapshots_, consider);
    std::ranges::for_each(sequences_, consider);
    return best;
}

int64_t Cache::restorable_length(SequenceId id, int64_t length) const {
    const Sequence& sequence = at(id);
    return best_source(std::span(sequence.tokens).first(length), {&sequence, restorable(sequence, length)}).length;
}

void Cache::truncate(SequenceId id, int64_t length) {
    tree_.truncate(id, length);
    Sequence& sequence = at(id);
    const Source source =
        best_source(std::span(sequence.tokens).first(length), {&sequence, restorable(sequence, length)});
    SKIFF_ASSERT(source.length == length);
    if (source.state == &sequence && length > 0) {
        sequence.tokens.resize(length);
        release_pages(sequence, 0, length);
        release_points(sequence, 0, length);
    } else {
        State state = share(source, Holder::sequence);
        release(sequence, Holder::sequence);
        static_cast<State&>(sequence) = std::move(state);
    }
    if (sequence.next_periodic) sequence.next_periodic = std::min(*sequence.next_periodic, length + snapshot_period);
}

void Cache::drop_margin(SequenceId sequence) { release_pages(at(sequence), length(sequence), length(sequence)); }

Cache::State Cache::share(const Source& source, Holder holder) {
    State state = {.tables = std::vector<Table>(group_count())};
    if (source.length == 0) return state;
    state.tokens.assign(source.state->tokens.begin(), source.state->tokens.begin() + source.length);
    for (int group = 1; group < group_count(); group++) {
        const Table& from = source.state->tables[group];
        Table& table = state.tables[group];
        table.first = std::max(from.first, shape_.groups[group].first_page(source.length - shape_.margin));
        table.pages.assign(from.pages.begin(), from.pages.begin() + shape_.groups[group].end_page(source.length));
        for (const PageId page : std::span(table.pages).subspan(table.first)) pools_[group].hold(page, holder);
    }
    for (const Point& point : source.state->points) {
        if (point.length != source.length) continue;
        slots_.hold(point.slot, holder);
        state.points.push_back(point);
    }
    return state;
}

void Cache::release(State& state, Holder holder) {
    for (int group = 1; group < group_count(); group++) {
        const Table& table = state.tables[group];
        for (const PageId page : std::span(table.pages).subspan(table.first)) pools_[group].release(page, holder);
    }
    for (const Point& point : state.points) slots_.release(point.slot, holder);
    state = {};
}

// This and the next keep what a sequence needs to go on from lengths in the range.
void Cache::release_pages(State& state, int64_t from_length, int64_t to_length) {
    for (int group = 1; group < group_count(); group++) {
        Table& table = state.tables[group];
        for (; std::ssize(table.pages) > shape_.groups[group].end_page(to_length); table.pages.pop_back())
            pools_[group].release(table.pages.back(), Holder::sequence);
        for (; table.first < shape_.groups[group].first_page(from_length); table.first++)
            pools_[group].release(table.pages[table.first], Holder::sequence);
    }
}

void Cache::release_points(Sequence& sequence, int64_t from_length, int64_t to_length) {
    const auto outside = [&](const Point& point) { return point.length < from_length || point.length > to_length; };
    for (const Point& point : sequence.points)
        if (outside(point)) slots_.release(point.slot, Holder::sequence);
    std::erase_if(sequence.points, outside);
}

// Snapshots

void Cache::snapshot(SequenceId sequence, SnapshotKind kind) { keep(sequence, length(sequence), kind); }

Cache::Snapshot* Cache::touch(std::span<const int32_t> tokens) {
    const auto same = std::ranges::find_if(
        snapshots_, [&](const Snapshot& snapshot) { return std::ranges::equal(snapshot.tokens, tokens); });
    if (same == snapshots_.end()) return nullptr;
    snapshots_.splice(snapshots_.end(), snapshots_, same);
    return &*same;
}

void Cache::keep(SequenceId id, int64_t length, SnapshotKind kind) {
    const Sequence& sequence = at(id);
    if (!forgets() || shape_.snapshots == 0 || length <= 0 || restorable(sequence, length) != length) return;
    if (Snapshot* same = touch(std::span(sequence.tokens).first(length))) {
        same->kind = std::min(same->kind, kind);
        return;
    }
    snapshots_.push_back({share({&sequence, length}, Holder::snapshot), kind, id});
    if (snapshot_count() > shape_.snapshots) evict_snapshot();
}

// Periodic ones get at most half of the places, and never push out another of a sequence that is still running.
void Cache::evict_snapshot() {
    SKIFF_ASSERT(!snapshots_.empty());
    auto victim = snapshots_.begin();
    const int64_t periodic = std::ranges::count(snapshots_, SnapshotKind::periodic, &Snapshot::kind);
    if (periodic > 0 && (victim->owner || 2 * periodic >= snapshot_count()))
        victim = std::ranges::find(snapshots_, SnapshotKind::periodic, &Snapshot::kind);
    release(*victim, Holder::snapshot);
    snapshots_.erase(victim);
}

// The idle conversation whose end or last prompt the snapshot is.
std::optional<IdlePrefix> Cache::prefix_that_needs(const Snapshot& snapshot) const {
    const Snapshot* end = &snapshot;
    for (const Snapshot& other : snapshots_) {
        if (other.tokens.size() <= snapshot.tokens.size() ||
            common_length(other.tokens, snapshot.tokens) < std::ssize(snapshot.tokens))
            continue;
        if (other.owner || other.kind == SnapshotKind::prompt) return std::nullopt;
        if (other.tokens.size() > end->tokens.size()) end = &other;
    }
    int64_t shared = 0;
    for (const Snapshot& other : snapshots_) {
        const int64_t common = common_length(other.tokens, end->tokens);
        if (common < std::ssize(other.tokens)) shared = std::max(shared, common);
    }
    return IdlePrefix{end->tokens, std::ssize(end->tokens) - shared};
}

std::optional<IdlePrefix> Cache::next_to_be_evicted(std::span<const Growth> growth) {
    // Until the next step each sequence may leave a planned snapshot and one of its end, and one more may start.
    int64_t at_risk = snapshot_count() + 2 * std::ssize(growth) + 1 - shape_.snapshots;
    for (auto snapshot = snapshots_.begin(); at_risk > 0 && snapshot != snapshots_.end(); ++snapshot, at_risk--) {
        if (snapshot->owner || snapshot->kind == SnapshotKind::periodic || std::exchange(snapshot->reported, true))
            continue;
        if (std::optional<IdlePrefix> prefix = prefix_that_needs(*snapshot)) return prefix;
    }
    return tree_.next_idle_prefix(tree_.evictions_for(growth));
}

int64_t Cache::tokens_to_snapshot(SequenceId id) const {
    const std::vector<Stop>& stops = at(id).stops;
    if (stops.empty()) return INT64_MAX;
    return std::max<int64_t>(1, stops.back().length - length(id) + (has_slots() ? 0 : shape_.margin));
}

void Cache::take_due_snapshots(SequenceId id, int64_t settled_length) {
    Sequence& sequence = at(id);
    for (; !sequence.stops.empty() && sequence.stops.back().length <= length(id); sequence.stops.pop_back()) {
        const auto [planned, kind] = sequence.stops.back();
        keep(id, restorable(sequence, planned) == planned ? planned : settled_length, kind);
        sequence.next_periodic = planned + snapshot_period;
    }
    if (!sequence.next_periodic || settled_length < *sequence.next_periodic) return;
    keep(id, settled_length, SnapshotKind::periodic);
    sequence.next_periodic = settled_length + snapshot_period;
}

int64_t Cache::prompt_snapshot(SequenceId sequence) const {
    int64_t longest = 0;
    for (const Snapshot& snapshot : snapshots_) {
        const int64_t size = std::ssize(snapshot.tokens);
        if (snapshot.kind != SnapshotKind::prompt || size >= length(sequence)) continue;
        if (common_length(snapshot.tokens, tokens(sequence)) == size) longest = std::max(longest, size);
    }
    return longest;
}

// Growing

bool Cache::must_copy(const Growth& growth, int group) const {
    const GroupShape& shape = shape_.groups[group];
    const int64_t entries = shape.entries(length(growth.sequence));
    return entries % shape.entries_per_page != 0 && shape.entries(length(growth.sequence) + growth.tokens) > entries &&
           pools_[group].shared(pages(growth.sequence, group).back());
}

int64_t Cache::pages_wanted(std::span<const Growth> growth, int group) const {
    const GroupShape& shape = shape_.groups[group];
    int64_t wanted = 0;
    for (const Growth& one : growth) {
        const int64_t added = shape.end_page(length(one.sequence) + one.tokens) - shape.end_page(length(one.sequence));
        wanted += (shape.window > 0 ? std::min(added, shape_.ring_pages(shape)) : added) + must_copy(one, group);
    }
    return wanted;
}

const CacheExtent* Cache::extent_after(std::span<const Growth> growth) {
    const std::optional<int64_t> tree_extent = tree_.extent_after(growth);
    if (!tree_extent) return nullptr;
    extent_.pages[0] = *tree_extent;
    for (int group = 1; group < group_count(); group++) {
        const int64_t wanted = pages_wanted(growth, group);
        if (wanted > pools_[group].room()) return nullptr;
        extent_.pages[group] = pools_[group].extent_after(wanted);
    }
    if (!has_slots()) return &extent_;
    int64_t wanted = 0, given_back = 0, freed = 0;
    for (const Growth& one : growth) {
        wanted += slots_wanted(one);
        for (const Point& point : at(one.sequence).points) {
            if (point.length >= oldest_kept(one, length(one.sequence))) break;
            given_back += slots_.sequences_holding(point.slot) == 1;
            freed += !slots_.shared(point.slot);
        }
    }
    if (wanted - given_back > slots_.room()) return nullptr;
    extent_.slots = slots_.extent_after(wanted - freed);
    return &extent_;
}

std::optional<std::vector<GroupCopy>> Cache::reserve(std::span<const Growth> growth) {
    if (!extent_after(growth)) return std::nullopt;
    std::vector<GroupCopy> copies;
    const std::vector<PageCopy> tree_copies = *tree_.reserve(growth);
    copies.reserve(tree_copies.size());
    for (const PageCopy& copy : tree_copies) copies.push_back({0, copy});
    for (int group = 1; group < group_count(); group++) reserve_pages(growth, group, copies);
    if (has_slots()) reserve_slots(growth);
    for (const Growth& one : growth) at(one.sequence).reserved = one;
    return copies;
}

void Cache::reserve_pages(std::span<const Growth> growth, int group, std::vector<GroupCopy>& copies) {
    const GroupShape& shape = shape_.groups[group];
    Pool& pool = pools_[group];
    while (pool.free() < pages_wanted(growth, group)) evict_snapshot();
    for (const Growth& one : growth) {
        std::vector<PageId>& pages = at(one.sequence).tables[group].pages;
        if (must_copy(one, group)) {
            copies.push_back({group, {pages.back(), pool.take()}});
            pool.release(pages.back(), Holder::sequence);
            pages.back() = copies.back().pages.to;
        }
        // The pages held so far stay out of the ring, in case nothing is committed.
        const int64_t ring = shape_.ring_pages(shape), end = shape.end_page(length(one.sequence) + one.tokens);
        const int64_t fresh_end = shape.window > 0 ? std::min(end, std::ssize(pages) + ring) : end;
        while (std::ssize(pages) < fresh_end) pages.push_back(pool.take());
        while (std::ssize(pages) < end) {
            const PageId reused = pages.end()[-ring];
            pool.hold(reused, Holder::sequence);
            pages.push_back(reused);
        }
    }
}

void Cache::reserve_slots(std::span<const Growth> growth) {
    int64_t wanted = 0;
    for (const Growth& one : growth) {
        release_points(at(one.sequence), oldest_kept(one, length(one.sequence)), length(one.sequence));
        wanted += slots_wanted(one);
    }
    while (slots_.free() < wanted) evict_snapshot();
    for (const Growth& one : growth)
        for (int64_t i = 0; i < slots_wanted(one); i++) at(one.sequence).reserved_slots.push_back(slots_.take());
}

void Cache::commit(SequenceId id, std::span<const int32_t> tokens) {
    Sequence& sequence = at(id);
    const Growth reserved = std::exchange(sequence.reserved, {});
    SKIFF_ASSERT(tokens.empty() || std::ssize(tokens) == reserved.tokens);
    tree_.commit(id, tokens);
    sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
    const int64_t end = length(id);
    int64_t point = end - std::ssize(sequence.reserved_slots);
    for (const SlotId slot : sequence.reserved_slots) {
        if (tokens.empty())
            slots_.release(slot, Holder::sequence);
        else
            sequence.points.push_back({++point, slot});
    }
    sequence.reserved_slots.clear();
    release_pages(sequence, end - shape_.margin, end);
    if (tokens.empty()) return;
    release_points(sequence, end - reserved.drafts, end);
    take_due_snapshots(id, end - reserved.drafts);
}

}  // namespace skiff
