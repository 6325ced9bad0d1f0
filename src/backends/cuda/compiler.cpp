#include "backends/cuda/compiler.h"

#include "base/log.h"
#include "base/shared_library.h"
#include "base/strings.h"
#include "kernels/disk_cache.h"

namespace skiff::cuda {
namespace {

using Program = void*;

struct Nvrtc {
    int (*version)(int*, int*);
    int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
    int (*destroy)(Program*);
    int (*compile)(Program, int, const char* const*);
    int (*log_size)(Program, size_t*);
    int (*log)(Program, char*);
    int (*cubin_size)(Program, size_t*);
    int (*cubin)(Program, char*);
    std::string identity;  // its version, and the text of every file that sources may include
};

Nvrtc nvrtc;

Status open_compiler(int driver_major_version) {
    constexpr int oldest_major_version = 12;
    std::vector<std::string> folders = {"", "/usr/local/cuda/lib64/", "/opt/cuda/lib64/"}, names;
    for (const char* variable : {"CUDA_PATH", "CUDA_HOME"})
        if (const auto root = environment(variable))
            folders.insert(folders.begin() + 1, {*root + "/lib64/", *root + "/lib/"});
    if (driver_major_version < oldest_major_version)
        return fail("the NVIDIA driver supports CUDA {}, and {} or later is needed", driver_major_version,
                    oldest_major_version);
    for (int major = driver_major_version; major >= oldest_major_version; major--)
        for (const std::string& folder : folders) names.push_back(fmt::format("{}libnvrtc.so.{}", folder, major));
    const auto library = SharedLibrary::open(names);
    if (!library)
        return library.error().within("CUDA's run-time compiler is missing (install NVRTC, or set CUDA_HOME)");
    SKIFF_TRY(library->bind(nvrtc.version, "nvrtcVersion"));
    SKIFF_TRY(library->bind(nvrtc.create, "nvrtcCreateProgram"));
    SKIFF_TRY(library->bind(nvrtc.destroy, "nvrtcDestroyProgram"));
    SKIFF_TRY(library->bind(nvrtc.compile, "nvrtcCompileProgram"));
    SKIFF_TRY(library->bind(nvrtc.log_size, "nvrtcGetProgramLogSize"));
    SKIFF_TRY(library->bind(nvrtc.log, "nvrtcGetProgramLog"));
    SKIFF_TRY(library->bind(nvrtc.cubin_size, "nvrtcGetCUBINSize"));
    SKIFF_TRY(library->bind(nvrtc.cubin, "nvrtcGetCUBIN"));

    int major = 0, minor = 0;
    nvrtc.version(&major, &minor);
    std::string files;
    for (const KernelFile& file : kernel_files()) files += file.text;
    nvrtc.identity = fmt::format("nvrtc {}.{} {}", major, minor, fingerprint(files));
    return {};
}

std::vector<std::string> options_for(const Target& target) {
    return {fmt::format("-arch=sm_{}{}", target.architecture, target.has_wgmma() ? "a" : ""),
            "-std=c++20",
            "-default-device",
            fmt::format("-DBULK_COPY={:d}", target.has_bulk_copy()),
            fmt::format("-DDEPENDENT_LAUNCH={:d}", target.has_dependent_launch()),
            fmt::format("-DWGMMA={:d}", target.has_wgmma())};
}

std::string cache_key(const std::string& source, const Target& target) {
    std::string key = nvrtc.identity;
    for (const std::string& option : options_for(target)) key += " " + option;
    return key + "\n" + source;
}

std::string fetch(Program program, int (*size_of)(Program, size_t*), int (*get)(Program, char*)) {
    size_t size = 0;
    size_of(program, &size);
    std::string text(size, '\0');
    if (size > 0) get(program, text.data());
    return text;
}

}  // namespace

Status load_compiler(int driver_major_version) {
    static const Status status = open_compiler(driver_major_version);
    return status;
}

std::optional<std::string> find_compiled(const std::string& source, const Target& target) {
    return DiskCache("cuda").find(cache_key(source, target));
}

Result<std::string> compile_source(const std::string& source, const Target& target) {
    std::vector<const char*> names, texts, arguments;
    for (const KernelFile& file : kernel_files()) names.push_back(file.name), texts.push_back(file.text);
    const std::vector<std::string> options = options_for(target);
    for (const std::string& option : options) arguments.push_back(option.c_str());

    Program program = nullptr;
    if (nvrtc.create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data()))
        return fail("NVRTC could not start a compilation");
    const bool failed = nvrtc.compile(program, static_cast<int>(arguments.size()), arguments.data()) != 0;
    std::string result =
        failed ? fetch(program, nvrtc.log_size, nvrtc.log) : fetch(program, nvrtc.cubin_size, nvrtc.cubin);
    nvrtc.destroy(&program);
    if (failed) {
        log_message(LogLevel::debug, "{}", source);
        return fail("NVRTC could not compile a kernel for sm_{}: {}", target.architecture, result.c_str());
    }
    DiskCache("cuda").store(cache_key(source, target), result);
    return result;
}

}  // namespace skiff::cuda
