#include "browser/platform/script.h"

#include <new>

#include "base/strings.h"

// The script cannot allocate here, so it holds a text until it is taken.
extern "C" {
int script_text_size();
void script_take_text(char* destination);
void script_send(const std::byte* bytes, size_t count);
bool script_read_file(double offset, std::byte* destination, size_t count);  // after a failure, holds the reason
void script_call_gpu(const char* request, size_t request_size, const std::byte* bytes, size_t count);
double script_machine_bytes();
}

namespace skiff::script {
namespace {

std::string take_text() {
    std::string text(script_text_size(), '\0');
    script_take_text(text.data());
    return text;
}

}  // namespace

std::string take_request() { return take_text(); }

void send(std::span<const std::byte> part) { script_send(part.data(), part.size()); }

Result<SharedBytes> read_file(uint64_t offset, uint64_t count) {
    if (count > PTRDIFF_MAX)
        return fail("the file has a tensor or a header of {}, and in a browser each must be under 2 GiB",
                    format_bytes(count));
    const std::shared_ptr<std::byte[]> bytes(new (std::nothrow) std::byte[count]);
    if (!bytes) return fail("out of memory: WebAssembly has no room for {} of the file", format_bytes(count));
    if (!script_read_file(static_cast<double>(offset), bytes.get(), count)) return Error{take_text()};
    return SharedBytes{std::span(bytes.get(), count), bytes};
}

std::string call_gpu(const std::string& request, std::span<const std::byte> input, std::span<std::byte> output) {
    const std::span<const std::byte> bytes = output.empty() ? input : output;
    script_call_gpu(request.data(), request.size(), bytes.data(), bytes.size());
    return take_text();
}

int64_t machine_bytes() { return static_cast<int64_t>(script_machine_bytes()); }

}  // namespace skiff::script
