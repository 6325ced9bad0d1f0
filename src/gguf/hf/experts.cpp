#include "gguf/hf/experts.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "gguf/hf/convert.h"
#include "gguf/layout.h"
#include "gguf/writer.h"

namespace skiff::hf {
namespace {

constexpr int64_t fp4_code_bytes = 16, fp4_block_elements = 32;

// Which of a source's outputs a target takes: first, first + step, ...
struct Share {
    const char* target;
    int64_t first, step;
};

Result<TensorInfo> checked(const std::string& name, const RawTensor& raw, size_t rank, bool of_bytes = false) {
    if (of_bytes ? raw.type != "U8" : raw.type != "F32" && raw.type != "F16" && raw.type != "BF16")
        return fail("tensor {} has type {}, not {}", name, printable(raw.type), of_bytes ? "U8" : "F32, F16 or BF16");
    TensorInfo info = {name, find_format(of_bytes ? "i8" : raw.type)->format, raw.shape};
    SKIFF_TRY(gguf::check_shape(info));
    if (raw.shape.size() != rank || info.elements() == 0)
        return fail("tensor {} should have {} axes, none empty", name, rank);
    if (info.byte_size() != std::ssize(raw.bytes.bytes))
        return fail("tensor {} has {} bytes, but its shape needs {}", name, raw.bytes.bytes.size(), info.byte_size());
    return info;
}

// The source has neighbours in each byte of codes, and the scales apart.
void pack_fp4_block(std::byte scale, const std::byte* codes, std::byte* block) {
    const auto code = [&](int i) { return codes[i / 2] >> i % 2 * 4 & std::byte{15}; };
    *block++ = scale;
    for (int i = 0; i < fp4_code_bytes; i++) block[i] = code(i) | code(i + fp4_code_bytes) << 4;
}

// from[experts, inputs, outputs] -> to[experts, the share's outputs, inputs]
template <size_t Size>
void transpose_share(const std::byte* from, std::byte* to, std::array<int64_t, 3> shape, Share share) {
    constexpr int64_t band = 64 / Size;
    const auto [experts, inputs, outputs] = shape;
    for (int64_t expert = 0; expert < experts; expert++) {
        for (int64_t first = 0; first < inputs; first += band)
            for (int64_t output = share.first; output < outputs; output += share.step)
                for (int64_t input = first; input < std::min(inputs, first + band); input++)
                    std::memcpy(to + (output / share.step * inputs + input) * Size,
                                from + (input * outputs + output) * Size, Size);
        from += inputs * outputs * Size;
        to += inputs * outputs / share.step * Size;
    }
}

class Converter {
public:
    Converter(const std::string& source, RawTensors parts, const std::string& target_prefix)
        : source_(source), parts_(std::move(parts)), prefix_(target_prefix) {}

    // The usual checkpoint: "3.up_proj.weight" is one expert's matrix.
    Status stack(std::string_view projection, const char* target) {
        std::vector<SharedBytes> matrices;
        TensorInfo first;
        const auto key = [&] { return fmt::format("{}.{}.weight", matrices.size(), projection); };
        while (const std::optional<RawTensor> raw = take(key())) {
            SKIFF_ASSIGN(const TensorInfo matrix, checked(full_name(key()), *raw, 2));
            if (matrices.empty()) first = matrix;
            if (matrix.format != first.format || matrix.shape != first.shape)
                return fail("tensor {} differs from {} in type or shape", matrix.name, first.name);
            matrices.push_back(raw->bytes);
        }
        if (matrices.empty()) return {};
        const TensorInfo result = {
            weight_name(target), first.format, {std::ssize(matrices), first.shape[0], first.shape[1]}};
        tensors_.push_back(concatenated(result, matrices));
        return {};
    }

    // transformers' own form, which is GGUF's.
    Status keep(const std::string& key, const char* target) {
        const std::optional<RawTensor> raw = take(key);
        if (!raw) return {};
        SKIFF_ASSIGN(const TensorInfo info, checked(full_name(key), *raw, 3));
        tensors_.push_back(tensor_from_bytes({weight_name(target), info.format, info.shape}, raw->bytes));
        return {};
    }

    // gpt-oss, whose gate and up take turns among one projection's outputs.
    Status deal_out(const std::string& key, const std::vector<Share>& shares) {
        if (const std::optional<RawTensor> raw = take(key)) SKIFF_TRY(deal_floats(key, *raw, 3, shares));
        if (const std::optional<RawTensor> raw = take(key + "_bias"))
            SKIFF_TRY(deal_floats(key + "_bias", *raw, 2, shares));
        const std::optional<RawTensor> codes = take(key + "_blocks"), scales = take(key + "_scales");
        if (!codes && !scales) return {};
        if (!codes || !scales) return fail("tensor {} is missing", full_name(key + (codes ? "_scales" : "_blocks")));
        return deal_fp4(key, *codes, *scales, shares);
    }

