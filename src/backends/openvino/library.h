// The part of OpenVINO's C interface that Skiff uses, opened at run time.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"

namespace skiff::openvino {

// The values are ov_element_type_e's.
enum class Element : int { bf16 = 2, f16 = 3, f32 = 4, i32 = 9, u4 = 14, u8 = 16 };

using Sizes = std::vector<int64_t>;

// One of OpenVINO's devices.
struct Plugin {
    std::string name, product;  // "NPU", "Intel(R) AI Boost"
};

// The CPU comes first. Fails with the reason if there is none.
const Result<std::vector<Plugin>>& plugins();

using Handle = std::unique_ptr<void, void (*)(void*)>;

// One run after another of a compiled model, and the variables that pass between them.
class Request {
public:
    explicit Request(Handle handle) : handle_(std::move(handle)) {}

    // The data is not copied, and must stay until run() returns.
    Status set_parameter(int index, Element element, Sizes sizes, const void* data);
    Status run();
    // Valid until the next run.
    Result<std::span<const std::byte>> result(int index) const;

private:
    Handle handle_;
};

class CompiledModel {
public:
    struct Settings {
        int threads;
        bool exact;  // nothing but weights is narrower than f32
    };

    // The constants of `xml` lie in `memory`, and must outlive the model.
    static Result<CompiledModel> compile(std::string_view xml, std::span<const std::byte> memory, const Plugin& plugin,
                                         Settings settings);
    Result<Request> create_request() const;

private:
    explicit CompiledModel(Handle handle) : handle_(std::move(handle)) {}
    Handle handle_;
};

}  // namespace skiff::openvino
