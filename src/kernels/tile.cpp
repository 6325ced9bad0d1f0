#include "kernels/tile.h"

namespace skiff::kl {
namespace {

bool has_matrix_tiles() { return Recording::current().program().target.matrix_tiles; }

int elements_per_lane() { return tile_size * tile_size / subgroup_size(); }

// Of a plain tile an invocation holds the crossings of a few rows and columns, so that each load serves several.
struct Share {
    std::vector<U32> rows, columns;
};

Share own_share() {
    const int across = 1 << std::countr_zero<unsigned>(subgroup_size()) / 2, down = subgroup_size() / across;
    const U32 lane = invocation() % subgroup_size();
    Share share;
    for (int first = 0; first < tile_size; first += down) share.rows.push_back(lane / across + first);
    for (int first = 0; first < tile_size; first += across) share.columns.push_back(lane % across + first);
    return share;
}

// Calls visit(i, row, column) for each element of the share.
void for_own_elements(const std::function<void(int, U32, U32)>& visit) {
    const Share share = own_share();
    int i = 0;
    for (const U32 row : share.rows)
        for (const U32 column : share.columns) visit(i++, row, column);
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
    const Share share = own_share();
    loop(0, tile_size / 2, 1, [&](U32 word) {
        const auto load = [&](const FactorTile& factor, const std::vector<U32>& rows) {
            std::vector<std::pair<F32, F32>> pairs;
            for (const U32 row : rows) {
                const U32 both = factor.source_[factor.position_ + row * factor.stride_ + word];
                pairs.emplace_back(unpack_f16(both), unpack_f16(both >> 16));
            }
            return pairs;
        };
        const auto columns = load(right, share.columns);
        for (int i = 0; const auto& a : load(left, share.rows)) {
            for (const auto& b : columns) {
                const Ref<F32> sum = (*plain_)[i++];
                sum = fma(a.second, b.second, fma(a.first, b.first, sum));
            }
        }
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
