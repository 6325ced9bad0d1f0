// The product of a few tokens with tiled weights, with the very arithmetic of gemm.cu, in one launch.
//
// Each block stages the tokens for itself. A chain is the sum of one tile over one of PARTS parts, and one warp takes
// all its units in order. The parts are gemm.cu's splits of the columns, or with MIXED a token's slots. With EXPERTS,
// blockIdx.y is the slot of a token, or with MIXED the token.
//
// From the host, beyond what the includes ask for: EXPERTS, SLOTS, ROWS_PER_TOKEN, MIXED, TOKENS, PARTS, TILES, WARPS,
// STAGES, STAGE_BYTES and token_count().
#include "async_copy.cuh"
#include "product_epilogue.cuh"
#include "token_runs.cuh"
#include "token_staging.cuh"

constexpr int THREADS = 32 * WARPS, CHAINS = TILES * MATRICES * PARTS, RINGS = CHAINS < WARPS ? CHAINS : WARPS;
constexpr int STAGED_ROWS = MIXED ? SLOTS : TOKENS;

struct Shared {
    char rings[RINGS][STAGES][STAGE_BYTES];
    uint4 operands[TOKEN_STEPS / 2][STAGED_ROWS][4];  // two steps at a time
    float sums[CHAINS][TOKENS][TILE_ROWS];
    Barrier filled[RINGS][STAGES];
    TokenSummary summaries[STAGED_ROWS];
    float factors[STAGED_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

struct Inputs {
    const float *x, *norm_weight, *mix, *residual;
    const int* ids;
    int tokens, first_pair;

    DEVICE int expert(int part) const { return EXPERTS ? expert_of<SLOTS, EXPERTS>(ids, first_pair + part) : 0; }
    DEVICE const float* row(int staged) const {
        return x + u64(EXPERTS ? (first_pair + staged) / (SLOTS / ROWS_PER_TOKEN) : min(staged, tokens - 1)) * COLUMNS;
    }
};

DEVICE void stage_rows(const Inputs& inputs, int warp) {
    constexpr int PIECES = STAGED_ROWS * TOKEN_PIECES, EACH = ceil_div(PIECES, WARPS);
    Shared& shared = shared_memory<Shared>();
    TokenPiece pieces[EACH];
    const auto for_own_pieces = [&](auto use) {
        UNROLL for (int i = 0; i < EACH; i++) if (const int own = i * WARPS + warp; own < PIECES)
            use(pieces[i], own / TOKEN_PIECES, own % TOKEN_PIECES);
    };
    for_own_pieces([&](TokenPiece& own, int row, int piece) { own.load(inputs.row(row), inputs.norm_weight, piece); });
    for_own_pieces([&](const TokenPiece& own, int row, int piece) { own.summarize(shared.summaries[row], piece); });
    __syncthreads();
    for_own_pieces([&](const TokenPiece& own, int row, int piece) {
        const float scale = shared.summaries[row].range().scale;
        const int step = 32 * piece + lane_id();
        UNROLL for (int t = 0; t < 4; t++) if (step < TOKEN_STEPS) reinterpret_cast<uint2*>(
            &shared.operands[step / 2][row][t])[step % 2] = own.operand(t, scale);
    });
    __syncthreads();
    for (int row = WARPS - 1 - warp; row < STAGED_ROWS; row += WARPS) {
        const float factor = shared.summaries[row].factor();
        if (lane_id() == 0) shared.factors[row] = factor;
    }
}

// Chain (tile * MATRICES + matrix) * PARTS + part.
template <class Matrix>
struct Chain {
    int tile, matrix, part, first_unit, end_unit;

    DEVICE explicit Chain(int number)
        : tile(number / PARTS / MATRICES), matrix(number / PARTS % MATRICES), part(number % PARTS) {
        first_unit = MIXED ? 0 : part * Matrix::UNITS / PARTS;
        end_unit = MIXED ? Matrix::UNITS : (part + 1) * Matrix::UNITS / PARTS;
    }
};

template <class Tiles>
DEVICE void add_unit(float (&sums)[4], const char* weights, int unit, int staged_row) {
    const int lane = lane_id();
    UNROLL for (int part = 0; part < Tiles::SLABS; part++) {
        typename Tiles::Slab slab;
        slab.load(weights, part, lane);
        UNROLL for (int step = 0; step < SLAB_STEPS; step += 2) {
            const int at = ((unit * Tiles::SLABS + part) * SLAB_STEPS + step) / 2;
            const uint4 b = shared_memory<Shared>().operands[at][staged_row][lane % 4];
            Pair a[4];
            slab.fragment(step, a);
            mma(sums, a, b.x, b.y);
            slab.fragment(step + 1, a);
            mma(sums, a, b.z, b.w);
        }
    }
}

// One output, with what it needs from global memory loaded ahead of the sums.
template <class Matrix>
class Output {
public:
    DEVICE Output(const Product& product, const Inputs& inputs, int block, int index)
        : token_(index / (TILES * TILE_ROWS)), within_(index % (TILES * TILE_ROWS)) {
        const int row = block * TILES * TILE_ROWS + within_;
        exists_ = row < Matrix::ROWS && token_ < (EXPERTS ? 1 : inputs.tokens);
        at_ = u64(EXPERTS ? blockIdx.y : token_) * Matrix::ROWS + row;
        carried_ = RESIDUAL && exists_ ? __ldcg(inputs.residual + at_) : 0;
        UNROLL for (int slot = 0; slot < OWN_SLOTS; slot++) {
            finishers_[slot].load(product, row, inputs.expert(slot));
            if (MIXED) shares_[slot] = __ldcg(inputs.mix + inputs.first_pair + slot);
        }
    }

    DEVICE void write(float* y) const {
        if (!exists_) return;
        const Shared& shared = shared_memory<Shared>();
        const auto sum_of = [&](int matrix, int part) {
            return shared.sums[(within_ / TILE_ROWS * MATRICES + matrix) * PARTS + part][token_][within_ % TILE_ROWS];
        };
        float value = carried_, sums[2] = {};
        UNROLL for (int part = 0; part < PARTS; part++) {
            if constexpr (MIXED)
                value = __fmaf_rn(shares_[part],
                                  finishers_[part](sum_of(0, part), sum_of(MATRICES - 1, part), shared.factors[part]),
                                  value);
            else
                sums[0] += sum_of(0, part), sums[1] += sum_of(MATRICES - 1, part);
        }
        y[at_] = MIXED ? value : __fadd_rn(finishers_[0](sums[0], sums[1], shared.factors[token_]), value);
    }

private:
    static constexpr int OWN_SLOTS = MIXED ? SLOTS : 1;
    int token_, within_;
    bool exists_;
    u64 at_;
    float carried_, shares_[OWN_SLOTS];
    RowFinisher<Matrix> finishers_[OWN_SLOTS];
};

template <class Matrix>
DEVICE void multiply_chains(const Product& product, int block, const Inputs& inputs) {
    using Tiles = typename Matrix::Format;
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;

    int fetch_chain = warp - WARPS, units_left = 0;
    const char* next_unit;
    const auto fetch_next = [&](int stage) {
        if (units_left == 0) {
            if (fetch_chain + WARPS >= CHAINS) return;
            const Chain<Matrix> chain(fetch_chain += WARPS);
            next_unit = Matrix::unit(chain.matrix ? product.weights[MATRICES - 1] : product.weights[0],
                                     block * TILES + chain.tile, chain.first_unit, inputs.expert(chain.part));
            units_left = chain.end_unit - chain.first_unit;
        }
        shared.filled[warp][stage].warp_copy<true>({{shared.rings[warp][stage], next_unit, Tiles::BYTES}});
        next_unit += Tiles::BYTES, units_left--;
    };
    if (warp < RINGS) Barrier::init_for_copies(shared.filled[warp]);
    let_next_kernel_start();
    if (EXPERTS) wait_for_inputs();
    for (int stage = 0; stage < STAGES; stage++) fetch_next(stage);
    if (NORM_WEIGHT && 32 * (block * THREADS + threadIdx.x) < COLUMNS)
        prefetch_line(inputs.norm_weight + 32 * (block * THREADS + threadIdx.x));
    Tiles::prepare();
    wait_for_inputs();
    stage_rows(inputs, warp);
    const Output<Matrix> first_output(product, inputs, block, threadIdx.x);

    RingCursor<STAGES> ring;
    for (int number = warp; number < CHAINS; number += WARPS) {
        const Chain<Matrix> chain(number);
        float sums[4] = {};
        for (int unit = chain.first_unit; unit < chain.end_unit; unit++, ring.advance()) {
            shared.filled[warp][ring.stage].wait(ring.phase);
            add_unit<Tiles>(sums, shared.rings[warp][ring.stage], unit, MIXED ? chain.part : g % TOKENS);
            __syncwarp();
            fetch_next(ring.stage);
        }
        UNROLL for (int e = 0; e < 2; e++) if (2 * t + e < TOKENS) reinterpret_cast<float2*>(
            shared.sums[number][2 * t + e])[g] = {sums[e], sums[e + 2]};
    }
    __syncthreads();
    first_output.write(product.y);
    for (int index = THREADS + threadIdx.x; index < TOKENS * TILES * TILE_ROWS; index += THREADS)
        Output<Matrix>(product, inputs, block, index).write(product.y);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matvec_in_order(const int* counts, const float* x, const float* norm_weight, const int* ids, const float* mix,
                    const float* residual, PRODUCT_PARAMETERS) {
    const Inputs inputs = {
        x, norm_weight, mix, residual, ids, token_count(counts), int(blockIdx.y) * (MIXED ? SLOTS : 1)};
    if (inputs.first_pair >= inputs.tokens * SLOTS) return wait_for_inputs();
    with_product<TILES>(blockIdx.x, PRODUCT_ARGUMENTS, [&](auto matrix, const Product& product, int block) {
        multiply_chains<decltype(matrix)>(product, block, inputs);
    });
}
