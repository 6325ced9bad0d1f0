// StateScan in chunks of 64 tokens, whose work is products of matrices.
//
// Let q and k be the unit vectors along queries and keys, S the state before a chunk, and D[i][j] the decay from after
// token j to after token i, with D[i] that from the chunk's start. Token i adds w[i] k[i]^T to the state, where
//
//   w[i] = write[i] v[i] - erase[i] (D[i] S k[i] + sum over j < i of D[i][j] (k[i] . k[j]) w[j])
//   result[i] = read[i] (D[i] S q[i] + sum over j <= i of D[i][j] (q[i] . k[j]) w[j])
//
// and the three factors hold the gates and the vectors' lengths. Mamba erases nothing. For the delta rule the first
// line is a triangular system, whose inverse does not depend on the state. So two launches prepare all chunks at once,
// and the third, which has to take them in order, is left with three products for each, or five with the delta rule.
#include "graph/model_graph.h"
#include "kernels/portable/row_products.h"
#include "kernels/portable/sequences.h"
#include "kernels/portable/state_scan.h"

namespace skiff::portable {
namespace {

using op::StateScan;
using Share = RowProducts::Share;

constexpr int chunk = RowProducts::span, half_chunk = chunk / 2, square_words = chunk * chunk / 2;
static_assert(max_decode_tokens + 1 >= half_chunk);
// What is left after such a decay does not show in f32. The limit keeps sums of logarithms small, and so precise.
constexpr float lowest_log_decay = -20;

// One number for each token.
enum Length { query_length, key_length, own_cosine, length_count };
enum Factor {
    write,
    erase,  // times D[i]
    read,
    own_overlap,  // q[i] . k[i], in f32: a fast head's result is little but this term, which the skip may cancel
    decay_from_start,
    decay_to_end,
    factor_count
};

// An array in the scratch, with a record for each group or head of each chunk.
struct Records {
    int64_t offset, per_chunk, words;

    template <class Buffer>
    Buffer bind(Launch& launch) const {
        return launch.bind<Buffer>({Argument::scratch, 0, offset});
    }
    Index at(U32 number, U32 index) const { return (Index(number) * per_chunk + index) * words; }
};

struct Chunks {
    const StateScan& op;
    const Job& job;
    ScanSizes sizes = {op, job.node.inputs};
    int width = static_cast<int>(sizes.key_size), vector_words = chunk * width / 2;
    int squares = op.delta_rule ? 2 : 1;
    // Chunks are numbered as pieces, unless a step may have so many sequences that most numbers would be those of short
    // ones. A sequence that is long enough has no more chunks than whole half chunks, so those can number them instead.
    int64_t pieces = piece_bound(job, chunk),
            halves = job.input(StateScan::values).shape[0].bound(job.bounds) / half_chunk;
    int64_t count = std::min(pieces, halves), scratch_bytes = 0;

    Records vectors = place(sizes.groups, (1 + squares) * vector_words);  // q, k transposed, and k
    Records overlaps = place(sizes.groups, squares* square_words);        // q . k, and k . k
    Records lengths = place(sizes.groups, length_count* chunk);
    Records mixes = place(sizes.heads, squares* square_words);  // what takes w to the result, and the inverse
    Records factors = place(sizes.heads, factor_count* chunk);

