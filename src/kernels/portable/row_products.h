// Products on tiles between a workgroup's rows, which it keeps in f32 registers, and matrices in f16.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

// Eight columns of a matrix's row in f16. In a buffer a matrix is such octets, with those of the same columns together.
constexpr int octet = 8;
using Octet = Four<U32>;

inline Index octet_position(Index matrix, int rows, U32 row, U32 index) { return matrix + (index * rows + row) * 4; }
Octet pack_octet(const std::vector<F32>& values, int first);
std::vector<F32> unpack_octet(const Octet& words);

class RowProducts {
public:
    // `members` invocations share each of the rows. Their widths, and the sides of matrices, are multiples of `span`.
    static constexpr int rows = 32, members = 8, group_size = rows * members, span = members * octet;

    // One invocation's share of a row: an octet's columns from each span. Neighbours have the same columns of
    // neighbouring rows, so they read a transposed tensor in whole lines, and a column's factor as one.
    using Share = std::vector<F32>;
    static U32 own_row() { return invocation() % rows; }
    static U32 member() { return invocation() / rows; }
    static U32 column(int element, U32 of_member = member()) {
        return of_member * octet + (element / octet * span + element % octet);
    }

    // No matrix is larger than `span` by `longest`, either way round.
    explicit RowProducts(int longest);
    static int64_t memory_bytes(int longest);

    // One invocation's share of a whole matrix. Fetched a product ahead, it arrives while that one runs.
    static std::vector<Octet> fetch(const Input<U32>& buffer, Index matrix, int height, int width);
    void set_matrix(const std::vector<Octet>& fetched, int height, int width) const;
    void set_matrix_octet(int width, U32 row, U32 index, const Octet& words) const;
    // Only after a product with that matrix.
    F32 matrix_element(int width, U32 row, U32 column) const;

    // A power of two in which any magnitude of the row fits f16. The whole workgroup must reach it, once at most
    // between two products.
    F32 unit_of(const Share& share) const;
    // Rounds the row to f16, in that unit.
    void set_rows(Share share, F32 unit) const;
    void set_row_octet(int width, U32 row, U32 index, const Octet& words) const;
    // The row's dot product with each of the matrix's rows. The whole workgroup must reach it.
    Share multiply(F32 unit, int height, int width) const;

private:
    Shared<U32> rows_, matrix_;
    Shared<F32> sums_, largest_;
};

}  // namespace skiff::portable
