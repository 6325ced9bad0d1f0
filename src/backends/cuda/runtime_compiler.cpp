#include "backends/cuda/runtime_compiler.h"

#include "base/log.h"

namespace skiff::cuda {
namespace {

std::string fetch(void* program, int (*size_of)(void*, size_t*), int (*get)(void*, char*)) {
    size_t size = 0;
    size_of(program, &size);
    std::string text(size, '\0');
    if (size > 0) get(program, text.data());
    return text;
}

}  // namespace

Status RuntimeCompiler::bind(const SharedLibrary& library, const std::string& prefix, const std::string& code) {
    SKIFF_TRY(library.bind(version_, (prefix + "Version").c_str()));
    SKIFF_TRY(library.bind(create_, (prefix + "CreateProgram").c_str()));
    SKIFF_TRY(library.bind(destroy_, (prefix + "DestroyProgram").c_str()));
    SKIFF_TRY(library.bind(compile_, (prefix + "CompileProgram").c_str()));
    SKIFF_TRY(library.bind(log_size_, (prefix + "GetProgramLogSize").c_str()));
    SKIFF_TRY(library.bind(log_, (prefix + "GetProgramLog").c_str()));
    SKIFF_TRY(library.bind(code_size_, (prefix + "Get" + code + "Size").c_str()));
    return library.bind(code_, (prefix + "Get" + code).c_str());
}

std::string RuntimeCompiler::version() const {
    int major = 0, minor = 0;
    version_(&major, &minor);
    return fmt::format("{}.{}", major, minor);
}

Result<std::string> RuntimeCompiler::compile(const std::string& source, std::span<const KernelFile> files,
                                             const std::vector<std::string>& options) const {
    std::vector<const char*> names, texts, arguments;
    for (const KernelFile& file : files) names.push_back(file.name), texts.push_back(file.text);
    arguments.reserve(options.size());
    for (const std::string& option : options) arguments.push_back(option.c_str());

    Program program = nullptr;
    if (create_(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data()))
        return fail("the compiler did not start");
    const bool failed = compile_(program, static_cast<int>(arguments.size()), arguments.data()) != 0;
    std::string result = failed ? fetch(program, log_size_, log_) : fetch(program, code_size_, code_);
    destroy_(&program);
    if (!failed) return result;
    log_message(LogLevel::debug, "{}", source);
    return fail("{}", result.c_str());
}

}  // namespace skiff::cuda
