// Some files join two projections of one input, the rows of one after those of the other. Families ask for the parts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gguf/model_file.h"
#include "layers/model_source.h"

namespace skiff {

// The tensor of this name, if it is part of one in the file.
std::optional<SourceTensor> find_joined_part(const ModelFile& file, std::string_view name);

// None unless it is the name of a joined tensor.
std::vector<std::string> joined_part_names(std::string_view name);

}  // namespace skiff
