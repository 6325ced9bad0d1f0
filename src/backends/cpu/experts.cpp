// Products with experts. Slots are sorted by expert, so that each expert's panels are read once and meet whole tiles
// of its tokens; an expert with few tokens takes them one by one.
#include <array>

#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/panel_product.h"
#include "backends/cpu/tuned.h"
#include "backends/cpu/weight_panels.h"

namespace skiff::cpu {
namespace {

using op::ExpertMatMul;

// One expert's slots. They have consecutive places in the prepared input, starting a tile.
struct Group {
    int64_t expert;
    int64_t first_place;
    int64_t count;
};

// A launch's groups, and the slot at each place or else `padding`.
struct Grouping {
    static constexpr int64_t padding = -1;
    std::span<const Group> groups;
    std::span<const int64_t> slots;
    int64_t largest;  // count
};

struct ExpertWeight {
    int slot, bias_slot;
    ProductKernels kernels;
    int64_t panel_bytes;
    int64_t unpacked_panel_bytes;
};

// Up to so many slots, products wait for their weighted sum in the scratch. Then a thread streams whole experts.
constexpr int64_t max_waiting_slots = 64;

class ExpertTask {
public:
    ExpertTask(const Routines& routines, ProductsOf products_of, const Node& node, const Bounds& bounds)
        : routines_(routines) {
        const TensorType &shape = node.inputs[ExpertMatMul::weight].type, &ids = node.inputs[ExpertMatMul::ids].type;
        experts_ = shape.size(0);
        rows_ = shape.size(1);
        width_ = shape.width();
        used_ = ids.width();
        panels_ = ceil_div(rows_, routines_.panel_rows);
        add_weight(products_of, node, ExpertMatMul::weight, ExpertMatMul::bias);
        if (node.inputs[ExpertMatMul::up_weight])
            add_weight(products_of, node, ExpertMatMul::up_weight, ExpertMatMul::up_bias);

        int64_t panel_bytes = 0, unpacked_bytes = 0;
        for (const ExpertWeight& weight : weights_) {
            panel_bytes += weight.panel_bytes;
            unpacked_bytes += weight.unpacked_panel_bytes;
        }
        lengths_ = {weights_[0].kernels, routines_.panel_rows, panel_bytes, unpacked_bytes};

        const int64_t slots = ids.elements(bounds), groups = std::min(slots, experts_);
        const int64_t places = slots + groups * (form().tile_tokens - 1);
        slots_at_ = round_up(groups * sizeof(Group), tensor_alignment);
        input_at_ = slots_at_ + round_up(places * sizeof(int64_t), tensor_alignment);
        waiting_at_ = input_at_ + round_up(form().bytes(places, width_), tensor_alignment);
        const int64_t waiting = node.inputs[ExpertMatMul::mix] ? std::min(slots, max_waiting_slots) : 0;
        threads_at_ = waiting_at_ + round_up(waiting * rows_ * sizeof(float), tensor_alignment);
        thread_bytes_ =
            round_up(std::max<int64_t>(width_ * sizeof(float), lengths_.reused * unpacked_bytes), tensor_alignment);
    }

    bool weights_take_one_form() const { return weights_.back().kernels.input.prepare == form().prepare; }
    int64_t scratch_bytes(int threads) const { return threads_at_ + threads * thread_bytes_; }
    int64_t tokens_per_panel(int64_t tokens) const { return tokens * used_ / experts_; }

