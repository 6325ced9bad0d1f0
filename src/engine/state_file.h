// The file that holds a sequence's state, which docs/cache.md specifies. This is all of it but the planes' data.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "gguf/model_file.h"

namespace skiff {

struct SavedPlane {
    std::string name;
    std::string format;
    int64_t window = 0;
    int64_t tokens_per_entry = 0;  // 0 for recurrent state
    int64_t heads = 1;
    int64_t width = 0;

    bool operator==(const SavedPlane&) const = default;
};

struct StateHeader {
    uint64_t model = 0;
    std::vector<SavedPlane> planes;
    std::vector<int32_t> tokens;
    std::vector<int64_t> points;  // the lengths that can be restored, ascending to that of all tokens
};

// Tells models apart by their settings, the types and shapes of their tensors, and samples of each tensor's bytes.
Result<uint64_t> fingerprint(const ModelFile& file);

// Of the whole file.
int64_t stored_size(const StateHeader& header, int64_t data_bytes);

// The file appears, whole, with finish().
class StateWriter {
public:
    static Result<StateWriter> create(const std::string& path, const StateHeader& header, int64_t data_bytes);
    Status write(std::span<const std::byte> bytes);
    Status finish();

private:
    explicit StateWriter(AtomicFile file) : file_(std::move(file)) {}

    AtomicFile file_;
    uint64_t checksum_ = 0;
};

struct StateFile {
    StateHeader header;
    SharedBytes data;

    enum class Checksum { verify, skip };

    // Checks all that needs no model.
    static Result<StateFile> open(const std::string& path, Checksum checksum = Checksum::verify);
};

}  // namespace skiff
