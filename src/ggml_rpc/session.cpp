#include "ggml_rpc/session.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "base/strings.h"
#include "ggml_rpc/executor.h"

namespace skiff::ggml_rpc {
namespace {

constexpr std::chrono::seconds greeting_time(10);
constexpr uint64_t max_graph_bytes = 64 << 20;

class Session {
public:
    Session(const Socket& socket, const SessionOptions& options)
        : socket_(socket), options_(options), memory_(options.memory_limit), executors_(options.devices.size()) {}

    Status serve() {
        socket_.set_patience(greeting_time);
        for (std::byte code; true; requests_++) {
            SKIFF_ASSIGN(const bool has_more, socket_.receive_or_end({&code, 1}));
            if (!has_more) break;
            const auto command = static_cast<Command>(code);
            if (requests_ == 0 && command != Command::hello) return fail("it does not speak ggml's protocol");
            SKIFF_ASSIGN(const CommandInfo info, describe(command, options_.version));
            if (const Status taken = take_request(command, info); !taken) return taken.error().within(info.name);
        }
        if (requests_ == 1)
            return fail("it left on hearing version {} of the protocol; if it speaks another, give that to --ggml-rpc",
                        options_.version.major);
        for (const auto& executor : executors_)
            if (executor)
                log_message(LogLevel::info, "the client at {} has left, after {}", socket_.address(),
                            executor->summary());
        return {};
    }

private:
    Status take_request(Command command, const CommandInfo& info) {
        std::byte length[sizeof(uint64_t)];
        SKIFF_TRY(socket_.receive(length));
        const uint64_t bytes = load_little<uint64_t>(length), fixed_bytes = info.fixed_bytes;
        if (bytes < fixed_bytes || (bytes > fixed_bytes && !info.has_tail))
            return fail("the request has {} bytes, where version {} has {}", bytes, options_.version.major,
                        fixed_bytes);
        std::vector<std::byte> fixed(fixed_bytes);
        SKIFF_TRY(socket_.receive(fixed));
        Fields fields(fixed);
        return answer(command, fields, bytes - fixed_bytes);
    }

    Status answer(Command command, Fields& fields, uint64_t tail_bytes) {
        switch (command) {
            case Command::hello: return greet();
            case Command::device_count: return reply_numbers<uint32_t>({static_cast<uint32_t>(executors_.size())});
            case Command::get_alignment: return reply_for_device(fields, buffer_alignment);
            case Command::get_max_size: return reply_for_device(fields, INT64_MAX);
            case Command::get_device_memory: return report_memory(fields);
            case Command::get_alloc_size: return report_tensor_size(fields);
            case Command::alloc_buffer: return allocate(fields);
            case Command::buffer_get_base: return report_base(fields.take<uint64_t>());
            case Command::free_buffer: return release(fields.take<uint64_t>());
            case Command::buffer_clear: return clear(fields);
            case Command::init_tensor: SKIFF_TRY(memory_.locate(fields.take_tensor())); return acknowledge();
            case Command::set_tensor: return set_tensor(fields, tail_bytes);
            // Never known: the hash is easy to forge, which would let one client choose another's weights.
            case Command::set_tensor_hash: return reply_numbers<uint8_t>({0});
            case Command::memset_tensor: return fill_tensor(fields);
            case Command::get_tensor: return get_tensor(fields);
            case Command::copy_tensor: return copy_tensor(fields);
            case Command::graph_compute: return compute(fields, tail_bytes);
            case Command::graph_recompute: break;
        }
        SKIFF_ASSIGN(Executor* const executor, executor_for(fields.take<uint32_t>()));
        return executor->recompute();
    }

    Status reply(std::span<const std::byte> body) const {
        std::byte length[sizeof(uint64_t)];
        store_little<uint64_t>(length, body.size());
        return socket_.send(length, body);
    }
    template <class Number>
    Status reply_numbers(std::initializer_list<Number> numbers) const {
        return reply(std::as_bytes(std::span(numbers)));
    }
    Status acknowledge() const { return options_.version.acknowledges() ? reply({}) : Status(); }

    Status check_device(uint32_t device) const {
        if (device < executors_.size()) return {};
        return fail("there is no device {}: the worker lends {}", device, executors_.size());
    }

    // A device is opened only when needed, since clients connect anew for each of their first questions.
    Result<Executor*> executor_for(uint32_t device) {
        SKIFF_TRY(check_device(device));
        if (!executors_[device]) {
            SKIFF_ASSIGN(std::unique_ptr<Lease> lease,
                         Lease::open(options_.devices[device], {.threads = options_.threads}, options_.memory_limit));
            executors_[device] = std::make_unique<Executor>(std::move(lease), memory_, device);
        }
        return executors_[device].get();
    }

    // Minor version 0, since a client refuses a newer one than its own.
    Status greet() const {
        if (requests_ > 0) return fail("it has greeted before");
        socket_.set_patience({});
        const std::array<std::byte, 4 + transport_offer_bytes> greeting = {
            static_cast<std::byte>(options_.version.major)};
        return reply(greeting);
    }

    Status reply_for_device(Fields& fields, uint64_t number) const {
        SKIFF_TRY(check_device(fields.take<uint32_t>()));
        return reply_numbers({number});
    }

