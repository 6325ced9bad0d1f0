// Problems for the indexer and for sparse attention: one step, and then an empty one.
#pragma once

#include "check/paged_problem.h"

namespace skiff::checks {

struct IndexerSetup {
    Format format;
    int64_t heads, width;
    op::Indexer op;
    std::vector<Extent> extents;
    int64_t spare_pages = 1;
    float query_unit = 1;
};

// Small integers make every score exact, so the choice is too, and ties abound.
Problem indexer_problem(const IndexerSetup& setup, Random& random);

struct SparseSetup {
    Format keys;
    std::optional<Format> values;
    int64_t heads, cache_heads, width;
    op::SparseAttention op;
    int64_t chosen;  // 0: all entries; -1: none, and no plane
    std::vector<Extent> extents;
    // Choices as an indexer's: ascending, and as many as may be. Otherwise they are all that the op allows.
    bool as_indexed = false;
};

Problem sparse_problem(const SparseSetup& setup, Random& random);

}  // namespace skiff::checks