    U32 first_number(const TokenSpan& span, U32 sequence) const {
        return halves < pieces ? span.first / half_chunk : first_piece(span, sequence, chunk);
    }
    Records place(int64_t per_chunk, int words) {
        return {std::exchange(scratch_bytes, scratch_bytes + count * per_chunk * words * 4), per_chunk, words};
    }
};

// The whole of a launch with a workgroup for each of `items` of each chunk: body(the chunk's number, its tokens, item).
PortableLaunch for_chunks(Launch& launch, const Chunks& chunks, int64_t items,
                          const std::function<void(U32, const TokenSpan&, U32)>& body) {
    const Sequences sequences(launch, chunks.job);
    when(sequences.count() > 0, [&] {
        const Piece piece = sequences.piece(workgroup_index() / items, chunk);
        when(piece.exists && piece.whole.count > max_decode_tokens, [&] {
            const U32 number = chunks.first_number(piece.whole, piece.sequence) + piece.offset / chunk;
            body(number, {piece.whole.first + piece.offset, min(piece.whole.count - piece.offset, chunk)},
                 workgroup_index() % items);
        });
    });
    return launch.finish(chunks.pieces * items);
}

template <class Buffer, class Position>
Share load_share(const Buffer& buffer, Position row, int width, U32 member = RowProducts::member()) {
    Share share;
    for (int i = 0; i < width / RowProducts::members; i += 4)
        for (const F32 value : buffer.load4(row + RowProducts::column(i, member))) share.push_back(value);
    return share;
}

F32 team_dot(const Share& a, const Share& b) {
    F32 sum = 0;
    for (size_t i = 0; i < a.size(); i++) sum = fma(a[i], b[i], sum);
    return team_reduce(Reduction::sum, RowProducts::members, sum);
}

// Makes the team's vector a unit vector, or zero, and gives the length that the op sees.
F32 normalize(const StateScan& op, Share& vector) {
    const F32 squares = team_dot(vector, vector);
    const F32 length = sqrt(squares), inverse = choose(length > 0, 1 / length, 0);
    for (F32& value : vector) value = value * inverse;
    return op.norm_epsilon ? length / sqrt(squares + *op.norm_epsilon) : length;
}

// For each group: unit vectors in f16, their lengths, and their dot products. A short chunk repeats its last token.
PortableLaunch prepare_vectors(const Chunks& chunks) {
    const int width = chunks.width;
    Launch launch(chunks.job, "scan_vectors", RowProducts::group_size);
    const std::array sources = {launch.input<F32>(StateScan::queries), launch.input<F32>(StateScan::keys)};
    const auto vectors = chunks.vectors.bind<Output<U32>>(launch), overlaps = chunks.overlaps.bind<Output<U32>>(launch);
    const auto lengths = chunks.lengths.bind<Output<F32>>(launch);
    const RowProducts products(width);

    return for_chunks(launch, chunks, chunks.sizes.groups, [&](U32 number, const TokenSpan& tokens, U32 group) {
        struct Vector {
            Length kind;
            int first;  // the first token of those that the workgroup has together
            Share share;
        };
        // Here the members of a row are neighbours, as its elements are.
        const U32 row = invocation() / RowProducts::members, member = invocation() % RowProducts::members;
        const auto index_of = [&](int element) { return RowProducts::column(element, member) / octet; };
        std::vector<Vector> own;
        for (int first = 0; first < chunk; first += RowProducts::rows) {
            const Index token = tokens.first + min(row + first, tokens.count - 1);
            for (const Length kind : {query_length, key_length})
                own.push_back(
                    {kind, first,
                     load_share(sources[kind], (token * chunks.sizes.groups + group) * width, width, member)});
        }
        const Index record = chunks.vectors.at(number, group);
        for (Vector& vector : own) {
            const U32 token = row + vector.first;
            const F32 length = normalize(chunks.op, vector.share);
            when(member == 0,
                 [&] { lengths[chunks.lengths.at(number, group) + (token + vector.kind * chunk)] = length; });
            const Index matrix = record + 2 * vector.kind * chunks.vector_words;
            for (int i = 0; i < std::ssize(vector.share); i += octet) {
                const Octet words = pack_octet(vector.share, i);
                if (vector.kind == key_length) products.set_matrix_octet(width, token, index_of(i), words);
                if (vector.kind < chunks.squares)
                    vectors.store4(octet_position(matrix, chunk, token, index_of(i)), words);
            }
        }
        for (size_t pair = 0; pair < own.size(); pair += 2) {
            const F32 cosine = team_dot(own[pair].share, own[pair + 1].share);
            const U32 at = row + own[pair].first + own_cosine * chunk;
            when(member == 0, [&] { lengths[chunks.lengths.at(number, group) + at] = cosine; });
        }
        for (const Vector& vector : own) {
            if (vector.kind >= chunks.squares) continue;
            for (int i = 0; i < std::ssize(vector.share); i += octet)
                products.set_row_octet(width, row, index_of(i), pack_octet(vector.share, i));
            const Share dots = products.multiply(1, chunk, width);
            const Index matrix = chunks.overlaps.at(number, group) + vector.kind * square_words;
            overlaps.store4(octet_position(matrix, chunk, RowProducts::own_row() + vector.first, RowProducts::member()),
                            pack_octet(dots, 0));
        }
        loop(invocation(), width * chunk / octet, RowProducts::group_size, [&](U32 item) {
            const U32 column = item % width, index = item / width;
            Share across;
            for (int i = 0; i < octet; i++) across.push_back(products.matrix_element(width, index * octet + i, column));
            vectors.store4(octet_position(record + chunks.vector_words, width, column, index), pack_octet(across, 0));
        });
    });
}

// Row i of the inverse of I + A, for a strictly lower A of which `columns` holds the transpose.
std::vector<F32> inverse_row(const Shared<F32>& columns, U32 i) {
    std::vector<F32> row(chunk, 0);
    for (int j = chunk - 1; j >= 0; j--) {
        F32 sum = 0;
        // From the far end, so that only the last term waits for the element before.
        for (int first = chunk - 4; first + 3 > j; first -= 4) {
            const Four<F32> part = columns.load4(j * chunk + first);
            for (int l = first + 3; l >= first && l > j; l--) sum = fma(row[l], part[l - first], sum);
        }
        row[j] = choose(i == j, F32(1), -sum);
    }
    return row;
}

// For each head, with an invocation for each token: its factors, and its rows of the two matrices that mix tokens.
// Past the end of a short chunk, nothing decays and nothing is written.
PortableLaunch prepare_mixes(const Chunks& chunks) {
    Launch launch(chunks.job, "scan_mixes", chunk);
    const ScanGates gates(launch, chunks.job, chunks.op);
    const auto overlaps = chunks.overlaps.bind<Input<U32>>(launch);
    const auto lengths = chunks.lengths.bind<Input<F32>>(launch);
    const auto mixes = chunks.mixes.bind<Output<U32>>(launch);
    const auto factors = chunks.factors.bind<Output<F32>>(launch);
    const Shared<F32> log_decays(chunk), totals(chunk), columns(chunks.op.delta_rule ? chunk * chunk : 1);

    return for_chunks(launch, chunks, chunks.sizes.heads, [&](U32 number, const TokenSpan& tokens, U32 head) {
        const U32 i = invocation(), token = tokens.first + min(i, tokens.count - 1),
                  group = chunks.sizes.group_of(head);
        const F32 step = gates.step(token, head, 0);
        const F32 strength = choose(i < tokens.count, gates.strength(token, head, step), 0);
        log_decays[i] = choose(i < tokens.count, max(step * gates.rate(head, 0), lowest_log_decay), 0);
        barrier();
        F32 total = 0;
        for (int first = 0; first < chunk; first += 4) {
            const Four<F32> part = log_decays.load4(first);
            for (int j = 0; j < 4; j++) total = total + choose(i >= first + j, part[j], 0);
        }
        totals[i] = total;
        barrier();

        const auto length = [&](Length kind) { return lengths[chunks.lengths.at(number, group) + (i + kind * chunk)]; };
        const F32 written = strength * length(key_length), erased = written * length(key_length);
        const std::array<F32, factor_count> own = {written,
                                                   erased * exp(total),
                                                   length(query_length) * chunks.op.scale,
                                                   length(own_cosine),
                                                   exp(total),
                                                   exp(totals[chunk - 1].get() - total)};
        for (int factor = 0; factor < factor_count; factor++)
            factors[chunks.factors.at(number, head) + (i + factor * chunk)] = own[factor];

        const Index dots = chunks.overlaps.at(number, group), record = chunks.mixes.at(number, head);
        for (int index = 0; index < chunk / octet; index++) {
            const auto load = [&](int square) {
                return unpack_octet(overlaps.load4(octet_position(dots + square * square_words, chunk, i, index)));
            };
            std::vector<F32> mix = load(0);
            const std::vector<F32> key_dots = chunks.op.delta_rule ? load(1) : std::vector<F32>();
            for (int j = index * octet; j < (index + 1) * octet; j++) {
                const F32 decay = choose(i > j, exp(total - totals[j].get()), 0);
                mix[j % octet] = mix[j % octet] * decay;
                if (chunks.op.delta_rule) columns[i + j * chunk] = erased * decay * key_dots[j % octet];
            }
            mixes.store4(octet_position(record, chunk, i, index), pack_octet(mix, 0));
        }
        if (!chunks.op.delta_rule) return;
        barrier();
        const std::vector<F32> row = inverse_row(columns, i);
        for (int index = 0; index < chunk / octet; index++)
            mixes.store4(octet_position(record + square_words, chunk, i, index), pack_octet(row, index * octet));
    });
}

// A workgroup takes some rows of a head's state through a sequence's chunks. Every product is of those rows, or of
// their values for the chunk's tokens, with a matrix that the launches before have prepared.
class StatePass {
public:
    StatePass(Launch& launch, const Chunks& chunks)
        : chunks_(chunks),
          width_(chunks.width),
          slots_(launch, chunks.job),
          values_(launch.input<F32>(StateScan::values)),
          factors_(chunks.factors.bind<Input<F32>>(launch)),
          skip_(launch.optional_input<F32>(StateScan::skip)),
          vectors_(chunks.vectors.bind<Input<U32>>(launch)),
          mixes_(chunks.mixes.bind<Input<U32>>(launch)),
          result_(launch.bind<Output<F32>>({Argument::output, StateScan::result})) {}

