// A worker in this process, used as a device over gRPC on the loopback interface.
#include <cstring>
#include <semaphore>

#include "device/remote.h"
#include "remote/device.h"
#include "remote/worker.h"
#include "support/portable_backend.h"

namespace skiff::remote {
namespace {

std::binary_semaphore go_ahead(0);

// Its one kind of work, a fill, waits for the test.
class SlowStream : public Stream {
public:
    Status fill(BufferRef /*place*/, std::byte /*value*/, int64_t /*bytes*/) override {
        return go_ahead.try_acquire_for(std::chrono::seconds(20)) ? Status() : fail("the client waited for the work");
    }
    Status write(BufferRef /*place*/, std::span<const std::byte> /*source*/) override { return {}; }
    Status read(std::span<std::byte> /*destination*/, BufferRef /*place*/) override { return {}; }
    Status copy(BufferRef /*to*/, BufferRef /*from*/, int64_t /*bytes*/) override { return {}; }
    Status launch(Plan& /*plan*/, const Bindings& /*bindings*/) override { return {}; }
    Result<std::vector<double>> profile(Plan& /*plan*/, const Bindings& /*bindings*/) override { return Error{}; }
    Status finish() override { return {}; }
};

class SlowDevice : public Device {
public:
    std::string description() const override { return "slow"; }
    int64_t free_memory() const override { return 0; }
    Result<double> measure_read_bandwidth() override { return 0; }
    Result<std::unique_ptr<Buffer>> allocate(int64_t /*bytes*/) override { return std::make_unique<Buffer>(); }
    Result<std::unique_ptr<Buffer>> load(const TensorType& /*type*/, const SharedBytes& /*source*/) override {
        return Error{};
    }
    std::optional<Kernel> select(const Node& /*node*/, const Bounds& /*bounds*/) const override { return {}; }
    Result<std::unique_ptr<Plan>> instantiate(Schedule /*schedule*/) override { return Error{}; }
    Result<std::unique_ptr<Stream>> create_stream() override { return std::make_unique<SlowStream>(); }
};

Result<std::unique_ptr<Device>> open_slow(int /*index*/, const DeviceOptions& /*options*/) {
    return std::make_unique<SlowDevice>();
}

class Loopback : public testing::Test {
protected:
    void SetUp() override {
        register_builtin_backends();
        register_backend({"slow", -1, []() -> Result<int> { return 1; }, open_slow});
        Result<std::unique_ptr<Worker>> started = Worker::start({.port = 0, .devices = {"cpu", "slow"}, .threads = 1});
        if (test::fails_with(started, "built without gRPC")) GTEST_SKIP() << started.error().message;
        worker_ = test::must(std::move(started));
        thread_ = std::jthread([this](const std::stop_token& stop) {
            while (!stop.stop_requested()) worker_->attend(std::chrono::milliseconds(10));
        });
        const WorkerAccess access = {worker_->address()};
        test::must(register_workers({&access, 1}));
    }

private:
    std::unique_ptr<Worker> worker_;
    std::jthread thread_;
};

TEST_F(Loopback, EveryOpArrivesWithItsAttributes) {
    test::expect_all_pass(backend_name, sweep_cases(checks::SweepSize::small));
}

TEST_F(Loopback, TransfersKeepTheirOrder) { test::expect_transfers_in_order(backend_name); }

TEST_F(Loopback, ATransferMayBeLongerThanAMessage) {
    const auto device = test::must(open_device(backend_name));
    const auto stream = test::must(device->create_stream());
    Bytes sent(max_message_bytes + 1001), back(sent.size());
    for (size_t at = 0; at < sent.size(); at += 1000) sent[at] = static_cast<std::byte>(at / 1000 % 251);
    const auto buffer = test::must(device->allocate(std::ssize(sent)));
    test::must(stream->write({buffer.get()}, sent));
    test::must(stream->read(back, {buffer.get()}));
    test::must(stream->finish());
    EXPECT_EQ(std::memcmp(back.data(), sent.data(), sent.size()), 0);
}

// Otherwise the steps of a prompt, whose values are this large, could not overlap.
TEST_F(Loopback, SubmittingDoesNotWaitForTheWork) {
    const auto device = test::must(open_device("rpc1"));
    const auto stream = test::must(device->create_stream());
    Bytes result(3 * piece_bytes);
    const auto buffer = test::must(device->allocate(std::ssize(result)));
    test::must(stream->fill({buffer.get()}, {}, 1));
    test::must(stream->read(result, {buffer.get()}));
    test::must(dynamic_cast<Remote&>(*device).submit());
    go_ahead.release();
    EXPECT_TRUE(stream->finish());
}

}  // namespace
}  // namespace skiff::remote
