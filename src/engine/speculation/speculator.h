#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/speculation/drafter.h"
#include "engine/speculation/verifier.h"

namespace skiff {

class Tokenizer;

// The flags are llama.cpp's.
struct SpeculationOptions {
    enum class Kind { model, head, block };  // draft-simple, draft-mtp, draft-dflash

    // --spec-type
    bool lookup = false;
    std::optional<Kind> kind;  // by default the draft file's, if there is one
    // -md. A head needs none if it lies in the model's file.
    std::shared_ptr<const ModelFile> draft_file;

    std::optional<int64_t> max_tokens;         // --spec-draft-n-max; each kind of drafter has a default
    int64_t min_tokens = 0;                    // --spec-draft-n-min: a shorter draft is dropped
    float min_probability = 0;                 // --spec-draft-p-min: a draft ends before a less likely guess
    int64_t lookup_match = 3;                  // --spec-ngram-simple-size-n
    std::optional<int64_t> lookup_max_tokens;  // --spec-ngram-simple-size-m

    // Of a draft model.
    std::optional<std::string> device;  // -devd; by default the model's
    Format key_format = Format::f16;    // -ctkd
    Format value_format = Format::f16;  // -ctvd
};

// An engine's drafters, and how much each request gets of them. The default one has none.
class Speculator {
public:
    // Loads a draft model, and adds to `target` what the model's context must then be loaded with.
    static Result<Speculator> load(const SpeculationOptions& options, const Tokenizer& tokenizer,
                                   ContextOptions& target);

    // A request gets the guesses of the first drafter that has any.
    void add(std::unique_ptr<Drafter> drafter, int64_t max_tokens);
    bool empty() const { return drafters_.empty(); }

    struct Asker {
        Draft draft;
        Verifier* verifier;
    };
    // Gives guesses to verifiers, which have none yet. A drafter's failure is logged, and ends no request.
    void speculate(Context& target, std::vector<Asker> askers);
    void forget(SequenceId sequence);

private:
    struct Entry {
        std::unique_ptr<Drafter> drafter;
        int64_t max_tokens;
        bool has_failed = false;
    };

    Status add_trained(const SpeculationOptions& options, const Tokenizer& tokenizer, ContextOptions& target);
    Status add_block_drafter(const SpeculationOptions& options);
    void consult(Entry& entry, Context& target, std::span<const Asker> askers) const;

    std::vector<Entry> drafters_;
    int64_t min_tokens_ = 1;
};

}  // namespace skiff
