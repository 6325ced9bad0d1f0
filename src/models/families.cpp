#include "models/families.h"

#include <algorithm>
#include <array>

namespace skiff {
namespace {

struct Family {
    std::string_view name;  // GGUF's general.architecture
    void (*trace)(ModelBuilder& model);
};

constexpr std::array families = {
    // clang-format off
    Family{"bert", trace_bert},
    Family{"deepseek2", trace_deepseek2},
    Family{"deepseek32", trace_deepseek32},
    Family{"deepseek4", trace_deepseek4},
    Family{"gemma3", trace_gemma3},
    Family{"gemma4", trace_gemma4},
    Family{"glm-dsa", trace_glm_dsa},
    Family{"gpt-oss", trace_gpt_oss},
    Family{"gpt2", trace_gpt2},
    Family{"llama", trace_llama},
    Family{"mamba", trace_mamba},
    Family{"mamba2", trace_mamba2},
    Family{"minicpm3", trace_minicpm3},
    Family{"mistral3", trace_mistral3},
    Family{"mistral4", trace_deepseek2},
    Family{"phi3", trace_phi3},
    Family{"qwen2", trace_qwen2},
    Family{"qwen3", trace_qwen3},
    Family{"qwen35", trace_qwen35},
    Family{"qwen35moe", trace_qwen35moe},
    Family{"qwen3moe", trace_qwen3moe},
    Family{"qwen3next", trace_qwen3next},
    Family{"qwen4exp", trace_qwen4exp},
    // clang-format on
};

}  // namespace

Result<TracedModel> trace_model(const ModelSource& source, const std::string& family, CacheFormats formats, Task task) {
    const auto found = std::ranges::find(families, family, &Family::name);
    if (found == families.end()) {
        std::string names;
        for (const Family& known : families) names += (names.empty() ? "" : ", ") + std::string(known.name);
        return fail("unknown model family '{}': the architectures that Skiff runs are {}", family, names);
    }
    ModelBuilder model(source, family, formats, task);
    found->trace(model);
    return std::move(model).finish();
}

}  // namespace skiff
