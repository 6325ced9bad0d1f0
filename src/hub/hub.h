// Downloads models from Hugging Face into the cache that its Python client uses.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace skiff {

struct HubOptions {
    std::string endpoint;
    std::string cache;    // the folder that holds models--OWNER--NAME
    std::string token;    // empty for none
    std::string ca_file;  // empty for the system's certificates
    std::string ca_folder;
    std::string file;  // one GGUF file of the repository, in place of a QUANT
    bool offline = false;
    bool show_progress = true;
    std::chrono::milliseconds first_retry_delay{500};  // doubles with each failure
    std::function<bool()> should_stop;                 // asked at least once a second during a transfer or a wait

    bool stopped() const { return should_stop && should_stop(); }

    // Reads HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_HUB_OFFLINE and the rest (docs/model-files.md).
    static HubOptions from_environment();
};

// Takes "OWNER/NAME" or "OWNER/NAME:QUANT", and gives the path of a GGUF file or of a Hugging Face folder.
Result<std::string> fetch_model(std::string_view name, const HubOptions& options = HubOptions::from_environment());

}  // namespace skiff
