#include <cstring>
#include <fstream>
#include <sstream>

#include "mock.h"

namespace {

struct Compilation {
    std::string source, log, code;
};

int create_compilation(Compilation** made, const char* source) { return *made = new Compilation{source}, 0; }
int destroy_compilation(Compilation** made) { return delete *made, 0; }
int give_size(const std::string& text, size_t* size) { return *size = text.size() + 1, 0; }
int give_text(const std::string& text, char* place) { return std::memcpy(place, text.c_str(), text.size() + 1), 0; }

bool run_clang(Compilation& compilation, const std::string& stem, const std::string& arguments) {
    const std::string command =
        mock::setting("MOCK_GPU_CLANG") + " " + arguments + " '" + stem + ".hip' 2>'" + stem + ".log'";
    if (std::system(command.c_str()) == 0) return true;  // NOLINT(bugprone-command-processor)
    compilation.log = (std::ostringstream() << std::ifstream(stem + ".log").rdbuf()).str();
    return false;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
int nvrtcCreateProgram(Compilation** made, const char* source) { return create_compilation(made, source); }
int nvrtcDestroyProgram(Compilation** made) { return destroy_compilation(made); }
int nvrtcGetProgramLogSize(Compilation* made, size_t* size) { return give_size(made->log, size); }
int nvrtcGetProgramLog(Compilation* made, char* place) { return give_text(made->log, place); }
int nvrtcGetCUBINSize(Compilation* made, size_t* size) { return give_size(made->code, size); }
int nvrtcGetCUBIN(Compilation* made, char* place) { return give_text(made->code, place); }
int nvrtcCompileProgram(Compilation* made, int count, const char** options) {
    for (int i = 0; i < count; i++) made->source += options[i];
    made->code = std::to_string(std::hash<std::string>()(made->source));
    return 0;
}

int hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0, 0; }
int hiprtcCreateProgram(Compilation** made, const char* source) { return create_compilation(made, source); }
int hiprtcDestroyProgram(Compilation** made) { return destroy_compilation(made); }
int hiprtcGetProgramLogSize(Compilation* made, size_t* size) { return give_size(made->log, size); }
int hiprtcGetProgramLog(Compilation* made, char* place) { return give_text(made->log, place); }
int hiprtcGetCodeSize(Compilation* made, size_t* size) { return give_size(made->code, size); }
int hiprtcGetCode(Compilation* made, char* place) { return give_text(made->code, place); }
int hiprtcCompileProgram(Compilation* made, int count, const char** options) {
    const std::string& source = made->source;
    const std::string stem = mock::setting("MOCK_GPU_FOLDER") + "/" + std::to_string(std::hash<std::string>()(source));
    std::ofstream(stem + ".hip") << source;
    std::string for_gpu =
        "-x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -o '" + stem + ".hsaco'";
    for (int i = 0; i < count; i++) for_gpu += std::string(" ") + options[i];

    int parameters = 0;
    for (size_t at = 0; (at = source.find("__restrict__", at)) != std::string::npos; at++) parameters++;
    const std::string lanes = source.substr(source.find("wave_size = ") + std::strlen("wave_size = "), 2);
    const std::string for_cpu = "-x c++ -std=c++17 -w -shared -fPIC -nostdlib++ -DLANES=" + lanes +
                                " -DPARAMETERS=" + std::to_string(parameters) + " -include '" +
                                mock::setting("MOCK_GPU_WAVE") + "' -o '" + stem + ".so'";
    made->code = stem + ".so";
    constexpr int compilation_failed = 6;
    return run_clang(*made, stem, for_gpu) && run_clang(*made, stem, for_cpu) ? 0 : compilation_failed;
}
}
