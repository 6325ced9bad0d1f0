#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

namespace skiff {

// Shows how far a job of many bytes has come: a bar on a terminal, and at most ten plain lines elsewhere. A job
// that ends within `quiet_time` shows nothing. Use it from one thread at a time.
class Progress {
public:
    using Clock = std::chrono::steady_clock;

    Progress(std::string label, int64_t total_bytes, std::FILE* stream = stderr,
             Clock::duration quiet_time = std::chrono::seconds(1));
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress() { end_line(); }

    // The rate counts from the first call, so a resumed job starts by reporting what it already has.
    void update(int64_t done_bytes);

    // Leaves the bar's line, so that a message can follow.
    void end_line();

private:
    std::string figures(int64_t done_bytes, Clock::time_point now) const;
    void draw_bar(int64_t done_bytes, const std::string& figures);

    std::string label_;
    int64_t total_bytes_;
    std::FILE* stream_;
    bool terminal_;
    Clock::time_point start_ = Clock::now();
    Clock::time_point next_report_;
    int64_t first_bytes_ = -1;
    int reported_tenth_ = -1;
    bool line_open_ = false;
};

}  // namespace skiff
