// Runs benchmark cases on a context.
#pragma once

#include <vector>

#include "cli/bench/sweep.h"
#include "engine/context.h"

namespace skiff::cli {

// Pseudo-random tokens that depend on the sequence and the position alone. So every case continues the same texts,
// and a cache that is filled for one case serves the others.
std::vector<Token> bench_tokens(int64_t sequence, int64_t begin, int64_t end, int64_t vocabulary_size);

// The logits after a sequence's first `length` tokens.
struct Observation {
    int64_t sequence = 0;
    int64_t length = 0;
    std::vector<float> logits;
};

struct Timing {
    std::vector<int64_t> nanoseconds;      // of each repetition
    std::vector<Observation> last_logits;  // of the first and the last sequence
};

struct ProfiledStep {
    StepSize size;
    int64_t cached_tokens = 0;  // of all sequences, this step's included
    std::vector<KernelTime> kernels;
};

// The bytes of weights and cache that generating must read at the least.
double generation_bytes(const Case& job, int64_t sequences, const Traffic& traffic);

class Workload {
public:
    Workload(Context& context, int64_t sequences);

    // Fills or rolls back every sequence.
    Status move_to(int64_t depth);

    // Runs each size of step that the case has, so that its plan exists.
    Status warm_up(const Case& job);
    Result<Timing> time(const Case& job, int64_t repetitions);
    // The prompt, and the first few steps of generation.
    Result<std::vector<ProfiledStep>> profile(const Case& job);

private:
    Status start(const Case& job);
    std::span<const Chunk> take(int64_t count, int64_t outputs);
    Status advance(int64_t count, int64_t outputs, const LogitsSink& sink);
    Result<int64_t> time_once(const Case& job, std::vector<Observation>& last_logits);

    Context& context_;
    std::vector<Chunk> chunks_;               // one for each sequence
    std::vector<std::vector<Token>> tokens_;  // likewise: those of the running case
    size_t taken_ = 0;
};

}  // namespace skiff::cli
