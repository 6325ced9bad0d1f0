#include <gmock/gmock.h>

#include <random>

#include "gguf/layout.h"
#include "gguf/writer.h"
#include "support/text_files.h"

namespace skiff::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

template <class... Numbers>
std::string raw(Numbers... numbers) {
    std::string out;
    (gguf::append_number(out, numbers), ...);
    return out;
}

std::string counted(const std::string& text) { return raw<uint64_t>(text.size()) + text; }

// Dimensions are in the file's order, fastest first.
std::string record(const std::string& name, const std::vector<uint64_t>& dimensions, uint32_t type, uint64_t offset) {
    std::string out = counted(name) + raw<uint32_t>(dimensions.size());
    for (const uint64_t length : dimensions) out += raw(length);
    return out + raw(type, offset);
}

// A GGUF put together without the writer, so that it can be wrong.
struct Handmade {
    std::vector<std::string> keys;
    std::vector<std::string> tensors;
    std::string data = std::string(256, '\0');
    uint32_t version = 3;

    std::string bytes() const {
        std::string out = "GGUF" + raw<uint32_t, uint64_t, uint64_t>(version, tensors.size(), keys.size());
        for (const std::string& key : keys) out += key;
        for (const std::string& tensor : tensors) out += tensor;
        out.resize((out.size() + 31) / 32 * 32);
        return out + data;
    }
};

