#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

namespace skiff {

// Shows how far a job has come: a bar on a terminal, and at most ten plain lines elsewhere. A job
// that ends within `quiet_time` shows nothing. Use it from one thread at a time.
class Progress {
public:
    using Clock = std::chrono::steady_clock;

    // The job is counted in bytes, unless this is used.
    static Progress of_items(std::string label, int64_t total) { return Progress(std::move(label), total, Items{}); }

    Progress(std::string label, int64_t total, std::FILE* stream = stderr,
             Clock::duration quiet_time = std::chrono::seconds(1));
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress() { end_line(); }

    // The rate counts from the first call, so a resumed job starts by reporting what it already has.
    void update(int64_t done);

    // Leaves the bar's line, so that a message can follow.
    void end_line();

private:
    struct Items {};
    Progress(std::string label, int64_t total, Items) : Progress(std::move(label), total) { in_bytes_ = false; }
    std::string figures(int64_t done, Clock::time_point now) const;
    void draw_bar(int64_t done, const std::string& figures);

    std::string label_;
    int64_t total_;
    std::FILE* stream_;
    bool terminal_;
    bool in_bytes_ = true;
    Clock::time_point start_ = Clock::now();
    Clock::time_point next_report_;
    int64_t first_done_ = -1;
    int reported_tenth_ = -1;
    bool line_open_ = false;
};

}  // namespace skiff
