// Which of a repository's files make up the model that was asked for.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/result.h"

namespace skiff::hub {

struct Request {
    std::string repository;
    std::string quant;  // empty for the default
    std::string file;   // empty unless one GGUF was named
};

Result<Request> parse_request(std::string_view name, const std::string& file);

// Makes one of the repository's files present, and gives its local path.
using FileSource = std::function<Result<std::string>(const std::string& name)>;

// Takes the model's files from `source`. Gives the name of its first GGUF file, or "" when it is the whole folder.
Result<std::string> gather_model(const Request& request, const std::set<std::string>& names, const FileSource& source);

}  // namespace skiff::hub
