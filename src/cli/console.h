// Standard output and signals.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace skiff::cli {

// Writes to standard output at once. Commands pass the error on; main() keeps quiet if the reader just left.
Status print(std::string_view text);
bool output_was_closed();

// As that of base/strings.h, but never cut short.
std::string printable(std::string_view text);

// From here on, Ctrl-C and SIGTERM end the program with 128 plus the signal's number, and a closed pipe is an error
// of print().
void install_signal_handlers();

// While one lives, the first such signal only sets pending_signal(), so that work can stop in good order.
class DeferSignals {
public:
    DeferSignals();
    DeferSignals(const DeferSignals&) = delete;
    DeferSignals& operator=(const DeferSignals&) = delete;
    ~DeferSignals();
};

// While one lives, a deferred signal also ends a blocking read with EINTR, even one that starts just after it.
class InterruptReads {
public:
    InterruptReads();
    InterruptReads(const InterruptReads&) = delete;
    InterruptReads& operator=(const InterruptReads&) = delete;
    ~InterruptReads();
};

int pending_signal();  // 0 for none
void clear_pending_signal();
// Fails if a signal is pending; main() then keeps quiet.
Status check_signals();

}  // namespace skiff::cli
