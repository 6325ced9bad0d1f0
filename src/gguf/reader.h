// The readers behind ModelFile. Their errors name the file.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gguf/model_file.h"

namespace skiff::gguf {

struct Contents {
    Metadata metadata;
    std::vector<StoredTensor> tensors;
};

Result<Contents> read_gguf(const std::string& path, uint64_t offset);
Result<Contents> read_gguf(const LazyFile& file);  // which has no name for errors

// Reads a GGUF and, if it is one part of several, the others beside it.
Result<Contents> read_all_parts(const std::string& path);

// Recognizes what is often saved in place of a model's file: nothing, a web page, a Git LFS pointer.
std::optional<Error> diagnose_failed_download(std::span<const std::byte> bytes);

// Says what a file that does not start as a GGUF is instead.
Error diagnose_not_gguf(std::span<const std::byte> bytes);

}  // namespace skiff::gguf
