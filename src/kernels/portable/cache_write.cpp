// The encoders here take the steps of formats/cache_rounding.h, so that caches agree bit for bit on every device.
#include "formats/cache_rounding.h"
#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

using Halves = std::vector<U32>;  // 16 bits in each

constexpr int block_size = CacheBlock::size;

Bool is_nan(F32 value) { return (bits_of(value) & 0x7fffffff) > 0x7f800000; }

U32 to_f16(F32 value) { return choose(is_nan(value), (bits_of(value) >> 16 & 0x8000) | 0x7e00, pack_f16(value, 0)); }

U32 to_bf16(F32 value) {
    const U32 bits = bits_of(value);
    return choose(is_nan(value), bits >> 16 | 0x40, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The first value that no other beats.
F32 best_of(const std::vector<F32>& values, Bool (*beats)(F32, F32)) {
    F32 best = values[0];
    for (size_t i = 1; i < values.size(); i++) best = choose(beats(values[i], best), values[i], best);
    return best;
}

F32 reciprocal_or_zero(F32 scale) { return choose(scale != 0, 1 / scale, 0); }
I32 clamp_to_int(F32 value, int low, int high) { return I32(min(max(value, low), high)); }
I32 magnitude(I32 value) { return max(value, 0 - value); }

// The levels that one block's values are rounded to.
class Levels {
public:
    Levels(Format format, const std::vector<F32>& values) : rounding_{*block_traits(format)} {
        if (rounding_.traits.has_minimum) {
            lowest_ = best_of(values, [](F32 a, F32 b) { return a < b; });
            scale_ = (best_of(values, [](F32 a, F32 b) { return a > b; }) - lowest_) / rounding_.top_code();
        } else {
            const F32 extreme = best_of(values, [](F32 a, F32 b) { return abs(a) > abs(b); });
            scale_ = has_bytes() ? abs(extreme) / 127 : extreme / rounding_.lowest_level();
        }
        inverse_ = reciprocal_or_zero(scale_);
    }

    I32 nearest_code(F32 value) const {
        if (has_bytes()) return clamp_to_int(round(value * inverse_), -127, 127) + 128;
        const I32 place = place_of(value);
        if (!rounding_.traits.has_table()) return min(place / rounding_.fineness(), rounding_.top_code());
        I32 code = 0;
        for (int next = 1; next <= rounding_.top_code(); next++)
            code = choose(place >= rounding_.first_place_of(next), next, code);
        return code;
    }

    // A team has the block, with one element in each invocation.
    I32 guided_code(F32 value, const std::vector<I32>& guides) const {
        const int plain_weight = CacheRounding::plain_weight * static_cast<int>(guides.size());
        const I32 element = I32(invocation() % block_size), place = place_of(value);
        I32 weight = plain_weight;
        for (const I32 guide : guides) weight = weight + guide * guide;
        Var<I32> code(nearest_code(value));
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

    // As CacheBlock::write().
    Halves pack(const std::vector<U32>& codes) const {
        Halves block = {to_f16(scale_)};
        if (rounding_.traits.has_minimum) block.push_back(to_f16(lowest_));
        for (int first = 0; rounding_.traits.code_bits == 5 && first < block_size; first += 16) {
            U32 fifth_bits = 0;
            for (int i = 0; i < 16; i++) fifth_bits = fifth_bits | codes[first + i] >> 4 << i;
            block.push_back(fifth_bits);
        }
        const auto byte = [&](int i) {
            return has_bytes() ? codes[i] ^ 128 : (codes[i] & 15) | (codes[i + 16] & 15) << 4;
        };
        for (int i = 0; i < (has_bytes() ? block_size : block_size / 2); i += 2)
            block.push_back(byte(i) | byte(i + 1) << 8);
        return block;
    }

private:
    bool has_bytes() const { return rounding_.traits.code_bits == 8; }
    I32 place_of(F32 value) const {
        const F32 steps = (rounding_.traits.has_minimum ? value - lowest_ : value) * inverse_;
        return clamp_to_int((steps + rounding_.center()) * rounding_.fineness(), 0, rounding_.last_place());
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

std::vector<F32> block_values(Format format, U32 block, const std::function<F32(U32)>& element) {
    const int count = info(format).block_elements;
    std::vector<F32> values;
    values.reserve(count);
    for (int i = 0; i < count; i++) values.push_back(element(block * count + i));
    return values;
}

Halves encode_block(Format format, const std::vector<F32>& values) {
    if (format == Format::f32) return {bits_of(values[0]) & 0xffff, bits_of(values[0]) >> 16};
    if (!is_quantized(format)) return {format == Format::f16 ? to_f16(values[0]) : to_bf16(values[0])};
    const Levels levels(format, values);
    std::vector<U32> codes;
    codes.reserve(values.size());
    for (const F32 value : values) codes.emplace_back(levels.nearest_code(value));
    return levels.pack(codes);
}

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

// A workgroup for each head of each token.
PortableLaunch write_guided_keys(const Job& job) {
    using op::CacheWrite;
    const TensorType& type = job.input(CacheWrite::x);
    const int64_t heads = type.size(1);
    Launch launch(job, "cache_write", type.width() > 64 ? 128 : 64);
    const Input<F32> x = launch.input<F32>(CacheWrite::x), queries = launch.input<F32>(CacheWrite::queries);
    const CacheWriter cache(launch, job, CacheWrite::cache, CacheWrite::slots);
    const U32 row = workgroup_index();
    when(row / heads < launch.real_size(type.shape[0]), [&] {
        cache.write_guided(row, queries, job.input(CacheWrite::queries).size(1),
                           [&](U32 column) { return x[Index(row) * type.width() + column]; });
    });
    return launch.finish(type.shape[0].bound(job.bounds) * heads);
}

}  // namespace

CacheWriter::CacheWriter(Launch& launch, const Job& job, int cache_slot, int slots_slot)
    : type_(job.input(cache_slot)),
      slots_(launch.input<I32>(slots_slot)),
      cache_(launch.bind<Output<U32>>({Argument::input, cache_slot})) {}

// Neighbours may share a word, even across tokens, so all stores are of halves.
void CacheWriter::store(U32 slot, U32 head, U32 block, const std::vector<U32>& halves) const {
    const Index row = (Index(slot / page_tokens) * type_.size(1) + head) * page_tokens + slot % page_tokens;
    const Index destination = (row * row_blocks() + block) * halves.size();
    when(slot != UINT32_MAX, [&] {
        for (size_t i = 0; i < halves.size(); i++) cache_.store_half(destination + i, halves[i]);
    });
}

void CacheWriter::write_block(U32 slot, U32 head, U32 block, const std::function<F32(U32)>& element) const {
    store(slot, head, block, encode_block(type_.format, block_values(type_.format, block, element)));
}

// A team for each block. Those past the head's end repeat its last one, and write nothing.
void CacheWriter::write_guided(U32 row, const Input<F32>& queries, int64_t query_heads,
                               const std::function<F32(U32)>& element) const {
    const int64_t heads = type_.size(1), width = type_.width(), group = query_heads / heads;
    const U32 slot = slot_of(row / heads), member = invocation() % block_size;
    const Shared<U32> codes(static_cast<int>(round_up(width, workgroup_size())));
    loop(0, width, workgroup_size(), [&](U32 first) {
        const U32 own = first + invocation(), block = min(own / block_size, row_blocks() - 1);
        const U32 column = block * block_size + member;
        const std::vector<I32> guides =
            guides_from(group, [&](int64_t query) { return queries[(Index(row) * group + query) * width + column]; });
        const Levels levels(type_.format, block_values(type_.format, block, element));
        codes[own] = U32(levels.guided_code(element(column), guides));
        barrier();
        when(member == 0 && own < width, [&] {
            std::vector<U32> found;
            // The place is aligned for every invocation, since PoCL's compiler moves the load above the condition.
            for (int i = 0; i < block_size; i += 4)
                for (const U32 code : codes.load4(block * block_size + i)) found.push_back(code);
            store(slot, row % heads, block, levels.pack(found));
        });
    });
}

// Without queries, one invocation for each block.
Launches build(const op::CacheWrite& /*op*/, const Job& job) {
    if (job.has(op::CacheWrite::queries)) return {write_guided_keys(job)};
    Launch launch(job, "cache_write", 64);
    const Input<F32> x = launch.input<F32>(op::CacheWrite::x);
    const CacheWriter cache(launch, job, op::CacheWrite::cache, op::CacheWrite::slots);
    const TensorType& type = job.input(op::CacheWrite::x);
    const int64_t heads = type.size(1);
    return {launch.for_each(type.shape[0], heads * cache.row_blocks(), [&](Index block) {
        const Index row = block / cache.row_blocks();
        cache.write_block(cache.slot_of(row / heads), U32(row % heads), U32(block % cache.row_blocks()),
                          [&](U32 column) { return x[row * type.width() + column]; });
    })};
}

}  // namespace skiff::portable
