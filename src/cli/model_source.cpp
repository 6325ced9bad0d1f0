#include "cli/model_source.h"

#include "hub/hub.h"

namespace skiff::cli {

void ModelSource::declare(Flags& flags) {
    flags.group("Model");
    flags.text("-m, --model", "PATH", "A GGUF file or a Hugging Face folder", path);
    flags.text("-hf, -hfr, --hf-repo", "REPO[:QUANT]", "Download the model from Hugging Face", repository);
    declare_download_options(flags);
}

void ModelSource::declare_download_options(Flags& flags) {
    flags.text("-hff, --hf-file", "FILE", "The repository's GGUF file, in place of QUANT", repository_file);
    flags.text("-hft, --hf-token", "TOKEN", "The access token (default: $HF_TOKEN)", token);
    flags.toggle("--offline", "Use only what is already downloaded", offline);
}

Result<ModelFile> ModelSource::open() const {
    if (path.empty() && repository.empty()) return fail("no model was given: use -m PATH or -hf OWNER/NAME");
    if (!path.empty() && !repository.empty()) return fail("-m and -hf both name a model: give only one");
    if (!path.empty()) {
        if (!repository_file.empty()) return fail("-hff needs -hf");
        return ModelFile::open(path);
    }
    HubOptions options = HubOptions::from_environment();
    options.file = repository_file;
    options.offline |= offline;
    if (!token.empty()) options.token = token;
    SKIFF_ASSIGN(const std::string downloaded, fetch_model(repository, options));
    return ModelFile::open(downloaded);
}

ModelTotals totals_of(const ModelFile& file) {
    ModelTotals totals;
    for (const StoredTensor& tensor : file.tensors()) {
        totals.parameters += tensor.elements();
        totals.bytes += tensor.byte_size();
    }
    return totals;
}

std::string format_parameters(int64_t count) {
    const auto value = static_cast<double>(count);
    if (value >= 1e9) return fmt::format("{:.2f} B", value / 1e9);
    if (value >= 1e6) return fmt::format("{:.2f} M", value / 1e6);
    return std::to_string(count);
}

}  // namespace skiff::cli