    Result<std::vector<StoredTensor>> finish() && {
        if (parts_.empty()) return std::move(tensors_);
        return fail("tensor {} is no part of a whole set of experts", printable(full_name(parts_.begin()->first)));
    }

private:
    std::string full_name(const std::string& key) const { return source_ + "." + key; }
    std::string weight_name(const char* target) const { return prefix_ + target + ".weight"; }
    std::optional<RawTensor> take(const std::string& key) {
        auto node = parts_.extract(key);
        return node ? std::optional(std::move(node.mapped())) : std::nullopt;
    }

    // Weights have their inputs first, and a bias is as a weight with one input.
    Status deal_floats(const std::string& key, const RawTensor& raw, size_t rank, const std::vector<Share>& shares) {
        SKIFF_ASSIGN(const TensorInfo info, checked(full_name(key), raw, rank));
        const std::array shape = {info.shape[0], rank == 3 ? info.shape[1] : 1, info.shape.back()};
        if (shape[2] % std::ssize(shares) != 0) return fail("tensor {} has an odd number of outputs", info.name);
        for (const Share& share : shares) {
            TensorInfo result = {prefix_ + share.target + (rank == 3 ? ".weight" : ".bias"),
                                 info.format,
                                 {shape[0], shape[2] / share.step}};
            if (rank == 3) result.shape.push_back(shape[1]);
            const auto kernel = info.format == Format::f32 ? transpose_share<4> : transpose_share<2>;
            tensors_.push_back(
                made(result, {raw.bytes}, [kernel, from = raw.bytes.bytes.data(), shape, share](std::byte* to) {
                    kernel(from, to, shape, share);
                }));
        }
        return {};
    }

    Status deal_fp4(const std::string& key, const RawTensor& codes, const RawTensor& scales,
                    const std::vector<Share>& shares) {
        SKIFF_TRY(checked(full_name(key + "_blocks"), codes, 4, true));
        SKIFF_TRY(checked(full_name(key + "_scales"), scales, 3, true));
        const int64_t experts = scales.shape[0], outputs = scales.shape[1], blocks = scales.shape[2];
        if (codes.shape != std::vector{experts, outputs, blocks, fp4_code_bytes} || outputs % std::ssize(shares) != 0)
            return fail("the shape of tensor {}_blocks does not fit its scales, or its projections", full_name(key));
        for (const Share& share : shares) {
            const TensorInfo result = {
                weight_name(share.target), Format::mxfp4, {experts, outputs / share.step, blocks * fp4_block_elements}};
            const auto fill = [=, from = codes.bytes.bytes, exponents = scales.bytes.bytes](std::byte* to) {
                for (int64_t row = share.first; row < experts * outputs; row += share.step)
                    for (int64_t block = row * blocks; block < (row + 1) * blocks; block++, to += 1 + fp4_code_bytes)
                        pack_fp4_block(exponents[block], &from[block * fp4_code_bytes], to);
            };
            tensors_.push_back(made(result, {codes.bytes, scales.bytes}, fill));
        }
        return {};
    }

    const std::string& source_;
    RawTensors parts_;  // those not yet taken
    const std::string& prefix_;
    std::vector<StoredTensor> tensors_;
};

}  // namespace

Result<std::vector<StoredTensor>> convert_experts(const std::string& source, const RawTensors& parts,
                                                  const std::string& target_prefix, Transform transform) {
    constexpr const char *gate = "ffn_gate_exps", *up = "ffn_up_exps", *down = "ffn_down_exps";
    Converter converter(source, parts, target_prefix);
    if (transform == Transform::interleaved_experts) {
        SKIFF_TRY(converter.deal_out("gate_up_proj", {{gate, 0, 2}, {up, 1, 2}}));
        SKIFF_TRY(converter.deal_out("down_proj", {{down, 0, 1}}));
        return std::move(converter).finish();
    }
    constexpr std::pair<const char*, const char*> projections[] = {
        {"gate_proj", gate}, {"up_proj", up}, {"down_proj", down}, {"w1", gate}, {"w3", up}, {"w2", down}};
    for (const auto& [projection, target] : projections) SKIFF_TRY(converter.stack(projection, target));
    SKIFF_TRY(converter.keep("gate_up_proj", "ffn_gate_up_exps"));
    SKIFF_TRY(converter.keep("down_proj", down));
    return std::move(converter).finish();
}

}  // namespace skiff::hf
