// Importance matrices, in llama.cpp's files: for each weight matrix, how large the inputs of its columns are.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/result.h"

namespace skiff::quantize {

struct Importance {
    // A stack of experts has a row of sums, and a count, for each.
    struct Entry {
        std::vector<float> sums;    // of the squared inputs
        std::vector<float> counts;  // of the tokens in them

        // Ones for an expert that no token reached.
        std::vector<float> means() const;
    };

    std::map<std::string, Entry> entries;  // by the weight's name
    std::vector<std::string> datasets;
    int64_t chunks = 0;
    int64_t chunk_tokens = 0;
};

// Reads the GGUF kind of file, or the older .dat kind.
Result<Importance> read_importance(const std::string& path);
Status write_importance(const std::string& path, const Importance& importance);

}  // namespace skiff::quantize
