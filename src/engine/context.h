// A model on its devices, with its cache: tokens go in and logits come out. It needs no tokenizer.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/cache.h"
#include "engine/deployment.h"
#include "engine/options.h"
#include "engine/prediction.h"
#include "runtime/runtime.h"
#include "text/vocabulary.h"

namespace skiff {

struct Sizing;
struct StateFile;
struct StateHeader;
struct TracedModel;

struct ModelInfo {
    std::string family;  // "llama"
    int64_t vocabulary_size = 0;
    int64_t output_size = 0;  // of a row: the vocabulary's for logits, and otherwise as the Task makes it
    int64_t trained_context_tokens = 0;
    int64_t long_rope_above = 0;  // if not 0, a longer context than this rotates all keys by other factors
    bool encoder = false;
    bool causal = true;  // if not, a chunk must be a whole sequence
    int64_t parameters = 0;
    int64_t stored_bytes = 0;  // of all tensors in the file
};

// Tokens to append to one sequence.
struct Chunk {
    SequenceId sequence;
    std::span<const Token> tokens;
    int64_t outputs = 1;  // how many of the last tokens give logits
    // How many of the sequence's last tokens truncate() must then be able to take back. They may reach into earlier
    // chunks that named them too. At most ContextOptions::draft_tokens.
    int64_t drafts = 0;
    std::optional<int64_t> second_text;  // in a pair of texts, the position where that one begins
    bool leading_outputs = false;        // the first tokens give the outputs instead; for chunks that fit one step
};

// Gets each wanted row of logits in order, with the index of its chunk. The row lies in the buffer that the device
// filled: it may be changed, and lasts until the call returns. The sink must not use the Context.
using LogitsSink = std::function<Status(size_t chunk, std::span<float> logits)>;
using PredictionSink = std::function<Status(size_t chunk, const Prediction& prediction)>;

// Fails if a value is NaN or infinite. It reads the whole row, so evaluate() leaves it to the caller.
Status check_finite(std::span<const float> logits);

// One thread at a time. A SequenceId must be one that this context gave and that has not been freed.
class Context {
public:
    // Whatever is wrong with the model, the options or the memory at hand is found before weights are read.
    static Result<std::unique_ptr<Context>> load(const ModelFile& file, const ContextOptions& options);
    // The same for a trace of the file that the caller made, and may have changed.
    static Result<std::unique_ptr<Context>> load(const ModelFile& file, const ContextOptions& options,
                                                 TracedModel traced);

    const ModelInfo& model() const { return model_; }
    // With the automatic sizes filled in.
    const ContextOptions& options() const { return options_; }
    // For messages: "the context of 4096", and the reason if it is shorter than the user would expect.
    std::string describe_limit() const;
    std::span<const std::unique_ptr<Device>> devices() const { return runtime_->devices(); }
    // The first of them that is not the CPU, if any.
    Device& device();
    const Traffic& traffic() const { return runtime_->traffic(); }
    ExpertCounts expert_counts() const { return runtime_->expert_counts(); }
    // The most rows that one step gives.
    int64_t step_outputs() const { return runtime_->limits().outputs; }
    const Cache& cache() const { return cache_; }

    SequenceId create_sequence() { return cache_.create(); }
    // A sequence that starts with as much of `tokens` as the cache holds; length() says how much. Keep its chunks
    // within Cache::tokens_to_snapshot(), so that later prompts can reuse it in turn.
    SequenceId reuse_prefix(std::span<const Token> tokens) { return cache_.create_from_prefix(tokens); }
    SequenceId fork(SequenceId sequence) { return cache_.fork(sequence); }
    int64_t length(SequenceId sequence) const { return cache_.length(sequence); }
    // Windows and recurrent layers go back only over drafts, or to a snapshot: see Cache::restorable_length().
    Status truncate(SequenceId sequence, int64_t length);
    void snapshot(SequenceId sequence) { cache_.snapshot(sequence, SnapshotKind::landmark); }
    void free(SequenceId sequence) { cache_.free(sequence); }
    // Like free(), but reuse_prefix() finds its tokens until their room is needed.
    void retire(SequenceId sequence) { cache_.retire(sequence); }

