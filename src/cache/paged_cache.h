// Which tokens lie in which pages. It holds no keys or values: the caller moves those as it is told.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <queue>
#include <span>
#include <vector>

namespace skiff {

enum class SequenceId : int32_t {};
using PageId = int32_t;

struct Growth {
    SequenceId sequence;
    int64_t tokens;
    int64_t drafts = 0;  // how many of the sequence's last tokens may then be taken back
};

struct PageCopy {
    PageId from;
    PageId to;
};

// Tokens that the cache holds for no sequence.
struct IdlePrefix {
    std::vector<int32_t> tokens;
    int64_t own_tokens = 0;  // the last ones, which nothing else holds
};

inline int64_t common_length(std::span<const int32_t> a, std::span<const int32_t> b) {
    return std::ranges::mismatch(a, b).in1 - a.begin();
}

// Pages form a tree in which each continues its parent's tokens, and a sequence is a path from the root. So sequences
// share what they have in common, and the tree is also the index of prefixes. A page that no sequence uses is either
// free or idle: still in the tree, and evicted when room runs out, least recently used first.
class PagedCache {
public:
    PagedCache(int64_t page_count, int64_t tokens_per_page);

    SequenceId create();
    // Starts with the longest prefix of `tokens` that any page, in use or idle, holds.
    SequenceId create_from_prefix(std::span<const int32_t> tokens);
    SequenceId fork(SequenceId sequence);
    void truncate(SequenceId sequence, int64_t length);
    void free(SequenceId sequence);
    // Like free(), but its pages become idle.
    void retire(SequenceId sequence);

    bool contains(SequenceId sequence) const;
    int64_t length(SequenceId sequence) const { return at(sequence).length; }
    // Reserved ones included.
    std::span<const PageId> pages(SequenceId sequence) const { return at(sequence).pages; }

    // Every page id would lie below this after reserve(); nothing if there is no room. The lowest free id is always
    // taken first, so memory is needed for this many pages only.
    std::optional<int64_t> extent_after(std::span<const Growth> growth) const;

    // Gives each of the distinct sequences pages that it alone may write, or without room changes nothing. The
    // copies must be made in order, before any write.
    std::optional<std::vector<PageCopy>> reserve(std::span<const Growth> growth);
    // Appends tokens, no more than were reserved, and gives back the rest of the room.
    void commit(SequenceId sequence, std::span<const int32_t> tokens);

    // How many idle pages reserve() would evict.
    int64_t evictions_for(std::span<const Growth> growth) const;
    // A prefix that ends in one of the `oldest` idle pages. Each is given once.
    std::optional<IdlePrefix> next_idle_prefix(int64_t oldest);

    int64_t page_count() const { return page_count_; }
    int64_t idle_pages() const { return std::ssize(idle_); }
    int64_t used_pages() const { return std::ssize(pages_) - std::ssize(free_) - idle_pages(); }

private:
    static constexpr PageId root = -1;

    struct Page {
        PageId parent = root;
        int32_t users = 0;
        bool reported = false;  // by next_idle_prefix()
        std::vector<int32_t> tokens;
        std::vector<PageId> children;
        std::list<PageId>::iterator idle_place;
    };

    struct Sequence {
        bool live = false;
        int64_t length = 0;
        std::vector<PageId> pages;
    };

    struct Demand {
        int64_t added = 0;    // pages that come into use
        int64_t swapped = 0;  // copies whose source becomes idle
    };

    Demand demand_of(std::span<const Growth> growth) const;
    const Sequence& at(SequenceId sequence) const;
    Sequence& at(SequenceId sequence);
    SequenceId add_sequence(std::vector<PageId> pages, int64_t length);
    std::vector<PageId>& children_of(PageId page) { return page == root ? first_pages_ : pages_[page].children; }
    std::optional<PageId> open_page(const Sequence& sequence) const;
    void own_open_page(Sequence& sequence, std::vector<PageCopy>& copies);
    PageId take_page(PageId parent);
    void release_page(PageId page, bool keep);
    void free_page(PageId page);
    void shrink(Sequence& sequence, int64_t length, bool keep);
    void remove(SequenceId sequence, bool keep);

    int64_t page_count_;
    int64_t tokens_per_page_;
    std::vector<Page> pages_;  // those that have ever been taken
    std::vector<PageId> first_pages_;
    std::priority_queue<PageId, std::vector<PageId>, std::greater<>> free_;
    // Oldest first. A page becomes idle no sooner than its children, so the first is always a leaf.
    std::list<PageId> idle_;
    std::vector<Sequence> sequences_;
};

}  // namespace skiff
