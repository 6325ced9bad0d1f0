#include "check/conformance.h"

#include <algorithm>
#include <filesystem>

#include "check/case_file.h"

namespace skiff::checks {
namespace {

std::string shape_text(const std::vector<int64_t>& shape) {
    std::string text;
    for (auto size = shape.rbegin(); size != shape.rend(); ++size)
        text += (text.empty() ? "" : ", ") + (*size == any_size ? "any" : std::to_string(*size));
    return "[" + text + "]";
}

Result<std::vector<Case>> read_either_kind(const ModelFile& file, std::filesystem::path path) {
    if (file.metadata().contains("cases")) return read_op_cases(file);
    if (file.metadata().contains("types")) return read_format_cases(file, path.replace_extension(".tsv").string());
    return fail("not a file of expected results: its metadata has neither 'cases' nor 'types'");
}

}  // namespace

Result<FileTensor> read_tensor(const ModelFile& file, const std::string& name, const std::vector<int64_t>& shape) {
    const StoredTensor* stored = file.find(name);
    if (!stored) return fail("tensor {} is missing", name);
    FileTensor tensor = {stored->format, stored->shape};
    if (tensor.shape.size() < shape.size())
        tensor.shape.insert(tensor.shape.begin(), shape.size() - tensor.shape.size(), 1);
    const auto fits = [](int64_t size, int64_t wanted) { return size > 0 && (wanted == any_size || size == wanted); };
    if (!std::ranges::equal(tensor.shape, shape, fits))
        return fail("tensor {} has shape {}, not {}", name, shape_text(stored->shape), shape_text(shape));
    SKIFF_ASSIGN(tensor.stored, stored->load());
    if (can_decode(tensor.format)) {
        SKIFF_ASSIGN(tensor.values, stored->load_floats());
    }
    return tensor;
}

Result<FileTensor> read_floats(const ModelFile& file, const std::string& name, const std::vector<int64_t>& shape) {
    SKIFF_ASSIGN(FileTensor tensor, read_tensor(file, name, shape));
    if (!can_decode(tensor.format)) return fail("tensor {} is {}, not floats", name, info(tensor.format).name);
    return tensor;
}

Case device_case(std::string name, Problem problem, Rows rows) {
    return {std::move(name),
            [problem = std::move(problem), rows](Device& device) { return judge(device, problem, rows); }};
}

Case unsupported_case(std::string name, std::string reason) {
    return {std::move(name), [reason = std::move(reason)](Device&) { return Outcome::not_supported(reason); }};
}

Result<std::vector<Case>> read_cases(const std::string& path) {
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open_gguf(path));
    auto cases = read_either_kind(file, path);
    if (!cases) return cases.error().within(path);
    if (cases->empty()) return fail("{}: it has no cases", path);
    const std::string prefix = std::filesystem::path(path).stem().string() + "/";
    for (Case& test : *cases) test.name.insert(0, prefix);
    return cases;
}

}  // namespace skiff::checks
