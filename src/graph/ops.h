// The operations. Each is a struct of attributes, an enum of input slots and a type check.
//
// Tensors are dense f32 unless a comment says otherwise. A slot marked `?` may be absent. T is a first axis that
// may be a symbol; rows past its real count hold anything, and kernels must not write them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "graph/expression.h"
#include "graph/type.h"

namespace skiff {

// An immutable tensor in a graph. The default one is absent.
struct Value {
    int id = -1;
    TensorType type;

    explicit operator bool() const { return id >= 0; }
};

using Inputs = std::span<const Value>;
using OutputTypes = Result<std::vector<TensorType>>;

constexpr int64_t page_tokens = 64;
constexpr int64_t max_head_size = 576;
constexpr int64_t max_experts = 1024;
constexpr int32_t no_expert = -1;

namespace op {

// The same bytes under another shape. It needs no kernel.
struct View {
    static constexpr std::string_view name = "view";
    enum Input { x, input_count };
    Shape shape;
    OutputTypes check(Inputs inputs) const;
};

// Rearranges what lies under each index of the first axis: y[t, i, j, ..] is element offset + i * axes[0].stride +
// j * axes[1].stride + .. of x[t]. Graph's slice(), permute() and broadcast() make these.
struct Copy {
    static constexpr std::string_view name = "copy";
    enum Input { x, input_count };
    struct Axis {
        int64_t size, stride;
    };
    std::vector<Axis> axes;
    int64_t offset = 0;
    OutputTypes check(Inputs inputs) const;
};

// Joins any number of inputs along an axis after the first. They agree on all other axes.
struct Concat {
    static constexpr std::string_view name = "concat";
    int axis;
    int64_t run_of(const TensorType& type) const;  // the elements under one index of the axes before `axis`
    OutputTypes check(Inputs inputs) const;
};

// One input for each operand. Shapes broadcast as in NumPy.
struct Elementwise {
    static constexpr std::string_view name = "elementwise";
    Expression expression;
    OutputTypes check(Inputs inputs) const;
};

// Sums the last axis, which stays with size 1.
struct Sum {
    static constexpr std::string_view name = "sum";
    enum Input { x, input_count };
    OutputTypes check(Inputs inputs) const;
};

// table[rows, W] in any format, indices i32[T] -> [T, W]. Indices are in range.
struct Gather {
    static constexpr std::string_view name = "gather";
    enum Input { table, indices, input_count };
    OutputTypes check(Inputs inputs) const;
};

// Normalizes the last axis: x / sqrt(mean(x^2) + epsilon) * weight? + bias?. `centered` subtracts the mean first.
// Composite.
struct Norm {
    static constexpr std::string_view name = "norm";
    enum Input { x, weight, bias, input_count };
    float epsilon;
    bool centered = false;
    OutputTypes check(Inputs inputs) const;
};

// (norm(x) + residual) * scale?, where the scale is one number. Arises only from fusion.
struct ResidualNorm {
    static constexpr std::string_view name = "residual_norm";
    enum Input { x, weight, bias, residual, scale, input_count };
    Norm norm;
    OutputTypes check(Inputs inputs) const;
};

// f(x), or f(x) * up?. Composite.
//
// The clamped kinds need `up`. With g = min(x, limit) and u = clamp(up, -limit, limit), swiglu_clamp gives
// g * sigmoid(g) * u, and swiglu_oai gives g * sigmoid(alpha * g) * (u + 1).
struct Activation {
    static constexpr std::string_view name = "activation";
    enum Input { x, up, input_count };
    // gelu is the tanh form, and gelu_quick is x * sigmoid(1.702 x).
    enum Kind { silu, gelu, relu, gelu_erf, gelu_quick, swiglu_clamp, swiglu_oai } kind;
    float limit = 0;
    float alpha = 1;
    bool is_clamped() const { return kind == swiglu_clamp || kind == swiglu_oai; }
    OutputTypes check(Inputs inputs) const;
};

// x[T, K], weight[N, K] in any format -> [T, N].
//
// The rest arises only from fusion, where the device claims the result. In order:
//   1. x is normalized by `norm`, with norm_weight? and norm_bias?.
//   2. It meets up to three weights, in slots weight + i, each with a bias? in slot bias + i, and each giving an
//   output.
//   3. `activation` takes one product, or two as x and up, and leaves one output.
//   4. residual?[T, N] is added to the only output.
struct MatMul {
    static constexpr std::string_view name = "matmul";
    static constexpr int max_weights = 3;
    enum Input {
        x,
        weight,
        bias = weight + max_weights,
        norm_weight = bias + max_weights,
        norm_bias,
        residual,
        input_count
    };
    std::optional<Norm> norm;
    std::optional<Activation> activation;
    static int weight_count(Inputs inputs);
    OutputTypes check(Inputs inputs) const;
};

// x[T, E], the logits of E experts -> ids i32[T, U], weights[T, U], for U = `used`.
//
//   1. Scores are the row's softmax, or each logit's sigmoid or sqrt(softplus), or for late_softmax the logits.
//   2. An expert's key is its score + bias?[E]. A NaN counts as -infinity. With neither bias nor groups the key is the
//      logit, which gives the same order without the ties of rounding.
//   3. With `groups` equal runs of experts, only the `groups_used` runs whose two best keys have the highest sum go on.
//   4. The U best keys give the ids, best first. Among equal keys or sums the lowest index wins, so ids are distinct.
//      Or, with table? i32[V, U] and tokens? i32[T] (in range), they are table[tokens[t]], clamped into [0, E).
//   5. The weights are those experts' scores; for late_softmax, the softmax of these. `normalize` divides them by
//      max(their sum, min_sum). They are then multiplied by `scale`, and by factors?[E] of their expert.
//
// The rest arises only from fusion: x is then [T, K], is normalized by `norm` (not centered) with norm_weight?, and
// gives the logits by its product with router[E, K], plus router_bias?[E].
struct Route {
    static constexpr std::string_view name = "route";
    static constexpr float min_sum = 0x1p-14f;
    enum Input { x, bias, factors, table, tokens, router, router_bias, norm_weight, input_count };
    enum Output { ids, weights };
    enum Scoring { softmax, sigmoid, sqrt_softplus, late_softmax };
    int64_t used;
    Scoring scoring = softmax;
    int64_t groups = 1;
    int64_t groups_used = 1;
    bool normalize = false;
    float scale = 1;
    std::optional<Norm> norm;
    OutputTypes check(Inputs inputs) const;
};

// x[T, K] or [T, U, K], weight[E, N, K] in any format, ids i32[T, U], bias?[E, N] -> [T, U, N].
// Slot u of token t meets expert ids[t, u]. Ids are in range, and may repeat within a token. For the CPU an id may
// also be no_expert, which makes the slot's result zero.
//
// The rest arises only from fusion. In order:
//   1. x[T, K] is normalized by `norm` (not centered), with norm_weight?.
//   2. `activation` takes the product as its x, and the one with up_weight? and up_bias? as its up.
//   3. Or, with no activation, the product goes through WeightedSum with mix[T, U] and residual?, which leaves [T, N].
struct ExpertMatMul {
    static constexpr std::string_view name = "expert_matmul";
    enum Input { x, weight, ids, bias, up_weight, up_bias, norm_weight, mix, residual, input_count };
    std::optional<Norm> norm;
    std::optional<Activation> activation;
    OutputTypes check(Inputs inputs) const;
};

// x[T, U, N], mix[T, U] -> [T, N]: residual?[T, N] + sum_u(mix[t, u] * x[t, u]). Composite.
struct WeightedSum {
    static constexpr std::string_view name = "weighted_sum";
    enum Input { x, mix, residual, input_count };
    OutputTypes check(Inputs inputs) const;
};

// A product for each head: x[T, H, K], weight[H, N, K] in any format -> [T, H, N].
struct HeadMatMul {
    static constexpr std::string_view name = "head_matmul";
    enum Input { x, weight, input_count };
    OutputTypes check(Inputs inputs) const;
};

// x[T, H, D], positions i32[T, A], frequencies[P, A] -> [T, H, D].
//
// Pair i of P turns by the angle sum_a(positions[t, a] * frequencies[i, a]), computed in f32, and is multiplied by
// `magnitude`: (u, v) -> (u cos - v sin, u sin + v cos). Its elements are `offset` + (2i, 2i + 1), or with
// `split_halves` (i, i + P). Others pass unchanged. Every frequency scaling and multi-axis variant is a choice of
// `frequencies`.
struct Rope {
    static constexpr std::string_view name = "rope";
    enum Input { x, positions, frequencies, input_count };
    bool split_halves = false;
    int64_t offset = 0;
    float magnitude = 1;
    OutputTypes check(Inputs inputs) const;
};

// Extends the last axis with zeros to whole blocks, applies the orthonormal Walsh-Hadamard transform (natural order)
// to each block, and keeps `width` elements. It is its own inverse. `block` is a power of two from 32 to 512.
struct Hadamard {
    static constexpr std::string_view name = "hadamard";
    enum Input { x, input_count };
    int64_t block;
    int64_t width;
    OutputTypes check(Inputs inputs) const;
};

// cache[pages, H, page_tokens, D] in a cache format; x[T, H, D]; slots i32[T] -> the cache, changed in place.
// Token t is rounded as encode() does, into page slots[t] / page_tokens, row slots[t] % page_tokens. In every layout
// a page is one run of bytes, and pages follow each other. A plain cache may also be f32, of any width, and skips a
// token whose slot is -1.
//
// For a format that takes_guides(), queries?[T, G * H, D] guide the rounding as in encode_head(), G to a head.
struct CacheWrite {
    static constexpr std::string_view name = "cache_write";
    enum Input { cache, x, slots, queries, input_count };
    OutputTypes check(Inputs inputs) const;
};

// One row of Attention's `sequences`. Rows ascend and cover all tokens.
struct SequenceSpan {
    int32_t first_token;
    int32_t token_count;
    int32_t length;       // cached keys, this step's included; query i is at position length - token_count + i
    int32_t first_entry;  // key j lies in page page_table[first_entry + j / page_tokens]
};

// queries[T, H, Dk]; keys[pages, Hkv, page_tokens, Dk] and values[.., Dv], as CacheWrite leaves them;
// sequences i32[S, 4]; page_table i32[E]; bias?[T, 1 or H, at least length]; slopes?[H]; sinks?[H] -> [T, H, Dv].
//
// Head h reads cache head h / (H / Hkv). For a query at position p and the key at j:
//   s = scale * q.k;  if soft_cap: s = soft_cap * tanh(s / soft_cap)
//   with bias: s += slope * bias[t, h, j], the slope being 1 if absent;  with slopes alone (ALiBi): s -= slope * |p -
//   j|
// A key is hidden if causal and j > p, if window and j <= p - window, or if its bias is -infinity. A sink is one more
// score whose value is zero. A row that sees nothing gives zeros. Slots past `length` may hold any bits, and entries
// wholly behind every query's window are not to be read.
//
// Latent attention has no `values`: a key's first `latent_size` elements, whole blocks of its format, are its value.
//
// `output_rotation` arises only from fusion, and is applied to the result.
struct Attention {
    static constexpr std::string_view name = "attention";
    enum Input { queries, keys, values, sequences, page_table, bias, slopes, sinks, input_count };
    float scale;
    bool causal = true;
    int64_t window = 0;
    float soft_cap = 0;
    std::optional<Hadamard> output_rotation;
    int64_t latent_size = 0;
    Input value_slot() const { return latent_size ? keys : values; }
    int64_t value_size(Inputs inputs) const { return latent_size ? latent_size : inputs[values].type.width(); }
    OutputTypes check(Inputs inputs) const;
};

// All that lies between the projections and Attention; arises only from fusion. Queries, keys and values each go
// through their steps, in this order; keys and values are then written to their caches.
// Outputs: the queries, the key cache, the value cache.
struct PrepareAttention {
    static constexpr std::string_view name = "prepare_attention";
    enum Input {
        queries,
        keys,
        values,
        key_cache,
        value_cache,
        slots,
        query_norm,
        key_norm,
        positions,
        frequencies,
        input_count
    };
    struct Steps {
        std::optional<Norm> norm;  // not centered, with a weight and no bias; never for values
        std::optional<Rope> rope;  // never for values
        std::optional<Hadamard> rotation;
    };
    Steps query, key, value;
    bool guided = false;  // the prepared queries guide the rounding of the keys
    OutputTypes check(Inputs inputs) const;
};

// CausalConv and StateScan keep state f32[slots, ..], which they change in place and give as their first output.
// `sequences` is as in Attention. Sequence s starts from slot reads[s], and the state after token t goes to slot
// writes[t]; model_graph.h says what else holds for these.

// A convolution of each channel over time. x[T, C], state[slots, K - 1, C], weight[C, K], bias?[C].
//
// Token t gives silu?(bias + sum_j(weight[c, j] * x[t - K + 1 + j, c])). The state is the last K - 1 rows of x, oldest
// first. The result's columns are cut into `parts` of these widths, each an output.
struct CausalConv {
    static constexpr std::string_view name = "causal_conv";
    static constexpr int64_t max_taps = 16;
    enum Input { x, state, sequences, reads, writes, weight, bias, input_count };
    enum Output { new_state, first_part };
    std::vector<int64_t> parts;
    bool silu = true;
    OutputTypes check(Inputs inputs) const;
};

// The recurrence of Mamba and of Gated Delta Net. values[T, H, V], state[slots, H, V, K], queries and keys[T, G, K],
// gates[T, H, n], rates[H, 1 or K], step_bias?[H], skip?[H] -> [T, H, V].
//
// Head h has a matrix M, and takes q and k from group h / (H / G), or with `cycle_groups` h % G. With `norm_epsilon`
// each is divided by sqrt(its sum of squares + epsilon). For each token:
//   1. Column c of M is multiplied by exp(step * rates[h, c]), which is at most 1.
//   2. Mamba adds step * v k^T to M. The delta rule adds strength * (v - M k) k^T.
//   3. The result is scale * M q + skip[h] * v.
// Mamba's one gate is the step. The delta rule's are the step, or one for each column, and then the strength. With a
// step_bias, gates come straight from projections: steps are softplus(gate + step_bias), the strength sigmoid(gate).
//
// For a sequence of more than 31 tokens a device may work on chunks, and round the factors of their products to 11
// bits, unless `token_by_token` forbids it.
struct StateScan {
    static constexpr std::string_view name = "state_scan";
    static constexpr int64_t max_key_size = 1024;
    enum Input { values, state, sequences, reads, writes, queries, keys, gates, rates, step_bias, skip, input_count };
    enum Output { new_state, result };
    bool delta_rule = false;
    bool cycle_groups = false;
    std::optional<float> norm_epsilon;
    float scale = 1;
    bool token_by_token = false;
    OutputTypes check(Inputs inputs) const;
};

// The weights of a hyper-connection among S residual streams.
// x[T, (2 + S) * S], scales[3], base[(2 + S) * S] -> reads[T, S], writes[T, S], carries[T, S, S].
//
// A row has three parts, of S, S and S * S elements, and z = x * scales[part] + base.
//   reads = sigmoid(z) + epsilon, and writes = 2 sigmoid(z).
//   carries[from, to] starts as the softmax of z over `to`, plus epsilon. Sinkhorn's iteration then normalizes it over
//   `from`, and `iterations` - 1 more times over `to` and over `from`. Normalizing divides by the sum plus epsilon.
struct HyperWeights {
    static constexpr std::string_view name = "hyper_weights";
    static constexpr int64_t max_streams = 8, max_iterations = 1000;
    enum Input { x, scales, base, input_count };
    enum Output { reads, writes, carries };
    int64_t streams;
    int64_t iterations;
    float epsilon;
    OutputTypes check(Inputs inputs) const;
};

// x[T, S, D], gates[T, S, D] -> [T, D]: scale * sum_s(x * sigmoid(gates)).
struct GatedSum {
    static constexpr std::string_view name = "gated_sum";
    enum Input { x, gates, input_count };
    float scale = 1;
    OutputTypes check(Inputs inputs) const;
};

// x[T, D], streams[T, S, D], writes[T, S], carries?[T, S, S] -> [T, S, D]: stream `to` becomes
// x * writes[to] + sum_from(streams[from] * carries[from, to]). Absent carries are the identity.
struct HyperUpdate {
    static constexpr std::string_view name = "hyper_update";
    enum Input { x, streams, writes, carries, input_count };
    OutputTypes check(Inputs inputs) const;
};

// x[T, N] -> i32[T, k]: the places of each row's k largest values, in ascending order of place.
// A NaN counts as -infinity, and among equal values the lowest places win.
struct TopK {
    static constexpr std::string_view name = "top_k";
    static constexpr int64_t max_width = 1 << 24;
    enum Input { x, input_count };
    int64_t k;
    OutputTypes check(Inputs inputs) const;
};

// The ops from here to SparseAttention read plain cache planes, with `sequences` and a page table as Attention does.
// Where a plane has an entry for every `tokens_per_entry` tokens, position p sees the first (p + 1) / tokens_per_entry.

// plane f32[pages, 1, page_tokens, D] -> [T, D]: for position p the row of position p - distance, or `fill` before 0.
struct Delay {
    static constexpr std::string_view name = "delay";
    enum Input { plane, sequences, page_table, input_count };
    int64_t distance;
    float fill = 0;
    OutputTypes check(Inputs inputs) const;
};

// Pools each run of `ratio` tokens into one entry.
// values and gates? f32[pages, 1, page_tokens, W], gate_bias?[ratio, W] -> entries[T, 1, D], starts i32[T, 1].
//
// A token that ends a run gets the run's entry and first position; others get zeros. Each element of an entry is the
// mean of the run's values, weighted by the softmax of gates + gate_bias[position % ratio] if there are gates. With
// `overlap` W is 2 D: the run takes part with its last D columns, and the run before it, if any, with its first D.
struct PoolTokens {
    static constexpr std::string_view name = "pool_tokens";
    enum Input { values, gates, gate_bias, sequences, page_table, input_count };
    enum Output { entries, starts };
    int64_t ratio;
    bool overlap = false;
    OutputTypes check(Inputs inputs) const;
};

// The lightning indexer. queries[T, H, D], weights?[T, H], keys[pages, 1, page_tokens, D] -> entries i32[T, k] and
// their scores[T, k]. Entry j scores sum_h(weights[h] * max(0, queries[h] . keys[j])), and TopK chooses among those
// that a token sees. If it sees fewer than k, the rest are -1, with a score of -infinity. Keys lie within the range of
// f16, and so are never bf16. Unless they are f32, queries may be rounded to 11 bits.
struct Indexer {
    static constexpr std::string_view name = "indexer";
    static constexpr int64_t max_heads = 64, max_width = 128;
    enum Input { queries, weights, keys, sequences, page_table, input_count };
    enum Output { entries, scores };
    int64_t k;
    int64_t tokens_per_entry = 1;
    int64_t most_entries(Inputs inputs, const Bounds& bounds) const;  // that one token can see
    OutputTypes check(Inputs inputs) const;
};

// Attention that reads only what is chosen. queries[T, H, Dk], sinks?[H] -> [T, H, value_size].
// Heads, sinks and empty rows are as in Attention. One softmax covers two sets of keys, of which one may be absent:
//
//   1. Entries of keys?[pages, Hkv, page_tokens, Dk]: all that the token sees, or with chosen? i32[T, K] only those in
//      the K runs of `run` entries that it numbers, and those after the last whole run that the token sees. A number
//      that is not of such a whole run, as -1 is not, chooses nothing. Numbers are distinct.
//   2. The last `window` tokens of recent?, a plane of the same rows with a page table of its own.
//
// A key's value is its own first elements, or for the first set its row of values?.
struct SparseAttention {
    static constexpr std::string_view name = "sparse_attention";
    enum Input { queries, keys, values, sequences, page_table, chosen, recent, recent_table, sinks, input_count };
    float scale;
    int64_t value_size;
    int64_t tokens_per_entry = 1;
    int64_t run = 1;
    int64_t window = 0;
    OutputTypes check(Inputs inputs) const;
};

// Embeds hashed n-grams. tokens[T, N] holds each token's id and then those before it, table[rows, W] is in any format
// -> [T, heads * W].
//
// Once an earlier token is `separator`, so are all before it. A head's row is first_row + hash % rows, where the hash
// is the XOR of tokens[i] * multipliers[i], modulo 2^64, for the first `length` of them. Ids are exact in f32.
struct NgramEmbedding {
    static constexpr std::string_view name = "ngram_embedding";
    static constexpr int64_t max_length = 16, max_heads = 64;
    enum Input { table, tokens, input_count };
    struct Head {
        int64_t length, first_row, rows;
    };
    std::vector<Head> heads;
    std::vector<uint64_t> multipliers;
    int64_t separator;
    OutputTypes check(Inputs inputs) const;
};

// What a sampler needs of logits[T, V] -> [T, segments * kept, 2], an Entry in each last axis.
//
// Token v belongs to segment v % segments, which parts neighbours such as the digits. Each segment lists its `kept`
// highest logits, best first and the lowest token first among equals; one that is short of tokens ends with
// (-infinity, -1). A logit that is not finite counts as +infinity, so that it shows.
struct Shortlist {
    static constexpr std::string_view name = "shortlist";
    static constexpr int64_t kept = 4, max_segments = 256, max_width = 1 << 24;
    enum Input { logits, input_count };
    struct Entry {
        float logit, token;
    };
    static int64_t segments(int64_t width);
    OutputTypes check(Inputs inputs) const;
};

// The ops from here on serve programs of tensors, and no model. All their sizes are constants. Indices are f32, and so
// exact along axes up to this size.
constexpr int64_t max_indexed_size = 1 << 24;

// -> [size]: 0, 1, 2 and so on.
struct Iota {
    static constexpr std::string_view name = "iota";
    enum Input { input_count };
    int64_t size;
    OutputTypes check(Inputs inputs) const;
};

// From i32 to f32, or the other way towards zero and within the range of i32, with 0 for NaN.
struct Convert {
    static constexpr std::string_view name = "convert";
    enum Input { x, input_count };
    OutputTypes check(Inputs inputs) const;
};

// New memory of this type that starts with the bytes of x?, as far as both go, and is otherwise zero.
struct Clone {
    static constexpr std::string_view name = "clone";
    enum Input { x, input_count };
    Format format;
    Shape shape;
    OutputTypes check(Inputs inputs) const;
};

// As Sum, for the greatest number. Without one it is -infinity.
struct Maximum {
    static constexpr std::string_view name = "maximum";
    enum Input { x, input_count };
    OutputTypes check(Inputs inputs) const;
};

// The adjoint of `copy`. x[T, its axes..] -> [T, elements]: each is the sum of the elements that are copies of it.
struct Fold {
    static constexpr std::string_view name = "fold";
    enum Input { x, input_count };
    Copy copy;
    int64_t elements;
    OutputTypes check(Inputs inputs) const;
};

// x[A, N, B], indices[A or 1, M, B or 1] -> [A, M, B]: x[a, indices[a, m, b], b]. Indices are clamped into range.
struct Take {
    static constexpr std::string_view name = "take";
    enum Input { x, indices, input_count };
    OutputTypes check(Inputs inputs) const;
};

// The adjoint of Take. x[A, M, B], indices -> [A, size, B].
struct ScatterAdd {
    static constexpr std::string_view name = "scatter_add";
    enum Input { x, indices, input_count };
    int64_t size;
    OutputTypes check(Inputs inputs) const;
};

// x[R, N] -> [R, N]: the places of each row's values in sorted order. Equal ones keep theirs, and NaN is the greatest.
struct Sort {
    static constexpr std::string_view name = "sort";
    enum Input { x, input_count };
    bool descending = false;
    OutputTypes check(Inputs inputs) const;
};

// x[B, channels * sizes..], weight[O, channels / groups, taps..] in any format -> [B, O * places..]. The weight is not
// flipped, and its axes after the first may be joined. Composite.
struct Convolution {
    static constexpr std::string_view name = "convolution";
    static constexpr int64_t max_axes = 3, max_step = 1 << 16;
    enum Input { x, weight, input_count };
    struct Axis {
        int64_t size, taps, stride = 1;
        int64_t padding = 0;  // zeros at each end
        int64_t dilation = 1;
        int64_t reach() const { return (taps - 1) * dilation + 1; }
        int64_t places() const { return (size + 2 * padding - reach()) / stride + 1; }
        Status check() const;
    };
    std::vector<Axis> axes;
    int64_t channels;
    int64_t groups = 1;
    // Of one image and of one filter; 0 if there are too many to count.
    int64_t image_elements() const;
    int64_t terms() const;
    OutputTypes check(Inputs inputs) const;
};

// Attention without a cache. queries[B, T, H, Dk], keys[B, S, Hkv, Dk], values[B, S, Hkv, Dv], sinks?[H], and
// bias?[B, H, T, S], whose first three axes may be 1 -> [B, T, H, Dv]. Query i is at position S - T + i, and all else
// is as in Attention. Composite, so that its gradient computes the scores again and need not keep them.
struct DenseAttention {
    static constexpr std::string_view name = "dense_attention";
    enum Input { queries, keys, values, bias, sinks, input_count };
    float scale;
    bool causal = false;
    int64_t window = 0;
    float soft_cap = 0;
    OutputTypes check(Inputs inputs) const;
};

// The recurrence of RWKV and of linear attention. values[B, T, H, V], state?[B, H, V, K], bonus?[H, K], and the others
// [B, T, H, K] -> [B, T, H, V], the last state.
//
// Each token takes a head's matrix M to M diag(decays) + (M erase?) write?^T + v k^T, and gives the new M times q. With
// a bonus it gives (the old M + v (bonus * k)^T) q.
struct LinearScan {
    static constexpr std::string_view name = "linear_scan";
    static constexpr int64_t max_key_size = 256;
    enum Input { queries, keys, values, decays, state, erase, write, bonus, input_count };
    enum Output { result, last_state };
    OutputTypes check(Inputs inputs) const;
};

// A user's kernel, on any number of inputs of f32 or i32 -> [elements].
struct Custom {
    static constexpr std::string_view name = "custom";
    // Its one kind is kl::Script.
    struct Kernel {
        virtual ~Kernel() = default;
        virtual Status run(std::span<const std::span<std::byte>> inputs_and_result) const = 0;  // on the host
    };
    std::shared_ptr<const Kernel> kernel;
    int64_t elements;
    OutputTypes check(Inputs inputs) const;
};

}  // namespace op

template <template <class...> class List>
using OpKinds =
    List<op::View, op::Copy, op::Concat, op::HeadMatMul, op::ResidualNorm, op::Elementwise, op::Sum, op::Gather,
         op::Norm, op::Activation, op::MatMul, op::Route, op::ExpertMatMul, op::WeightedSum, op::Rope, op::Hadamard,
         op::CacheWrite, op::Attention, op::PrepareAttention, op::CausalConv, op::StateScan, op::HyperWeights,
         op::GatedSum, op::HyperUpdate, op::TopK, op::Shortlist, op::Delay, op::PoolTokens, op::Indexer,
         op::SparseAttention, op::NgramEmbedding, op::Iota, op::Convert, op::Clone, op::Maximum, op::Fold, op::Take,
         op::ScatterAdd, op::Sort, op::Convolution, op::DenseAttention, op::LinearScan, op::Custom>;

// One op of any kind. Its members are defined out of line: compiling them for every kind would otherwise take a fifth
// of the time of each file that builds a graph.
class Op : public OpKinds<std::variant> {
    template <class... Kinds>
    using PointerToOne = std::variant<Kinds*...>;

public:
    template <class Kind>
        requires requires { Kind::name; }
    Op(Kind kind) : Op(OpKinds<PointerToOne>(&kind)) {}
    Op();
    Op(const Op&);
    Op(Op&&) noexcept;
    Op& operator=(const Op&);
    Op& operator=(Op&&) noexcept;
    ~Op();

private:
    explicit Op(OpKinds<PointerToOne> source);  // moves from it
};

std::string_view op_name(const Op& op);

struct Node {
    Op op;
    std::vector<Value> inputs;  // one for each slot
    std::vector<Value> outputs;

    template <class Kind>
    const Kind* as() const {
        return std::get_if<Kind>(&op);
    }
};

// The input slot whose memory an output shares, if any.
std::optional<int> aliased_input(const Node& node, int output);
bool writes_in_place(const Node& node);
// Whether fusion gave the node more to do than its op's basic form. A device may decline all such nodes.
bool is_fused(const Node& node);

bool is_cache_format(Format format);
constexpr std::string_view cache_format_names = "f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl";

}  // namespace skiff
