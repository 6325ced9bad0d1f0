// Takes queries, keys and values from their projections to attention: norm, rope, rotation, and for keys and values
// rounding into the cache. One warp for each head of each token; a lane holds the elements lane + 32 * i.
//
// From the host: the structs Query, Key, Value and Guide with the constants used below (HEADS is 0 for an absent one),
// KeyPages, ValuePages, ROPE_PAIRS, ROPE_AXES, KEY_PARTS, THREADS, token_count() and the constants of
// formats/cache_rounding.h. Guide describes the queries if they guide the keys' rounding. A key's warp then prepares
// its group of them again. That takes long, so with KEY_PARTS above 1 each block of a key has a warp of its own.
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

    // All but the rotation.
    DEVICE void turn(const float* x) {
        float squares = 0;
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int element = lane_id() + 32 * i;
            values[i] = 0;
            if (element >= Steps::SIZE) continue;
            const float own = __ldcg(x + element);
            squares = __fmaf_rn(own, own, squares);
            values[i] = __fmul_rn(own, turns_[i].cosine);
            if (Steps::ROPE) values[i] = __fmaf_rn(__ldcg(x + partners_[i]), turns_[i].sine, values[i]);
        }
        if (Steps::NORM) {
            const float factor = rsqrtf(warp_sum(squares) / Steps::SIZE + Steps::EPSILON);
            UNROLL for (float& value : values) value = __fmul_rn(value, factor);
        }
    }

private:
    int partners_[COUNT];
    Turn turns_[COUNT];  // what an element and its partner contribute, norm weights included
};

constexpr int GROUP = Guide::HEADS / Key::HEADS, GUIDES = GROUP < MAX_GUIDES ? GROUP : MAX_GUIDES;
constexpr int KEY_BLOCKS = Head<Key>::COUNT / KEY_PARTS;  // of one warp

DEVICE float reciprocal_or_zero(float value) { return value != 0 ? __frcp_rn(value) : 0; }

struct NoGuides {
    DEVICE int code_for(int /*block*/, float level) const { return int(fminf(fmaxf(level, 0), 15)); }
};

class Guides {
public:
    DEVICE Guides(Head<Guide>& query, const float* group, int part) {
        float sums[COUNT][Head<Guide>::COUNT] = {};
        _Pragma("unroll 2") for (int first = 0; first < GROUP; first += COUNT) {
            UNROLL for (int g = 0; g < COUNT; g++) if (first + g < GROUP) {
                query.turn(group + (first + g) * Guide::SIZE);
                UNROLL for (int i = 0; i < query.COUNT; i++) sums[g][i] += query.values[i];
            }
        }
        UNROLL for (int g = 0; g < COUNT; g++) part_of_hadamard<Guide::ROTATION>(sums_[g], sums[g], part);
    }

    // This lane's code of four bits, for a value that lies at `level` - 0.5 among them.
    DEVICE int code_for(int block, float level) const {
        u32 largest = 0;
        UNROLL for (const auto& sum : sums_) largest = max(largest, magnitude_bits(sum[block]));
        const float factor =
            __fmul_rn(GUIDE_LIMIT, reciprocal_or_zero(__uint_as_float(__reduce_max_sync(ALL_LANES, largest))));
        int guides[COUNT], weight = PLAIN_WEIGHT * COUNT;
        UNROLL for (int g = 0; g < COUNT; g++) {
            const float raised = __fmul_rn(sums_[g][block], factor) + (GUIDE_LIMIT + 0.5f);
            guides[g] = int(fminf(fmaxf(raised, 0), 2 * GUIDE_LIMIT)) - GUIDE_LIMIT;
            weight += guides[g] * guides[g];
        }
        const int place = int(fminf(fmaxf(level * FINENESS + GUIDED_LIFT, 0), 17 * FINENESS));
        int code = min(place / FINENESS, 15);
        UNROLL for (int move = 0; move < MOVES; move++) {
            const int error = code * FINENESS + FINENESS / 2 - place;
            int slope = PLAIN_WEIGHT * COUNT * error;
            UNROLL for (const int guide : guides) slope += __reduce_add_sync(ALL_LANES, guide * error) * guide;
            const int neighbour = code + (slope > 0 ? -1 : 1);
            const int gain = u32(neighbour) < 16 ? (2 * abs(slope) - FINENESS * weight) >> IGNORED_GAIN_BITS : 0;
            const int rank = gain * 32 + lane_id(), best = __reduce_max_sync(ALL_LANES, rank);
            if (rank == best && gain > 0) code = neighbour;
        }
        return code;
    }

private:
    static constexpr int COUNT = GUIDES > 0 ? GUIDES : 1;
    float sums_[COUNT][KEY_BLOCKS] = {};
};

