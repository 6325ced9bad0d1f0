#include "gguf/reader.h"

#include <algorithm>

#include "base/byte_order.h"
#include "base/numeric.h"
#include "formats/file_order.h"
#include "gguf/layout.h"
#include "gguf/writer.h"

namespace skiff::gguf {
namespace {

struct TensorRecord {
    TensorInfo info;
    uint64_t offset;  // from the start of the data section
};

// Walks the header. Nothing is allocated for a count or a length until the bytes it promises have been seen.
class HeaderReader {
public:
    explicit HeaderReader(const LazyFile& file) : file_(file) {}

    uint64_t position() const { return position_; }

    // At least so much of the file's start, or all of it. A header does not give its length, so more is read.
    Result<std::span<const std::byte>> start(uint64_t size) {
        constexpr uint64_t least = 1 << 20;
        if (const uint64_t held = starts_.back().bytes.size(); held < std::min(size, file_.size)) {
            SKIFF_ASSIGN(SharedBytes longer, file_.read(0, std::min(std::max({size, least, 4 * held}), file_.size)));
            starts_.push_back(std::move(longer));
        }
        return starts_.back().bytes;
    }

    Result<const std::byte*> take(uint64_t size) {
        if (size > file_.size - position_)
            return fail("the file is cut short or damaged: its header runs past its end at byte {}", file_.size);
        position_ += size;
        if (position_ > starts_.back().bytes.size()) SKIFF_TRY(start(position_));
        return starts_.back().bytes.data() + (position_ - size);
    }

    template <class T>
    Result<T> number() {
        SKIFF_ASSIGN(const std::byte* at, take(sizeof(T)));
        return load_little<T>(at);
    }

    Result<uint64_t> count(uint64_t limit, std::string_view what) {
        SKIFF_ASSIGN(const uint64_t claimed, number<uint64_t>());
        if (claimed > limit)
            return fail("the header is damaged: it claims {} {}, over the limit of {}", claimed, what, limit);
        return claimed;
    }

    Result<std::string_view> name() {
        SKIFF_ASSIGN(const uint64_t size, count(max_name_bytes, "bytes in a name"));
        if (size == 0) return fail("the header is damaged: the name at byte {} is empty", position_);
        SKIFF_ASSIGN(const std::byte* at, take(size));
        return as_text(std::span(at, size));
    }

    Result<MetadataValue> value() {
        SKIFF_ASSIGN(uint32_t id, number<uint32_t>());
        MetadataValue value = {.is_array = id == array_type_id, .count = 1};
        if (value.is_array) {
            SKIFF_ASSIGN(id, number<uint32_t>());
            SKIFF_ASSIGN(value.count, count(max_array_elements, "array elements"));
        }
        if (id == array_type_id) return fail("arrays of arrays are not supported");
        if (id > static_cast<uint32_t>(MetadataType::f64)) return fail("unknown value type {}", id);
        value.type = static_cast<MetadataType>(id);

        const uint64_t first = position_;
        SKIFF_TRY(take(value.count * element_bytes(value.type)));
        for (size_t i = 0; value.type == MetadataType::string && i < value.count; i++) {
            SKIFF_ASSIGN(const uint64_t size, number<uint64_t>());
            SKIFF_TRY(take(size));
        }
        value.elements = starts_.back().slice(first, position_ - first);
        return value;
    }

