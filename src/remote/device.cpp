#include "remote/device.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/numeric.h"
#include "device/remote.h"
#include "remote/digest.h"
#include "remote/graph_coding.h"

namespace skiff::remote {
namespace {

// A cache grows by this much of each plane at a time, since each growth is a round trip.
constexpr int64_t commit_step_bytes = 2 << 20;

Writer request(Command command) { return std::move(Writer().command(command)); }

// Something that the worker holds for us.
class Handle {
public:
    Handle(Client& owner, int64_t given) : client(owner), number(given) {}
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle() { static_cast<void>(client.enqueue(request(Command::release).number(number))); }

    Client& client;
    const int64_t number;
};

class RemoteBuffer : public Buffer {
public:
    RemoteBuffer(Client& client, int64_t number, int64_t reserved = 0) : handle(client, number), reserved_(reserved) {}

    Status commit(int64_t bytes) override {
        const int64_t end = std::min(round_up(bytes, commit_step_bytes), reserved_);
        if (end <= committed_) return {};
        SKIFF_TRY(handle.client.ask(request(Command::commit).number(handle.number).number(end)));
        committed_ = end;
        return {};
    }

    Handle handle;

private:
    int64_t reserved_, committed_ = 0;
};

class RemotePlan : public Plan {
public:
    RemotePlan(Client& client, int64_t number, Schedule schedule) : Plan(std::move(schedule)), handle(client, number) {}

    Handle handle;
    Bytes last_binding;
};

class RemoteStream : public Stream {
public:
    explicit RemoteStream(Client& client) : client_(client) {}

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        for (int64_t at = 0; at < std::ssize(source); at += piece_bytes)
            SKIFF_TRY(client_.enqueue(about(Command::write, destination + at).data(piece_of(source, at))));
        return {};
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        for (int64_t at = 0; at < std::ssize(destination); at += piece_bytes) {
            const std::span<std::byte> piece = piece_of(destination, at);
            SKIFF_TRY(client_.enqueue(about(Command::read, source + at).number(std::ssize(piece)), piece));
        }
        return {};
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        Writer command = about(Command::copy, destination);
        add_place(command, source);
        return client_.enqueue(command.number(bytes));
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        return client_.enqueue(about(Command::fill, destination).number(static_cast<int>(value)).number(bytes));
    }

    Status launch(Plan& plan, const Bindings& bindings) override {
        auto& own = static_cast<RemotePlan&>(plan);
        binding_.bytes.clear();
        binding_.command(Command::bind).number(own.handle.number);
        for (const auto* places : {&bindings.inputs, &bindings.outputs})
            for (const BufferRef& place : *places) add_place(binding_, place);
        add_place(binding_, bindings.workspace);
        add_place(binding_, bindings.counts);
        if (binding_.bytes != own.last_binding) {
            SKIFF_TRY(client_.enqueue(binding_));
            own.last_binding = binding_.bytes;
        }
        return client_.enqueue(request(Command::launch).number(own.handle.number));
    }

    Result<std::vector<double>> profile(Plan& /*plan*/, const Bindings& /*bindings*/) override {
        return fail("a worker's kernels cannot be timed from here: run this on its machine");
    }
    Status finish() override { return client_.finish(); }

    template <class Byte>
    static std::span<Byte> piece_of(std::span<Byte> whole, int64_t at) {
        return whole.subspan(at, std::min(piece_bytes, std::ssize(whole) - at));
    }

private:
    void add_place(Writer& command, BufferRef place) const {
        const Handle& handle = static_cast<RemoteBuffer*>(place.buffer)->handle;
        SKIFF_ASSERT(&handle.client == &client_);  // no worker is told of another's buffers
        command.number(handle.number).number(place.offset);
    }

    Writer about(Command command, BufferRef place) const {
        Writer writer = request(command);
        add_place(writer, place);
        return writer;
    }

    Client& client_;
    Writer binding_;
};

class RemoteDevice : public Device, public Remote {
public:
    RemoteDevice(WorkerAccess access, int index, const DeviceOptions& options, std::unique_ptr<Client> client)
        : access_(std::move(access)), index_(index), options_(options), client_(std::move(client)) {}

