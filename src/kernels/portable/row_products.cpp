#include "kernels/portable/row_products.h"

#include "kernels/portable/matrix.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

// The padding spreads rows over memory banks.
int factor_stride(int width) { return width / 2 + 4; }
int sum_stride(int width) { return width + 4; }

int matrix_words(int longest) { return longest * factor_stride(RowProducts::span); }

}  // namespace

Octet pack_octet(const std::vector<F32>& values, int first) {
    const auto pair = [&](int i) { return pack_f16(values[first + i], values[first + i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

std::vector<F32> unpack_octet(const Octet& words) {
    std::vector<F32> values;
    for (const U32 word : words) values.insert(values.end(), {unpack_f16(word), unpack_f16(word >> 16)});
    return values;
}

RowProducts::RowProducts(int longest)
    : rows_(rows * factor_stride(longest)),
      matrix_(matrix_words(longest)),
      sums_(rows * sum_stride(longest)),
      largest_(group_size) {}

int64_t RowProducts::memory_bytes(int longest) {
    return int64_t{4} * (rows * (factor_stride(longest) + sum_stride(longest)) + matrix_words(longest) + group_size);
}

std::vector<Octet> RowProducts::fetch(const Input<U32>& buffer, Index matrix, int height, int width) {
    std::vector<Octet> fetched;
    const Index own = matrix + invocation() * 4;
    for (int first = 0; first < height * width / octet; first += group_size)
        fetched.push_back(buffer.load4(own + first * 4));
    return fetched;
}

void RowProducts::set_matrix(const std::vector<Octet>& fetched, int height, int width) const {
    for (int i = 0; i < std::ssize(fetched); i++)
        set_matrix_octet(width, invocation() % height, invocation() / height + i * group_size / height, fetched[i]);
}

void RowProducts::set_matrix_octet(int width, U32 row, U32 index, const Octet& words) const {
    matrix_.store4(row * factor_stride(width) + index * 4, words);
}

F32 RowProducts::matrix_element(int width, U32 row, U32 column) const {
    return unpack_f16(matrix_[row * factor_stride(width) + column / 2].get() >> (column % 2 * 16));
}

F32 RowProducts::unit_of(const Share& share) const {
    F32 largest = 0;
    for (const F32 value : share) largest = max(largest, abs(value));
    largest_[invocation()] = largest;
    barrier();
    for (int other = 0; other < members; other++) largest = max(largest, largest_[own_row() + other * rows].get());
    return unit_for(largest);
}

void RowProducts::set_rows(Share share, F32 unit) const {
    const F32 inverse_unit = inverse_of_unit(unit);
    for (F32& value : share) value = value * inverse_unit;
    const int size = static_cast<int>(share.size());
    for (int i = 0; i < size; i += octet)
        set_row_octet(size * members, own_row(), column(i) / octet, pack_octet(share, i));
}

void RowProducts::set_row_octet(int width, U32 row, U32 index, const Octet& words) const {
    rows_.store4(row * factor_stride(width) + index * 4, words);
}

RowProducts::Share RowProducts::multiply(F32 unit, int height, int width) const {
    constexpr int row_tiles = rows / tile_size;
    const int stride = factor_stride(width);
    barrier();
    // Workgroup memory sets the pace, so a subgroup uses each tile of the matrix for all rows, even if others then
    // idle.
    loop(invocation() / subgroup_size() * tile_size, height, group_size / subgroup_size() * tile_size,
         [&](U32 matrix_row) {
             const std::array<SumTile, row_tiles> sums;
             for (int word = 0; word < width / 2; word += tile_size / 2) {
                 const FactorTile right(FactorTile::right, matrix_, matrix_row * stride + word, stride);
                 for (int i = 0; i < row_tiles; i++)
                     sums[i].multiply_add(FactorTile(FactorTile::left, rows_, i * tile_size * stride + word, stride),
                                          right);
             }
             for (int i = 0; i < row_tiles; i++)
                 sums[i].store(sums_, matrix_row + i * tile_size * sum_stride(height), sum_stride(height));
         });
    barrier();
    Share share;
    for (int i = 0; i < height / members; i += 4)
        for (const F32 sum : sums_.load4(own_row() * sum_stride(height) + column(i))) share.push_back(sum * unit);
    return share;
}

}  // namespace skiff::portable
