#include "backends/openvino/session.h"

#include <algorithm>

#include "backends/cpu/call.h"
#include "base/log.h"

namespace skiff::openvino {
namespace {

// Beyond twice what is seen. Starting anew costs about as much as one step, so it is rare enough.
constexpr int64_t spare_rows = 256;

std::span<const float> as_floats(std::span<const std::byte> bytes) {
    return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

bool Session::can_go_on(std::span<const GroupStep> steps, std::span<const BufferRef> planes,
                        const WriteClock& clock) const {
    if (!request_ || !std::ranges::equal(planes, planes_)) return false;
    if (std::ranges::any_of(planes, [&](BufferRef plane) { return clock.has_changed(plane.buffer, agreed_at_); }))
        return false;
    int64_t held = 0, seen = 0;
    for (size_t i = 0; i < steps.size(); i++) {
        if (!logs_[i].holds(steps[i].earlier_slots())) return false;
        held += logs_[i].size();
        seen += std::ssize(steps[i].earlier_slots());
    }
    return held <= 2 * seen + spare_rows;
}

Status Session::infer(const Translation& translation, const Bindings& bindings, const WriteClock& clock) {
    std::vector<GroupStep> steps;
    std::vector<BufferRef> planes;
    for (const PlaneGroup& group : translation.groups) {
        steps.emplace_back(group, bindings);
        for (const Link& plane : group.planes) planes.push_back(plane.place.resolve(bindings));
    }
    const bool starts_anew = !can_go_on(steps, planes, clock);
    if (starts_anew) {
        request_.reset();
        SKIFF_ASSIGN(request_, model_.create_request());
        logs_.assign(steps.size(), {});
        planes_ = std::move(planes);
        if (!steps.empty())
            log_message(LogLevel::debug, "OpenVINO starts from {} cached rows", steps[0].earlier_slots().size());
    }

    std::deque<std::vector<float>> kept;
    const auto give = [&](int parameter, Sizes sizes, std::vector<float> values) {
        return request_->set_parameter(parameter, Element::f32, std::move(sizes),
                                       kept.emplace_back(std::move(values)).data());
    };
    for (size_t i = 0; i < steps.size(); i++) {
        const auto first = starts_anew ? std::span(steps[i].earlier_slots()) : std::span<const int32_t>();
        for (const Link& plane : translation.groups[i].planes)
            SKIFF_TRY(give(plane.index, {1, plane.type.size(1), std::ssize(first), plane.type.width()},
                           read_slots(plane.type, cpu::address(plane.place.resolve(bindings)), first)));
        logs_[i].append(first);
        logs_[i].append(steps[i].written_slots());
        const Sizes sizes = {1, 1, steps[i].tokens(), logs_[i].size()};
        for (const Mask& mask : translation.groups[i].masks) {
            SKIFF_TRY(give(mask.parameter, sizes, logs_[i].mask(steps[i], mask)));
            if (mask.distances) SKIFF_TRY(give(*mask.distances, sizes, logs_[i].distances(steps[i], mask)));
        }
    }
    const int32_t only_beam = 0;
    if (translation.beams) SKIFF_TRY(request_->set_parameter(*translation.beams, Element::i32, {1}, &only_beam));
    for (const Link& input : translation.inputs) {
        Sizes sizes = {cpu::real_size(input.type.shape[0], bindings)};
        for (int axis = 1; axis < input.type.rank(); axis++) sizes.push_back(input.type.size(axis));
        const void* data = cpu::address(input.place.resolve(bindings));
        // The CPU's plug-in skips all that leads to an empty result, and then loses its variables.
        if (sizes[0] == 0) {
            sizes[0] = 1;
            data = kept.emplace_back(input.type.inner_elements()).data();
        }
        SKIFF_TRY(request_->set_parameter(input.index, element_of(input.type.format), std::move(sizes), data));
    }
    return request_->run();
}

Status Session::store_results(const Translation& translation, const Bindings& bindings, WriteClock& clock) {
    for (const Link& output : translation.outputs) {
        SKIFF_ASSIGN(const std::span<const std::byte> bytes, request_->result(output.index));
        const int64_t expected = cpu::real_size(output.type.shape[0], bindings) *
                                 stored_bytes(output.type.format, output.type.inner_elements());
        if (expected == 0) continue;
        if (std::ssize(bytes) != expected)
            return fail("OpenVINO gave {} bytes for {}, not {}", bytes.size(), to_string(output.type), expected);
        std::ranges::copy(bytes, cpu::address(output.place.resolve(bindings)));
    }
    for (const PageWrite& write : translation.writes) {
        SKIFF_ASSIGN(const std::span<const std::byte> rows, request_->result(write.rows.index));
        std::span<const std::byte> queries;
        if (write.queries) {
            SKIFF_ASSIGN(queries, request_->result(*write.queries));
        }
        const BufferRef plane = write.rows.place.resolve(bindings);
        write_slots(write.rows.type, cpu::address(plane), slots_at(write.slots, bindings), as_floats(rows),
                    as_floats(queries));
        clock.note_write(plane.buffer);
    }
    agreed_at_ = clock.now();
    return {};
}

Status Session::run(const Translation& translation, const Bindings& bindings, WriteClock& clock) {
    if (!translation.groups.empty() && cpu::real_size(Symbol::tokens, bindings) == 0) return {};
    Status status = infer(translation, bindings, clock);
    if (status) status = store_results(translation, bindings, clock);
    if (!status) request_.reset();  // its variables may be half updated
    return status;
}

}  // namespace skiff::openvino