    Result<TensorRecord> tensor() {
        SKIFF_ASSIGN(const std::string_view tensor_name, name());
        SKIFF_ASSIGN(const uint32_t rank, number<uint32_t>());
        if (rank > max_dimensions)
            return fail("tensor {} has {} dimensions; GGUF allows {}", printable(tensor_name), rank, max_dimensions);
        std::vector<int64_t> shape(rank);
        for (size_t axis = rank; axis-- > 0;) {
            SKIFF_ASSIGN(shape[axis], number<int64_t>());
        }
        SKIFF_ASSIGN(const uint32_t id, number<uint32_t>());
        SKIFF_ASSIGN(const uint64_t offset, number<uint64_t>());
        const FormatInfo* format = find_format(id);
        if (!format) return fail("tensor {} has the unknown type {}", printable(tensor_name), id);
        TensorRecord record = {{std::string(tensor_name), format->format, std::move(shape)}, offset};
        SKIFF_TRY(check_shape(record.info));
        return record;
    }

private:
    const LazyFile& file_;
    std::vector<SharedBytes> starts_ = {SharedBytes()};  // each longer than the last; names point into them all
    uint64_t position_ = 0;
};

Status check_version(uint32_t version) {
    if (version == 2 || version == 3) return {};
    if (version == 1) return fail("this is GGUF version 1, which is obsolete; get a newer conversion of the model");
    if (version != 0 && version % (1 << 24) == 0) return fail("this GGUF is big-endian; get the little-endian one");
    return fail("unknown GGUF version {}; Skiff reads versions 2 and 3", version);
}

Result<Metadata> read_metadata(HeaderReader& header, uint64_t count) {
    Metadata metadata;
    for (uint64_t i = 0; i < count; i++) {
        SKIFF_ASSIGN(const std::string_view key, header.name());
        if (metadata.contains(key)) return fail("the metadata key {} appears twice", printable(key));
        auto value = header.value();
        if (!value) return value.error().within("metadata key " + printable(key));
        metadata.set(key, *std::move(value));
    }
    return metadata;
}

Status check_placement(const std::vector<TensorRecord>& records, uint64_t alignment, uint64_t data_bytes) {
    std::vector<const TensorRecord*> by_offset;
    for (const TensorRecord& record : records) {
        if (record.offset % alignment != 0)
            return fail("tensor {} is at offset {}, which is not a multiple of the alignment {}",
                        printable(record.info.name), record.offset, alignment);
        if (record.info.elements() > 0) by_offset.push_back(&record);
    }
    std::ranges::sort(by_offset, {}, &TensorRecord::offset);
    const TensorRecord* previous = nullptr;
    for (const TensorRecord* record : by_offset) {
        const uint64_t size = record->info.byte_size();
        if (record->offset > data_bytes || size > data_bytes - record->offset)
            return fail(
                "the file is cut short or damaged: tensor {} needs {} bytes at offset {}, but the data ends at {}",
                printable(record->info.name), size, record->offset, data_bytes);
        if (previous && previous->offset + previous->info.byte_size() > record->offset)
            return fail("tensors {} and {} overlap", printable(previous->info.name), printable(record->info.name));
        previous = record;
    }
    return {};
}

}  // namespace

Result<Contents> read_gguf(const LazyFile& file) {
    HeaderReader header(file);
    SKIFF_ASSIGN(const std::span<const std::byte> start, header.start(magic.size()));
    if (!as_text(start).starts_with(magic)) return diagnose_not_gguf(start);
    SKIFF_TRY(header.take(magic.size()));
    SKIFF_ASSIGN(const uint32_t version, header.number<uint32_t>());
    SKIFF_TRY(check_version(version));
    SKIFF_ASSIGN(const uint64_t tensor_count, header.count(max_tensors, "tensors"));
    SKIFF_ASSIGN(const uint64_t key_count, header.count(max_keys, "metadata keys"));

    Contents contents;
    SKIFF_ASSIGN(contents.metadata, read_metadata(header, key_count));
    std::vector<TensorRecord> records;
    for (uint64_t i = 0; i < tensor_count; i++) {
        SKIFF_ASSIGN(TensorRecord record, header.tensor());
        records.push_back(std::move(record));
    }

    // A file without tensor data may end before the padding.
    SKIFF_ASSIGN(const int64_t alignment, alignment_of(contents.metadata));
    const uint64_t data_start = std::min<uint64_t>(round_up(header.position(), alignment), file.size);
    SKIFF_TRY(check_placement(records, alignment, file.size - data_start));
    for (TensorRecord& record : records) {
        const auto load = [read = file.read, offset = data_start + record.offset, size = record.info.byte_size(),
                           format = record.info.format]() -> Result<SharedBytes> {
            if (size == 0) return SharedBytes();
            SKIFF_ASSIGN(const SharedBytes bytes, read(offset, size));
            return with_file_order_swapped(format, bytes);
        };
        contents.tensors.push_back({std::move(record.info), load});
    }
    return contents;
}

Result<Contents> read_gguf(const std::string& path, uint64_t offset) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    const size_t size = file->bytes().size();
    if (offset > 0 && offset >= size) return fail("{}: offset {} is past the file's {} bytes", path, offset, size);
    const auto view = [file, offset](uint64_t first, uint64_t count) -> Result<SharedBytes> {
        return SharedBytes::in_file(file, offset + first, count);
    };
    auto contents = read_gguf(LazyFile{size - offset, view});
    if (!contents) return contents.error().within(offset > 0 ? fmt::format("{} at offset {}", path, offset) : path);
    return contents;
}

}  // namespace skiff::gguf
