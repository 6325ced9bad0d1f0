// Context::save_state() and restore_state(): what goes from the cache into a state file, and back.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/host.h"
#include "base/numeric.h"
#include "base/strings.h"
#include "engine/adapters.h"
#include "engine/context.h"
#include "engine/state_file.h"
#include "formats/file_order.h"

namespace skiff {
namespace {

static_assert(page_tokens == 64, "version 1 of the file counts in pages of 64 entries");

constexpr int64_t transfer_bytes = 8 << 20;

// Steps wait while a state is copied, and faults on small pages would take longer than the copy.
void prefer_huge_pages(std::byte* start, size_t bytes) {
    const size_t lead = -reinterpret_cast<uintptr_t>(start) % huge_page;
    if (bytes > lead) madvise(start + lead, (bytes - lead) / huge_page * huge_page, MADV_HUGEPAGE);
}

SavedPlane describe(const Plane& plane, const CacheShape& shape) {
    SavedPlane saved = {plane.name, std::string(info(plane.type.format).name)};
    saved.width = plane.type.inner_elements();
    if (!plane.group) return saved;
    saved.window = shape.groups[*plane.group].window;
    saved.tokens_per_entry = shape.groups[*plane.group].tokens_per_entry;
    saved.heads = plane.type.size(1);
    saved.width = plane.type.width();
    return saved;
}

// What the file holds of one plane, to take a sequence from one length to a later one.
struct Portion {
    Portion(const Plane& held, const CacheShape& shape, int64_t from, int64_t to) : plane(held) {
        if (!plane.group) return;
        const GroupShape& group = shape.groups[*plane.group];
        first_page = std::max(group.first_page(to), group.entries(from) / page_tokens);
        count = group.entries(to) > group.entries(from) ? group.end_page(to) - first_page : 0;
        heads = plane.type.size(1);
        unused_bytes = (group.end_page(to) * page_tokens - group.entries(to)) * (head_bytes() / page_tokens);
    }

    int64_t head_bytes() const { return plane.plain_unit_bytes() / heads; }
    // Of each head of a unit. The last page's unused rows are left out, since they may hold another's tokens.
    int64_t kept_bytes(int64_t unit) const { return head_bytes() - (unit == count - 1 ? unused_bytes : 0); }
    int64_t bytes() const { return count == 0 ? 0 : count * plane.plain_unit_bytes() - heads * unused_bytes; }
    int64_t batch() const { return std::max<int64_t>(1, transfer_bytes / plane.plain_unit_bytes()); }

    // `slot` stands for itself.
    std::span<const int32_t> units(const Cache& cache, SequenceId sequence, const SlotId& slot) const {
        return plane.group ? cache.pages(sequence, *plane.group).subspan(first_page, count) : std::span(&slot, 1);
    }