    std::string description() const override { return client_->description() + " at " + access_.address; }
    int64_t preferred_micro_batch() const override { return client_->preferred_micro_batch(); }
    MemoryOverhead memory_overhead() const override { return client_->memory_overhead(); }
    int64_t free_memory() const override { return ask_or_lose(request(Command::free_memory)).value_or(0); }
    Result<double> measure_read_bandwidth() override {
        SKIFF_ASSIGN(const int64_t bandwidth, client_->ask_number(request(Command::read_bandwidth)));
        return static_cast<double>(bandwidth);
    }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override {
        SKIFF_ASSIGN(const int64_t handle, client_->ask_number(request(Command::allocate).number(bytes)));
        return std::make_unique<RemoteBuffer>(*client_, handle);
    }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override {
        SKIFF_ASSIGN(const int64_t handle, client_->ask_number(request(Command::reserve).number(bytes)));
        return std::make_unique<RemoteBuffer>(*client_, handle, bytes);
    }

    Layout layout_for(const TensorType& type, Use use) const override {
        return static_cast<Layout>(recall(about(Command::layout_for, type).number(static_cast<int>(use))).value_or(0));
    }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        Writer question = about(Command::bytes_for, type);
        write_bounds(question, bounds);
        return recall(question).value_or(stored_bytes(type.format, type.elements(bounds)));
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        SKIFF_ASSIGN(const Digest digest, digest_of(source.bytes));
        SKIFF_ASSIGN(int64_t handle, client_->ask_number(about(Command::offer_weight, type).raw(digest)));
        for (int64_t at = 0; handle == 0 && at < std::ssize(source.bytes); at += piece_bytes) {
            const std::span<const std::byte> piece = RemoteStream::piece_of(source.bytes, at);
            SKIFF_ASSIGN(handle, client_->ask_number(request(Command::send_weight).data(piece)));
        }
        source.release();
        if (handle == 0) return fail("{} wants more bytes than {} has", description(), to_string(type));
        return std::make_unique<RemoteBuffer>(*client_, handle);
    }

    void export_page(const TensorType& type, const std::byte* page, std::byte* plain) const override {
        const auto [stored_size, plain_size] = page_sizes(type);
        if (const Status done = export_pages(type, {page, stored_size}, {plain, plain_size}); !done)
            client_->lose(done.error());
    }
    void import_page(const TensorType& type, const std::byte* plain, std::byte* page) const override {
        const auto [stored_size, plain_size] = page_sizes(type);
        if (const Status done = import_pages(type, {plain, plain_size}, {page, stored_size}); !done)
            client_->lose(done.error());
    }
    Status export_pages(const TensorType& type, std::span<const std::byte> pages,
                        std::span<std::byte> plain) const override {
        return convert_pages(type, true, pages, plain);
    }
    Status import_pages(const TensorType& type, std::span<const std::byte> plain,
                        std::span<std::byte> pages) const override {
        return convert_pages(type, false, plain, pages);
    }

    std::optional<Kernel> select(const Node& /*node*/, const Bounds& /*bounds*/) const override { return std::nullopt; }
    Result<std::unique_ptr<Plan>> instantiate(Schedule /*schedule*/) override {
        return fail("{} takes whole graphs, and no schedule", description());
    }
    Result<int64_t> measure_workspace(const Graph& graph, const Bounds& bounds) const override {
        SKIFF_TRY(graph.status());
        return client_->ask_number(about(Command::measure_workspace, graph, bounds));
    }
    Result<std::unique_ptr<Plan>> compile(const Graph& graph, const Bounds& bounds) override {
        SKIFF_TRY(graph.status());
        std::array<std::byte, 2 * sizeof(int64_t)> result = {};
        SKIFF_TRY(client_->ask(about(Command::compile, graph, bounds), result));
        Reader reader(result);
        const int64_t handle = reader.number();
        return std::make_unique<RemotePlan>(*client_, handle, Schedule{bounds, {}, reader.number()});
    }

