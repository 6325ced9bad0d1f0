// What the readers of the two kinds of file share.
#pragma once

#include "check/case.h"
#include "check/judge.h"
#include "check/problem.h"
#include "gguf/model_file.h"

namespace skiff::checks {

constexpr int64_t any_size = -1;
// A small file can describe much more data, through broadcasting.
constexpr int64_t max_case_elements = int64_t{1} << 28;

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

Case device_case(std::string name, Problem problem, Rows rows);
Case unsupported_case(std::string name, std::string reason);

// One case's part of a file.
struct Entry {
    const ModelFile& file;
    std::string name;
    double tolerance;

    std::string key(std::string_view field) const { return fmt::format("{}.{}", name, field); }
    bool has_tensor(std::string_view field) const { return file.find(key(field)) != nullptr; }
    Result<FileTensor> floats(std::string_view field, const std::vector<int64_t>& shape) const {
        return read_floats(file, key(field), shape);
    }
    Result<float> number(std::string_view field) const { return file.metadata().get_float(key(field)); }
    Result<int64_t> integer(std::string_view field) const { return file.metadata().get_int(key(field)); }
};

// The file's tolerance is for the whole tensor.
Result<Case> whole_tensor_case(const Entry& entry, Problem problem, std::vector<float> expected);
// Nothing for other kinds of op.
std::optional<Result<Case>> read_recurrent_case(const Entry& entry, std::string_view kind);
std::optional<Result<Case>> read_sparse_case(const Entry& entry, std::string_view kind);
std::optional<Result<Case>> read_composed_case(const Entry& entry, std::string_view kind);

Result<std::vector<Case>> read_op_cases(const ModelFile& file);
// `table_path` names the encoder errors to match, and need not exist.
Result<std::vector<Case>> read_format_cases(const ModelFile& file, const std::string& table_path);

}  // namespace skiff::checks
