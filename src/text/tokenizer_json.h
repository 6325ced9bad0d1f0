// The tokenizer and the chat template of a Hugging Face model folder.
#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "text/vocabulary.h"

namespace skiff {

// Reads tokenizer.json, and the special tokens that the folder's other files name.
Result<Vocabulary> read_folder_vocabulary(const std::string& folder);

// The source of the default chat template; nothing if the folder has none.
Result<std::optional<std::string>> read_folder_chat_template(const std::string& folder);

}  // namespace skiff
