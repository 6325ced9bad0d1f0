// A model's tokenizer and chat template, from its GGUF metadata or from its Hugging Face folder.
#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "gguf/model_file.h"
#include "text/tokenizer.h"

namespace skiff {

Result<Vocabulary> read_vocabulary(const Metadata& metadata);
Result<Vocabulary> load_vocabulary(const ModelFile& file);
Result<Tokenizer> load_tokenizer(const ModelFile& file);
// For a model without one, a tokenizer that refuses text and spells each token as a space and its number.
Result<Tokenizer> load_tokenizer_or_numbers(const ModelFile& file);

// The template's source; nothing if the model has none.
Result<std::optional<std::string>> load_chat_template(const ModelFile& file);

}  // namespace skiff