    void operator()(const Call& call) const {
        const Grouping grouping = group(call);
        const bool sums = call.input(ExpertMatMul::mix) != nullptr;
        if (!sums) clear_idle_slots(call);
        if (grouping.groups.empty()) {
            if (sums) start_sums(call, {0, panels_});
            return;
        }
        const int64_t tile = form().tile_tokens;
        call.pool().for_each(std::ssize(grouping.slots) / tile, [&](int64_t index, int thread) {
            prepare_tile(call, grouping.slots.subspan(index * tile, tile), index * tile, thread);
        });

        const int64_t longest = lengths_.for_tokens(grouping.largest);
        if (sums && !products_wait(call)) {
            // One thread owns some columns of the result for all experts, so the sum needs no second pass.
            call.pool().for_runs(panels_, longest, [&](ItemRun run, int thread) {
                start_sums(call, run);
                for (const Group& group : grouping.groups) multiply(call, grouping, group, run, thread);
            });
            return;
        }
        call.pool().for_runs(std::ssize(grouping.groups) * panels_, longest, [&](ItemRun run, int thread) {
            for (int64_t at = run.first, count = 0; at < run.first + run.count; at += count) {
                count = std::min(panels_ - at % panels_, run.first + run.count - at);
                multiply(call, grouping, grouping.groups[at / panels_], {at % panels_, count}, thread);
            }
        });
        if (sums) call.pool().for_runs(panels_, panels_, [&](ItemRun run, int) { sum_waiting(call, grouping, run); });
    }

private:
    void add_weight(ProductsOf products_of, const Node& node, int slot, int bias_slot) {
        const TensorType& type = node.inputs[slot].type;
        const ProductKernels kernels = products_of(type.format);
        weights_.push_back({slot, bias_slot, kernels, Panels(type, routines_.panel_rows).panel_bytes,
                            kernels.input.blocks(width_) * kernels.unpacked_block_bytes});
    }

    const InputForm& form() const { return weights_[0].kernels.input; }
    std::byte* prepared(const Call& call, int64_t place) const {
        return call.scratch() + input_at_ + form().offset(place, width_);
    }
    std::byte* thread_scratch(const Call& call, int thread) const {
        return call.scratch() + threads_at_ + thread * thread_bytes_;
    }
    const std::byte* stored(const Call& call, const ExpertWeight& weight, int64_t expert, ItemRun run) const {
        return weight_panels(call, weight.slot,
                             {expert * panels_ + run.first, run.count, routines_.panel_rows, weight.panel_bytes},
                             weight.slot == ExpertMatMul::weight ? 0 : 1);
    }
    int64_t first_row(ItemRun run) const { return run.first * routines_.panel_rows; }
    int64_t row_count(ItemRun run) const { return std::min(run.count * routines_.panel_rows, rows_ - first_row(run)); }

    std::span<const int32_t> ids_of(const Call& call) const {
        return {call.input<int32_t>(ExpertMatMul::ids),
                static_cast<size_t>(call.rows(call.input_type(ExpertMatMul::ids)) * used_)};
    }

    void clear_idle_slots(const Call& call) const {
        const std::span ids = ids_of(call);
        for (int64_t slot = 0; slot < std::ssize(ids); slot++)
            if (ids[slot] == no_expert) std::fill_n(call.output() + slot * rows_, rows_, 0.0f);
    }

    // A counting sort.
    Grouping group(const Call& call) const {
        const std::span ids = ids_of(call);
        std::array<int64_t, max_experts> next;  // first each expert's count, then its next place
        std::fill_n(next.begin(), experts_, 0);
        for (const int32_t id : ids)
            if (id != no_expert) next[id]++;

        auto* groups = call.scratch<Group>();
        int64_t group_count = 0, places = 0, largest = 0;
        for (int64_t expert = 0; expert < experts_; expert++) {
            const int64_t count = std::exchange(next[expert], places);
            if (count == 0) continue;
            groups[group_count++] = {expert, places, count};
            places += round_up(count, form().tile_tokens);
            largest = std::max(largest, count);
        }
        const std::span slots(reinterpret_cast<int64_t*>(call.scratch() + slots_at_), places);
        std::ranges::fill(slots, Grouping::padding);
        for (int64_t slot = 0; slot < std::ssize(ids); slot++)
            if (ids[slot] != no_expert) slots[next[ids[slot]]++] = slot;
        return {std::span(groups, group_count), slots, largest};
    }

    void prepare_tile(const Call& call, std::span<const int64_t> slots, int64_t first_place, int thread) const {
        const int64_t count = std::ranges::find(slots, Grouping::padding) - slots.begin();
        const int64_t slots_per_row = call.input_type(ExpertMatMul::x).rank() == 2 ? used_ : 1;
        const TilePreparer preparer = {
            routines_, form(), width_, call.op<ExpertMatMul>().norm, call.input(ExpertMatMul::norm_weight), nullptr};
        preparer.prepare(
            count, [&](int64_t i) { return call.input(ExpertMatMul::x) + slots[i] / slots_per_row * width_; },
            prepared(call, first_place), thread_scratch(call, thread));
    }

