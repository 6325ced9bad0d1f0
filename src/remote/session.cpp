#include "remote/session.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "device/compile.h"
#include "remote/graph_coding.h"
#include "remote/validation.h"

namespace skiff::remote {
namespace {

constexpr int64_t max_buffer_bytes = int64_t{1} << 48;
constexpr size_t max_plans = 1 << 14, max_buffers = 1 << 16;

Error stale(std::string_view kind, int64_t handle) {
    return fail("stale handle: {} {} was released, or never existed", kind, handle);
}

}  // namespace

Result<std::unique_ptr<Session>> Session::open(std::unique_ptr<Device> device, int64_t memory_limit,
                                               WeightStore& store) {
    std::unique_ptr<Session> session(new Session(std::move(device), memory_limit, store));
    SKIFF_ASSIGN(session->stream_, session->device_->create_stream());
    return session;
}

Bytes Session::answer(std::span<const std::byte> request) {
    Reader reader(request);
    Status status;
    while (status && !reader.at_end()) status = run(reader);
    if (const Status finished = stream_->finish(); status) status = finished;
    Writer reply;
    reply.number(status.ok());
    if (!status) reply.text(status.error().message);
    for (size_t i = 0; status && i < results_.size(); i++) reply.raw(results_[i]);
    results_.clear();
    result_bytes_ = 0;
    return std::move(reply.bytes);
}

Status Session::run(Reader& reader) {
    const auto command = static_cast<Command>(reader.number(0, static_cast<int>(Command::release)));
    SKIFF_TRY(reader.status());
    switch (command) {
        case Command::free_memory: return give(std::min(device_->free_memory(), memory_limit_ - held_bytes_));
        case Command::read_bandwidth: {
            SKIFF_ASSIGN(const double bandwidth, device_->measure_read_bandwidth());
            return give(static_cast<int64_t>(bandwidth));
        }
        case Command::layout_for: {
            const TensorType type = read_type(reader);
            const auto use = static_cast<Use>(reader.number(0, static_cast<int>(Use::filters)));
            SKIFF_TRY(reader.status());
            return give(static_cast<int64_t>(checked_layout(*device_, type, use)));
        }
        case Command::bytes_for: {
            const TensorType type = read_type(reader);
            const Bounds bounds = read_bounds(reader);
            SKIFF_TRY(reader.status());
            return give(checked_bytes(*device_, type, bounds));
        }
        case Command::convert_pages: return convert_pages(reader);
        case Command::allocate:
        case Command::reserve: return give(allocate(reader, command == Command::allocate));
        case Command::commit: return commit(reader);
        case Command::offer_weight: return give(offer_weight(reader));
        case Command::send_weight: return give(receive_weight(reader));
        case Command::measure_workspace:
        case Command::compile: return schedule(reader, command == Command::compile);
        case Command::bind: return bind(reader);
        case Command::launch: return launch(reader);
        case Command::write:
        case Command::read:
        case Command::copy:
        case Command::fill: return transfer(reader, command);
        case Command::release: break;
    }
    return release(reader);
}

Status Session::give(const Result<int64_t>& number) {
    SKIFF_TRY(number);
    SKIFF_ASSIGN(const std::span<std::byte> room, give_bytes(sizeof(int64_t)));
    std::ranges::copy(Writer().number(*number).bytes, room.begin());
    return {};
}

Result<std::span<std::byte>> Session::give_bytes(int64_t bytes) {
    if (bytes >= max_message_bytes - result_bytes_ - int64_t{sizeof(int64_t)})
        return fail("a reply would be longer than {}", format_bytes(max_message_bytes));
    result_bytes_ += bytes;
    return std::span(results_.emplace_back(bytes));
}

Status Session::check_room(int64_t bytes) const {
    if (buffers_.size() == max_buffers) return fail("a client may have at most {} buffers", max_buffers);
    if (bytes <= memory_limit_ - held_bytes_) return {};
    return fail("out of memory: {} more are needed, and this client has {} of its {} left", format_bytes(bytes),
                format_bytes(memory_limit_ - held_bytes_), format_bytes(memory_limit_));
}

int64_t Session::hold(HeldBuffer buffer) {
    held_bytes_ += buffer.bytes;
    buffers_.emplace(++last_handle_, std::move(buffer));
    return last_handle_;
}

Result<Session::HeldBuffer*> Session::find_buffer(int64_t handle) {
    const auto found = buffers_.find(handle);
    if (found == buffers_.end()) return stale("buffer", handle);
    return &found->second;
}

Result<Session::HeldPlan*> Session::find_plan(int64_t handle) {
    const auto found = plans_.find(handle);
    if (found == plans_.end()) return stale("plan", handle);
    return &found->second;
}

Result<BufferRef> Session::locate(Place place, int64_t bytes, Access access, const TensorType* type) {
    SKIFF_ASSIGN(const HeldBuffer* held, find_buffer(place.handle));
    if (held->weight && (!type || *type != *held->weight || access == Access::write))
        return fail("buffer {} is a weight, which plans may only read as {}", place.handle, to_string(*held->weight));
    const int64_t end = type && !type->shape[0].is_symbol() ? held->bytes : held->committed;
    if (place.offset < 0 || place.offset > end || bytes > end - place.offset)
        return fail("{} bytes at {} lie outside buffer {}, which has {}", bytes, place.offset, place.handle, end);
    return BufferRef{held->buffer.get(), place.offset};
}

// Reserved bytes count in full: some devices take their memory at once.
Result<int64_t> Session::allocate(Reader& reader, bool commits) {
    const int64_t bytes = reader.number(0, max_buffer_bytes);
    SKIFF_TRY(reader.status());
    SKIFF_TRY(check_room(bytes));
    SKIFF_ASSIGN(std::unique_ptr<Buffer> buffer, commits ? device_->allocate(bytes) : device_->reserve(bytes));
    return hold({std::move(buffer), bytes, commits ? bytes : 0});
}

Status Session::commit(Reader& reader) {
    SKIFF_ASSIGN(HeldBuffer* const held, find_buffer(reader.number()));
    const int64_t bytes = reader.number(0, held->bytes);
    SKIFF_TRY(reader.status());
    if (bytes <= held->committed) return {};
    SKIFF_TRY(held->buffer->commit(bytes));
    held->committed = bytes;
    return {};
}

Result<int64_t> Session::offer_weight(Reader& reader) {
    upload_.reset();
    Upload upload = {read_type(reader)};
    std::ranges::copy(reader.raw(upload.digest.size()), upload.digest.begin());
    SKIFF_TRY(reader.status());
    SKIFF_ASSIGN(upload.held_bytes, checked_bytes(*device_, upload.type, {}, Contents::weight));
    SKIFF_TRY(check_room(upload.held_bytes));
    const std::optional<SharedBytes> kept = store_.find(upload.digest);
    if (kept && std::ssize(kept->bytes) == stored_bytes(upload.type.format, upload.type.elements({})))
        return load(upload.type, upload.held_bytes, *kept);
    upload_ = std::move(upload);
    return 0;
}

Result<int64_t> Session::receive_weight(Reader& reader) {
    const std::span<const std::byte> piece = reader.data();
    SKIFF_TRY(reader.status());
    if (!upload_) return fail("no weight was offered");
    const int64_t size = stored_bytes(upload_->type.format, upload_->type.elements({}));
    if (std::ssize(piece) > size - std::ssize(upload_->received)) return fail("a weight is longer than its type");
    upload_->received.insert(upload_->received.end(), piece.begin(), piece.end());
    if (std::ssize(upload_->received) < size) return 0;

    Upload upload = *std::exchange(upload_, std::nullopt);
    SKIFF_ASSIGN(const Digest digest, digest_of(upload.received));
    if (digest != upload.digest) return fail("a weight arrived with another SHA-256 than was announced");
    store_.keep(digest, upload.received);
    return load(upload.type, upload.held_bytes, SharedBytes::adopt(std::move(upload.received)));
}

Result<int64_t> Session::load(const TensorType& type, int64_t held_bytes, const SharedBytes& source) {
    SKIFF_TRY(check_room(held_bytes));
    SKIFF_ASSIGN(std::unique_ptr<Buffer> buffer, device_->load(type, source));
    return hold({std::move(buffer), held_bytes, held_bytes, type});
}

Status Session::convert_pages(Reader& reader) {
    const TensorType type = read_type(reader);
    const bool exports = reader.number(0, 1) != 0;
    const std::span<const std::byte> given = reader.data();
    SKIFF_TRY(reader.status());
    SKIFF_ASSIGN(const int64_t all_bytes, checked_bytes(*device_, type, {}, Contents::pages));
    if (type.layout == Layout::plain) return fail("plain pages need no converting");
    const int64_t stored = all_bytes / type.size(0), plain = stored_bytes(type.format, type.inner_elements());
    const int64_t from = exports ? stored : plain, to = exports ? plain : stored, pages = std::ssize(given) / from;
    if (pages * from != std::ssize(given)) return fail("{} bytes are not whole pages", given.size());
    const Bytes aligned(given.begin(), given.end());
    SKIFF_ASSIGN(const std::span<std::byte> result, give_bytes(pages * to));
    const auto convert = exports ? &Device::export_page : &Device::import_page;
    for (int64_t page = 0; page < pages; page++) (*device_.*convert)(type, &aligned[page * from], &result[page * to]);
    return {};
}

Status Session::schedule(Reader& reader, bool keeps_plan) {
    Graph graph = read_graph(reader);
    const Bounds bounds = read_bounds(reader);
    SKIFF_TRY(reader.status());
    SKIFF_TRY(check_graph(*device_, graph, bounds));
    if (!keeps_plan) return give(measure_workspace(*device_, graph, bounds));
    if (plans_.size() == max_plans) return fail("a client may have at most {} plans", max_plans);
    SKIFF_ASSIGN(std::unique_ptr<Plan> plan, compile(*device_, graph, bounds));
    const int64_t workspace_bytes = plan->schedule().workspace_bytes;
    plans_.emplace(++last_handle_, HeldPlan{std::move(graph), std::move(plan)});
    SKIFF_TRY(give(last_handle_));
    return give(workspace_bytes);
}

Status Session::bind(Reader& reader) {
    SKIFF_ASSIGN(HeldPlan* const held, find_plan(reader.number()));
    const Graph& graph = held->graph;
    const Bounds bounds = held->plan->schedule().bounds;
    Bindings bindings;
    std::vector<int64_t> handles;
    const auto take = [&](BufferRef& target, int64_t bytes, Access access, const TensorType* type = nullptr) -> Status {
        const Place place = {reader.number(), reader.number()};
        SKIFF_TRY(reader.status());
        if (place.offset % tensor_alignment != 0) return fail("a tensor at offset {} is misaligned", place.offset);
        SKIFF_ASSIGN(target, locate(place, bytes, access, type));
        handles.push_back(place.handle);
        return {};
    };
    const std::vector<bool> is_written = written_inputs(graph);
    for (size_t i = 0; i < is_written.size(); i++) {
        const TensorType& type = graph.inputs()[i].value.type;
        SKIFF_TRY(take(bindings.inputs.emplace_back(), device_->bytes_for(type, bounds),
                       is_written[i] ? Access::write : Access::read, &type));
    }
    for (const Value& output : graph.outputs())
        SKIFF_TRY(take(bindings.outputs.emplace_back(), device_->bytes_for(output.type, bounds), Access::write));
    SKIFF_TRY(take(bindings.workspace, held->plan->schedule().workspace_bytes, Access::write));
    SKIFF_TRY(take(bindings.counts, symbol_count * sizeof(int32_t), Access::read));
    held->bindings = std::move(bindings);
    held->bound_buffers = std::move(handles);
    return {};
}

Status Session::launch(Reader& reader) {
    const int64_t handle = reader.number();
    SKIFF_ASSIGN(HeldPlan* const held, find_plan(handle));
    if (!held->bindings) return fail("plan {} has no buffers yet", handle);
    for (const int64_t buffer : held->bound_buffers) SKIFF_TRY(find_buffer(buffer));
    return stream_->launch(*held->plan, *held->bindings);
}

Status Session::transfer(Reader& reader, Command command) {
    const Place place = {reader.number(), reader.number()};
    const Place source = command == Command::copy ? Place{reader.number(), reader.number()} : Place{};
    const auto value = static_cast<std::byte>(command == Command::fill ? reader.number(0, UINT8_MAX) : 0);
    const int64_t bytes = reader.number(0, max_buffer_bytes);
    const std::span<const std::byte> data = reader.raw(command == Command::write ? bytes : 0);
    SKIFF_TRY(reader.status());
    SKIFF_ASSIGN(const BufferRef memory, locate(place, bytes, command == Command::read ? Access::read : Access::write));
    if (bytes == 0) return {};
    if (command == Command::write) return stream_->write(memory, data);
    if (command == Command::fill) return stream_->fill(memory, value, bytes);
    if (command == Command::read) {
        SKIFF_ASSIGN(const std::span<std::byte> result, give_bytes(bytes));
        return stream_->read(result, memory);
    }
    SKIFF_ASSIGN(const BufferRef from, locate(source, bytes, Access::read));
    return stream_->copy(memory, from, bytes);
}

Status Session::release(Reader& reader) {
    const int64_t handle = reader.number();
    SKIFF_TRY(stream_->finish());
    if (plans_.erase(handle) > 0) return {};
    SKIFF_ASSIGN(const HeldBuffer* held, find_buffer(handle));
    held_bytes_ -= held->bytes;
    buffers_.erase(handle);
    return {};
}

}  // namespace skiff::remote
