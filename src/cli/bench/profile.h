#pragma once

#include <span>
#include <string>

#include "cli/bench/workload.h"

namespace skiff::cli {

// The bytes that a kernel must read and write, if it touches each once.
int64_t bytes_moved(const Node& node, const ProfiledStep& step);

// Markdown, slowest kernel first. `bandwidth` is the limit, in bytes a second.
std::string profile_table(std::span<const ProfiledStep> steps, double bandwidth);

// A trace for chrome://tracing or Perfetto, with a track for each case. Kernels are timed one at a time, so they lie
// end to end.
class ChromeTrace {
public:
    void add_track(const std::string& name, std::span<const ProfiledStep> steps);
    bool empty() const { return tracks_ == 0; }
    std::string text() const;

private:
    std::string events_;
    int tracks_ = 0;
};

}  // namespace skiff::cli
