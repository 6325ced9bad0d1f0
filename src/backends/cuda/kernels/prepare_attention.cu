// Takes queries, keys and values from their projections to attention: norm, rope, rotation, and for keys and values
// rounding into the cache. One warp for each head of each token; a lane holds the elements lane + 32 * i.
//
// From the host: the structs Query, Key and Value with the constants used below (HEADS is 0 for an absent one),
// KeyPages, ValuePages, ROPE_PAIRS, ROPE_AXES, THREADS and token_count().
#include "cache_pages.cuh"
#include "hadamard.cuh"

struct Turn {
    float cosine, sine;
};

// The hardware's sine is accurate only near zero, and angles reach a million.
DEVICE Turn turn_by(float angle) {
    const float turns = rintf(angle * 0.15915494309f);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820f, angle));
    return {__cosf(rest), __sinf(rest)};
}

template <class Steps>
class Head {
public:
    static constexpr int COUNT = round_up(Steps::SIZE, Steps::ROTATION ? Steps::ROTATION : 32) / 32;
    float values[COUNT];

    // Needs none of the previous kernel's results.
    DEVICE Head(const float* norm_weight, const int* positions, const float* frequencies) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int element = lane_id() + 32 * i, turned = element - Steps::ROPE_OFFSET;
            partners_[i] = element, turns_[i] = {1, 0};
            if (Steps::ROPE && turned >= 0 && turned < 2 * ROPE_PAIRS) {
                const int pair = Steps::SPLIT_HALVES ? turned % ROPE_PAIRS : turned / 2;
                const bool second = Steps::SPLIT_HALVES ? turned >= ROPE_PAIRS : turned % 2;
                float angle = 0;
                UNROLL for (int axis = 0; axis < ROPE_AXES; axis++) angle =
                    __fadd_rn(angle, __fmul_rn(positions[axis], frequencies[pair * ROPE_AXES + axis]));
                const Turn turn = turn_by(angle);
                partners_[i] += (second ? -1 : 1) * (Steps::SPLIT_HALVES ? ROPE_PAIRS : 1);
                turns_[i] = {turn.cosine * Steps::MAGNITUDE, (second ? turn.sine : -turn.sine) * Steps::MAGNITUDE};
            }
            if (Steps::NORM && element < Steps::SIZE)
                turns_[i].cosine *= norm_weight[element], turns_[i].sine *= norm_weight[partners_[i]];
        }
    }

    DEVICE void transform(const float* x) {
        float squares = 0;
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int element = lane_id() + 32 * i;
            values[i] = 0;
            if (element >= Steps::SIZE) continue;
            const float own = __ldcg(x + element);
            squares += own * own;
            values[i] = own * turns_[i].cosine + (Steps::ROPE ? __ldcg(x + partners_[i]) * turns_[i].sine : 0);
        }
        if (Steps::NORM) {
            const float factor = rsqrtf(warp_sum(squares) / Steps::SIZE + Steps::EPSILON);
            UNROLL for (float& value : values) value *= factor;
        }
        hadamard<Steps::ROTATION>(values);
    }

private:
    int partners_[COUNT];
    Turn turns_[COUNT];  // what an element and its partner contribute, norm weights included
};

// Rounds a block exactly as the encoders in formats/ do. Gives this lane's unsigned code.
template <int BITS>
DEVICE u32 encode_block(float value, float& scale) {
    const u32 largest = __reduce_max_sync(ALL_LANES, magnitude_bits(value));
    if (BITS == 4) {
        const int first = __ffs(__ballot_sync(ALL_LANES, magnitude_bits(value) == largest)) - 1;
        scale = __shfl_sync(ALL_LANES, value, first) * -0.125f;
    } else {
        scale = __uint_as_float(largest) / 127;
    }
    const float scaled = __fmul_rn(value, scale != 0 ? __frcp_rn(scale) : 0);
    return BITS == 4 ? u32(fminf(fmaxf(scaled + 8.5f, 0), 15)) : u32(fminf(fmaxf(roundf(scaled), -127), 127) + 128);
}

template <class Pages, int COUNT>
DEVICE void append(char* cache, int slot, int head, const float (&values)[COUNT]) {
    const int lane = lane_id(), token = slot % GROUP_TOKENS;
    char* group = cache + Pages::group_offset(slot / PAGE_TOKENS, head, slot);
    UNROLL for (int i = 0; i < ceil_div(Pages::PADDED_SIZE, 32); i++) {
        const int element = lane + 32 * i, octet = element / 8, field = octet % Pages::PIECE_OCTETS;
        u32 unit;
        if constexpr (Pages::QUANTIZED) {
            float scale;
            unit = encode_block<Pages::CODE_BITS>(values[i], scale) << field * Pages::CODE_BITS;
            UNROLL for (int other = 1; other < Pages::PIECE_OCTETS; other *= 2) unit |=
                __shfl_xor_sync(ALL_LANES, unit, 8 * other);
            if (lane == 0) *reinterpret_cast<u16*>(group + Pages::scale_offset(token, i)) = pack(scale, 0);
        } else {
            unit = pack<Pages::BF16>(element < Pages::HEAD_SIZE ? values[i] : 0, 0);
        }
        if (field == 0 && element < Pages::PADDED_SIZE)
            reinterpret_cast<u16*>(group + Pages::piece_offset(token, octet / Pages::PIECE_OCTETS))[lane % 8] = unit;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    prepare_attention(const int* counts, const float* queries, const float* keys, const float* values, char* key_cache,
                      char* value_cache, const int* slots, const float* query_norm, const float* key_norm,
                      const int* positions, const float* frequencies, float* prepared_queries) {
    constexpr int HEADS = Query::HEADS + Key::HEADS + Value::HEADS;
    const u64 index = u64(blockIdx.x) * (THREADS / 32) + warp_id(), token = index / HEADS;
    int head = index % HEADS;
    let_next_kernel_start();
    if (token >= token_count(counts)) return wait_for_inputs();
    const int slot = slots[token];
    const auto transformed = [&](auto steps, const float* x, const float* norm_weight) {
        using Steps = decltype(steps);
        Head<Steps> result(norm_weight, positions + token * ROPE_AXES, frequencies);
        wait_for_inputs();
        result.transform(x + (token * Steps::HEADS + head) * Steps::SIZE);
        return result;
    };

    if constexpr (Query::HEADS > 0) {
        if (head < Query::HEADS) {
            const auto query = transformed(Query{}, queries, query_norm);
            float* row = prepared_queries + (token * Query::HEADS + head) * Query::OUTPUT_SIZE;
            UNROLL for (int i = 0; i < query.COUNT; i++) if (lane_id() + 32 * i < Query::OUTPUT_SIZE)
                row[lane_id() + 32 * i] = query.values[i];
            return;
        }
    }
    head -= Query::HEADS;
    if (head < Key::HEADS) return append<KeyPages>(key_cache, slot, head, transformed(Key{}, keys, key_norm).values);
    head -= Key::HEADS;
    if constexpr (Value::HEADS > 0)
        append<ValuePages>(value_cache, slot, head, transformed(Value{}, values, nullptr).values);
}
