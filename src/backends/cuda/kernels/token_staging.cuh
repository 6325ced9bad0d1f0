// Turns a token's activations into f16 operands: normalized, and scaled to fill the f16 range. The result does not
// depend on which warps take its pieces.
//
// From the host: COLUMNS, PADDED_COLUMNS, NORM, NORM_WEIGHT and EPSILON.
#pragma once

#include "weight_tiles.cuh"

// A piece is 32 steps of weight tiles, one for each lane.
constexpr int TOKEN_STEPS = PADDED_COLUMNS / 16, TOKEN_PIECES = ceil_div(TOKEN_STEPS, 32);

// In shared memory. A barrier lies between its pieces' loads and its use.
struct TokenSummary {
    float squares[TOKEN_PIECES];
    u32 largest[TOKEN_PIECES];

    // Whole warps call these.
    DEVICE RangeScale range() const {
        u32 own = 0;
        for (int piece = lane_id(); piece < TOKEN_PIECES; piece += 32) own = max(own, largest[piece]);
        return RangeScale(__reduce_max_sync(ALL_LANES, own));
    }
    // What to multiply the token's sums by.
    DEVICE float factor() const {
        if (!NORM) return range().inverse;
        float own = 0;
        for (int piece = lane_id(); piece < TOKEN_PIECES; piece += 32) own += squares[piece];
        return range().inverse * rsqrtf(__fmaf_rn(warp_sum(own), 1.0f / COLUMNS, EPSILON));
    }
};

class TokenPiece {
public:
    DEVICE void load(const float* x, const float* norm_weight, int piece) {
        const int step = 32 * piece + lane_id();
        squares_ = 0;
        UNROLL for (int t = 0; t < 4; t++) {
            const int column = step / SLAB_STEPS * SLAB_COLUMNS + 32 * t + step % SLAB_STEPS * 4;
            const auto four = [&](const float* row) {
                return column < COLUMNS ? __ldcg(reinterpret_cast<const float4*>(row + column)) : float4{};
            };
            float4& v = values_[t] = four(x);
            squares_ = __fmaf_rn(v.w, v.w, __fmaf_rn(v.z, v.z, __fmaf_rn(v.y, v.y, __fmaf_rn(v.x, v.x, squares_))));
            if (NORM_WEIGHT) {
                const float4 w = four(norm_weight);
                v = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
            }
        }
    }

    DEVICE void summarize(TokenSummary& summary, int piece) const {
        float own = 0;
        UNROLL for (const float4& v : values_) own =
            fmaxf(own, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
        const u32 largest = __reduce_max_sync(ALL_LANES, magnitude_bits(own));
        const float squares = NORM ? warp_sum(squares_) : 0;
        if (lane_id() == 0) summary.squares[piece] = squares, summary.largest[piece] = largest;
    }

    // The B operand of this lane's step, for lanes with that t.
    DEVICE uint2 operand(int t, float scale) const {
        const float4& v = values_[t];
        return {pack(v.x * scale, v.y * scale), pack(v.z * scale, v.w * scale)};
    }

private:
    float4 values_[4];
    float squares_;
};
