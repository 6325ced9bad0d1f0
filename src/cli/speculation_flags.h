// The flags of speculative decoding.
#pragma once

#include <string>

#include "cli/context_flags.h"
#include "cli/model_source.h"
#include "engine/speculation/speculator.h"

namespace skiff::cli {

class SpeculationFlags {
public:
    void declare(Flags& flags);

    // Call it before `context` loads the model: it adds what the drafters need there.
    Result<Speculator> load(const ModelSource& source, const Tokenizer& tokenizer, ContextFlags& context) const;

private:
    Status add_types(std::string_view list);

    SpeculationOptions options_;
    std::string draft_path_, draft_repository_;
};

}  // namespace skiff::cli