    // All of them are one queue, which keeps each one's order.
    Result<std::unique_ptr<Stream>> create_stream() override { return std::make_unique<RemoteStream>(*client_); }
    Status submit() override { return client_->submit(); }

    Status status() const override { return client_->status(); }
    Status reconnect() override {
        SKIFF_ASSIGN(client_, Client::connect(access_, index_, options_));
        answers_.clear();
        return {};
    }

private:
    static Writer about(Command command, const TensorType& type) {
        Writer writer = request(command);
        write_type(writer, type);
        return writer;
    }
    static Writer about(Command command, const Graph& graph, const Bounds& bounds) {
        Writer writer = request(command);
        write_graph(writer, graph);
        write_bounds(writer, bounds);
        return writer;
    }

    // For the calls that cannot fail. status() then has the cause.
    std::optional<int64_t> ask_or_lose(const Writer& question) const {
        const Result<int64_t> answer = client_->ask_number(question);
        if (answer) return *answer;
        client_->lose(answer.error());
        return std::nullopt;
    }

    std::optional<int64_t> recall(const Writer& question) const {
        if (const auto known = answers_.find(question.bytes); known != answers_.end()) return known->second;
        return answers_[question.bytes] = ask_or_lose(question);
    }

    // On the device, and plain.
    std::pair<size_t, size_t> page_sizes(const TensorType& type) const {
        return {bytes_for(type, {}) / type.size(0), stored_bytes(type.format, type.inner_elements())};
    }

    Status convert_pages(const TensorType& type, bool exports, std::span<const std::byte> from,
                         std::span<std::byte> to) const {
        if (type.layout == Layout::plain) {
            std::ranges::copy(from, to.begin());
            return {};
        }
        auto [from_size, to_size] = page_sizes(type);
        if (!exports) std::swap(from_size, to_size);
        const size_t pages = from.size() / from_size, most = std::max<size_t>(1, piece_bytes / from_size);
        for (size_t first = 0; first < pages; first += most) {
            const size_t count = std::min(most, pages - first);
            SKIFF_TRY(client_->ask(about(Command::convert_pages, type)
                                       .number(exports)
                                       .data(from.subspan(first * from_size, count * from_size)),
                                   to.subspan(first * to_size, count * to_size)));
        }
        return {};
    }

    WorkerAccess access_;
    int index_;
    DeviceOptions options_;
    std::unique_ptr<Client> client_;
    mutable std::map<Bytes, std::optional<int64_t>> answers_;  // that never change, by question
};

struct LentDevice {
    WorkerAccess access;
    int index;
};

std::vector<LentDevice>& lent_devices() {
    static std::vector<LentDevice> list;
    return list;
}

}  // namespace

Result<std::unique_ptr<Device>> open_remote_device(const WorkerAccess& access, int index,
                                                   const DeviceOptions& options) {
    SKIFF_ASSIGN(std::unique_ptr<Client> client, Client::connect(access, index, options));
    return std::make_unique<RemoteDevice>(access, index, options, std::move(client));
}

Status register_workers(std::span<const WorkerAccess> workers) {
    std::vector<LentDevice> devices;
    for (const WorkerAccess& access : workers) {
        SKIFF_ASSIGN(const std::unique_ptr<Client> client, Client::connect(access, Client::no_device, {}));
        for (int index = 0; index < client->device_count(); index++) devices.push_back({access, index});
    }
    lent_devices() = std::move(devices);
    const auto open = [](int index, const DeviceOptions& options) {
        return open_remote_device(lent_devices()[index].access, lent_devices()[index].index, options);
    };
    const auto count = []() -> Result<int> { return worker_device_count(); };
    // A worker refuses for itself if its device cannot.
    register_backend(
        {.name = backend_name, .priority = -1, .count_devices = count, .open = open, .can_be_deterministic = true});
    return {};
}

int worker_device_count() { return static_cast<int>(lent_devices().size()); }

}  // namespace skiff::remote
