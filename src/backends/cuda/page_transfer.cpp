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

// A block of `Bits` bits to a code fills this many pieces, each with `fields` octets.
template <int Bits>
struct BlockPieces {
    static constexpr int fields = 16 / Bits, count = CacheBlock::size / (fields * piece_units);

    static CacheBlock gather(const std::byte* page, const RowPlaces& places, int64_t index) {
        CacheBlock block = {load_unaligned<uint16_t>(page + places.scale(index))};
        uint8_t* code = block.codes.data();
        for (int i = 0; i < count; i++) {
            const auto piece = load_unaligned<Piece>(page + places.piece(index * count + i));
            for (int field = 0; field < fields; field++)
                for (const uint16_t unit : piece) *code++ = unit >> field * Bits & ((1 << Bits) - 1);
        }
        return block;
    }

    static void scatter(const CacheBlock& block, std::byte* page, const RowPlaces& places, int64_t index) {
        store_unaligned(page + places.scale(index), block.scale);
        const uint8_t* code = block.codes.data();
        for (int i = 0; i < count; i++) {
            Piece piece = {};
            for (int field = 0; field < fields; field++)
                for (uint16_t& unit : piece) unit |= *code++ << field * Bits;
            store_unaligned(page + places.piece(index * count + i), piece);
        }
    }
};

int element_bits(Format format) { return is_quantized(format) ? block_traits(format)->code_bits : 16; }

}  // namespace

void page_to_plain(const TensorType& type, const std::byte* page, std::byte* plain) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    const int64_t row_bytes = stored_bytes(type.format, pages.head_size);
    const std::optional<BlockTraits> traits = block_traits(type.format);
    const auto gather = bits == 4 ? BlockPieces<4>::gather : BlockPieces<8>::gather;
    for (int64_t row = 0; row < pages.heads * page_tokens; row++, plain += row_bytes) {
        const RowPlaces places(pages, bits, row);
        if (bits == 16) {
            for (int64_t at = 0; at < row_bytes; at += piece_bytes)
                std::memcpy(plain + at, page + places.piece(at / piece_bytes),
                            std::min<int64_t>(piece_bytes, row_bytes - at));
        } else {
            for (int64_t block = 0; block < pages.head_size / CacheBlock::size; block++)
                gather(page, places, block).write(*traits, plain + block * block_bytes);
        }
    }
}

void page_from_plain(const TensorType& type, const std::byte* plain, std::byte* page) {
    const CachePages pages(type);
    const int bits = element_bits(type.format), block_bytes = info(type.format).block_bytes;
    const int64_t row_bytes = stored_bytes(type.format, pages.head_size);
    const std::optional<BlockTraits> traits = block_traits(type.format);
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
                scatter(CacheBlock::read(*traits, plain + block * block_bytes), page, places, block);
        }
    }
}

}  // namespace skiff::cuda
