#include "backends/webgpu/bindings.h"

#include <algorithm>

#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::webgpu {
namespace {

constexpr int64_t vector_bytes = 16;

struct Window {
    const Object* piece;
    int64_t begin, end;
    WgslBinding::Kind kind = WgslBinding::read;
};

// Each operand starts with bindings of its own: sharing one can cost it its wide loads.
class Assigner {
public:
    Assigner(std::span<const Operand> operands, const Heap& heap) : heap_(heap) {
        std::vector<const Object*> written;
        for (const Operand& operand : operands) {
            const size_t first = windows_.size();
            add(operand);
            for (size_t i = first; operand.is_written && i < windows_.size(); i++) written.push_back(windows_[i].piece);
        }
        for (Window& window : windows_)
            if (std::ranges::count(written, window.piece) > 0) window.kind = WgslBinding::write;
    }

    Status fit() {
        const auto clash = [](const Window& a, const Window& b) {
            return a.kind == WgslBinding::write && a.begin < b.end && b.begin < a.end;
        };
        const auto are_read = [](const Window& a, const Window&) { return a.kind == WgslBinding::read; };
        const Adapter& adapter = heap_.gpu.adapter;
        while (true) {
            if (merge_two(clash)) continue;
            const int64_t count = std::ssize(windows_) - uniforms_;
            if (count <= adapter.storage_bindings) return {};
            if (merge_two(are_read) || merge_two([](const Window&, const Window&) { return true; }) || make_uniform())
                continue;
            return fail("its operands need {} bindings of up to {}, and {} allows {}", count,
                        format_bytes(heap_.piece_bytes), adapter.name, adapter.storage_bindings);
        }
    }

    Assignment finish() {
        WgslLayout& layout = result_.layout;
        for (const auto& [piece, begin, end, kind] : windows_) {
            layout.bindings.push_back({kind, kind == WgslBinding::uniform ? static_cast<int>(end - begin) : 0});
            result_.ranges.push_back({piece, begin, end - begin});
        }
        for (size_t i = 0; i < starts_.size(); i++) {
            result_.offsets.push_back((starts_[i] - windows_[layout.operands[i].bindings[0]].begin) / 4);
            layout.operands[i].has_offset = result_.offsets.back() != 0;
        }
        const bool has_offsets = std::ranges::any_of(layout.operands, &WgslLayout::Operand::has_offset);
        result_.offsets.resize(has_offsets ? round_up(std::ssize(starts_), vector_bytes / 4) : 0);
        if (has_offsets) {
            layout.offsets_binding = static_cast<int>(layout.bindings.size());
            layout.bindings.push_back({WgslBinding::uniform, static_cast<int>(4 * result_.offsets.size())});
        }
        layout.piece_words = heap_.piece_bytes / 4;
        return std::move(result_);
    }

private:
    // Only the usable part of a buffer is bound. An operand in several pieces has each from its start.
    void add(const Operand& operand) {
        const int64_t size = heap_.piece_bytes, usable = operand.buffer->usable_bytes();
        const bool is_empty = operand.bytes <= 0 || operand.offset >= usable;
        const int64_t begin = is_empty ? 0 : operand.offset;
        const int64_t end = std::min(round_up(is_empty ? 1 : begin + operand.bytes, vector_bytes), usable);
        const int64_t first = begin / size, last = (end - 1) / size;
        starts_.push_back(begin % size);
        std::vector<int>& bindings = result_.layout.operands.emplace_back().bindings;
        for (int64_t piece = first; piece <= last; piece++) {
            bindings.push_back(static_cast<int>(windows_.size()));
            windows_.push_back({operand.buffer->pieces()[piece].object.get(),
                                first == last ? begin % size / tensor_alignment * tensor_alignment : 0,
                                std::min(size, end - piece * size)});
        }
    }

    // The first two in one piece that suit.
    bool merge_two(bool (*suit)(const Window&, const Window&)) {
        for (int second = 1; second < std::ssize(windows_); second++) {
            for (int first = 0; first < second; first++) {
                Window &kept = windows_[first], &gone = windows_[second];
                if (kept.piece != gone.piece || !suit(kept, gone)) continue;
                kept = {kept.piece, std::min(kept.begin, gone.begin), std::max(kept.end, gone.end), kept.kind};
                windows_.erase(windows_.begin() + second);
                for (WgslLayout::Operand& operand : result_.layout.operands)
                    for (int& binding : operand.bindings)
                        binding = binding == second ? first : binding - (binding > second);
                return true;
            }
        }
        return false;
    }

    // Uniform bindings are counted apart. One is left for the offsets.
    bool make_uniform() {
        const auto bytes = [](const Window& window) {
            return window.kind == WgslBinding::read ? window.end - window.begin : INT64_MAX;
        };
        Window& smallest = *std::ranges::min_element(windows_, {}, bytes);
        const Adapter& adapter = heap_.gpu.adapter;
        if (uniforms_ + 1 >= adapter.uniform_bindings || bytes(smallest) > adapter.largest_uniform_binding)
            return false;
        smallest.kind = WgslBinding::uniform;
        uniforms_++;
        return true;
    }

    const Heap& heap_;
    std::vector<Window> windows_;
    std::vector<int64_t> starts_;  // by operand, within its first piece
    int uniforms_ = 0;
    Assignment result_;
};

}  // namespace

Result<Assignment> assign_bindings(std::span<const Operand> operands, const Heap& heap) {
    for (const Operand& operand : operands)
        SKIFF_TRY(check_reach(heap, std::min(operand.bytes, operand.buffer->usable_bytes())));
    Assigner assigner(operands, heap);
    SKIFF_TRY(assigner.fit());
    return assigner.finish();
}

}  // namespace skiff::webgpu
