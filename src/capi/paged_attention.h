// One layer's cache and attention for one sequence, with the kernels and the rotation that a model would get.
#pragma once

#include <array>
#include <map>

#include "capi/shared_device.h"
#include "layers/attention.h"
#include "runtime/step.h"

namespace skiff::capi {

// One thread at a time. Its tensors are [tokens, heads, size] in host memory, and the caller has checked their sizes.
class PagedAttention {
public:
    static Result<std::unique_ptr<PagedAttention>> create(std::shared_ptr<SharedDevice> shared,
                                                          const AttentionSettings& settings, CacheFormats formats,
                                                          int64_t max_tokens);
    PagedAttention(const PagedAttention&) = delete;
    PagedAttention& operator=(const PagedAttention&) = delete;
    ~PagedAttention();

    const AttentionSettings& settings() const { return settings_; }
    int64_t max_tokens() const { return max_tokens_; }
    int64_t length() const { return length_; }
    void truncate(int64_t length) { length_ = length; }

    // All tokens, or after an error none. `queries` may be empty.
    Status append(std::span<const float> keys, std::span<const float> values, std::span<const float> queries);
    Status attend(std::span<const float> queries, std::span<float> result);

private:
    enum class Work { append, guided_append, attend };
    // The graphs' first inputs. The tensors from the host follow.
    enum Input { key_plane, value_plane, slots, sequences, page_table, first_operand };

    struct BoundPlan {
        std::unique_ptr<Plan> plan;
        Bindings bindings;
        StepLayout layout;
    };

    PagedAttention(std::shared_ptr<SharedDevice> shared, AttentionSettings settings, int64_t max_tokens);
    Status reserve_planes(CacheFormats formats);
    Graph trace(Work work) const;
    Result<BoundPlan*> plan_for(Work work, int64_t tokens);
    Status run(Work work, int64_t position, int64_t tokens, std::span<const std::span<const float>> operands,
               std::span<float> result);

    std::shared_ptr<SharedDevice> shared_;
    AttentionSettings settings_;
    int64_t max_tokens_, length_ = 0;
    StepLimits limits_;
    std::vector<int32_t> pages_;  // of the sequence, which has them all
    std::array<TensorType, 2> plane_types_;
    std::array<std::unique_ptr<Buffer>, 2> planes_;
    std::map<std::pair<Work, Bounds>, BoundPlan> plans_;
};

}  // namespace skiff::capi
