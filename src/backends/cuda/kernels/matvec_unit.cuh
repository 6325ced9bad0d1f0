// One warp's product of a unit of weights with a few tokens.
//
// From the host: COLUMNS, TOKENS and NORM_WEIGHT.
#pragma once

#include "weight_tiles.cuh"

// In shared memory: the B operands of a unit's columns, two steps at a time.
using UnitOperands = uint4[SLAB_STEPS][TOKENS][4];

// The activations of one unit's columns, four in each lane for each slab and token.
template <int SLABS>
struct ColumnLoad {
    float4 x[TOKENS][SLABS], norm_weight[SLABS];

    DEVICE void load(const float* inputs, const float* norm_weights, int unit, int tokens) {
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            const int column = (unit * SLABS + slab) * SLAB_COLUMNS + 4 * lane_id();
            const auto four = [&](const float* row, bool wanted) {
                return wanted && column < COLUMNS ? __ldcg(reinterpret_cast<const float4*>(row + column)) : float4{};
            };
            if (NORM_WEIGHT) norm_weight[slab] = four(norm_weights, true);
            UNROLL for (int token = 0; token < TOKENS; token++) x[token][slab] =
                four(inputs + token * COLUMNS, token == 0 || token < tokens);
        }
    }

    DEVICE float sum_of_squares(int token) const {
        float sum = 0;
        UNROLL for (const float4& v : x[token]) sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        return sum;
    }

    // Stores a token's values as f16, scaled to fill its range, and gives the factor that undoes the scaling.
    DEVICE float convert(int token, UnitOperands& operands) {
        u32 largest = 0;
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            float4 &v = x[token][slab], &w = norm_weight[slab];
            if (NORM_WEIGHT) v = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
            largest = max(largest, magnitude_bits(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)))));
        }
        const RangeScale range(__reduce_max_sync(ALL_LANES, largest));
        const int t = lane_id() / SLAB_STEPS, step = lane_id() % SLAB_STEPS;
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            const float4& v = x[token][slab];
            reinterpret_cast<uint2*>(&operands[(slab * SLAB_STEPS + step) / 2][token][t])[step % 2] = {
                pack(v.x * range.scale, v.y * range.scale), pack(v.z * range.scale, v.w * range.scale)};
        }
        return range.inverse;
    }
};

// A lane's part of them, in registers.
struct LaneOperands {
    uint4 steps[SLAB_STEPS];

    DEVICE void load(const UnitOperands& operands) {
        UNROLL for (int i = 0; i < SLAB_STEPS; i++) steps[i] = operands[i][lane_id() / 4 % TOKENS][lane_id() % 4];
    }
};

template <class Tiles>
DEVICE void multiply_unit(float (&sums)[4], const char* unit, const LaneOperands& operands) {
    const int lane = lane_id();
    float chains[2][4] = {};  // two, so that an mma need not wait for the one before
    UNROLL for (int part = 0; part < Tiles::SLABS; part++) {
        typename Tiles::Slab slab;
        slab.load(unit, part, lane);
        UNROLL for (int step = 0; step < SLAB_STEPS; step += 2) {
            const uint4 b = operands.steps[(part * SLAB_STEPS + step) / 2];
            Pair a[4];
            slab.fragment(step, a);
            mma(chains[0], a, b.x, b.y);
            slab.fragment(step + 1, a);
            mma(chains[1], a, b.z, b.w);
        }
    }
    UNROLL for (int i = 0; i < 4; i++) sums[i] = chains[0][i] + chains[1][i];
}
