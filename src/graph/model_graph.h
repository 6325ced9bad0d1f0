// A model as a family traces it and a runtime runs it.
#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "base/mapped_file.h"
#include "graph/graph.h"

namespace skiff {

// The i32 inputs that describe one step.
//
// Recurrent state lies in slots. A sequence starts the step from the slot in `state_reads`, or from zeros, and the
// state after token t goes to the slot in `state_writes`, if it names one. It always does for a sequence's last
// token; for earlier ones only if the sequence has at most max_decode_tokens in the step. No slot is written twice,
// or both read and written, in one step; several sequences may read the same. A slot holds anything until written.
enum class StepInput {
    sequences,     // [sequences, 4]: a SequenceSpan each, the same for all groups
    tokens,        // [tokens]
    positions,     // [tokens]
    token_types,   // [tokens]: 1 in the second text of a pair, and otherwise 0
    output_rows,   // [outputs]: the tokens whose logits are wanted
    state_reads,   // [sequences]: a slot, or -1
    state_writes,  // [tokens]: a slot, or -1
    // Each paged group has its own:
    slots,       // [tokens]: where CacheWrite puts each token's entry; -1 if the token completes none
    page_table,  // [page_entries]
};
constexpr int step_input_count = 9;

constexpr int64_t max_decode_tokens = 31;

// How cache planes hold a sequence. Planes that agree on it form a group, and share page tables.
//
// Entry e is written by token (e + 1) * tokens_per_entry - 1, so position p can see (p + 1) / tokens_per_entry
// entries. It lies in row e % page_tokens of page page_table[first_entry + e / page_tokens].
struct Paging {
    int64_t window = 0;  // if not 0, position p reads nothing that was written at or before p - window
    int64_t tokens_per_entry = 1;

    bool operator==(const Paging&) const = default;
};

// Gives an input's plain bytes. Nothing large is read until it is called.
using WeightLoader = std::function<Result<SharedBytes>()>;

// Attention reads keys and values, in the device's layouts. Other ops read rows, which stay plain.
enum class CachePlane { keys, values, rows };

struct StepSource {
    StepInput input;
    int group = 0;
};

// Traced with one page. The runtime decides how many there are.
struct PageSource {
    CachePlane plane;
    int group = 0;
    bool continues = false;  // it holds further heads of the input before it, for another device
};

// f32[slots, ...] in the plain layout, likewise traced with one slot.
struct SlotSource {};

// What the runtime keeps filling on a GPU, for experts that lie in the host's memory.
enum class ExpertSource { hot_weights, streamed_weights, hot_choices };

using InputSource = std::variant<StepSource, WeightLoader, PageSource, SlotSource, ExpertSource>;

// A drafter may be traced into a model's graph, and so share its weights and its cache. The model's steps then also
// fill the drafter's planes, and the drafter guesses in steps of its own.
struct DraftPass {
    size_t first_node;  // it runs the nodes from here on and what they read; the model's steps run those before
    Value logits;       // of the same type as the model's
};

struct ModelGraph {
    Graph graph;                              // in plain layouts; its one output is f32[outputs, width], usually logits
    std::vector<InputSource> sources;         // one for each input
    std::vector<Paging> groups = {Paging()};  // the first holds every token, and may have no planes
    std::optional<DraftPass> draft;
};

}  // namespace skiff
