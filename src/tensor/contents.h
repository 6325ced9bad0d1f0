// The elements of a tensor that needs no computing, and the copies of them that devices hold.
#pragma once

#include <mutex>

#include "device/device.h"
#include "graph/arrays/array.h"
#include "graph/model_graph.h"

namespace skiff::tensor {

using arrays::Sizes;

struct Type {
    Format format = Format::f32;
    Sizes sizes;

    int64_t bytes() const { return stored_bytes(format, arrays::count_of(sizes)); }
    TensorType in_graph(Layout layout = Layout::plain) const { return {format, arrays::shape_of(sizes), layout}; }
    Status check() const;
};

std::string to_string(const Type& type);  // "f32[2, 3]"

// It lasts as long as any of its buffers.
struct OpenDevice : std::enable_shared_from_this<OpenDevice> {
    std::recursive_mutex mutex;  // for every use of what follows
    std::unique_ptr<Device> device;
    std::unique_ptr<Stream> stream;
    int process = 0;

    // A child of fork() lacks the device's threads.
    Status check_process() const;
    Result<std::shared_ptr<Buffer>> adopt(Result<std::unique_ptr<Buffer>> buffer);
};

// Memory that other libraries can take as it is. It is not set.
SharedBytes allocate_aligned(int64_t bytes);

// Any number of threads may use it.
class Contents {
public:
    // Memory without an owner is borrowed. It may change, and so is read again for each evaluation.
    Contents(Type type, SharedBytes host) : type_(std::move(type)), host_(std::move(host)) {}
    Contents(Type type, WeightLoader load) : type_(std::move(type)), load_(std::move(load)) {}
    Contents(Type type, std::shared_ptr<OpenDevice> device, std::shared_ptr<Buffer> buffer)
        : type_(std::move(type)), is_result_(true), copies_{{std::move(device), Layout::plain, std::move(buffer)}} {}

    // Whether it is worth a device's layout: it comes from the host, and stays as it is.
    bool is_weight() const { return !is_result_ && !is_borrowed(); }

    // They last as long as this does.
    Result<SharedBytes> on_host();
    // The caller holds no device's mutex.
    Result<std::shared_ptr<Buffer>> on_device(const std::shared_ptr<OpenDevice>& device, Layout layout);

private:
    struct DeviceCopy {
        std::shared_ptr<OpenDevice> device;
        Layout layout;
        std::shared_ptr<Buffer> buffer;
    };

    bool is_borrowed() const { return !is_result_ && !load_ && !host_->owner; }
    Result<SharedBytes> host_bytes();

    Type type_;
    WeightLoader load_;
    bool is_result_ = false;

    std::mutex mutex_;  // taken before a device's
    std::optional<SharedBytes> host_;
    std::vector<DeviceCopy> copies_;
};

}  // namespace skiff::tensor
