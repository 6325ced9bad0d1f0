// The model families. To add one, see docs/models.md.
#pragma once

#include <string>

#include "layers/model_builder.h"

namespace skiff {

// Reads settings and shapes, and no large tensor.
Result<TracedModel> trace_model(const ModelSource& source, const std::string& family, CacheFormats formats,
                                Task task = {});

constexpr std::string_view dflash_family = "dflash";
// Attaches a DFlash drafter to a traced model.
Result<TracedModel> attach_dflash(TracedModel target, const ModelSource& source, CacheFormats formats);

void trace_bert(ModelBuilder& model);
void trace_deepseek2(ModelBuilder& model);
void trace_deepseek32(ModelBuilder& model);
void trace_deepseek4(ModelBuilder& model);
void trace_gemma3(ModelBuilder& model);
void trace_gemma4(ModelBuilder& model);
void trace_glm_dsa(ModelBuilder& model);
void trace_gpt2(ModelBuilder& model);
void trace_gpt_oss(ModelBuilder& model);
void trace_llama(ModelBuilder& model);
void trace_mamba(ModelBuilder& model);
void trace_mamba2(ModelBuilder& model);
void trace_minicpm3(ModelBuilder& model);
void trace_mistral3(ModelBuilder& model);
void trace_phi3(ModelBuilder& model);
void trace_qwen2(ModelBuilder& model);
void trace_qwen3(ModelBuilder& model);
void trace_qwen3moe(ModelBuilder& model);
void trace_qwen35(ModelBuilder& model);
void trace_qwen35moe(ModelBuilder& model);
void trace_qwen3next(ModelBuilder& model);
void trace_qwen4exp(ModelBuilder& model);

}  // namespace skiff
