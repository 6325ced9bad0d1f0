#include "backends/cuda/compiler.h"

#include "backends/cuda/tile_formats.h"
#include "base/strings.h"
#include "kernels/disk_cache.h"

namespace skiff::cuda {
namespace {

RuntimeCompiler nvrtc;
std::vector<KernelFile> includable_files;
std::string nvrtc_identity;  // its version, and the text of every file that sources may include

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
    SKIFF_TRY(nvrtc.bind(*library, "nvrtc", "CUBIN"));

    for (const auto some : {kernel_files(), grid_files()})
        includable_files.insert(includable_files.end(), some.begin(), some.end());
    std::string files;
    for (const KernelFile& file : includable_files) files += file.text;
    nvrtc_identity = fmt::format("nvrtc {} {}", nvrtc.version(), fingerprint(files));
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
    std::string key = nvrtc_identity;
    for (const std::string& option : options_for(target)) key += " " + option;
    return key + "\n" + source;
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
    Result<std::string> result = nvrtc.compile(source, includable_files, options_for(target));
    if (!result)
        return result.error().within(fmt::format("NVRTC could not compile a kernel for sm_{}", target.architecture));
    DiskCache("cuda").store(cache_key(source, target), *result);
    return result;
}

}  // namespace skiff::cuda
