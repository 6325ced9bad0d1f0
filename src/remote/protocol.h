// What a client and a worker say to each other. docs/distributed.md describes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace skiff::remote {

using Bytes = std::vector<std::byte>;

// Any change to the messages, or to an op's attributes, slots or meaning, makes a new version.
struct Versions {
    int64_t oldest = 1, newest = 1;
};

constexpr int64_t max_message_bytes = 16 << 20;
constexpr int64_t piece_bytes = 4 << 20;  // larger transfers are cut into these

// A request is a run of commands. Its reply is 1 and their results in order, or 0 and the first failure's message.
enum class Command {
    free_memory,        // -> bytes
    read_bandwidth,     // -> bytes a second
    layout_for,         // type, use -> layout
    bytes_for,          // type, bounds -> bytes
    convert_pages,      // type, whether to the plain layout, data -> data
    allocate,           // bytes -> buffer
    reserve,            // bytes -> buffer
    commit,             // buffer, bytes
    offer_weight,       // type, SHA-256 -> buffer, or 0 if the worker needs the bytes
    send_weight,        // data -> buffer, or 0 while more is due
    measure_workspace,  // graph, bounds -> bytes
    compile,            // graph, bounds -> plan, the workspace's bytes
    bind,               // plan, places: the inputs, the outputs, the workspace and the counts
    launch,             // plan
    write,              // place, data
    read,               // place, bytes -> those bytes, with no count before them
    copy,               // place, place of the source, bytes
    fill,               // place, value, bytes
    release,            // buffer or plan
};

// A number is 8 bytes, little-endian. Data and text are a number that counts their bytes, and then those.
class Writer {
public:
    Writer& number(int64_t value);
    Writer& command(Command value) { return number(static_cast<int64_t>(value)); }
    Writer& data(std::span<const std::byte> value) { return number(std::ssize(value)).raw(value); }
    Writer& text(std::string_view value) { return data(std::as_bytes(std::span(value))); }
    Writer& raw(std::span<const std::byte> value);

    Bytes bytes;
};

// It keeps the first error, and from then on gives zeros and empty data.
class Reader {
public:
    explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

    int64_t number();
    int64_t number(int64_t least, int64_t most);  // `least` after an error
    // Of elements that follow, each at least a number long.
    int64_t count() { return number(0, std::ssize(rest_) / int64_t{sizeof(int64_t)}); }
    std::span<const std::byte> data() { return raw(number()); }
    std::string text();
    std::span<const std::byte> raw(int64_t bytes);

    bool at_end() const { return rest_.empty(); }
    void set_error(Error error);
    const Status& status() const { return status_; }

private:
    std::span<const std::byte> rest_;
    Status status_;
};

// Each side's first message starts with this, in every version.
Writer write_greeting(Versions own = {});
// Fails unless the other side, which `peer` names, knows one of our versions.
Status read_greeting(Reader& reader, std::string_view peer);

}  // namespace skiff::remote
