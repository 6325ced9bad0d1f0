// The Runtime's side of the cache: giving planes memory, and copying their pages and slots.
#include <algorithm>

#include "base/numeric.h"
#include "runtime/runtime.h"

namespace skiff {
namespace {

Status export_units(const Device& device, const PlanePart& part, std::span<const std::byte> stored,
                    std::span<std::byte> plain) {
    if (const auto* remote = dynamic_cast<const Remote*>(&device))
        return remote->export_pages(part.type, stored, plain);
    for (int64_t i = 0; i < std::ssize(stored) / part.unit_bytes; i++)
        device.export_page(part.type, &stored[i * part.unit_bytes], &plain[i * part.plain_unit_bytes()]);
    return {};
}

Status import_units(const Device& device, const PlanePart& part, std::span<const std::byte> plain,
                    std::span<std::byte> stored) {
    if (const auto* remote = dynamic_cast<const Remote*>(&device))
        return remote->import_pages(part.type, plain, stored);
    for (int64_t i = 0; i < std::ssize(stored) / part.unit_bytes; i++)
        device.import_page(part.type, &plain[i * part.plain_unit_bytes()], &stored[i * part.unit_bytes]);
    return {};
}

}  // namespace

void Runtime::list_planes(const PlacedModel& placed) {
    std::vector<std::vector<TensorType>> types(devices_.size());
    for (int device = 0; device < std::ssize(devices_); device++) types[device] = lay_out(placed, device, limits_);
    planes_.clear();
    for (size_t i = 0; i < placed.model.sources.size(); i++) {
        const auto* paged = std::get_if<PageSource>(&placed.model.sources[i]);
        for (int device = 0; device < std::ssize(devices_); device++) {
            if (!placement_.holds[device][i] || !is_plane(placed.model.sources[i])) continue;
            const TensorType& type = types[device][i];
            if (paged && paged->continues)
                planes_.back().type.shape[1] = planes_.back().type.size(1) + type.size(1);
            else
                planes_.push_back(
                    {placed.model.graph.inputs()[i].name, type, paged ? std::optional(paged->group) : std::nullopt});
            planes_.back().parts.push_back(
                {type, device, shards_[device]->inputs[i].get(), devices_[device]->bytes_for(type, {}) / type.size(0)});
        }
    }
    committed_pages_.assign(limits_.pages.size(), 0);
    committed_slots_ = 0;
}

Status Runtime::commit_units(std::optional<int> group, int64_t count, int64_t& committed) {
    if (count <= committed) return {};
    for (const Plane& plane : planes_) {
        if (plane.group != group) continue;
        SKIFF_ASSERT(count <= plane.type.size(0));
        for (const PlanePart& part : plane.parts) SKIFF_TRY(part.buffer->commit(count * part.unit_bytes));
    }
    committed = count;
    return {};
}

Status Runtime::commit(std::span<const int64_t> pages, int64_t slots) {
    SKIFF_TRY(damage_);
    Status status = commit_units(std::nullopt, slots, committed_slots_);
    for (int group = 0; status && group < std::ssize(pages); group++)
        status = commit_units(group, pages[group], committed_pages_[group]);
    if (status) return {};
    return status.error().within(fmt::format("growing the cache to {} tokens", pages[0] * page_tokens));
}

Status Runtime::copy_page(int group, int32_t from, int32_t to) {
    SKIFF_ASSERT(from < committed_pages_[group] && to < committed_pages_[group]);
    SKIFF_TRY(guard(pipeline_.enqueue_all()));
    for (const Plane& plane : planes_) {
        if (plane.group != group) continue;
        for (const auto& [type, device, buffer, bytes] : plane.parts)
            SKIFF_TRY(shards_[device]->stream->copy({buffer, to * bytes}, {buffer, from * bytes}, bytes));
    }
    return {};
}

// With other memory than the device's own kind, a driver would wait for each page.
Result<std::span<std::byte>> Runtime::transfer_room(int device, int64_t bytes) {
    std::unique_ptr<HostBuffer>& room = shards_[device]->transfers;
    if (!room || std::ssize(room->bytes()) < bytes) {
        SKIFF_ASSIGN(room, devices_[device]->allocate_host(round_up(bytes, 1 << 20)));
    }
    return room->bytes().first(bytes);
}

Status Runtime::read_part(const PlanePart& part, std::span<const int32_t> units, std::span<std::byte> plain) {
    const int64_t bytes = part.unit_bytes, count = std::ssize(units);
    SKIFF_ASSERT(std::ssize(plain) == count * part.plain_unit_bytes());
    SKIFF_TRY(damage_);
    SKIFF_ASSIGN(const std::span<std::byte> stored, transfer_room(part.device, count * bytes));
    Stream& stream = *shards_[part.device]->stream;
    Status status = guard(pipeline_.enqueue_all());
    for (int64_t i = 0; status && i < count; i++)
        status = stream.read(stored.subspan(i * bytes, bytes), {part.buffer, units[i] * bytes});
    SKIFF_TRY(finish());
    SKIFF_TRY(status);
    return export_units(*devices_[part.device], part, stored, plain);
}

Status Runtime::write_part(const PlanePart& part, std::span<const int32_t> units, std::span<const std::byte> plain) {
    const int64_t bytes = part.unit_bytes, count = std::ssize(units);
    SKIFF_ASSERT(std::ssize(plain) == count * part.plain_unit_bytes());
    SKIFF_TRY(damage_);
    SKIFF_ASSIGN(const std::span<std::byte> stored, transfer_room(part.device, count * bytes));
    SKIFF_TRY(import_units(*devices_[part.device], part, plain, stored));
    Stream& stream = *shards_[part.device]->stream;
    Status status = guard(pipeline_.enqueue_all());
    for (int64_t i = 0; status && i < count; i++)
        status = stream.write({part.buffer, units[i] * bytes}, stored.subspan(i * bytes, bytes));
    SKIFF_TRY(finish());
    return status;
}

// A plain page has its heads one after another, so each part is a run of it.
Status Runtime::read_units(const Plane& plane, std::span<const int32_t> units, std::span<std::byte> plain) {
    if (plane.parts.size() == 1) return read_part(plane.parts[0], units, plain);
    size_t start = 0;
    for (const PlanePart& part : plane.parts) {
        const size_t bytes = part.plain_unit_bytes();
        std::vector<std::byte> own(units.size() * bytes);
        SKIFF_TRY(read_part(part, units, own));
        for (size_t i = 0; i < units.size(); i++)
            std::copy_n(&own[i * bytes], bytes, &plain[i * plane.plain_unit_bytes() + start]);
        start += bytes;
    }
    return {};
}

Status Runtime::write_units(const Plane& plane, std::span<const int32_t> units, std::span<const std::byte> plain) {
    if (plane.parts.size() == 1) return write_part(plane.parts[0], units, plain);
    size_t start = 0;
    for (const PlanePart& part : plane.parts) {
        const size_t bytes = part.plain_unit_bytes();
        std::vector<std::byte> own(units.size() * bytes);
        for (size_t i = 0; i < units.size(); i++)
            std::copy_n(&plain[i * plane.plain_unit_bytes() + start], bytes, &own[i * bytes]);
        SKIFF_TRY(write_part(part, units, own));
        start += bytes;
    }
    return {};
}

}  // namespace skiff
