#include "kernels/portable/key_lists.h"

namespace skiff::portable {

using op::SparseAttention;

KeyLists::KeyLists(const SparseAttention& op, const Job& job, const SparseBands& bands, Launch& launch)
    : op_(op),
      job_(job),
      bands_(bands),
      launch_(launch),
      sequences_(launch, job, SparseAttention::sequences),
      chosen_(launch.optional_input<U32>(SparseAttention::chosen)),
      entries_(bind_plane(SparseAttention::keys, SparseAttention::page_table)),
      recent_(bind_plane(SparseAttention::recent, SparseAttention::recent_table)),
      token_(workgroup_index() / bands.per_token()),
      cache_head_(workgroup_index() / bands.parts() % bands.cache_heads) {}

std::optional<KeyLists::Plane> KeyLists::bind_plane(int key_slot, int table_slot) {
    if (!job_.has(key_slot)) return std::nullopt;
    Plane plane = {Matrix(launch_, job_, key_slot), std::nullopt, launch_.input<U32>(table_slot)};
    if (job_.has(SparseAttention::values)) plane.values.emplace(launch_, job_, SparseAttention::values);
    return plane;
}

KeyList KeyLists::list_of(const Plane& plane, const TokenPlace& place, U32 turn, U32 items, U32 any_entry,
                          const std::function<U32(U32)>& entry_of) const {
    return {plane.keys,
            plane.values ? *plane.values : plane.keys,
            turn,
            items,
            any_entry,
            [=](U32 item) { return choose(item < items, entry_of(item), KeyList::none); },
            [this, &plane, place](U32 entry) {
                const U32 slot = slot_of(plane.page_table, place.first_entry, entry);
                return (slot / page_tokens * bands_.cache_heads + cache_head_) * page_tokens + slot % page_tokens;
            }};
}

KeyList KeyLists::entry_list(const TokenPlace& place) const {
    const U32 visible = (place.position + 1) / op_.tokens_per_entry, whole_runs = visible / op_.run;
    if (!chosen_) return list_of(*entries_, place, workgroup_id(2), visible, 0, [](U32 item) { return item; });
    const int64_t count = job_.input(SparseAttention::chosen).width();
    const U32 items = choose(visible > 0, visible % op_.run + count * op_.run, 0);
    return list_of(*entries_, place, workgroup_id(2), items, 0, [=, this](U32 item) {
        const U32 index = item / op_.run, number = (*chosen_)[Index(token_) * count + min(index, count - 1)];
        const U32 run = choose(index < count, number, whole_runs);
        return choose(index < count && number >= whole_runs, KeyList::none, run * op_.run + item % op_.run);
    });
}

PortableLaunch KeyLists::record(const std::function<void(const RowAt&, const Walk&)>& attend) const {
    const Dim tokens = job_.output().shape[0];
    when(token_ < launch_.real_size(tokens), [&] {
        const TokenPlace place = sequences_.locate(token_);
        const auto row_at = [&](U32 row) -> FlashRow {
            const U32 head = workgroup_index() % bands_.parts() * bands_.rows + row;
            return {head < bands_.sharing, token_, cache_head_ * bands_.sharing + min(head, bands_.sharing - 1),
                    place.position};
        };
        attend(row_at, [&](const std::function<void(const KeyList&)>& visit) {
            if (entries_) visit(entry_list(place));
            if (!recent_) return;
            // From the last split, which has had the fewest tiles.
            visit(list_of(*recent_, place, workgroup_count(2) - 1 - workgroup_id(2),
                          min(place.position + 1, op_.window), place.position,
                          [&](U32 item) { return place.position - item; }));
        });
    });
    return launch_.finish(tokens.bound(job_.bounds) * bands_.per_token(), bands_.splits);
}

}  // namespace skiff::portable
