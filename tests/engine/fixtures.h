// The conformance models, for tests that change them.
#pragma once

#include "engine/tiny_model.h"

namespace skiff::test {

// A fixture whose settings and tensors a test may change.
inline TinyModel fixture(const std::string& name) {
    const ModelFile file = must(ModelFile::open(shared_path("conformance/models/" + name + ".gguf")));
    TinyModel model;
    model.metadata = file.metadata();
    model.tensors.assign(file.tensors().begin(), file.tensors().end());
    return model;
}

inline std::vector<Token> fixture_tokens(int64_t count, unsigned seed) {
    constexpr Token vocabulary = 160;
    std::vector<Token> tokens = random_tokens(count, seed);
    for (Token& token : tokens) token %= vocabulary;
    return tokens;
}

}  // namespace skiff::test
