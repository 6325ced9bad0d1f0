#include "base/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"

namespace skiff {
namespace {

constexpr auto redraw_interval = std::chrono::milliseconds(100);
constexpr int min_bar_width = 10, max_bar_width = 40;
constexpr int figures_width = 50;  // room for the longest figures, so that the bar keeps its width

int terminal_width(std::FILE* stream) {
    winsize size = {};
    return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

int share(int64_t done, int64_t total, int of) {
    return done >= total ? of : static_cast<int>(static_cast<double>(done) * of / total);
}

}  // namespace

Progress::Progress(std::string label, int64_t total, std::FILE* stream, Clock::duration quiet_time)
    : label_(std::move(label)),
      total_(total),
      stream_(stream),
      terminal_(isatty(fileno(stream)) && environment("TERM") != "dumb"),
      next_report_(start_ + quiet_time) {}

void Progress::update(int64_t done) {
    if (!log_enabled(LogLevel::notice)) return;
    if (first_done_ < 0) first_done_ = done;
    const Clock::time_point now = Clock::now();
    const int tenth = share(done, total_, 10);
    const bool complete = tenth == 10, shown = reported_tenth_ >= 0;
    if (now < next_report_ && !(complete && shown)) return;
    if (terminal_ && reported_tenth_ < 10) {
        draw_bar(done, figures(done, now));
        next_report_ = now + redraw_interval;
        if (complete) end_line();
    } else if (tenth > std::max(reported_tenth_, 0)) {
        std::fputs(fmt::format("{}: {}\n", label_, figures(done, now)).c_str(), stream_);
    }
    reported_tenth_ = std::max(reported_tenth_, tenth);
    std::fflush(stream_);
}

void Progress::end_line() {
    if (line_open_) std::fputc('\n', stream_);
    line_open_ = false;
}

std::string Progress::figures(int64_t done, Clock::time_point now) const {
    if (!in_bytes_) return fmt::format("{} of {}", done, total_);
    std::string text = fmt::format("{:3}% of {}", share(done, total_, 100), format_bytes(total_));
    const double seconds = std::chrono::duration<double>(now - start_).count();
    if (done <= first_done_ || seconds <= 0) return text;
    const double rate = (done - first_done_) / seconds;
    text += fmt::format(", {}/s", format_bytes(static_cast<int64_t>(rate)));
    const auto left = static_cast<int64_t>(std::min((total_ - done) / rate, 1e6));
    if (done < total_) text += fmt::format(", {}:{:02} left", left / 60, left % 60);
    return text;
}

// A line that wraps cannot be redrawn, so the label gives way on a narrow terminal.
void Progress::draw_bar(int64_t done, const std::string& figures) {
    const int columns = terminal_width(stream_) - 1, room = columns - figures_width;
    const int width = std::clamp<int>(room - std::ssize(label_), min_bar_width, max_bar_width);
    const int filled = share(done, total_, width);
    const std::string line =
        fmt::format("{:.{}} [{:<{}}] {}", label_, std::max(room - width, 0), std::string(filled, '='), width, figures);
    std::fputs(fmt::format("\r{:.{}}\x1b[K", line, columns).c_str(), stream_);
    line_open_ = true;
}

}  // namespace skiff
