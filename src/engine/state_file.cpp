#include "engine/state_file.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/byte_order.h"
#include "base/crc64.h"
#include "formats/file_order.h"

namespace skiff {
namespace {

constexpr std::string_view magic = "SKIFFSEQ";
constexpr int64_t version = 1;
constexpr size_t number_bytes = sizeof(int64_t);
constexpr size_t preamble_bytes = magic.size() + 2 * number_bytes;  // with the version and the file's size

constexpr size_t sample_bytes = 1024, samples_per_tensor = 4;

class Encoder {
public:
    void raw(std::span<const std::byte> more) { bytes.insert(bytes.end(), more.begin(), more.end()); }
    void number(int64_t value) { numbers(std::as_bytes(std::span(&value, 1)), number_bytes); }
    template <class List>
    void list(const List& elements) {
        number(std::ssize(elements));
        numbers(std::as_bytes(std::span(elements)), sizeof elements[0]);
    }

    std::vector<std::byte> bytes;

private:
    void numbers(std::span<const std::byte> more, size_t size) {
        raw(more);
        swap_if_big_endian(std::span(bytes).last(more.size()), size);
    }
};

// Past the end it gives zeros and empty lists, and is no longer ok().
class Decoder {
public:
    explicit Decoder(std::span<const std::byte> bytes) : rest_(bytes) {}

    bool ok() const { return ok_; }
    size_t left() const { return rest_.size(); }
    int64_t number() {
        int64_t value = 0;
        if (has(1, number_bytes)) read(std::span(&value, 1));
        return value;
    }
    template <class List>
    void list(List& elements) {
        const auto count = static_cast<uint64_t>(number());
        if (count == 0 || !has(count, sizeof elements[0])) return;
        elements.resize(count);
        read(std::span(elements));
    }

private:
    bool has(uint64_t count, size_t size) { return ok_ = ok_ && count <= rest_.size() / size; }
    template <class T>
    void read(std::span<T> numbers) {
        std::memcpy(numbers.data(), rest_.data(), numbers.size_bytes());
        swap_if_big_endian(numbers);
        rest_ = rest_.subspan(numbers.size_bytes());
    }