    static int64_t memory_bytes(int width) { return RowProducts::memory_bytes(width) + 4 * factor_count * chunk; }
    static int64_t slices(const ScanSizes& sizes) { return ceil_div(sizes.value_size, RowProducts::rows); }
    U32 sequence() const { return workgroup_index() / (slices(sizes()) * sizes().heads); }

    void run(const TokenSpan& span) const {
        slots_.read_by(sequence(), [&](Index slot) {
            const Share stored = load_share(slots_.state(), slot + Index(row_) * width_, width_);
            for (int i = 0; i < share_size(); i++) state_[i] = stored[i];
        });
        const F32 skipped = skip_ ? (*skip_)[head_] : 0;
        const U32 first = chunks_.first_number(span, sequence()), count = ceil_div(span.count, chunk);
        fetch_queries(first);
        loop(0, count, 1, [&](U32 index) {
            advance(first + index, first + min(index + 1, count - 1),
                    {span.first + index * chunk, span.count - index * chunk}, skipped);
        });
        when(is_real_row_, [&] {
            slots_.written_by(span.first + span.count - 1, [&](Index slot) {
                for (int i = 0; i < share_size(); i += 4)
                    slots_.state().store4(slot + Index(row_) * width_ + RowProducts::column(i),
                                          {state_[i], state_[i + 1], state_[i + 2], state_[i + 3]});
            });
        });
    }

private:
    const ScanSizes& sizes() const { return chunks_.sizes; }
    int share_size() const { return width_ / RowProducts::members; }
    Share factor(Factor which) const { return load_share(own_factors_, U32(which * chunk), chunk); }

