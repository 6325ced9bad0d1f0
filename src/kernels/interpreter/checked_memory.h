#pragma once

#include <memory>
#include <span>

#include "base/numeric.h"
#include "base/result.h"
#include "kernels/program.h"

namespace skiff::kl {

// A buffer or an array of workgroup memory that remembers who touched what. An actor is an invocation, or a subgroup
// moving a tile. Within one epoch, a place that one actor writes and another reads or writes is a race, whichever ran
// first here. Barriers start epochs of workgroup memory; a buffer has one for the whole launch.
class CheckedMemory {
public:
    using Actor = uint32_t;  // from 1

    CheckedMemory() = default;
    CheckedMemory(std::string name, Space space, std::span<std::byte> bytes);

    void start_workgroup() { first_epoch_ = ++epoch_; }
    void pass_barrier() { epoch_++; }

    // These return false on a fault, which fault() then describes. `position` must be a multiple of `count`.
    bool read(Actor actor, uint64_t position, int count, uint32_t* words) {
        if (!check(actor, position, count, false)) return false;
        for (int i = 0; i < count; i++) words[i] = load_unaligned<uint32_t>(&bytes_[4 * (position + i)]);
        return true;
    }
    bool write(Actor actor, uint64_t position, int count, const uint32_t* words) {
        if (!check(actor, position, count, true)) return false;
        for (int i = 0; i < count; i++) store_unaligned(&bytes_[4 * (position + i)], words[i]);
        return true;
    }
    bool write_half(Actor actor, uint64_t position, uint16_t bits);

    Error fault() const { return fail("{} at word {} of {}", fault_, fault_position_, name_); }

private:
    static constexpr Actor several = ~0u;
    static constexpr size_t page_cells = 2048;

    struct Cell {
        uint32_t write_epoch = 0, read_epoch = 0;
        Actor writer = 0, reader = 0;
    };

    bool check(Actor actor, uint64_t position, int count, bool writes) {
        if (position >= bytes_.size() / 4 || position + count > bytes_.size() / 4)
            return report("an access out of bounds", position);
        if (position & (count - 1)) return report("a misaligned access", position);
        if (space_ == Space::input) return true;
        const int per_word = space_ == Space::output ? 2 : 1;
        Cell* cells = cells_at(position * per_word);
        for (int i = 0; i < count * per_word; i++)
            if (const char* fault = touch(cells[i], actor, writes)) return report(fault, position + i / per_word);
        return true;
    }

    const char* touch(Cell& cell, Actor actor, bool writes) const {
        if (cell.write_epoch == epoch_ && cell.writer != actor)
            return writes ? "a race between two writes" : "a race between a write and a read";
        const bool others_read = cell.read_epoch == epoch_ && cell.reader != actor;
        if (writes) {
            cell.write_epoch = epoch_;
            cell.writer = actor;
            return others_read ? "a race between a read and a write" : nullptr;
        }
        cell.read_epoch = epoch_;
        cell.reader = others_read ? several : actor;
        return cell.write_epoch < first_epoch_ ? "a read of undefined memory" : nullptr;
    }

    // Pages come on first use, since a launch touches little of a large cache.
    Cell* cells_at(uint64_t index) {
        std::unique_ptr<Cell[]>& page = pages_[index / page_cells];
        if (!page) page = std::make_unique<Cell[]>(page_cells);
        return &page[index % page_cells];
    }

    bool report(const char* fault, uint64_t position);

    std::string name_;
    Space space_ = Space::input;
    std::span<std::byte> bytes_;
    std::vector<std::unique_ptr<Cell[]>> pages_;  // a cell for each word, or in a buffer each half
    uint32_t epoch_ = 1, first_epoch_ = 0;
    const char* fault_ = "";
    uint64_t fault_position_ = 0;
};

}  // namespace skiff::kl
