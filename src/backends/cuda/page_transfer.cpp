#include "backends/cuda/page_transfer.h"

#include <algorithm>

#include "backends/cuda/layouts.h"
#include "formats/cache_block.h"

namespace skiff::cuda {
namespace {

// Where one row's parts lie in a page. Rows are counted as in the plain layout.
class RowPlaces {
public:
    struct Field {
        int64_t offset;  // of a 16-bit unit
        int shift;
    };

    RowPlaces(const CachePages& pages, int bits, int64_t row)
        : bits_(bits),
          token_(row % group_tokens),
          group_at_(row / group_tokens * pages.group_bytes),
          run_bytes_(pages.padded_size * bits) {}

    Field element(int64_t index) const {
        const int64_t octet = index / 8, piece_octets = 16 / bits_;
        return {group_at_ + token_ / 8 * run_bytes_ + octet / piece_octets * 128 + token_ % 8 * 16 + index % 8 * 2,
                static_cast<int>(octet % piece_octets) * bits_};
    }
    int64_t scale(int64_t block) const {
        return group_at_ + 2 * run_bytes_ + block * 32 + token_ % 8 / 2 * 8 + token_ / 8 * 4 + token_ % 2 * 2;
    }

private:
    int bits_;
    int64_t token_, group_at_, run_bytes_;
};

int element_bits(Format format) { return is_quantized(format) ? block_traits(format)->code_bits : 16; }

}  // namespace

void page_to_plain(const TensorType& type, const std::byte* page, std::byte* plain) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    for (int64_t row = 0; row < pages.heads * page_tokens; row++) {
        const RowPlaces places(pages, bits, row);
        const auto element = [&](int64_t index) -> uint16_t {
            const auto [offset, shift] = places.element(index);
            return load_unaligned<uint16_t>(page + offset) >> shift & ((1 << bits) - 1);
        };
        for (int64_t first = 0; first < pages.head_size; plain += block_bytes) {
            if (bits == 16) {
                store_unaligned(plain, element(first++));
                continue;
            }
            CacheBlock block = {load_unaligned<uint16_t>(page + places.scale(first / CacheBlock::size))};
            for (uint8_t& code : block.codes) code = element(first++);
            block.write(type.format, plain);
        }
    }
}

void page_from_plain(const TensorType& type, const std::byte* plain, std::byte* page) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    std::fill_n(page, pages.heads * (page_tokens / group_tokens) * pages.group_bytes, std::byte{});
    for (int64_t row = 0; row < pages.heads * page_tokens; row++) {
        const RowPlaces places(pages, bits, row);
        const auto put = [&](int64_t index, int value) {
            const auto [offset, shift] = places.element(index);
            store_unaligned<uint16_t>(page + offset, load_unaligned<uint16_t>(page + offset) | value << shift);
        };
        for (int64_t first = 0; first < pages.head_size; plain += block_bytes) {
            if (bits == 16) {
                put(first++, load_unaligned<uint16_t>(plain));
                continue;
            }
            const CacheBlock block = CacheBlock::read(type.format, plain);
            store_unaligned(page + places.scale(first / CacheBlock::size), block.scale);
            for (const uint8_t code : block.codes) put(first++, code);
        }
    }
}

}  // namespace skiff::cuda
