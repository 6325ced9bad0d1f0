#include "backends/cuda/driver.h"

#include "base/shared_library.h"

namespace skiff::cuda {
namespace {

Driver functions;

Status open_driver() {
    const auto library = SharedLibrary::open({"libcuda.so.1"});
    if (!library) return library.error().within("no NVIDIA driver");
#define SKIFF_BIND(member, symbol, parameters) SKIFF_TRY(library->bind(functions.member, #symbol));
    SKIFF_CUDA_DRIVER(SKIFF_BIND)
#undef SKIFF_BIND
    return functions.check(functions.init(0), "starting the driver");
}

}  // namespace

Status load_driver() {
    static const Status status = open_driver();
    return status;
}

const Driver& driver() { return functions; }

Status Driver::check(Code code, std::string_view doing) const {
    if (code == Code::success) return {};
    const char* reason = nullptr;
    error_string(code, &reason);
    return fail("{} failed while {}: {} (error {})", api, doing, reason ? reason : "no reason given",
                static_cast<int>(code));
}

Result<Owned> create_stream(const Driver& cuda) {
    constexpr unsigned independent_of_the_default_stream = 1;
    Handle stream = nullptr;
    SKIFF_TRY(cuda.check(cuda.create_stream(&stream, independent_of_the_default_stream), "creating a stream"));
    return Owned(stream, cuda.destroy_stream);
}

Result<Owned> create_event(const Driver& cuda) {
    Handle event = nullptr;
    SKIFF_TRY(cuda.check(cuda.create_event(&event, 0), "creating an event"));
    return Owned(event, cuda.destroy_event);
}

}  // namespace skiff::cuda
