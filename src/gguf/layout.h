// The rules of the GGUF layout that the reader and the writer share.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/byte_order.h"
#include "base/strings.h"
#include "gguf/model_file.h"

namespace skiff::gguf {

constexpr std::string_view magic = "GGUF";
constexpr uint32_t array_type_id = 9;

// Far above any real model's. They bound what a damaged header can make the reader allocate.
constexpr uint64_t max_keys = 1 << 16;
constexpr uint64_t max_tensors = 1 << 18;
constexpr uint64_t max_array_elements = 1 << 22;
constexpr uint64_t max_name_bytes = 1024;
constexpr uint32_t max_dimensions = 4;
constexpr int64_t max_parts = UINT16_MAX;

constexpr std::string_view part_index_key = "split.no";  // from 0
constexpr std::string_view part_count_key = "split.count";
constexpr std::string_view total_tensors_key = "split.tensors.count";

// "PREFIX-00001-of-00003.gguf" for index 0 of 3.
std::string part_path(std::string_view prefix, int64_t index, int64_t count);

Result<int64_t> alignment_of(const Metadata& metadata);

// After this succeeds, elements() and byte_size() are safe to call.
Status check_shape(const TensorInfo& tensor);

inline std::string_view as_text(std::span<const std::byte> bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class T>
void append_number(std::string& out, T number) {
    out.resize(out.size() + sizeof number);
    store_little(&out[out.size() - sizeof number], number);
}

inline void append_string(std::string& out, std::string_view text) {
    append_number<uint64_t>(out, text.size());
    out += text;
}

}  // namespace skiff::gguf
