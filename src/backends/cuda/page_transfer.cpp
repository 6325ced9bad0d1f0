#include "backends/cuda/page_transfer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cuda/layouts.h"
#include "base/numeric.h"
#include "formats/cache_block.h"

namespace skiff::cuda {
namespace {

constexpr int piece_units = 8, piece_bytes = 16;
using Piece = std::array<uint16_t, piece_units>;

// Where one row's parts lie in a page. Rows are counted as in the plain layout.
class RowPlaces {
public:
    RowPlaces(const CachePages& pages, int bits, int64_t row)
        : token_(row % group_tokens),
          group_at_(row / group_tokens * pages.group_bytes),
          run_bytes_(pages.padded_size * bits) {}

    int64_t piece(int64_t index) const {
        return group_at_ + token_ / 8 * run_bytes_ + (index * 8 + token_ % 8) * piece_bytes;
    }
    int64_t scale(int64_t block) const {
        return group_at_ + 2 * run_bytes_ + block * 32 + token_ % 8 / 2 * 8 + token_ / 8 * 4 + token_ % 2 * 2;
    }

private:
    int64_t token_, group_at_, run_bytes_;
};

// A block's codes between its pieces and GGUF's order. A spill moves millions, so no code is taken alone.
template <int Bits>
struct BlockPieces {
    static constexpr int count = Bits / 4;

    static void gather(const std::byte* page, const RowPlaces& places, int64_t index, std::byte* block) {
        std::memcpy(block, page + places.scale(index), 2);
        for (int i = 0; i < count; i++) {
            Piece piece = load_unaligned<Piece>(page + places.piece(index * count + i));
            std::array<uint8_t, piece_bytes> bytes;
            for (uint16_t& unit : piece) unit = recoded(unit);
            for (int j = 0; j < piece_units; j++) bytes[j] = piece[j];
            for (int j = 0; j < piece_units; j++) bytes[piece_units + j] = piece[j] >> 8;
            store_unaligned(block + 2 + i * piece_bytes, bytes);
        }
    }

    static void scatter(const std::byte* block, std::byte* page, const RowPlaces& places, int64_t index) {
        std::memcpy(page + places.scale(index), block, 2);
        for (int i = 0; i < count; i++) {
            const auto bytes = load_unaligned<std::array<uint8_t, piece_bytes>>(block + 2 + i * piece_bytes);
            Piece piece;
            for (int j = 0; j < piece_units; j++) piece[j] = recoded(bytes[j] | bytes[piece_units + j] << 8);
            store_unaligned(page + places.piece(index * count + i), piece);
        }
    }

private:
    // Between a unit and GGUF's bytes j and j + 8, either way: those are signed, or hold the elements 16 apart.
    static uint16_t recoded(uint16_t unit) {
        return Bits == 8 ? unit ^ 0x8080 : (unit & 0xf00f) | (unit >> 4 & 0x00f0) | (unit << 4 & 0x0f00);
    }
};

int element_bits(Format format) { return is_quantized(format) ? block_traits(format)->code_bits : 16; }

}  // namespace

void page_to_plain(const TensorType& type, const std::byte* page, std::byte* plain) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    const int64_t row_bytes = stored_bytes(type.format, pages.head_size);
    const auto gather = bits == 4 ? BlockPieces<4>::gather : BlockPieces<8>::gather;
    for (int64_t row = 0; row < pages.heads * page_tokens; row++, plain += row_bytes) {
        const RowPlaces places(pages, bits, row);
        if (bits == 16) {
            for (int64_t at = 0; at < row_bytes; at += piece_bytes)
                std::memcpy(plain + at, page + places.piece(at / piece_bytes),
                            std::min<int64_t>(piece_bytes, row_bytes - at));
        } else {
            for (int64_t block = 0; block < pages.head_size / CacheBlock::size; block++)
                gather(page, places, block, plain + block * block_bytes);
        }
    }
}

void page_from_plain(const TensorType& type, const std::byte* plain, std::byte* page) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    const int64_t row_bytes = stored_bytes(type.format, pages.head_size);
    const auto scatter = bits == 4 ? BlockPieces<4>::scatter : BlockPieces<8>::scatter;
    std::fill_n(page, pages.heads * (page_tokens / group_tokens) * pages.group_bytes, std::byte{});
    for (int64_t row = 0; row < pages.heads * page_tokens; row++, plain += row_bytes) {
        const RowPlaces places(pages, bits, row);
        if (bits == 16) {
            for (int64_t at = 0; at < row_bytes; at += piece_bytes)
                std::memcpy(page + places.piece(at / piece_bytes), plain + at,
                            std::min<int64_t>(piece_bytes, row_bytes - at));
        } else {
            for (int64_t block = 0; block < pages.head_size / CacheBlock::size; block++)
                scatter(plain + block * block_bytes, page, places, block);
        }
    }
}

}  // namespace skiff::cuda
