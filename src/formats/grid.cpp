#include "formats/grid.h"

#include "formats/blocks/grids.h"

namespace skiff {

const Grid* find_grid(Format format) {
    const Grid* found = nullptr;
    blocks::Grids::visit(format, [&]<class Accessor>(Accessor) {
        static const Grid grid = [] {
            Grid made = {static_cast<int>(Accessor::grid[0].size()), {}, Accessor::grid_signs};
            for (const auto& entry : Accessor::grid) made.values.insert(made.values.end(), entry.begin(), entry.end());
            return made;
        }();
        found = &grid;
    });
    return found;
}

}  // namespace skiff
