#include "backends/cuda/gpu.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "base/progress.h"

namespace skiff::cuda {
namespace {

std::vector<Result<std::string>> compile_all(const std::vector<const Launch*>& launches,
                                             const std::function<Result<std::string>(const std::string&)>& compile) {
    std::vector<Result<std::string>> cubins(launches.size(), Error{});
    std::atomic<size_t> next = 0;
    Progress progress = Progress::of_items("compiling kernels, once", std::ssize(launches));
    std::mutex reporting;
    int64_t done = 0;
    const auto work = [&] {
        for (size_t i = next++; i < launches.size(); i = next++) {
            cubins[i] = compile(launches[i]->source);
            const std::lock_guard lock(reporting);
            progress.update(++done);
        }
    };
    std::vector<std::jthread> threads;
    while (threads.size() + 1 < std::min<size_t>(launches.size(), std::thread::hardware_concurrency()))
        threads.emplace_back(work);
    work();
    threads.clear();
    return cubins;
}

}  // namespace

Status Gpu::read_name() {
    std::array<char, 256> name = {};
    SKIFF_TRY(check(driver_.device_name(name.data(), name.size() - 1, index_), "naming the GPU"));
    name_ = name.data();
    return {};
}

// It is kept for the life of the process: setting a context up again takes a good part of a second.
Status Gpu::open_context() {
    SKIFF_TRY(check(driver_.retain_context(&context_, index_), "opening the GPU"));
    if (!attribute(Attribute::virtual_memory)) return {};
    const AllocationProperties properties = {.location = {.index = index_}};
    size_t granularity = 0;
    SKIFF_TRY(check(enter().granularity(&granularity, &properties, 0), "asking for its page size"));
    reserve_unit_ = static_cast<int64_t>(granularity);
    return {};
}

Gpu::~Gpu() { enter(); }

const Driver& Gpu::enter() const {
    // If this fails, so does the call that follows, with the same reason.
    driver_.set_context(context_);
    return driver_;
}

int Gpu::attribute(Attribute which) const {
    int value = 0;
    driver_.device_attribute(&value, which, index_);
    return value;
}

int64_t Gpu::free_memory() const {
    size_t free = 0, total = 0;
    enter().memory_info(&free, &total);
    return static_cast<int64_t>(free);
}

Status Gpu::load(const Launch& launch, const std::string& cubin) {
    const Driver& cuda = enter();
    Handle module = nullptr;
    SKIFF_TRY(check(cuda.load_module(&module, cubin.data()), "loading " + launch.entry));
    Loaded loaded = {Owned(module, cuda.unload_module)};
    SKIFF_TRY(check(cuda.module_function(&loaded.function, module, launch.entry.c_str()), "finding " + launch.entry));
    const auto set = [&](FunctionAttribute which, int64_t value) {
        return check(cuda.set_function_attribute(loaded.function, which, static_cast<int>(value)),
                     "sizing " + launch.entry);
    };
    if (launch.shared_bytes > 0) SKIFF_TRY(set(FunctionAttribute::dynamic_shared_bytes, launch.shared_bytes));
    // Kernels can share a multiprocessor only if they divide its memory between L1 and blocks in the same way.
    if (launch.may_start_early) SKIFF_TRY(set(FunctionAttribute::shared_carveout_percent, 100));
    loaded_.emplace(launch.source, std::move(loaded));
    return {};
}

Result<std::vector<Handle>> Gpu::functions(std::span<const Launch> launches) {
    std::vector<const Launch*> missing;
    for (const Launch& launch : launches) {
        if (loaded_.contains(launch.source) || std::ranges::count(missing, launch.source, &Launch::source) > 0)
            continue;
        if (const std::optional<std::string> cubin = find_compiled(launch.source))
            SKIFF_TRY(load(launch, *cubin));
        else
            missing.push_back(&launch);
    }
    if (!missing.empty()) log_message(LogLevel::info, "compiling {} kernel(s) for {}, once", missing.size(), name_);
    const std::vector<Result<std::string>> cubins =
        compile_all(missing, [this](const std::string& source) { return compile(source); });
    for (size_t i = 0; i < missing.size(); i++) {
        SKIFF_TRY(cubins[i]);
        SKIFF_TRY(load(*missing[i], *cubins[i]));
    }
    std::vector<Handle> handles;
    handles.reserve(launches.size());
    for (const Launch& launch : launches) handles.push_back(loaded_.at(launch.source).function);
    return handles;
}

Status Gpu::start(Handle function, const Launch& launch, std::vector<uint64_t> values, Handle stream,
                  bool early) const {
    if (std::ranges::count(launch.blocks, 0) > 0) return {};
    std::vector<void*> pointers;
    pointers.reserve(values.size());
    for (uint64_t& value : values) pointers.push_back(&value);
    const DependentLaunchAttribute dependent;
    const auto blocks = [&](int axis) { return static_cast<unsigned>(launch.blocks[axis]); };
    const LaunchConfig config = {{blocks(0), blocks(1), blocks(2)},
                                 {static_cast<unsigned>(launch.threads), 1, 1},
                                 static_cast<unsigned>(launch.shared_bytes),
                                 stream,
                                 &dependent,
                                 early && has_dependent_launch() ? 1u : 0u};
    return check(enter().launch(&config, function, pointers.data(), nullptr), "starting " + launch.entry);
}

}  // namespace skiff::cuda