    std::span<const std::byte> rest_;
    bool ok_ = true;
};

// Gives what lies between the preamble and the checksum.
Result<std::span<const std::byte>> checked_body(std::span<const std::byte> bytes, StateFile::Checksum checksum) {
    const auto start = bytes.first(std::min(bytes.size(), magic.size()));
    if (!std::ranges::equal(start, std::as_bytes(std::span(magic)).first(start.size())))
        return fail("it is not a state that Skiff saved");
    if (bytes.size() < preamble_bytes + number_bytes) return fail("it is cut short, at {} bytes", bytes.size());
    Decoder preamble(bytes.subspan(magic.size()));
    if (const int64_t found = preamble.number(); found != version)
        return fail("it has version {} of the format, and this release of Skiff reads only {}", found, version);
    const auto size = static_cast<uint64_t>(preamble.number());
    if (bytes.size() < size) return fail("it is cut short: it has {} of its {} bytes", bytes.size(), size);
    if (bytes.size() > size) return fail("it is damaged: it has {} bytes, and should have {}", bytes.size(), size);
    const auto summed = bytes.first(size - number_bytes);
    if (checksum == StateFile::Checksum::verify &&
        crc64(summed) != load_little<uint64_t>(bytes.last(number_bytes).data()))
        return fail("it is damaged: its checksum does not match");
    return summed.subspan(preamble_bytes);
}

std::vector<std::byte> encode_header(const StateHeader& header) {
    Encoder body;
    body.number(static_cast<int64_t>(header.model));
    body.number(std::ssize(header.planes));
    for (const SavedPlane& plane : header.planes) {
        body.list(plane.name);
        body.list(plane.format);
        for (const int64_t field : {plane.window, plane.tokens_per_entry, plane.heads, plane.width}) body.number(field);
    }
    body.list(header.tokens);
    body.list(header.points);
    return std::move(body.bytes);
}

Result<StateHeader> decode_header(Decoder& decoder) {
    StateHeader header = {.model = static_cast<uint64_t>(decoder.number())};
    for (int64_t left = decoder.number(); left > 0 && decoder.ok(); left--) {
        SavedPlane& plane = header.planes.emplace_back();
        decoder.list(plane.name);
        decoder.list(plane.format);
        for (int64_t* field : {&plane.window, &plane.tokens_per_entry, &plane.heads, &plane.width})
            *field = decoder.number();
    }
    decoder.list(header.tokens);
    decoder.list(header.points);
    if (!decoder.ok()) return fail("it is damaged: its header runs past its end");
    const std::vector<int64_t>& points = header.points;
    if (points.empty() || points[0] < 1 || points.back() != std::ssize(header.tokens) ||
        std::ranges::adjacent_find(points, std::greater_equal()) != points.end())
        return fail("it is damaged: its lengths do not ascend to its {} tokens", header.tokens.size());
    return header;
}

}  // namespace

Result<uint64_t> fingerprint(const ModelFile& file) {
    SKIFF_ASSIGN(const std::string family, file.metadata().get_string("general.architecture"));
    // Summed, so that their order plays no part.
    uint64_t sum = 0;
    for (const auto& [key, value] : file.metadata().entries()) {
        if (!key.starts_with(family + ".")) continue;
        sum += crc64(value.elements.bytes, crc64(std::as_bytes(std::span(key))));
    }
    for (const StoredTensor& tensor : file.tensors()) {
        Encoder encoder;
        encoder.list(tensor.name);
        encoder.number(static_cast<int64_t>(tensor.format));
        encoder.list(tensor.shape);
        SKIFF_ASSIGN(const SharedBytes loaded, tensor.load());
        SKIFF_ASSIGN(const SharedBytes stored, with_file_order_swapped(tensor.format, loaded));
        const size_t size = std::min(sample_bytes, stored.bytes.size());
        for (size_t i = 0; i < samples_per_tensor; i++)
            encoder.raw(stored.bytes.subspan((stored.bytes.size() - size) * i / (samples_per_tensor - 1), size));
        sum += crc64(encoder.bytes);
    }
    return sum;
}

int64_t stored_size(const StateHeader& header, int64_t data_bytes) {
    return static_cast<int64_t>(preamble_bytes + encode_header(header).size() + number_bytes) + data_bytes;
}

Result<StateWriter> StateWriter::create(const std::string& path, const StateHeader& header, int64_t data_bytes) {
    Encoder preamble;
    preamble.raw(std::as_bytes(std::span(magic)));
    preamble.number(version);
    preamble.number(stored_size(header, data_bytes));

    SKIFF_ASSIGN(AtomicFile file, AtomicFile::create(path));
    StateWriter writer(std::move(file));
    SKIFF_TRY(writer.write(preamble.bytes));
    SKIFF_TRY(writer.write(encode_header(header)));
    return writer;
}

Status StateWriter::write(std::span<const std::byte> bytes) {
    checksum_ = crc64(bytes, checksum_);
    return file_.write(bytes);
}

Status StateWriter::finish() {
    Encoder end;
    end.number(static_cast<int64_t>(checksum_));
    SKIFF_TRY(file_.write(end.bytes));
    return file_.commit();
}

Result<StateFile> StateFile::open(const std::string& path, Checksum checksum) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    const Result<std::span<const std::byte>> body = checked_body(file->bytes(), checksum);
    if (!body) return body.error().within(path);
    Decoder decoder(*body);
    Result<StateHeader> header = decode_header(decoder);
    if (!header) return header.error().within(path);
    const size_t data_at = preamble_bytes + body->size() - decoder.left();
    return StateFile{*std::move(header), SharedBytes::in_file(file, data_at, decoder.left())};
}

}  // namespace skiff
