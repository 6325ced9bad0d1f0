// What a run of the checks found, for keeping. The table in docs/backends.md is made of these.
#pragma once

#include "check/case.h"

namespace skiff::checks {

// Whether the device that open_device() gave for `name` only imitates a GPU.
bool is_software(const Device& device, std::string_view name);

struct Record {
    std::string backend, device;
    bool is_software;
    std::string cases;  // the arguments that chose them
    Tally tally;
};

// Adds a line to a file of tab-separated values, which it starts if there is none.
Status append_record(const std::string& path, const Record& record);
// Fails if append_record() would refuse the file, so that no long run is lost.
Status check_record_file(const std::string& path);

}  // namespace skiff::checks
