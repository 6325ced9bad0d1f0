#include "kernels/tile.h"

namespace skiff::kl {
namespace {

bool has_matrix_tiles() { return Recording::current().program().target.matrix_tiles; }

int elements_per_lane() { return tile_size * tile_size / subgroup_size(); }

// Calls visit(i, row, column) for each element that this invocation holds of a plain tile.
void for_own_elements(const std::function<void(int, U32, U32)>& visit) {
    const U32 lane = invocation() % subgroup_size();
    for (int i = 0; i < elements_per_lane(); i++) {
        const U32 element = lane + i * subgroup_size();
        visit(i, element / tile_size, element % tile_size);
    }
}

}  // namespace

FactorTile::FactorTile(Side side, const Shared<U32>& source, U32 position, int stride)
    : side_(side), source_(source), position_(position), stride_(stride) {
    if (!has_matrix_tiles()) return;
    Recording& recording = Recording::current();
    memory_ = recording.declare({side == left ? Space::left_tile : Space::right_tile, Type::u32});
    recording.append({Opcode::tile_load, -1, {position.id(), U32(stride).id()}, {memory_, source.memory()}});
}

SumTile::SumTile() {
    if (has_matrix_tiles()) {
        memory_ = Recording::current().declare({Space::sum_tile, Type::f32});
        Recording::current().append({Opcode::tile_clear, -1, {}, {memory_}});
    } else {
        plain_.emplace(elements_per_lane(), 0);
    }
}

void SumTile::multiply_add(const FactorTile& left, const FactorTile& right) const {
    SKIFF_ASSERT(left.side_ == FactorTile::left && right.side_ == FactorTile::right);
    if (!plain_)
        return Recording::current().append({Opcode::tile_multiply_add, -1, {}, {memory_, left.memory_, right.memory_}});
    loop(0, tile_size / 2, 1, [&](U32 word) {
        for_own_elements([&](int i, U32 row, U32 column) {
            const U32 a = left.source_[left.position_ + row * left.stride_ + word];
            const U32 b = right.source_[right.position_ + column * right.stride_ + word];
            const F32 sum = fma(unpack_f16(a), unpack_f16(b), (*plain_)[i]);
            (*plain_)[i] = fma(unpack_f16(a >> 16), unpack_f16(b >> 16), sum);
        });
    });
}

void SumTile::scale_rows(const Shared<F32>& factors, U32 position) const {
    if (plain_)
        for_own_elements([&](int i, U32 row, U32) { (*plain_)[i] *= factors[position + row]; });
    else
        Recording::current().append({Opcode::tile_scale_rows, -1, {position.id()}, {memory_, factors.memory()}});
}

template <class S>
void SumTile::store(const Shared<S>& destination, U32 position, int stride) const {
    if (plain_) {
        for_own_elements([&](int i, U32 row, U32 column) {
            const F32 sum = (*plain_)[i];
            if constexpr (S::type == Type::f32)
                destination[position + row * stride + column] = sum;
            else
                destination[position + row * stride + column] = bits_of(sum);
        });
    } else {
        Recording::current().append(
            {Opcode::tile_store, -1, {position.id(), U32(stride).id()}, {memory_, destination.memory()}});
    }
}

template void SumTile::store(const Shared<F32>&, U32, int) const;
template void SumTile::store(const Shared<U32>&, U32, int) const;

}  // namespace skiff::kl
