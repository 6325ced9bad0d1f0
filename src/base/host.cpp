#include "base/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <string_view>
#include <thread>
#include <vector>

#include "base/files.h"
#include "base/numeric.h"

namespace skiff {
namespace {

constexpr int64_t kibibyte = 1024;

std::string contents(const std::string& path) {
    Result<std::string> text = read_file(path);
    return text ? *std::move(text) : std::string();
}

// Removes and returns the text before the first separator.
std::string_view take_until(std::string_view& text, char separator) {
    const std::string_view part = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), part.size() + 1));
    return part;
}

// Absent for a word, such as "max".
std::optional<int64_t> leading_number(std::string_view text) {
    int64_t value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
    return value;
}

// The value in a line such as "key: value" or "key value".
std::string_view field(std::string_view text, std::string_view key) {
    while (!text.empty()) {
        const std::string_view line = take_until(text, '\n');
        if (!line.starts_with(key)) continue;
        const size_t value = line.find_first_not_of(": \t", key.size());
        if (value != std::string_view::npos && value > key.size()) return line.substr(value);
    }
    return {};
}

int64_t own_status_bytes(std::string_view key) {
    return leading_number(field(contents("/proc/self/status"), key)).value_or(0) * kibibyte;
}

// The folders of the process's control group and its ancestors, each of which may set a limit; in both versions.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
    std::vector<std::string> folders;
    const std::string memberships = contents(root + "/proc/self/cgroup");
    for (std::string_view rest = memberships; !rest.empty();) {
        std::string_view path = take_until(rest, '\n');
        take_until(path, ':');
        const std::string_view controllers = take_until(path, ':');
        if (!controllers.empty() && fmt::format(",{},", controllers).find("," + controller + ",") == std::string::npos)
            continue;
        const std::string mount = root + "/sys/fs/cgroup" + (controllers.empty() ? "" : "/" + controller);
        for (; path.size() > 1 && path[0] == '/'; path = path.substr(0, path.rfind('/')))
            folders.push_back(fmt::format("{}{}/", mount, path));
        folders.push_back(mount + "/");
    }
    return folders;
}

std::optional<int64_t> granted_cores(const std::string& group) {
    std::string both = contents(group + "cpu.max");
    if (both.empty()) both = contents(group + "cpu.cfs_quota_us") + " " + contents(group + "cpu.cfs_period_us");
    std::string_view rest = both;
    const int64_t quota = leading_number(take_until(rest, ' ')).value_or(0), period = leading_number(rest).value_or(0);
    if (quota <= 0 || period <= 0) return std::nullopt;
    return ceil_div(quota, period);
}

struct MemoryFiles {
    const char *limit, *usage, *active_cache, *inactive_cache;
};

std::optional<int64_t> memory_left(const std::string& group, const MemoryFiles& files, int64_t system_bytes) {
    const auto limit = leading_number(contents(group + files.limit));
    if (!limit || *limit >= system_bytes) return std::nullopt;
    // The usage includes cached files, which the kernel drops on demand.
    const std::string statistics = contents(group + "memory.stat");
    const int64_t used = leading_number(contents(group + files.usage)).value_or(0) -
                         leading_number(field(statistics, files.active_cache)).value_or(0) -
                         leading_number(field(statistics, files.inactive_cache)).value_or(0);
    return std::clamp<int64_t>(*limit - used, 0, *limit);
}

int physical_cores(const std::string& root) {
    std::set<int64_t> first_siblings;
    for (const int cpu : allowed_processors()) {
        const std::string path =
            fmt::format("{}/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", root, cpu);
        first_siblings.insert(leading_number(contents(path)).value_or(cpu));
    }
    return static_cast<int>(first_siblings.size());
}

}  // namespace

std::vector<int> allowed_processors() {
    std::vector<cpu_set_t> mask(8);
    const size_t bytes = mask.size() * sizeof(cpu_set_t);
    const bool known = sched_getaffinity(0, bytes, mask.data()) == 0;
    const size_t end = known ? 8 * bytes : std::max(1U, std::thread::hardware_concurrency());
    std::vector<int> processors;
    for (size_t cpu = 0; cpu < end; cpu++)
        if (!known || CPU_ISSET_S(cpu, bytes, mask.data())) processors.push_back(static_cast<int>(cpu));
    return processors;
}

int usable_cores(const std::string& root) {
    int64_t cores = physical_cores(root);
    for (const std::string& group : control_groups(root, "cpu"))
        cores = std::min(cores, granted_cores(group).value_or(cores));
    return static_cast<int>(cores);
}

int64_t available_memory(const std::string& root) {
    constexpr MemoryFiles versions[] = {
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
        {"memory.max", "memory.current", "active_file", "inactive_file"}};
    const std::string summary = contents(root + "/proc/meminfo");
    const auto bytes = [&](std::string_view key) {
        const auto reported = leading_number(field(summary, key));
        return reported ? *reported * kibibyte : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    };
    int64_t available = bytes("MemAvailable");
    for (const std::string& group : control_groups(root, "memory"))
        for (const MemoryFiles& files : versions)
            available = std::min(available, memory_left(group, files, bytes("MemTotal")).value_or(available));
    return available;
}

std::optional<int64_t> available_address_space() {
    rlimit limit = {};
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > INT64_MAX) return std::nullopt;
    return std::max<int64_t>(0, static_cast<int64_t>(limit.rlim_cur) - own_status_bytes("VmSize"));
}

int64_t resident_private_memory() { return own_status_bytes("RssAnon"); }

int64_t resident_memory() { return own_status_bytes("VmRSS"); }

int64_t peak_resident_memory() { return own_status_bytes("VmHWM"); }

std::string processor_name() {
    const std::string name(field(contents("/proc/cpuinfo"), "model name"));
    return name.empty() ? "CPU" : name.substr(0, name.find_last_not_of(' ') + 1);
}

}  // namespace skiff