    // The file is replaced whole or not at all. It opens on any device, for the same model and cache types.
    Status save_state(SequenceId sequence, const std::string& path);
    // A new sequence. A file that does not fit is refused before anything changes.
    Result<SequenceId> restore_state(const std::string& path);
    // The same in memory. The new sequence has at least the `wanted` first tokens, and shares those that are cached.
    Result<StateFile> copy_state(SequenceId sequence);
    Result<SequenceId> restore_state(const StateFile& state, int64_t wanted);
    Result<StateHeader> describe_state(SequenceId sequence);
    int64_t state_bytes(const StateHeader& header) const;
    // As in Cache.
    std::optional<IdlePrefix> next_to_be_evicted(std::span<const Chunk> chunks) {
        return cache_.next_to_be_evicted(growth_of(chunks));
    }
    std::optional<IdlePrefix> next_idle_prefix() { return cache_.next_idle_prefix(); }

    // Whether the tokens are in the vocabulary and fit in the context after `position` others.
    Status check_tokens(std::span<const Token> tokens, int64_t position = 0) const;
    bool has_room(std::span<const Chunk> chunks);

    // Appends every chunk, in as many steps as it takes, or after an error none. A sequence may appear once.
    // It waits for the device only for logits: call finish() to time a batch without outputs.
    Status evaluate(std::span<const Chunk> chunks, const LogitsSink& sink);
    // The same for sampling: the device sends a shortlist of each row, and the logits only on request.
    Status predict(std::span<const Chunk> chunks, const PredictionSink& sink);
    // Makes the plans that predict() needs for a token of any number of sequences, and for the drafts of one.
    Status warm_up();
    Status finish() { return runtime_->finish(); }

    // Fails once a device has been lost, and with it a part of every sequence. Nothing runs until recover() succeeds.
    Status check_intact() const { return runtime_->check_intact(); }
    // Does nothing if all is intact. Otherwise it reaches the devices again and empties the cache, so every sequence
    // must have been freed or retired. Not for a trace that the caller changed.
    Status recover();

    // For an attached drafter. While `use` runs, the sequences have room past their ends, and then are as they were.
    // If the cache lacks that room, `use` is not called.
    Status with_draft_room(std::span<const Growth> room, const std::function<Status()>& use);
    // One step of the drafter, within that room. The chunks start `offset` tokens past their sequences' ends.
    Status predict_draft(std::span<const Chunk> chunks, int64_t offset, const PredictionSink& sink);

    // Evaluates the chunks one kernel at a time, and drops the logits.
    Result<std::vector<KernelTime>> profile(std::span<const Chunk> chunks);

private:
    Context(const ModelFile& file, ModelInfo model, const Sizing& sizing, std::unique_ptr<Runtime> runtime);

    Status check_chunks(std::span<const Chunk> chunks);
    std::span<const Growth> growth_of(std::span<const Chunk> chunks);
    Status reserve(std::span<const Growth> growth);
    Status append(std::span<const Chunk> chunks, const std::function<Status()>& run_step);
    void add_part(const Chunk& chunk, int64_t done, int64_t count, int64_t outputs);
    Status run_steps(std::span<const Chunk> chunks, const std::function<Status()>& run_step);
    Status send_predictions(const PredictionSink& sink);
    Result<uint64_t> identity();
    Status read_state(SequenceId sequence, const StateHeader& header,
                      const std::function<Status(std::span<const std::byte>)>& write);

    std::shared_ptr<const ModelFile> file_;  // for telling whether a saved state is this model's
    std::optional<uint64_t> fingerprint_;
    ModelInfo model_;
    ContextOptions options_;
    bool memory_limits_context_;
    Rewrite rewrite_;
    std::unique_ptr<Runtime> runtime_;
    Cache cache_;

    // Kept between calls, so that a step allocates nothing.
    std::vector<Growth> growth_;
    std::vector<SequenceId> seen_;
    std::vector<StepPart> parts_;
    std::vector<std::span<const PageId>> tables_;       // of each part, by group
    std::array<SlotId, carry_slots> carries_ = {0, 1};  // to be read and written by the step in parts_
    size_t first_chunk_ = 0;                            // that of parts_[0]; each later part is of the next chunk
};

}  // namespace skiff