Metadata sample_metadata() {
    Metadata metadata;
    metadata.set("name", "a \0 b"s);
    metadata.set("u8", uint8_t{200});
    metadata.set("i8", int8_t{-100});
    metadata.set("u16", uint16_t{60000});
    metadata.set("i16", int16_t{-30000});
    metadata.set("u32", uint32_t{4'000'000'000});
    metadata.set("i32", int32_t{-7});
    metadata.set("u64", uint64_t{1} << 40);
    metadata.set("i64", INT64_MIN);
    metadata.set("f32", 0.5f);
    metadata.set("f64", 0.25);
    metadata.set("flag", true);
    metadata.set("tokens", std::vector<std::string>{"a", "", "ō\n"});
    metadata.set("scores", std::vector<float>{1, -2});
    metadata.set("kinds", std::vector<int16_t>{1, -2, 3});
    metadata.set("none", std::vector<int32_t>{});
    return metadata;
}

StoredTensor noise(const TensorInfo& info) {
    std::mt19937 random(info.byte_size());
    std::string bytes(info.byte_size(), 0);
    for (char& byte : bytes) byte = static_cast<char>(random());
    return tensor_from_bytes(info, SharedBytes::adopt(std::move(bytes)));
}

std::vector<StoredTensor> sample_tensors() {
    return {noise({"z", Format::f32, {3}}), noise({"matrix", Format::q4_0, {2, 64}}),
            noise({"empty", Format::f16, {0, 4}}), noise({"undecodable", find_format("i16")->format, {9}}),
            noise({"last", Format::f16, {2, 1, 2, 4}})};
}

std::string contents(const StoredTensor& tensor) { return std::string(gguf::as_text(must(tensor.load()).bytes)); }

void expect_sample_tensors(const ModelFile& file) {
    const std::vector<StoredTensor> expected = sample_tensors();
    ASSERT_EQ(file.tensors().size(), expected.size());
    for (size_t i = 0; i < expected.size(); i++) {
        const StoredTensor& tensor = file.tensors()[i];
        EXPECT_EQ(file.find(expected[i].name), &tensor);
        EXPECT_EQ(tensor.format, expected[i].format);
        EXPECT_EQ(tensor.shape, expected[i].shape);
        EXPECT_EQ(contents(tensor), contents(expected[i]));
    }
}

class Gguf : public testing::Test {
protected:
    Result<ModelFile> open(const std::string& bytes) const { return ModelFile::open(put_file(path, bytes)); }
    Result<ModelFile> open(const Handmade& file) const { return open(file.bytes()); }

    std::vector<std::string> write_sample(SplitLimits limits = {}) const {
        return must(write_gguf(path, sample_metadata(), sample_tensors(), limits));
    }
    std::string sample_bytes() const { return must(read_file(write_sample()[0])); }

    const TemporaryFolder folder;
    const std::string path = folder / "m.gguf";
};

TEST_F(Gguf, ReadsVersionsTwoAndThree) {
    for (const uint32_t version : {2, 3}) {
        const ModelFile file = must(open(
            {{counted("n") + raw(4, 7)}, {record("w", {3, 2}, 0, 0)}, raw(1.f, 2.f, 3.f, 4.f, 5.f, 6.f), version}));
        EXPECT_EQ(must(file.metadata().get_int("n")), 7);
        EXPECT_THAT(file.find("w")->shape, ElementsAre(2, 3));
        EXPECT_THAT(must(file.find("w")->load_floats()), ElementsAre(1, 2, 3, 4, 5, 6));
        EXPECT_EQ(must(file.find("w")->load()).file == nullptr, is_big_endian);
        EXPECT_EQ(file.find("absent"), nullptr);
        EXPECT_FALSE(file.folder());
    }
}

TEST_F(Gguf, RoundTripsEveryValueType) {
    const ModelFile file = must(open(sample_bytes()));
    expect_sample_tensors(file);
    EXPECT_TRUE(fails_with(file.find("undecodable")->load_floats(), "type i16"));
    std::string listing;
    for (const auto& [key, value] : file.metadata().entries())
        listing += value.type_name() + " " + value.to_string() + "; ";
    EXPECT_EQ(
        listing,
        R"(string "a \x00 b"; u8 200; i8 -100; u16 60000; i16 -30000; u32 4000000000; i32 -7; u64 1099511627776; )"
        R"(i64 -9223372036854775808; f32 0.5; f64 0.25; bool true; string[3] ["a", "", "ō\n"]; f32[2] [1, -2]; )"
        R"(i16[3] [1, -2, 3]; i32[0] []; )");
}

TEST_F(Gguf, RandomContentsComeBackFromAnyNumberOfParts) {
    for (unsigned seed = 0; seed < 24; seed++) {
        SCOPED_TRACE(seed);
        std::mt19937 random(seed);
        const auto below = [&](size_t limit) { return static_cast<int64_t>(random() % limit); };
        const auto random_bytes = [&](int64_t size) {
            std::string bytes(size, '\0');
            for (char& byte : bytes) byte = static_cast<char>(random());
            return bytes;
        };

        Metadata metadata;
        metadata.set("general.alignment", uint32_t{1} << below(10));
        for (int64_t left = below(20); left > 0; left--) {
            const int64_t id = below(12);
            const auto type = static_cast<MetadataType>(id < gguf::array_type_id ? id : id + 1);
            const bool is_array = below(2) == 0;
            const size_t count = is_array ? below(6) : 1;
            std::string elements = random_bytes(count * element_bytes(type));
            for (size_t i = 0; type == MetadataType::string && i < count; i++)
                elements += counted(random_bytes(below(9)));
            metadata.set(random_bytes(1 + below(30)),
                         MetadataValue{type, is_array, count, SharedBytes::adopt(std::move(elements))});
        }
        std::vector<StoredTensor> tensors(below(8));
        for (size_t i = 0; i < tensors.size(); i++) {
            const FormatInfo& format = all_formats()[below(all_formats().size())];
            TensorInfo described = {std::to_string(i), format.format, std::vector<int64_t>(1 + below(4))};
            for (int64_t& length : described.shape) length = below(10) == 0 ? 0 : 1 + below(3);
            described.shape.back() *= format.block_elements;
            tensors[i] = tensor_from_bytes(described, SharedBytes::adopt(random_bytes(described.byte_size())));
        }

        const SplitLimits limits = {.max_tensors = below(5), .max_bytes = 500 * below(3)};
        const std::vector<std::string> parts = must(write_gguf(path, metadata, tensors, limits));
        const ModelFile file = must(ModelFile::open(parts[below(parts.size())]));
        ASSERT_EQ(file.metadata().entries().size(), metadata.entries().size() + (parts.size() > 1 ? 3 : 0));
        for (size_t i = 0; i < metadata.entries().size(); i++) {
            const Metadata::Entry &got = file.metadata().entries()[i], &wanted = metadata.entries()[i];
            EXPECT_EQ(got.key, wanted.key);
            EXPECT_EQ(got.value.type_name(), wanted.value.type_name());
            EXPECT_EQ(gguf::as_text(got.value.elements.bytes), gguf::as_text(wanted.value.elements.bytes));
        }
        ASSERT_EQ(file.tensors().size(), tensors.size());
        for (size_t i = 0; i < tensors.size(); i++) {
            const StoredTensor& got = file.tensors()[i];
            EXPECT_EQ(got.name, tensors[i].name);
            EXPECT_EQ(got.format, tensors[i].format);
            EXPECT_EQ(got.shape, tensors[i].shape);
            EXPECT_EQ(contents(got), contents(tensors[i]));
        }
    }
}

TEST(Metadata, GettersConvertOrNameTheKey) {
    Metadata metadata = sample_metadata();
    EXPECT_EQ(must(metadata.get_int("u32")), 4'000'000'000);
    EXPECT_EQ(must(metadata.get_int("i8", 1)), -100);
    EXPECT_EQ(must(metadata.get_float("i32")), -7);
    EXPECT_EQ(must(metadata.get_float("f64", 1)), 0.25);
    EXPECT_TRUE(must(metadata.get_bool("flag", false)));
    EXPECT_EQ(must(metadata.get_string("name")), "a \0 b"s);
    EXPECT_THAT(must(metadata.get_strings("tokens")), ElementsAre("a", "", "ō\n"));
    EXPECT_THAT(must(metadata.get_ints("kinds")), ElementsAre(1, -2, 3));
    EXPECT_THAT(must(metadata.get_floats("scores")), ElementsAre(1, -2));
    EXPECT_EQ(must(metadata.get_int("absent", 9)), 9);
    EXPECT_FALSE(must(metadata.get_bool("absent", false)));
    EXPECT_EQ(must(metadata.get_string("absent", "x")), "x");
    EXPECT_EQ(metadata.find("kinds")->to_string(2), "[1, -2, ...]");

    EXPECT_TRUE(fails_with(metadata.get_int("absent"), "absent is missing"));
    EXPECT_TRUE(fails_with(metadata.get_int("f32", 0), "f32 should be an integer"));
    EXPECT_TRUE(fails_with(metadata.get_int("kinds"), "its type is i16[3]"));
    EXPECT_TRUE(fails_with(metadata.get_bool("name", true), "name should be a boolean"));
    EXPECT_TRUE(fails_with(metadata.get_strings("scores"), "scores should be an array of strings"));
    metadata.set("name", UINT64_MAX);
    EXPECT_EQ(metadata.entries()[0].value.type_name(), "u64");
    EXPECT_TRUE(fails_with(metadata.get_int("name"), "too large"));
}

// https://github.com/ggml-org/llama.cpp/pull/28993
TEST_F(Gguf, AnEmbeddedFileCountsAlignmentFromItsOwnStart) {
    const std::string bytes = sample_bytes();
    for (const size_t offset : {7, 32, 4099}) {
        put_file(path, std::string(offset, 'x') + bytes + "trailer");
        expect_sample_tensors(must(ModelFile::open_gguf(path, offset)));
    }
    EXPECT_TRUE(fails_with(ModelFile::open_gguf(path, 3), "at offset 3: this is not a GGUF"));
    EXPECT_TRUE(fails_with(ModelFile::open_gguf(path, UINT64_MAX), "past the file's"));
}

TEST_F(Gguf, ALazyFileIsReadOnlyAsFarAsNeeded) {
    const std::string long_text(3 << 20, 'a');
    const size_t gap = 40 << 20;
    const std::string bytes = Handmade{{counted("text") + raw(8) + counted(long_text), counted("n") + raw(4, 7)},
                                       {record("w", {2}, 0, gap)},
                                       std::string(gap, '\0') + raw(1.f, 2.f)}
                                  .bytes();
    uint64_t read_bytes = 0;
    bool is_gone = false;
    const auto read = [&](uint64_t offset, uint64_t count) -> Result<SharedBytes> {
        if (is_gone) return fail("it is gone");
        read_bytes += count;
        return SharedBytes::adopt(bytes.substr(offset, count));
    };
    const ModelFile file = must(ModelFile::open_lazy("m.gguf", {bytes.size(), read}));
    EXPECT_LT(read_bytes, gap / 4);
    EXPECT_TRUE(must(file.metadata().get_string("text")) == long_text);
    EXPECT_EQ(must(file.metadata().get_int("n")), 7);
    EXPECT_THAT(must(file.find("w")->load_floats()), ElementsAre(1, 2));
    is_gone = true;
    EXPECT_EQ(file.find("w")->load().error().message, "it is gone");
    EXPECT_EQ(ModelFile::open_lazy("m.gguf", {bytes.size(), read}).error().message, "m.gguf: it is gone");
}

TEST_F(Gguf, HonoursItsOwnAlignment) {
    Metadata metadata;
    metadata.set("general.alignment", uint32_t{8192});
    must(write_gguf(path, metadata, sample_tensors()));
    EXPECT_EQ(std::filesystem::file_size(path), 5 * 8192);
    expect_sample_tensors(must(ModelFile::open(path)));
}

TEST_F(Gguf, AVocabularyNeedsNoPadding) {
    const std::string bytes = Handmade{{counted("n") + raw(4, 7)}}.bytes();
    EXPECT_EQ(must(must(open(bytes.substr(0, 41))).metadata().get_int("n")), 7);
}

TEST_F(Gguf, EveryTruncationIsReported) {
    const std::string bytes = sample_bytes();
    for (size_t size = 1; size < bytes.size(); size++)
        ASSERT_TRUE(fails_with(open(bytes.substr(0, size)), "cut short")) << size;
}

TEST_F(Gguf, ACorruptedFileIsRefusedOrWhollyReadable) {
    const std::string bytes = sample_bytes();
    std::mt19937 random(7);
    int refused = 0, opened = 0;
    for (int round = 0; round < 3000; round++) {
        std::string damaged = bytes;
        for (int i = 0; i <= round % 3; i++)
            damaged[random() % bytes.size()] = static_cast<char>(round % 2 ? random() : random() % 16 - 1);
        const auto file = open(damaged);
        (file ? opened : refused)++;
        if (!file) {
            ASSERT_EQ(printable(file.error().message, 1000), file.error().message);
            continue;
        }
        for (const auto& [key, value] : file->metadata().entries()) ASSERT_NE(value.to_string(SIZE_MAX, SIZE_MAX), "");
        for (const StoredTensor& tensor : file->tensors()) ASSERT_EQ(contents(tensor).size(), tensor.byte_size());
    }
    EXPECT_GT(refused, 500);
    EXPECT_GT(opened, 500);
}

TEST_F(Gguf, NamesWhatAFileIsInstead) {
    const std::pair<std::string, std::string> cases[] = {
        {"", "is empty"},
        {std::string(600, 0), "starts with zeros"},
        {"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"},
        {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"},
        {"tjgg" + raw(3), "old GGML"},
        {"lmgg" + raw(32000), "old GGML"},
        {"\x80\x02\x8a\x0a", "PyTorch pickle"},
        {"PK\3\4\0\0archive/data.pkl"s, "PyTorch pickle"},
        {"\x1f\x8b\x08\0"s, "compressed archive"},
        {counted("{}"), "safetensors file"},
        {counted("{" + std::string('<' - 2, ' ') + "}"), "safetensors file"},
        {R"({"error":"Repository not found"})", "Repository not found"},
        {"Entry not found", "starts with \"Entry not found\""},
        {Handmade{.version = 1}.bytes(), "version 1"},
        {Handmade{.version = 3 << 24}.bytes(), "big-endian"},
        {Handmade{.version = 4}.bytes(), "unknown GGUF version 4"},
    };
    for (const auto& [bytes, message] : cases) EXPECT_TRUE(fails_with(open(bytes), message)) << message;
}

TEST_F(Gguf, NamesEachInconsistency) {
    constexpr uint64_t huge = uint64_t{1} << 62, zero = 0;
    const std::string key = counted("k"), alignment = counted("general.alignment");
    const std::pair<Handmade, std::string> cases[] = {
        {{{key + raw(4, 1), key + raw(4, 1)}}, "key k appears twice"},
        {{{key + raw(13, 1)}}, "k: unknown value type 13"},
        {{{key + raw(9, 9, zero)}}, "arrays of arrays"},
        {{{key + raw(9, 10, huge)}}, "array elements"},
        {{{key + raw(9, 8, uint64_t{1'000'000})}}, "cut short"},
        {{{key + raw(8, UINT64_MAX)}}, "cut short"},
        {{{raw(huge)}}, "bytes in a name"},
        {{{counted("") + raw(4, 1)}}, "is empty"},
        {{{alignment + raw(4, 0)}}, "not a power of two"},
        {{{alignment + raw(4, 48)}}, "not a power of two"},
        {{{alignment + raw(6, 32.f)}}, "should be an integer"},
        {{{}, {record("a", {8}, 0, 0), record("a", {8}, 0, 32)}}, "tensor a appears twice"},
        {{{}, {record("b", {8}, 0, 32), record("a", {9}, 0, 0)}}, "tensors a and b overlap"},
        {{{}, {record("a", {8}, 0, 4)}}, "not a multiple of the alignment"},
        {{{}, {record("a", {65}, 0, 0)}}, "tensor a needs 260 bytes"},
        {{{}, {record("a", {8}, 0, UINT64_MAX - 31)}}, "tensor a needs 32 bytes"},
        {{{}, {record("a", {huge}, 0, 0)}}, "impossibly large"},
        {{{}, {record("a", {0, huge / 64, huge / 64}, 0, 0)}}, "impossibly large"},
        {{{}, {record("a", {UINT64_MAX}, 0, 0)}}, "impossibly large"},
        {{{}, {record("a", {1, 1, 1, 1, 1}, 0, 0)}}, "5 dimensions"},
        {{{}, {record("a", {16, 2}, 2, 0)}}, "not a whole number of q4_0 blocks"},
        {{{}, {record("a", {32}, 99, 0)}}, "unknown type 99"},
    };
    for (const auto& [file, message] : cases) EXPECT_TRUE(fails_with(open(file), message)) << message;
    EXPECT_TRUE(fails_with(open("GGUF" + raw(3, huge, zero)), "tensors, over the limit"));
    EXPECT_TRUE(fails_with(open("GGUF" + raw(3, zero, huge)), "metadata keys, over the limit"));
}

TEST_F(Gguf, AnyPartOpensTheWholeModel) {
    const std::vector<std::string> parts = write_sample({.max_tensors = 2});
    ASSERT_EQ(parts.size(), 3);
    EXPECT_EQ(parts[1], folder / "m-00002-of-00003.gguf");
    for (const std::string& part : parts) {
        const ModelFile file = must(ModelFile::open(part));
        expect_sample_tensors(file);
        EXPECT_EQ(must(file.metadata().get_int("u8")), 200);
    }
    EXPECT_EQ(write_sample({.max_bytes = 50}).size(), 3);  // 12 | 72 | 0, 18, 32
}

TEST_F(Gguf, MergingPartsGivesTheUnsplitFile) {
    const std::string whole = sample_bytes();
    const ModelFile split = must(ModelFile::open(write_sample({.max_tensors = 1})[0]));
    must(write_gguf(folder / "merged.gguf", split.metadata(), split.tensors()));
    EXPECT_EQ(must(read_file(folder / "merged.gguf")), whole);
}

TEST_F(Gguf, NamesMissingAndMismatchedParts) {
    const std::vector<std::string> parts = write_sample({.max_tensors = 2});
    const auto with_second_part = [&](const std::string& bytes) {
        put_file(parts[1], bytes);
        return ModelFile::open(parts[0]);
    };
    const auto part_of = [&](size_t tensors, SplitLimits limits) {
        std::vector<StoredTensor> others;
        others.reserve(tensors);
        for (size_t i = 0; i < tensors; i++) others.push_back(noise({std::to_string(i), Format::f32, {i ? 1 : 100}}));
        return must(read_file(must(write_gguf(folder / "other.gguf", {}, others, limits))[1]));
    };
    EXPECT_TRUE(
        fails_with(with_second_part(must(read_file(parts[2]))), "should be part 2 of 3, but says it is part 3"));
    EXPECT_TRUE(fails_with(with_second_part(part_of(6, {.max_tensors = 2})), "part of another model"));
    EXPECT_TRUE(fails_with(with_second_part(part_of(5, {3, 400})), "hold 6 tensors, but should hold 5"));
    EXPECT_TRUE(fails_with(with_second_part("<html>"), "00002-of-00003.gguf: this is a web page"));
    std::filesystem::remove(parts[1]);
    EXPECT_TRUE(fails_with(ModelFile::open(parts[2]), "part 2 of 3 is missing"));
    EXPECT_TRUE(fails_with(open(must(read_file(parts[0]))), "must end in -00001-of-00003.gguf"));
}

TEST_F(Gguf, AFailedWriteLeavesNoFile) {
    const auto write_with = [&](const StoredTensor& extra) {
        std::vector<StoredTensor> tensors = sample_tensors();
        tensors.push_back(extra);
        return write_gguf(path, {}, tensors, {.max_tensors = 2});
    };
    EXPECT_TRUE(fails_with(write_with({{"x", Format::f32, {1}}, []() -> Result<SharedBytes> { return fail("lost"); }}),
                           "lost"));
    EXPECT_TRUE(fails_with(write_with(tensor_from_bytes({"x", Format::f32, {1}}, {})), "its shape needs 4"));
    EXPECT_TRUE(fails_with(write_with(tensor_from_bytes({"x", Format::q8_0, {5}}, {})), "whole number"));
    EXPECT_TRUE(fails_with(write_with(noise({"z", Format::f32, {1}})), "appears twice"));
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Gguf, RewritesAReferenceFileByteForByte) {
    SKIP_WITHOUT_SHARED("conformance/models/llama.gguf");
    const std::string original = shared_path("conformance/models/llama.gguf");
    const ModelFile file = must(ModelFile::open(original));
    must(write_gguf(path, file.metadata(), file.tensors()));
    EXPECT_TRUE(must(read_file(path)) == must(read_file(original)));
}

}  // namespace
}  // namespace skiff::test