    std::vector<Octet> fetch_vectors(U32 number, int matrix) const {
        const Index record = chunks_.vectors.at(number, sizes().group_of(head_));
        return RowProducts::fetch(vectors_, record + matrix * chunks_.vector_words, chunk, width_);
    }
    std::vector<Octet> fetch_mix(U32 number, int matrix) const {
        return RowProducts::fetch(mixes_, chunks_.mixes.at(number, head_) + matrix * square_words, chunk, chunk);
    }
    void fetch_queries(U32 number) const {
        const std::vector<Octet> fetched = fetch_vectors(number, 0);
        for (size_t i = 0; i < 4 * fetched.size(); i++) queries_[i] = fetched[i / 4][i % 4];
    }

    // `tokens` are those from the chunk's start to the sequence's end.
    void advance(U32 number, U32 next_number, const TokenSpan& tokens, F32 skipped) const {
        const bool delta_rule = chunks_.op.delta_rule;
        const int64_t rows = sizes().heads * sizes().value_size;
        const auto place = [&](int i) {
            return Index(tokens.first + min(RowProducts::column(i), tokens.count - 1)) * rows + row_;
        };
        // What comes from memory is asked for at least one product before its use.
        constexpr int factor_loads = factor_count * chunk / 4;
        const Four<F32> some_factors =
            factors_.load4(chunks_.factors.at(number, head_) + min(invocation(), factor_loads - 1) * 4);
        const std::vector<Octet> keys = delta_rule ? fetch_vectors(number, 2) : std::vector<Octet>();
        const std::vector<Octet> inverse = delta_rule ? fetch_mix(number, 1) : std::vector<Octet>();
        const std::vector<Octet> mix = fetch_mix(number, 0);
        Share values, state;
        for (int i = 0; i < octet; i++) values.push_back(values_[place(i)]);

        std::vector<Octet> queries;
        for (int i = 0; i < share_size(); i++) state.push_back(state_[i]);
        for (int i = 0; i < share_size(); i += 4)
            queries.push_back({queries_[i], queries_[i + 1], queries_[i + 2], queries_[i + 3]});
        const F32 state_unit = set_rows(state);
        const Share recalled = multiply(state_unit, queries, chunk, width_);
        when(invocation() < factor_loads, [&] { own_factors_.store4(invocation() * 4, some_factors); });

        Share added = values;
        if (delta_rule) {
            const Share known = multiply(state_unit, keys, chunk, width_), writes = factor(write),
                        erases = factor(erase);
            for (int i = 0; i < octet; i++) added[i] = writes[i] * values[i] - erases[i] * known[i];
        } else {
            barrier();
            const Share writes = factor(write);
            for (int i = 0; i < octet; i++) added[i] = writes[i] * values[i];
        }
        const std::vector<Octet> transposed_keys = fetch_vectors(number, 1);
        if (delta_rule) added = multiply(set_rows(added), inverse, chunk, chunk);

        const F32 added_unit = set_rows(added);
        const Share mixed = multiply(added_unit, mix, chunk, chunk);
        fetch_queries(next_number);
        const Share reads = factor(read), from_start = factor(decay_from_start), to_end = factor(decay_to_end);
        const Share overlaps = factor(own_overlap);
        const F32 chunk_decay = own_factors_[decay_from_start * chunk + chunk - 1];
        for (int i = 0; i < octet; i++) {
            const F32 earlier = fma(from_start[i], recalled[i], mixed[i]);
            const F32 value = fma(skipped, values[i], reads[i] * fma(overlaps[i], added[i], earlier));
            when(is_real_row_ && RowProducts::column(i) < tokens.count, [&] { result_[place(i)] = value; });
            added[i] = added[i] * to_end[i];
        }

        products_.set_rows(added, added_unit);
        const Share gained = multiply(added_unit, transposed_keys, width_, chunk);
        for (int i = 0; i < share_size(); i++) state_[i] = fma(chunk_decay, state[i], gained[i]);
    }

