#include "remote/digest.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

namespace skiff::remote {
namespace {

unsigned char* octets(Digest& digest) { return reinterpret_cast<unsigned char*>(digest.data()); }

}  // namespace

Result<Digest> digest_of(std::span<const std::byte> bytes) {
    Digest digest = {};
    if (EVP_Digest(bytes.data(), bytes.size(), octets(digest), nullptr, EVP_sha256(), nullptr) == 1) return digest;
    return fail("OpenSSL cannot compute SHA-256");
}

Result<Digest> random_challenge() {
    Digest challenge = {};
    if (RAND_bytes(octets(challenge), challenge.size()) == 1) return challenge;
    return fail("OpenSSL gives no random numbers");
}

Result<Digest> answer_challenge(std::span<const std::byte> challenge, std::string_view key) {
    Digest answer = {};
    if (HMAC(EVP_sha256(), key.empty() ? "" : key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const unsigned char*>(challenge.data()), challenge.size(), octets(answer), nullptr))
        return answer;
    return fail("OpenSSL cannot compute an HMAC");
}

bool is_same_secret(std::span<const std::byte> given, const Digest& expected) {
    return given.size() == expected.size() && CRYPTO_memcmp(given.data(), expected.data(), expected.size()) == 0;
}

}  // namespace skiff::remote
