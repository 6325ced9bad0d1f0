// Weights as OpenVINO's constants. Quantized ones stay compressed, and its plug-ins expand them inside their products.
#pragma once

#include <optional>

#include "backends/cpu/memory.h"
#include "backends/openvino/ir.h"
#include "graph/type.h"

namespace skiff::openvino {

// For quantized matrices. Each has its levels, of four bits where they fit and else of eight; then an f32 scale for
// each group; and if the format has minimums, an f32 zero point for each. A value is (level - zero point) * scale.
constexpr Layout compressed_layout{1};

int64_t compressed_bytes(const TensorType& type);
// Writes those rows of the tensor, counted through all its matrices.
void compress_rows(const TensorType& type, const std::byte* plain, int64_t first, int64_t count, std::byte* compressed);

// Memory that never changes, and so may be compiled into a model.
class Weights : public cpu::CpuBuffer {
public:
    explicit Weights(std::unique_ptr<Buffer> memory)
        : CpuBuffer(cpu::address({memory.get()})), memory_(std::move(memory)) {}

private:
    std::unique_ptr<Buffer> memory_;
};

// It differs for all constants that ever lie at one address.
struct ConstantId {
    uint64_t serial;
    int64_t offset;

    bool operator==(const ConstantId&) const = default;
};

// None for memory that can change.
std::optional<ConstantId> constant_id(BufferRef place);
// The place lies in Weights.
Port constant_at(Ir& ir, Element element, const Sizes& sizes, BufferRef place);

// One matrix of the tensor, as f32[rows, width].
Port expand_matrix(Ir& ir, const TensorType& type, BufferRef place, int64_t matrix);

}  // namespace skiff::openvino
