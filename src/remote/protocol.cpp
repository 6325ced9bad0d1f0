#include "remote/protocol.h"

#include <algorithm>
#include <array>

#include "base/byte_order.h"

namespace skiff::remote {
namespace {

constexpr std::string_view greeting_mark = "SKIFFRPC";

std::string describe(Versions versions) {
    if (versions.oldest == versions.newest) return fmt::format("version {}", versions.newest);
    return fmt::format("versions {} to {}", versions.oldest, versions.newest);
}

}  // namespace

Writer& Writer::number(int64_t value) {
    std::array<std::byte, sizeof value> little = {};
    store_little(little.data(), value);
    return raw(little);
}

Writer& Writer::raw(std::span<const std::byte> value) {
    bytes.insert(bytes.end(), value.begin(), value.end());
    return *this;
}

std::span<const std::byte> Reader::raw(int64_t bytes) {
    if (bytes < 0 || bytes > std::ssize(rest_)) set_error(fail("a message ends too soon"));
    if (!status_) return {};
    const std::span<const std::byte> taken = rest_.first(bytes);
    rest_ = rest_.subspan(bytes);
    return taken;
}

int64_t Reader::number() {
    const std::span<const std::byte> little = raw(sizeof(int64_t));
    return little.empty() ? 0 : load_little<int64_t>(little.data());
}

int64_t Reader::number(int64_t least, int64_t most) {
    const int64_t value = number();
    if (value < least || value > most) set_error(fail("a message has {} in place of {} to {}", value, least, most));
    return status_ ? value : least;
}

std::string Reader::text() {
    const std::span<const std::byte> letters = data();
    return {reinterpret_cast<const char*>(letters.data()), letters.size()};
}

void Reader::set_error(Error error) {
    if (status_) status_ = std::move(error);
    rest_ = {};
}

Writer write_greeting(Versions own) {
    Writer writer;
    writer.raw(std::as_bytes(std::span(greeting_mark))).number(own.oldest).number(own.newest);
    return writer;
}

Status read_greeting(Reader& reader, std::string_view peer) {
    // Tensors of f32 and i32 travel as they lie in memory.
    if (is_big_endian) return fail("workers and their clients need little-endian processors");
    const bool is_marked =
        std::ranges::equal(reader.raw(greeting_mark.size()), std::as_bytes(std::span(greeting_mark)));
    const Versions own, other = {reader.number(), reader.number()};
    if (!is_marked || !reader.status()) return fail("{} does not speak Skiff's protocol", peer);
    if (std::max(own.oldest, other.oldest) <= std::min(own.newest, other.newest)) return {};
    return fail("{} speaks {} of the protocol, and this program {}", peer, describe(other), describe(own));
}

}  // namespace skiff::remote
