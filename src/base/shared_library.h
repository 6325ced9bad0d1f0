#pragma once

#include <dlfcn.h>

#include <string>
#include <vector>

#include "base/result.h"

namespace skiff {

// Opened at run time, and never closed: drivers do not survive that.
class SharedLibrary {
public:
    // Tries the names in turn. The error is the first one's.
    static Result<SharedLibrary> open(const std::vector<std::string>& names) {
        std::string reason;
        for (const std::string& name : names) {
            if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle, name);
            if (const char* error = dlerror(); error && reason.empty()) reason = error;
        }
        return Error{reason};
    }

    template <class Function>
    Status bind(Function*& function, const char* symbol) const {
        function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
        if (!function) return fail("{} is too old: it lacks {}", name_, symbol);
        return {};
    }

private:
    SharedLibrary(void* handle, std::string name) : handle_(handle), name_(std::move(name)) {}
    void* handle_;
    std::string name_;
};

}  // namespace skiff
