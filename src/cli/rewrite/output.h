// What quantize, convert and split share: where the result goes, and how it is written and reported.
#pragma once

#include <string>
#include <vector>

#include "cli/flags.h"
#include "quantize/rewrite.h"

namespace skiff::cli {

// The parts of a split GGUF in order, or nothing.
std::vector<std::string> parts_of(const ModelFile& file, const std::string& path);
// The files that a model was read from.
std::vector<std::string> files_of(const ModelFile& file, const std::string& path);
Status check_not_an_input(const std::string& output, const std::vector<std::string>& inputs);

struct RewriteOutput {
    SplitLimits limits;
    int threads = 0;
    bool dry_run = false;

    void declare(Flags& flags);
    // Refuses to replace any of `inputs`.
    Status write(const quantize::Plan& plan, const std::string& path, const std::vector<std::string>& inputs) const;
};

}  // namespace skiff::cli
