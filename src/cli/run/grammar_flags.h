#pragma once

#include <optional>
#include <string>

#include "cli/flags.h"
#include "text/grammar/grammar.h"

namespace skiff::cli {

class GrammarFlags {
public:
    void declare(Flags& flags);
    // Null if none was given.
    Result<std::shared_ptr<const Grammar>> compile(const Tokenizer& tokenizer) const;

private:
    std::optional<std::string> grammar_, grammar_path_, schema_, schema_path_;
};

}  // namespace skiff::cli