// Rounds a block exactly as the encoders in formats/ do. Gives this lane's unsigned code.
template <int BITS, class Guidance>
DEVICE u32 encode_block(float value, const Guidance& guidance, int block, float& scale) {
    const u32 largest = __reduce_max_sync(ALL_LANES, magnitude_bits(value));
    if (BITS == 4) {
        const int first = __ffs(__ballot_sync(ALL_LANES, magnitude_bits(value) == largest)) - 1;
        scale = __shfl_sync(ALL_LANES, value, first) * -0.125f;
    } else {
        scale = __uint_as_float(largest) / 127;
    }
    const float scaled = __fmul_rn(value, reciprocal_or_zero(scale));
    return BITS == 4 ? guidance.code_for(block, scaled + 8.5f) : u32(fminf(fmaxf(roundf(scaled), -127), 127) + 128);
}

template <class Pages, int COUNT, class Guidance = NoGuides>
DEVICE void append(char* cache, int slot, int head, const float (&values)[COUNT], int part = 0,
                   const Guidance& guidance = {}) {
    const int lane = lane_id(), token = slot % GROUP_TOKENS;
    char* group = cache + Pages::group_offset(slot / PAGE_TOKENS, head, slot);
    UNROLL for (int i = 0; i < min(COUNT, ceil_div(Pages::PADDED_SIZE, 32)); i++) {
        const int block = part * COUNT + i, element = lane + 32 * block, octet = element / 8,
                  field = octet % Pages::PIECE_OCTETS;
        u32 unit;
        if constexpr (Pages::QUANTIZED) {
            float scale;
            unit = encode_block<Pages::CODE_BITS>(values[i], guidance, i, scale) << field * Pages::CODE_BITS;
            UNROLL for (int other = 1; other < Pages::PIECE_OCTETS; other *= 2) unit |=
                __shfl_xor_sync(ALL_LANES, unit, 8 * other);
            if (lane == 0) *reinterpret_cast<u16*>(group + Pages::scale_offset(token, block)) = pack(scale, 0);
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
    constexpr int HEADS = Query::HEADS + Key::HEADS * KEY_PARTS + Value::HEADS;
    const u64 index = u64(blockIdx.x) * (THREADS / 32) + warp_id(), token = index / HEADS;
    int head = index % HEADS;
    let_next_kernel_start();
    if (token >= token_count(counts)) return wait_for_inputs();
    const int slot = slots[token];
    const auto transformed = [&](auto steps, const float* x, const float* norm_weight) {
        using Steps = decltype(steps);
        Head<Steps> result(norm_weight, positions + token * ROPE_AXES, frequencies);
        wait_for_inputs();
        result.turn(x + (token * Steps::HEADS + head) * Steps::SIZE);
        hadamard<Steps::ROTATION>(result.values);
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
    if (head < Key::HEADS * KEY_PARTS) {
        if constexpr (GUIDES > 0) {
            const int part = head % KEY_PARTS;
            head /= KEY_PARTS;
            Head<Guide> query(query_norm, positions + token * ROPE_AXES, frequencies);
            Head<Key> key(key_norm, positions + token * ROPE_AXES, frequencies);
            wait_for_inputs();
            key.turn(keys + (token * Key::HEADS + head) * Key::SIZE);
            const Guides guides(query, queries + (token * Guide::HEADS + head * GROUP) * Guide::SIZE, part);
            float blocks[KEY_BLOCKS];
            part_of_hadamard<Key::ROTATION>(blocks, key.values, part);
            return append<KeyPages>(key_cache, slot, head, blocks, part, guides);
        } else {
            return append<KeyPages>(key_cache, slot, head, transformed(Key{}, keys, key_norm).values);
        }
    }
    head -= Key::HEADS * KEY_PARTS;
    if constexpr (Value::HEADS > 0)
        append<ValuePages>(value_cache, slot, head, transformed(Value{}, values, nullptr).values);
}
