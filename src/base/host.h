// What the machine, and the limits set on this process, leave for it to use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace skiff {

// The bytes of a transparent huge page, where pages have 4 KiB.
constexpr int64_t huge_page = 2 << 20;

// `root` is put before the paths of /proc and /sys, so that tests can stand in for them.

// The processors that this thread may run on, ascending.
std::vector<int> allowed_processors();

// Physical cores among those the process may run on, or fewer if its control groups grant less time than that.
int usable_cores(const std::string& root = "");

// Bytes that can still be touched without swapping or passing a control group's limit.
int64_t available_memory(const std::string& root = "");

// Bytes that can still be mapped under RLIMIT_AS, if it is set.
std::optional<int64_t> available_address_space();

// Bytes of this process's own memory, as opposed to files', that are resident.
int64_t resident_private_memory();
// With the files' too, and the most that this has been.
int64_t resident_memory();
int64_t peak_resident_memory();

// "AMD Ryzen 9 7950X"; "CPU" where the system does not say.
std::string processor_name();

}  // namespace skiff
