#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "capi/boundary.h"
#include "capi/driver.h"
#include "engine/embedder.h"
#include "text/reply/chat_format.h"

// It has either a driver or an embedder.
struct skiff_model : skiff::capi::ProcessBound {
    skiff::Tokenizer tokenizer;
    skiff::GrammarCompiler grammars;
    skiff::Result<skiff::ChatFormat> chat;  // its error waits for a chat, since all else works without it

    std::string family, device;
    skiff_model_info info = {};

    std::shared_ptr<skiff::capi::Driver> driver;  // streams share it

    std::optional<skiff::Embedder> embedder;
    std::mutex embedding;
    bool embedder_is_intact = true;
};
