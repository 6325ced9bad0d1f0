#pragma once

#include <string>

#include "cli/flags.h"
#include "gguf/model_file.h"

namespace skiff::cli {

// The flags that say where a model is: on disk, or on Hugging Face.
struct ModelSource {
    std::string path;
    std::string repository;
    std::string repository_file;
    std::string token;
    bool offline = false;

    void declare(Flags& flags);
    void declare_download_options(Flags& flags);  // all but -m and -hf

    const std::string& name() const { return path.empty() ? repository : path; }
    // Downloads what is missing.
    Result<ModelFile> open() const;
};

struct ModelTotals {
    int64_t parameters = 0;
    int64_t bytes = 0;
};

ModelTotals totals_of(const ModelFile& file);

std::string format_parameters(int64_t count);  // "8.03 B"

}  // namespace skiff::cli
