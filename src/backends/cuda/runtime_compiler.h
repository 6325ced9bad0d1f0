// NVRTC's interface, which hipRTC repeats under other names.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/shared_library.h"

namespace skiff::cuda {

struct KernelFile {
    const char* name;
    const char* text;
};

class RuntimeCompiler {
public:
    // The functions' names start with `prefix`, and call the result `code`, as in nvrtcGetCUBIN.
    Status bind(const SharedLibrary& library, const std::string& prefix, const std::string& code);

    std::string version() const;  // "13.0"
    // The source may include the files by name. An error is the compiler's log. Safe to call from several threads.
    Result<std::string> compile(const std::string& source, std::span<const KernelFile> files,
                                const std::vector<std::string>& options) const;

private:
    using Program = void*;

    int (*version_)(int*, int*);
    int (*create_)(Program*, const char*, const char*, int, const char* const*, const char* const*);
    int (*destroy_)(Program*);
    int (*compile_)(Program, int, const char* const*);
    int (*log_size_)(Program, size_t*);
    int (*log_)(Program, char*);
    int (*code_size_)(Program, size_t*);
    int (*code_)(Program, char*);
};

}  // namespace skiff::cuda
