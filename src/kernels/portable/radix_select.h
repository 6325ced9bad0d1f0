// The largest values of long rows, for any k.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

// One row, as one launch sees it.
struct SelectedRow {
    Bool exists;
    U32 length;
    std::function<F32(U32 place)> value;
    // Called once for each of the k results, whose places ascend. A row that is too short also has absent ones.
    std::function<void(U32 result, U32 place, F32 value)> write;
    std::function<void(U32 result)> write_absent;
};

class RadixSelect {
public:
    RadixSelect(const Job& job, int64_t rows, int64_t longest, int64_t k);

    int64_t scratch_words() const;

    // Binds what the row needs. It may read the scratch, and write words of it that nothing else in the launch reads.
    using FindRow = std::function<SelectedRow(Launch& launch, const Output<F32>* scratch, U32 row)>;
    // The selection's own words of the scratch begin at `first_word`. With none in use, FindRow gets no scratch.
    std::vector<PortableLaunch> launches(int64_t first_word, const FindRow& find_row) const;

private:
    PortableLaunch record(int known_digits, int64_t first_word, const FindRow& find_row) const;

    const Job& job_;
    int64_t rows_, k_;
    int64_t chunks_;  // the workgroups that share a row
};

}  // namespace skiff::portable
