// SHA-256, for naming weights and for proving a key without sending it.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "base/result.h"

namespace skiff::remote {

using Digest = std::array<std::byte, 32>;

Result<Digest> digest_of(std::span<const std::byte> bytes);

Result<Digest> random_challenge();
Result<Digest> answer_challenge(std::span<const std::byte> challenge, std::string_view key);  // HMAC
// Its time does not tell where they differ.
bool is_same_secret(std::span<const std::byte> given, const Digest& expected);

}  // namespace skiff::remote
