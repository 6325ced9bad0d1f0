// The encoders here take the steps of formats/cache_rounding.h, so that caches agree bit for bit on every device.
#include "formats/cache_rounding.h"
#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

constexpr int block_size = CacheBlock::size;

U32 to_f16(F32 value) { return choose(is_nan(value), (bits_of(value) >> 16 & 0x8000) | 0x7e00, pack_f16(value, 0)); }

U32 to_bf16(F32 value) {
    const U32 bits = bits_of(value);
    return choose(is_nan(value), bits >> 16 | 0x40, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

F32 reciprocal_or_zero(F32 scale) { return choose(scale != 0, 1 / scale, 0); }
I32 clamp_to_int(F32 value, int low, int high) { return I32(min(max(value, low), high)); }
I32 magnitude(I32 value) { return max(value, 0 - value); }

// Of a team's values, the first of those with the largest magnitude.
F32 extreme_of_team(F32 value) {
    const F32 largest = team_reduce(Reduction::max, block_size, abs(value));
    const U32 rank = (block_size - invocation() % block_size) * 2 + (bits_of(value) >> 31);
    const U32 first = U32(team_reduce(Reduction::max, block_size, F32(choose(abs(value) == largest, rank, 0))));
    return float_from_bits(bits_of(largest) | first << 31);
}

// The levels that one block's values are rounded to. A team has the block, with one element in each invocation.
class Levels {
public:
    Levels(Format format, F32 value) : rounding_{*block_traits(format)} {
        if (rounding_.traits.has_minimum) {
            std::vector<F32> ends = {-value, value};
            team_reduce(Reduction::max, block_size, ends);
            lowest_ = -ends[0];
            scale_ = (ends[1] - lowest_) / rounding_.top_code();
        } else if (has_bytes()) {
            scale_ = team_reduce(Reduction::max, block_size, abs(value)) / 127;
        } else {
            scale_ = extreme_of_team(value) / rounding_.lowest_level();
        }
        inverse_ = reciprocal_or_zero(scale_);
    }

    I32 nearest_code(F32 value) const {
        return has_bytes() ? clamp_to_int(round(value * inverse_), -127, 127) + 128 : code_at(place_of(value, 0));
    }

    I32 code_at(I32 place) const {
        if (!rounding_.traits.has_table()) return min(place / rounding_.fineness(), rounding_.top_code());
        I32 code = 0;
        for (int next = 1; next <= rounding_.top_code(); next++)
            code = choose(place >= rounding_.first_place_of(next), next, code);
        return code;
    }

    I32 guided_code(F32 value, const std::vector<I32>& guides) const {
        const int plain_weight = CacheRounding::plain_weight * static_cast<int>(guides.size());
        const I32 element = I32(invocation() % block_size), place = place_of(value, CacheRounding::guided_lift);
        I32 weight = plain_weight;
        for (const I32 guide : guides) weight = weight + guide * guide;
        Var<I32> code(code_at(place));
        loop(0, CacheRounding::moves, 1, [&](U32 /*move*/) {
            const I32 own = code, error = place_of(own) - place;
            std::vector<F32> products;
            products.reserve(guides.size());
            for (const I32 guide : guides) products.emplace_back(guide * error);
            team_reduce(Reduction::sum, block_size, products);
            I32 slope = error * plain_weight;
            for (size_t i = 0; i < guides.size(); i++) slope = slope + I32(products[i]) * guides[i];

            const I32 neighbour = min(max(choose(slope > 0, own - 1, own + 1), 0), rounding_.top_code());
            const I32 gain = 2 * magnitude(slope) - magnitude(place_of(neighbour) - place_of(own)) * weight;
            const I32 counted = choose(neighbour == own, 0, max(gain, 0)) >> CacheRounding::ignored_gain_bits;
            const F32 rank = F32(counted * block_size + element);
            code = choose(rank == team_reduce(Reduction::max, block_size, rank) && counted > 0, neighbour, own);
        });
        return code;
    }

    // The 16 bits at that place of the block, as CacheBlock::write() leaves it.
    U32 half_at(U32 place, const std::function<U32(U32)>& code) const {
        const BlockTraits& traits = rounding_.traits;
        const int header = CacheBlock::header_bytes(traits) / 2, codes_at = header + (traits.code_bits == 5 ? 2 : 0);
        const U32 first = (max(place, codes_at) - codes_at) * 2;
        const auto byte = [&](U32 i) {
            return has_bytes() ? code(i) ^ 128 : (code(i) & 15) | (code(i + 16) & 15) << 4;
        };
        U32 half = byte(first) | byte(first + 1) << 8;
        if (traits.code_bits == 5) {
            U32 fifth_bits = 0;
            for (int i = 0; i < 16; i++) fifth_bits = fifth_bits | code((place + header) % 2 * 16 + i) >> 4 << i;
            half = choose(place < codes_at, fifth_bits, half);
        }
        return choose(place < header, to_f16(choose(place == 0, scale_, lowest_)), half);
    }

private:
    bool has_bytes() const { return rounding_.traits.code_bits == 8; }
    I32 place_of(F32 value, float lift) const {
        const F32 steps = (rounding_.traits.has_minimum ? value - lowest_ : value) * inverse_;
        return clamp_to_int((steps + rounding_.center()) * rounding_.fineness() + lift, 0, rounding_.last_place());
    }
    I32 place_of(I32 code) const {
        if (!rounding_.traits.has_table()) return code * rounding_.fineness() + rounding_.place_of(0);
        I32 place = rounding_.place_of(0);
        for (int next = 1; next <= rounding_.top_code(); next++)
            place = choose(code == next, rounding_.place_of(next), place);
        return place;
    }

    CacheRounding rounding_;
    F32 lowest_ = 0, scale_ = 0, inverse_ = 0;
};

// An invocation's element of each guide. A team has the block.
std::vector<I32> guides_from(int64_t queries, const std::function<F32(int64_t query)>& element) {
    std::vector<F32> sums;
    for (int64_t query = 0; query < queries; query++) {
        const auto guide = query % CacheRounding::max_guides;
        if (guide == query)
            sums.push_back(element(query));
        else
            sums[guide] = sums[guide] + element(query);
    }
    F32 largest = 0;
    for (const F32 sum : sums) largest = max(largest, abs(sum));
    constexpr int limit = CacheRounding::guide_limit;
    const F32 factor = limit * reciprocal_or_zero(team_reduce(Reduction::max, block_size, largest));
    std::vector<I32> guides;
    guides.reserve(sums.size());
    for (const F32 sum : sums) guides.push_back(clamp_to_int(sum * factor + (limit + 0.5f), 0, 2 * limit) - limit);
    return guides;
}

}  // namespace

CacheWriter::CacheWriter(Launch& launch, const Job& job, int cache_slot, int slots_slot)
    : type_(job.input(cache_slot)),
      slots_(launch.input<I32>(slots_slot)),
      cache_(launch.bind<Output<U32>>({Argument::input, cache_slot})) {}

// Neighbours may share a word, even across tokens, so all stores are of halves.
void CacheWriter::store(U32 slot, U32 head, U32 place, U32 half) const {
    const Index row = (Index(slot / page_tokens) * type_.size(1) + head) * page_tokens + slot % page_tokens;
    when(slot != UINT32_MAX,
         [&] { cache_.store_half(row * (stored_bytes(type_.format, type_.width()) / 2) + place, half); });
}

void CacheWriter::write_head(U32 slot, U32 head, const std::function<F32(U32)>& element, int64_t queries,
                             const std::function<F32(int64_t, U32)>& query_element) const {
    const Format format = type_.format;
    const int64_t width = type_.width(), block_halves = info(format).block_bytes / 2;
    if (!is_quantized(format)) {
        return loop(invocation(), width * block_halves, workgroup_size(), [&](U32 place) {
            const F32 value = element(place / block_halves);
            store(slot, head, place,
                  format == Format::f32   ? bits_of(value) >> place % 2 * 16 & 0xffff
                  : format == Format::f16 ? to_f16(value)
                                          : to_bf16(value));
        });
    }
    // A team for each block. Those past the head's end repeat its last one, and write nothing.
    const U32 member = invocation() % block_size;
    const Shared<U32> codes(static_cast<int>(round_up(width, workgroup_size())));
    loop(0, width, workgroup_size(), [&](U32 first) {
        const U32 own = first + invocation(), block = min(own, width - 1) / block_size;
        const U32 column = block * block_size + member;
        const F32 value = element(column);
        const Levels levels(format, value);
        const auto guide_element = [&](int64_t query) { return query_element(query, column); };
        codes[own] = U32(queries > 0 ? levels.guided_code(value, guides_from(queries, guide_element))
                                     : levels.nearest_code(value));
        barrier();
        const U32 half =
            levels.half_at(min(member, block_halves - 1), [&](U32 i) { return codes[own - member + i].get(); });
        when(member < block_halves && own < width, [&] { store(slot, head, block * block_halves + member, half); });
    });
}

// A workgroup for each head of each token.
Launches build(const op::CacheWrite& op, const Job& job) {
    const TensorType& type = job.input(op.x);
    const int64_t heads = type.size(1), width = type.width();
    Launch launch(job, "cache_write", width > 64 ? 128 : 64);
    const Input<F32> x = launch.input<F32>(op.x);
    const auto queries = launch.optional_input<F32>(op.queries);
    const int64_t group = queries ? job.input(op.queries).size(1) / heads : 0;
    const CacheWriter cache(launch, job, op.cache, op.slots);
    const U32 row = workgroup_index();
    when(row / heads < launch.real_size(type.shape[0]), [&] {
        cache.write_head(
            cache.slot_of(row / heads), row % heads, [&](U32 column) { return x[Index(row) * width + column]; }, group,
            [&](int64_t query, U32 column) { return (*queries)[(Index(row) * group + query) * width + column]; });
    });
    return {launch.finish(type.shape[0].bound(job.bounds) * heads)};
}

}  // namespace skiff::portable