    // Either way, experts join a token's sum in the order of their ids, whatever else is in the batch.
    bool products_wait(const Call& call) const { return call.rows(call.output_type()) * used_ <= max_waiting_slots; }
    float* waiting(const Call& call, int64_t slot, ItemRun run) const {
        return reinterpret_cast<float*>(call.scratch() + waiting_at_) + slot * rows_ + first_row(run);
    }

    void start_sums(const Call& call, ItemRun run) const {
        const float* residual = call.input(ExpertMatMul::residual);
        for (int64_t token = 0; token < call.rows(call.output_type()); token++) {
            const int64_t at = token * rows_ + first_row(run);
            if (residual)
                std::copy_n(residual + at, row_count(run), call.output() + at);
            else
                std::fill_n(call.output() + at, row_count(run), 0.0f);
        }
    }

    void add_to_sums(const Call& call, int64_t slot, ItemRun run, const float* product) const {
        float* sums = call.output() + slot / used_ * rows_ + first_row(run);
        const float share = call.input(ExpertMatMul::mix)[slot];
        for (int64_t i = 0, columns = row_count(run); i < columns; i++) sums[i] += share * product[i];
    }

    void sum_waiting(const Call& call, const Grouping& grouping, ItemRun run) const {
        start_sums(call, run);
        for (const int64_t slot : grouping.slots)
            if (slot != Grouping::padding) add_to_sums(call, slot, run, waiting(call, slot, run));
    }

    void multiply(const Call& call, const Grouping& grouping, const Group& group, ItemRun run, int thread) const {
        std::array<PanelProduct, 2> panels;
        std::byte* spare = thread_scratch(call, thread);
        for (size_t i = 0; i < weights_.size(); i++)
            panels[i] = {weights_[i].kernels, stored(call, weights_[i], group.expert, run),
                         run.count,           form().blocks(width_),
                         group.count,         spare};

        alignas(64) float products[2][max_products];
        for (int64_t done = 0, count = 0; done < group.count; done += count) {
            count = next_tokens(form(), group.count - done);
            const int64_t place = group.first_place + done;
            for (size_t i = 0; i < weights_.size(); i++) panels[i].multiply(prepared(call, place), count, products[i]);
            for (int64_t i = 0; i < count; i++)
                finish(call, group.expert, grouping.slots[place + i], run, products[0] + i * max_item_rows,
                       weights_.size() == 2 ? products[1] + i * max_item_rows : nullptr);
        }
    }

    void finish(const Call& call, int64_t expert, int64_t slot, ItemRun run, float* x, const float* up) const {
        const auto bias_of = [&](const ExpertWeight& weight) {
            const float* all = call.input(weight.bias_slot);
            return all ? all + expert * rows_ + first_row(run) : nullptr;
        };
        const bool sums = call.input(ExpertMatMul::mix) != nullptr, waits = sums && products_wait(call);
        const auto& activation = call.op<ExpertMatMul>().activation;
        routines_.finish({.rows = 1,
                          .columns = row_count(run),
                          .x = x,
                          .up = up,
                          .bias = bias_of(weights_[0]),
                          .up_bias = up ? bias_of(weights_[1]) : nullptr,
                          .activation = activation ? &*activation : nullptr,
                          .output = waits  ? waiting(call, slot, run)
                                    : sums ? x
                                           : call.output() + slot * rows_ + first_row(run)});
        if (sums && !waits) add_to_sums(call, slot, run, x);
    }

    const Routines& routines_;
    int64_t experts_, rows_, width_, used_;
    int64_t panels_;  // of one expert
    std::vector<ExpertWeight> weights_;
    ItemLengths lengths_;
    // The scratch holds the groups, the slots, the prepared input, waiting products and each thread's part.
    int64_t slots_at_, input_at_, waiting_at_, threads_at_, thread_bytes_;
};

}  // namespace

std::optional<Kernel> expert_kernel(const Machine& machine, const Node& node, const Bounds& bounds) {
    for (const int slot : {ExpertMatMul::weight, ExpertMatMul::up_weight})
        if (node.inputs[slot] && node.inputs[slot].type.layout != panel_layout) return std::nullopt;
    return product_kernel<ExpertTask>("expert_matmul", machine, node, bounds);
}

}  // namespace skiff::cpu