    Status report_memory(Fields& fields) {
        const auto index = fields.take<uint32_t>();
        SKIFF_ASSIGN(const Executor* executor, executor_for(index));
        const Device& device = executor->device();
        // On the CPU, a buffer and its mirrors take from the same memory.
        const int64_t copies = device.backend() == cpu_backend_name ? 2 : 1;
        const int64_t free = std::min(memory_.room(index), device.free_memory() / copies);
        return reply_numbers<int64_t>({free, free + memory_.used(index)});
    }

    Status report_tensor_size(Fields& fields) const {
        SKIFF_TRY(check_device(fields.take<uint32_t>()));
        SKIFF_ASSIGN(const Tensor tensor, measure(fields.take_tensor()));
        return reply_numbers({tensor.extent()});
    }

    // The one failure that the client can be told of.
    Status allocate(Fields& fields) {
        const auto device = fields.take<uint32_t>();
        const auto bytes = fields.take<uint64_t>();
        SKIFF_TRY(check_device(device));
        const Result<uint64_t> handle = memory_.allocate(device, bytes);
        if (handle) return reply_numbers({*handle, bytes});
        log_message(LogLevel::warning, "the client at {}: {}", socket_.address(), handle.error().message);
        return reply_numbers<uint64_t>({0, 0});
    }

    Status report_base(uint64_t handle) const {
        SKIFF_TRY(memory_.find(handle));
        return reply_numbers({handle});
    }

    Status release(uint64_t handle) {
        SKIFF_ASSIGN(const ClientMemory::Block* block, memory_.find(handle));
        if (const auto& executor = executors_[block->device]) executor->forget(handle);
        memory_.release(handle);
        return acknowledge();
    }

    void note_write(uint64_t buffer, uint64_t address, uint64_t bytes) {
        if (bytes == 0) return;
        for (const auto& executor : executors_)
            if (executor) executor->note_write(buffer, {address, address + bytes});
    }

    Status clear(Fields& fields) {
        const auto handle = fields.take<uint64_t>();
        SKIFF_ASSIGN(const ClientMemory::Block* block, memory_.find(handle));
        std::fill_n(block->data.get(), block->size, fields.take<std::byte>());
        note_write(handle, handle, block->size);
        return acknowledge();
    }

    Result<std::span<std::byte>> bytes_of(const WireTensor& wire, uint64_t offset, uint64_t count) const {
        SKIFF_ASSIGN(const Tensor tensor, memory_.locate(wire));
        if (const uint64_t extent = tensor.extent(); offset > extent || count > extent - offset)
            return fail("{} bytes at offset {} do not lie within the {} of tensor '{}'", count, offset, extent,
                        printable(wire.name));
        return std::span(tensor.data + offset, count);
    }

    Result<std::span<std::byte>> bytes_to_write(const WireTensor& wire, uint64_t offset, uint64_t count) {
        SKIFF_ASSIGN(const std::span<std::byte> bytes, bytes_of(wire, offset, count));
        note_write(wire.buffer, wire.address + offset, count);
        return bytes;
    }

    Status set_tensor(Fields& fields, uint64_t count) {
        const WireTensor wire = fields.take_tensor();
        if (options_.version.has_cache_flag()) fields.skip(1);
        SKIFF_ASSIGN(const std::span<std::byte> bytes, bytes_to_write(wire, fields.take<uint64_t>(), count));
        return socket_.receive(bytes);
    }

    Status fill_tensor(Fields& fields) {
        const WireTensor wire = fields.take_tensor();
        const auto offset = fields.take<uint64_t>(), count = fields.take<uint64_t>();
        SKIFF_ASSIGN(const std::span<std::byte> bytes, bytes_to_write(wire, offset, count));
        std::ranges::fill(bytes, fields.take<std::byte>());
        return acknowledge();
    }

    Status get_tensor(Fields& fields) const {
        const WireTensor wire = fields.take_tensor();
        const auto offset = fields.take<uint64_t>(), count = fields.take<uint64_t>();
        SKIFF_ASSIGN(const std::span<std::byte> bytes, bytes_of(wire, offset, count));
        return reply(bytes);
    }

    Status copy_tensor(Fields& fields) {
        SKIFF_ASSIGN(const Tensor source, memory_.locate(fields.take_tensor()));
        SKIFF_ASSIGN(const std::span<std::byte> bytes, bytes_to_write(fields.take_tensor(), 0, source.extent()));
        if (!bytes.empty()) std::memmove(bytes.data(), source.data, bytes.size());
        return reply_numbers<uint8_t>({1});
    }

    Status compute(Fields& fields, uint64_t bytes) {
        if (bytes > max_graph_bytes)
            return fail("a graph of {} bytes is above the limit of {}", bytes, format_bytes(max_graph_bytes));
        SKIFF_ASSIGN(Executor* const executor, executor_for(fields.take<uint32_t>()));
        std::vector<std::byte> graph(bytes);
        SKIFF_TRY(socket_.receive(graph));
        return executor->compute(std::move(graph));
    }

    const Socket& socket_;
    const SessionOptions& options_;
    ClientMemory memory_;
    std::vector<std::unique_ptr<Executor>> executors_;  // by device
    int64_t requests_ = 0;
};

}  // namespace

Status serve_client(const Socket& socket, const SessionOptions& options) { return Session(socket, options).serve(); }

}  // namespace skiff::ggml_rpc