    const Plane& plane;
    int64_t first_page = 0, count = 1, heads = 1, unused_bytes = 0;
};

int64_t data_bytes(std::span<const Plane* const> planes, const CacheShape& shape, std::span<const int64_t> points) {
    int64_t bytes = 0, from = 0;
    for (const int64_t point : points) {
        for (const Plane* plane : planes) bytes += Portion(*plane, shape, from, point).bytes();
        from = point;
    }
    return bytes;
}

Status save_portion(Runtime& runtime, const Portion& portion, std::span<const int32_t> units,
                    std::vector<std::byte>& plain, const std::function<Status(std::span<const std::byte>)>& write) {
    for (int64_t first = 0; first < portion.count; first += portion.batch()) {
        const int64_t count = std::min(portion.batch(), portion.count - first);
        plain.resize(count * portion.plane.plain_unit_bytes());
        SKIFF_TRY(runtime.read_units(portion.plane, units.subspan(first, count), plain));
        swap_file_order(portion.plane.type.format, plain);
        size_t size = 0;
        for (int64_t head = 0; head < count * portion.heads; head++) {
            const int64_t kept = portion.kept_bytes(first + head / portion.heads);
            if (size != static_cast<size_t>(head * portion.head_bytes()))
                std::memmove(&plain[size], &plain[head * portion.head_bytes()], kept);
            size += kept;
        }
        SKIFF_TRY(write(std::span(plain).first(size)));
    }
    return {};
}

Status restore_portion(Runtime& runtime, const Portion& portion, std::span<const int32_t> units,
                       const std::byte* data) {
    std::vector<std::byte> plain;
    for (int64_t first = 0; first < portion.count; first += portion.batch()) {
        const int64_t count = std::min(portion.batch(), portion.count - first);
        plain.assign(count * portion.plane.plain_unit_bytes(), std::byte{});
        for (int64_t head = 0; head < count * portion.heads; head++) {
            const int64_t kept = portion.kept_bytes(first + head / portion.heads);
            std::memcpy(&plain[head * portion.head_bytes()], data, kept);
            data += kept;
        }
        swap_file_order(portion.plane.type.format, plain);
        SKIFF_TRY(runtime.write_units(portion.plane, units.subspan(first, count), plain));
    }
    return {};
}

Status check_identity(uint64_t saved, uint64_t own, const ModelInfo& model) {
    if (saved == own) return {};
    if ((saved ^ own) != 1 || model.long_rope_above == 0)
        return fail("it was saved from another model, or with other adapters");
    return fail("it was saved with a context on the other side of {} tokens, where this model's rope factors change",
                model.long_rope_above);
}

// The context's planes, in the file's order.
Result<std::vector<const Plane*>> match_planes(const StateFile& file, std::span<const Plane> planes,
                                               const CacheShape& shape) {
    std::vector<const Plane*> matched;
    for (const SavedPlane& saved : file.header.planes) {
        const auto plane = std::ranges::find(planes, saved.name, &Plane::name);
        if (plane == planes.end() || std::ranges::count(matched, &*plane) > 0)
            return fail("it holds {}, for which this model's cache has no place", printable(saved.name));
        const SavedPlane own = describe(*plane, shape);
        if (saved.format != own.format)
            return fail("it was saved with another cache type: {} is {} there and {} here", own.name,
                        printable(saved.format), own.format);
        if (saved != own) return fail("it holds {} in another shape than this model's cache", own.name);
        matched.push_back(&*plane);
    }
    if (matched.size() != planes.size())
        return fail("it holds only {} of the {} tensors of this model's cache", matched.size(), planes.size());
    if (const int64_t bytes = data_bytes(matched, shape, file.header.points); bytes != std::ssize(file.data.bytes))
        return fail("it is damaged: it has {} bytes of data, and should have {}", file.data.bytes.size(), bytes);
    return matched;
}

}  // namespace

// What a file calls the model. Its lowest bit is flipped by long rope factors, since they change every key.
Result<uint64_t> Context::identity() {
    if (!fingerprint_) {
        SKIFF_ASSIGN(const uint64_t sum, fingerprint(*file_));
        SKIFF_ASSIGN(const uint64_t adapters, fingerprint(options_.adapters));
        fingerprint_ = sum + adapters;
    }
    const int64_t threshold = model_.long_rope_above;
    return *fingerprint_ ^ static_cast<uint64_t>(threshold > 0 && options_.context_tokens > threshold);
}

Result<StateHeader> Context::describe_state(SequenceId sequence) {
    const std::span<const Token> tokens = cache_.tokens(sequence);
    StateHeader header = {.tokens = {tokens.begin(), tokens.end()}, .points = {length(sequence)}};
    SKIFF_ASSIGN(header.model, identity());
    // Without this point, the same prompt could not be answered again: its last token must be run for the logits.
    if (const int64_t prompt = cache_.prompt_snapshot(sequence); prompt > 0)
        header.points.insert(header.points.begin(), prompt);
    for (const Plane& plane : runtime_->planes()) header.planes.push_back(describe(plane, cache_.shape()));
    return header;
}

int64_t Context::state_bytes(const StateHeader& header) const {
    std::vector<const Plane*> planes;
    for (const Plane& plane : runtime_->planes()) planes.push_back(&plane);
    return data_bytes(planes, cache_.shape(), header.points);
}

Status Context::read_state(SequenceId sequence, const StateHeader& header,
                           const std::function<Status(std::span<const std::byte>)>& write) {
    const std::span<const Plane> planes = runtime_->planes();
    std::vector<std::byte> plain;
    int64_t from = 0;
    for (const int64_t point : header.points) {
        const SequenceId copy = cache_.fork(sequence);
        cache_.truncate(copy, point);
        const SlotId slot = cache_.slot(copy);
        Status status;
        for (size_t i = 0; status && i < planes.size(); i++) {
            const Portion portion(planes[i], cache_.shape(), from, point);
            status = save_portion(*runtime_, portion, portion.units(cache_, copy, slot), plain, write);
        }
        cache_.free(copy);
        SKIFF_TRY(status);
        from = point;
    }
    return {};
}

Status Context::save_state(SequenceId sequence, const std::string& path) {
    if (length(sequence) == 0) return fail("a sequence without tokens has no state to save");
    SKIFF_ASSIGN(const StateHeader header, describe_state(sequence));
    SKIFF_ASSIGN(StateWriter writer, StateWriter::create(path, header, state_bytes(header)));
    SKIFF_TRY(read_state(sequence, header, [&](std::span<const std::byte> bytes) { return writer.write(bytes); }));
    return writer.finish();
}

Result<StateFile> Context::copy_state(SequenceId sequence) {
    SKIFF_ASSIGN(StateHeader header, describe_state(sequence));
    std::vector<std::byte> data;
    data.reserve(state_bytes(header));
    prefer_huge_pages(data.data(), data.capacity());
    SKIFF_TRY(read_state(sequence, header, [&](std::span<const std::byte> bytes) {
        data.insert(data.end(), bytes.begin(), bytes.end());
        return Status();
    }));
    return StateFile{std::move(header), SharedBytes::adopt(std::move(data))};
}

Result<SequenceId> Context::restore_state(const std::string& path) {
    SKIFF_ASSIGN(const StateFile file, StateFile::open(path));
    Result<SequenceId> sequence = restore_state(file, std::ssize(file.header.tokens));
    if (!sequence) return sequence.error().within(path);
    return sequence;
}

Result<SequenceId> Context::restore_state(const StateFile& state, int64_t wanted) {
    SKIFF_ASSIGN(const uint64_t own, identity());
    SKIFF_TRY(check_identity(state.header.model, own, model_));
    SKIFF_ASSIGN(const std::vector<const Plane*> planes, match_planes(state, runtime_->planes(), cache_.shape()));
    const std::vector<int64_t>& points = state.header.points;
    // If nothing is forgotten, any run of whole pages can be taken from the state.
    const bool by_pages = !cache_.forgets() && points.size() == 1;
    const int64_t end = by_pages ? std::min(points[0], ceil_div(wanted, page_tokens) * page_tokens)
                                 : *std::ranges::lower_bound(points, wanted);
    const std::span<const Token> tokens = std::span(state.header.tokens).first(end);
    SKIFF_TRY(check_tokens(tokens.first(by_pages ? wanted : end)));

    SequenceId sequence = by_pages ? reuse_prefix(tokens) : create_sequence();
    if (const int64_t cached = length(sequence); cached < end && cached % page_tokens != 0) {
        retire(sequence);
        sequence = reuse_prefix(tokens.first(cached - cached % page_tokens));
    }
    const Chunk rest = {sequence, tokens.subspan(length(sequence))};
    Status status;
    if (!has_room({&rest, 1})) status = fail("the cache has no room for its {} tokens", tokens.size());
    const std::byte* data = state.data.bytes.data();
    for (size_t point = 0; status && length(sequence) < end; point++) {
        const int64_t from = length(sequence), to = std::min(points[point], end);
        const Growth growth = {sequence, to - from};
        status = reserve({&growth, 1});
        const std::span<const SlotId> slots = cache_.reserved_slots(sequence);
        const SlotId slot = slots.empty() ? no_slot : slots[0];
        for (size_t i = 0; status && i < planes.size(); i++) {
            const Portion stored(*planes[i], cache_.shape(), point == 0 ? 0 : points[point - 1], points[point]);
            const Portion portion(*planes[i], cache_.shape(), from, to);
            const int64_t skipped = (portion.first_page - stored.first_page) * planes[i]->plain_unit_bytes();
            status = restore_portion(*runtime_, portion, portion.units(cache_, sequence, slot), data + skipped);
            data += stored.bytes();
        }
        cache_.commit(sequence, tokens.subspan(from, status ? growth.tokens : 0));
        cache_.drop_margin(sequence);
        if (status && to < points.back()) cache_.snapshot(sequence, SnapshotKind::prompt);
    }
    if (status) return sequence;
    by_pages ? retire(sequence) : free(sequence);
    return status.error();
}

}  // namespace skiff
