#pragma once

#include <map>
#include <span>
#include <string>

#include "backends/cuda/driver.h"
#include "backends/cuda/launch.h"

namespace skiff::cuda {

// One GPU's context, and the kernels loaded into it. A subclass opens it, and brings its vendor's compiler.
class Gpu {
public:
    Gpu(const Gpu&) = delete;
    Gpu& operator=(const Gpu&) = delete;
    virtual ~Gpu();

    // Makes it the calling thread's GPU. Everything that calls the driver starts with this.
    const Driver& enter() const;
    Status check(Code code, std::string_view doing) const { return driver_.check(code, doing); }

    int index() const { return index_; }
    const std::string& name() const { return name_; }
    int attribute(Attribute which) const;
    int64_t free_memory() const;
    int64_t reserve_unit() const { return reserve_unit_; }  // a reserved buffer takes a multiple of this

    // One function for each launch. Those that are neither loaded nor on disk are compiled side by side.
    Result<std::vector<Handle>> functions(std::span<const Launch> launches);

    // `values` has one entry for each of the kernel's parameters.
    Status start(Handle function, const Launch& launch, std::vector<uint64_t> values, Handle stream, bool early) const;

protected:
    Gpu(const Driver& driver, int index) : driver_(driver), index_(index) {}
    Status read_name();
    Status open_context();

private:
    virtual std::optional<std::string> find_compiled(const std::string& source) const = 0;
    virtual Result<std::string> compile(const std::string& source) const = 0;  // on several threads at once
    virtual bool has_dependent_launch() const { return false; }
    Status load(const Launch& launch, const std::string& cubin);

    struct Loaded {
        Owned module;
        Handle function;
    };

    const Driver& driver_;
    int index_;
    Handle context_ = nullptr;
    std::string name_;
    int64_t reserve_unit_ = 1;
    std::map<std::string, Loaded> loaded_;  // by source
};

}  // namespace skiff::cuda
