// What the readers of the two kinds of file share.
#pragma once

#include "check/case.h"
#include "gguf/model_file.h"

namespace skiff::checks {

constexpr int64_t any_size = -1;

struct FileTensor {
    Format format;
    std::vector<int64_t> shape;  // slowest first
    SharedBytes stored;
    std::vector<float> values;  // if the format can be decoded
};

// A tensor of that shape. A file may leave out leading axes of size 1.
Result<FileTensor> read_tensor(const ModelFile& file, const std::string& name, const std::vector<int64_t>& shape);
// The same, which must also have values.
Result<FileTensor> read_floats(const ModelFile& file, const std::string& name, const std::vector<int64_t>& shape);

Case unsupported_case(std::string name, std::string reason);

Result<std::vector<Case>> read_op_cases(const ModelFile& file);
// `table_path` names the encoder errors to match, and need not exist.
Result<std::vector<Case>> read_format_cases(const ModelFile& file, const std::string& table_path);

}  // namespace skiff::checks