    F32 set_rows(const Share& share) const {
        const F32 unit = products_.unit_of(share);
        products_.set_rows(share, unit);
        return unit;
    }
    Share multiply(F32 unit, const std::vector<Octet>& matrix, int height, int width) const {
        products_.set_matrix(matrix, height, width);
        return products_.multiply(unit, height, width);
    }

    const Chunks& chunks_;
    int width_;
    Slots slots_;
    Input<F32> values_, factors_;
    std::optional<Input<F32>> skip_;
    Input<U32> vectors_, mixes_;
    Output<F32> result_;

    RowProducts products_{width_};
    Shared<F32> own_factors_{factor_count * chunk};
    U32 head_ = workgroup_index() / slices(sizes()) % sizes().heads;
    U32 head_row_ = workgroup_index() % slices(sizes()) * RowProducts::rows + RowProducts::own_row();
    Bool is_real_row_ = head_row_ < sizes().value_size;
    U32 row_ = head_ * sizes().value_size + min(head_row_, sizes().value_size - 1);
    Array<F32> state_{share_size(), 0};
    Array<U32> queries_{share_size(), 0};  // the next chunk's, as fetched
};

PortableLaunch pass_state(const Chunks& chunks) {
    Launch launch(chunks.job, "scan_chunks", RowProducts::group_size);
    const Sequences sequences(launch, chunks.job);
    const StatePass pass(launch, chunks);
    when(pass.sequence() < sequences.count(), [&] {
        const TokenSpan span = sequences.span(pass.sequence());
        when(span.count > max_decode_tokens, [&] { pass.run(span); });
    });
    const int64_t sequence_bound = chunks.job.input(StateScan::sequences).shape[0].bound(chunks.job.bounds);
    return launch.finish(sequence_bound * chunks.sizes.heads * StatePass::slices(chunks.sizes));
}

}  // namespace

bool scans_in_chunks(const StateScan& op, const Job& job) {
    const ScanSizes sizes(op, job.node.inputs);
    const int width = static_cast<int>(sizes.key_size);
    return job.bounds.sequence_tokens > max_decode_tokens && !op.token_by_token && !job.gpu.deterministic &&
           !sizes.decays_by_column() && width % RowProducts::span == 0 && RowProducts::group_size % width == 0 &&
           job.gpu.matrix_tiles && job.gpu.subgroup_size >= RowProducts::members &&
           StatePass::memory_bytes(width) <= job.gpu.workgroup_memory_bytes;
}

int64_t chunk_scratch_bytes(const StateScan& op, const Job& job) { return Chunks{op, job}.scratch_bytes; }

Launches chunk_launches(const StateScan& op, const Job& job) {
    const Chunks chunks = {op, job};
    return {prepare_vectors(chunks), prepare_mixes(chunks), pass_state(chunks)};
}

}  // namespace skiff::portable
