#include "cache/paged_cache.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"
#include "base/result.h"

namespace skiff {

PagedCache::PagedCache(int64_t page_count, int64_t tokens_per_page)
    : page_count_(page_count), tokens_per_page_(tokens_per_page) {}

bool PagedCache::contains(SequenceId sequence) const {
    const auto index = static_cast<size_t>(sequence);
    return index < sequences_.size() && sequences_[index].live;
}

const PagedCache::Sequence& PagedCache::at(SequenceId sequence) const {
    SKIFF_ASSERT(contains(sequence));
    return sequences_[static_cast<size_t>(sequence)];
}

PagedCache::Sequence& PagedCache::at(SequenceId sequence) {
    SKIFF_ASSERT(contains(sequence));
    return sequences_[static_cast<size_t>(sequence)];
}

SequenceId PagedCache::add_sequence(std::vector<PageId> pages, int64_t length) {
    for (const PageId page : pages)
        if (pages_[page].users++ == 0) idle_.erase(pages_[page].idle_place);
    const size_t index = std::ranges::find(sequences_, false, &Sequence::live) - sequences_.begin();
    if (index == sequences_.size()) sequences_.emplace_back();
    sequences_[index] = {true, length, std::move(pages)};
    return static_cast<SequenceId>(index);
}

SequenceId PagedCache::create() { return add_sequence({}, 0); }

SequenceId PagedCache::create_from_prefix(std::span<const int32_t> tokens) {
    PageId last = root;
    int64_t length = 0;
    // Siblings may hold the same tokens and go on differently, so every page that matches whole is followed.
    std::vector<PageId> matches = {root};
    for (int64_t start = 0; !matches.empty(); start += tokens_per_page_) {
        for (const PageId parent : std::exchange(matches, {})) {
            for (const PageId child : children_of(parent)) {
                const std::vector<int32_t>& held = pages_[child].tokens;
                const int64_t common = common_length(held, tokens.subspan(start));
                if (common == tokens_per_page_) matches.push_back(child);
                if (start + common <= length) continue;
                last = child;
                length = start + common;
            }
        }
    }
    std::vector<PageId> path;
    for (PageId page = last; page != root; page = pages_[page].parent) path.push_back(page);
    return add_sequence({path.rbegin(), path.rend()}, length);
}

SequenceId PagedCache::fork(SequenceId sequence) {
    const Sequence& original = at(sequence);
    const auto first = original.pages.begin();
    return add_sequence({first, first + ceil_div(original.length, tokens_per_page_)}, original.length);
}

void PagedCache::truncate(SequenceId sequence, int64_t length) {
    SKIFF_ASSERT(length >= 0 && length <= at(sequence).length);
    shrink(at(sequence), length, false);
}

void PagedCache::free(SequenceId sequence) { remove(sequence, false); }
void PagedCache::retire(SequenceId sequence) { remove(sequence, true); }

void PagedCache::remove(SequenceId sequence, bool keep) {
    shrink(at(sequence), 0, keep);
    at(sequence) = {};
}

void PagedCache::shrink(Sequence& sequence, int64_t length, bool keep) {
    for (; std::ssize(sequence.pages) > ceil_div(length, tokens_per_page_); sequence.pages.pop_back())
        release_page(sequence.pages.back(), keep);
    sequence.length = length;
}

// The page that the sequence has begun and not filled.
std::optional<PageId> PagedCache::open_page(const Sequence& sequence) const {
    if (sequence.length % tokens_per_page_ == 0) return std::nullopt;
    return sequence.pages[sequence.length / tokens_per_page_];
}

PagedCache::Demand PagedCache::demand_of(std::span<const Growth> growth) const {
    int64_t added = 0, swapped = 0;
    std::vector<PageId> left;
    for (const auto& [id, tokens, drafts] : growth) {
        if (tokens == 0) continue;
        const Sequence& sequence = at(id);
        const int64_t pages = ceil_div(sequence.length + tokens, tokens_per_page_);
        added += std::max<int64_t>(0, pages - std::ssize(sequence.pages));
        const std::optional<PageId> open = open_page(sequence);
        if (!open) continue;
        if (pages_[*open].users - std::ranges::count(left, *open) > 1) {
            left.push_back(*open);
            added++;
        } else if (!pages_[*open].children.empty()) {
            swapped++;
        }
    }
    return {added, swapped};
}

int64_t PagedCache::evictions_for(std::span<const Growth> growth) const {
    const auto [added, swapped] = demand_of(growth);
    return used_pages() + idle_pages() + added + swapped - page_count_;
}

std::optional<IdlePrefix> PagedCache::next_idle_prefix(int64_t oldest) {
    auto leaf = idle_.begin();
    for (; oldest > 0 && leaf != idle_.end() && pages_[*leaf].reported; oldest--) ++leaf;
    if (oldest <= 0 || leaf == idle_.end()) return std::nullopt;

    IdlePrefix prefix;
    bool own = true;
    for (PageId id = *leaf; id != root; id = pages_[id].parent) {
        Page& page = pages_[id];
        own = own && (id == *leaf || (page.users == 0 && page.children.size() == 1));
        page.reported |= own;
        prefix.own_tokens += own ? std::ssize(page.tokens) : 0;
        prefix.tokens.insert(prefix.tokens.end(), page.tokens.rbegin(), page.tokens.rend());
    }
    std::ranges::reverse(prefix.tokens);
    return prefix;
}

std::optional<int64_t> PagedCache::extent_after(std::span<const Growth> growth) const {
    const auto [added, swapped] = demand_of(growth);
    if (used_pages() + added > page_count_) return std::nullopt;
    return std::clamp(used_pages() + idle_pages() + added + swapped, int64_t{std::ssize(pages_)}, page_count_);
}

std::optional<std::vector<PageCopy>> PagedCache::reserve(std::span<const Growth> growth) {
    if (!extent_after(growth)) return std::nullopt;
    std::vector<PageCopy> copies;
    for (const auto& [id, tokens, drafts] : growth) {
        if (tokens == 0) continue;
        Sequence& sequence = at(id);
        own_open_page(sequence, copies);
        while (std::ssize(sequence.pages) * tokens_per_page_ < sequence.length + tokens)
            sequence.pages.push_back(take_page(sequence.pages.empty() ? root : sequence.pages.back()));
    }
    return copies;
}

// Writing to a page would spoil it for its other users, and for the idle pages that continue it.
void PagedCache::own_open_page(Sequence& sequence, std::vector<PageCopy>& copies) {
    SKIFF_ASSERT(std::ssize(sequence.pages) == ceil_div(sequence.length, tokens_per_page_));
    const std::optional<PageId> open = open_page(sequence);
    if (!open) return;
    if (pages_[*open].users > 1 || !pages_[*open].children.empty()) {
        const PageId copy = take_page(pages_[*open].parent);
        pages_[copy].tokens = pages_[*open].tokens;
        copies.push_back({*open, copy});
        sequence.pages.back() = copy;
        release_page(*open, true);
    }
    pages_[sequence.pages.back()].tokens.resize(sequence.length % tokens_per_page_);
}

void PagedCache::commit(SequenceId id, std::span<const int32_t> tokens) {
    Sequence& sequence = at(id);
    SKIFF_ASSERT(sequence.length + std::ssize(tokens) <= std::ssize(sequence.pages) * tokens_per_page_);
    for (const int32_t token : tokens) {
        Page& page = pages_[sequence.pages[sequence.length++ / tokens_per_page_]];
        page.tokens.push_back(token);
        page.reported = false;
    }
    shrink(sequence, sequence.length, false);
}

PageId PagedCache::take_page(PageId parent) {
    if (free_.empty() && std::ssize(pages_) < page_count_) {
        free_.push(static_cast<PageId>(pages_.size()));
        pages_.emplace_back().tokens.reserve(tokens_per_page_);
    } else if (free_.empty()) {
        SKIFF_ASSERT(!idle_.empty());
        free_page(idle_.front());
        idle_.pop_front();
    }
    const PageId page = free_.top();
    free_.pop();
    pages_[page].parent = parent;
    pages_[page].users = 1;
    children_of(parent).push_back(page);
    return page;
}

void PagedCache::release_page(PageId id, bool keep) {
    Page& page = pages_[id];
    if (--page.users > 0) return;
    if ((keep && !page.tokens.empty()) || !page.children.empty())
        page.idle_place = idle_.insert(idle_.end(), id);
    else
        free_page(id);
}

void PagedCache::free_page(PageId id) {
    Page& page = pages_[id];
    SKIFF_ASSERT(page.users == 0 && page.children.empty());
    std::erase(children_of(page.parent), id);
    page.tokens.clear();
    free_.push(id);
}

}  // namespace skiff
