// A model with a LoRA adapter, as a function from the adapter's factors to a loss.
#pragma once

#include "layers/model_builder.h"
#include "tensor/tensor.h"
#include "train/examples.h"

namespace skiff::train {

using tensor::Tensor;

struct AdapterShape {
    int64_t rank = 16;
    float alpha = 32;
    std::vector<std::string>
        targets;  // such as attn_q; none stands for every matrix of a block but routers and experts
};

struct Factor {
    std::string name;  // as in an adapter's file
    tensor::Sizes sizes;
};

// The family's own graph, for one sequence at a time and with attention that needs no cache. The weights stay as they
// are stored.
class AdaptedModel {
public:
    static Result<AdaptedModel> create(const ModelFile& file, const AdapterShape& shape, int64_t context_tokens);

    // For each adapted matrix, [rank, columns] and then [rows, rank].
    const std::vector<Factor>& factors() const { return factors_; }

    // The sum of the learned tokens' losses, each times `weight`.
    Result<Tensor> loss(std::span<const Tensor> factors, const Example& example, float weight) const;

private:
    struct Recipe;
    AdaptedModel() = default;

    std::shared_ptr<const Recipe> recipe_;
    std::vector<Tensor> weights_;  // by the graph's input; absent for the others
    std::vector<Factor> factors_;
    int64_t context_tokens_ = 0;
};

}  // namespace skiff::train
