#include <cmath>

#include "backends/builtin.h"
#include "base/files.h"
#include "check/conformance.h"
#include "check/problem.h"
#include "check/random.h"
#include "gguf/writer.h"
#include "support/test_support.h"

namespace skiff::checks {
namespace {

using test::fails_with;
using test::must;

class CaseFile : public testing::Test {
protected:
    void set_tensor(const std::string& name, std::vector<int64_t> shape, const std::vector<float>& values,
                    Format format = Format::f32) {
        std::vector<std::byte> bytes(stored_bytes(format, std::ssize(values)));
        if (can_encode(format)) encode(format, values, bytes.data());
        remove_tensor(name);
        tensors.push_back(tensor_from_bytes({name, format, std::move(shape)}, SharedBytes::adopt(std::move(bytes))));
    }
    void remove_tensor(const std::string& name) {
        std::erase_if(tensors, [&](const StoredTensor& tensor) { return tensor.name == name; });
    }

    // Three queries over two keys of equal score, with values 1 and 3. The mask leaves both, the second, and none.
    void add_attention() {
        metadata.set("cases", std::vector<std::string>{"a"});
        metadata.set("a.op", "flash_attn");
        for (const char* key : {"a.max_bias", "a.softcap"}) metadata.set(key, 0.0f);
        metadata.set("a.scale", 1.0f);
        metadata.set("a.tolerance", 1e-3f);
        set_tensor("a.q", {3, 2}, {1, 1, 1, 1, 1, 1});
        set_tensor("a.k", {2, 2}, {1, 0, 0, 1}, Format::f16);
        set_tensor("a.v", {2, 1}, {1, 3});
        set_tensor("a.mask", {3, 2}, {0, 0, -INFINITY, 0, -INFINITY, -INFINITY}, Format::f16);
        set_tensor("a.out", {3, 1, 1}, {2, 3, 0});
    }

    std::vector<float> add_storage_type() {
        metadata.set("types", std::vector<std::string>{"q8_0", "iq9_future"});
        std::vector<float> values = Random("source").bell(16 * 64);
        set_tensor("source", {16, 64}, values);
        set_tensor("q8_0.packed", {16, 64}, values, Format::q8_0);
        round_to(Format::q8_0, values);
        set_tensor("q8_0.decoded", {16, 64}, values);
        return values;
    }
    void write_table(std::string_view text) const {
        must(write_file(folder / "file.tsv", std::as_bytes(std::span(text))));
    }

    Result<std::vector<Case>> read() const {
        must(write_gguf(folder / "file.gguf", metadata, tensors));
        return read_cases(folder / "file.gguf");
    }

    // The report's line for one case.
    std::string report(const std::string& name) const {
        register_builtin_backends();
        for (const Case& test : must(read()))
            if (test.name == "file/" + name) return describe(test, test.run(*must(open_device("cpu", {.threads = 1}))));
        return "missing";
    }

    test::TemporaryFolder folder;
    Metadata metadata;
    std::vector<StoredTensor> tensors;
};

TEST_F(CaseFile, ComparesWithTheFilesResult) {
    add_attention();
    EXPECT_TRUE(report("a").starts_with("ok")) << report("a");
    EXPECT_TRUE(report("a").ends_with("(f32 values are cached as f16)")) << report("a");
    for (const float wrong : {2.02f, NAN}) {
        set_tensor("a.out", {3, 1, 1}, {wrong, 3, 0});
        EXPECT_TRUE(report("a").starts_with("FAILED")) << report("a");
    }
}

TEST_F(CaseFile, WhatSkiffLacksIsUnsupported) {
    add_attention();
    set_tensor("a.v", {2, 32}, std::vector<float>(64), find_format("i16")->format);
    set_tensor("a.out", {3, 1, 32}, std::vector<float>(96));
    EXPECT_EQ(report("a"), "unsupported file/a  (no i16 yet)");
    metadata.set("a.op", "fourier");
    EXPECT_EQ(report("a"), "unsupported file/a  (no fourier op yet)");
}

TEST_F(CaseFile, AMalformedCaseIsAnError) {
    const auto error_after = [&](const std::function<void()>& damage) {
        add_attention();
        damage();
        return read();
    };
    EXPECT_TRUE(fails_with(read(), "neither 'cases' nor 'types'"));
    EXPECT_TRUE(fails_with(error_after([&] { remove_tensor("a.out"); }), "case a: tensor a.out is missing"));
    EXPECT_TRUE(fails_with(error_after([&] { set_tensor("a.out", {2, 1, 1}, {2, 3}); }), "a.out has shape [1, 1, 2]"));
    EXPECT_TRUE(fails_with(error_after([&] { set_tensor("a.mask", {3, 1}, {0, 0, 0}); }), "a.mask has shape"));
    EXPECT_TRUE(
        fails_with(error_after([&] { set_tensor("a.mask", {2, 3, 2}, std::vector<float>(12)); }), "the mask fits"));
    EXPECT_TRUE(
        fails_with(error_after([&] { set_tensor("a.q", {3, 2}, std::vector<float>(6), Format::i32); }), "not floats"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("a.scale", "one"); }), "a.scale"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("a.tolerance", INFINITY); }), "tolerance"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("a.op", "rope"); }), "a.mode"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("cases", std::vector<std::string>{"a", "b"}); }), "b.op"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("cases", std::vector<std::string>{"a", "a"}); }), "twice"));
    EXPECT_TRUE(fails_with(error_after([&] { metadata.set("cases", std::vector<std::string>{}); }), "no cases"));
    EXPECT_TRUE(fails_with(read_cases(folder / "absent.gguf"), "absent.gguf"));
}

TEST_F(CaseFile, DecodingMustBeExact) {
    std::vector<float> decoded = add_storage_type();
    for (const char* name : {"q8_0/decode", "q8_0/gather/matrix", "q8_0/matmul/t4"})
        EXPECT_TRUE(report(name).starts_with("ok")) << report(name);
    EXPECT_TRUE(report("iq9_future").starts_with("unsupported"));
    decoded[100] = std::nextafter(decoded[100], 9.0f);
    set_tensor("q8_0.decoded", {16, 64}, decoded);
    EXPECT_TRUE(report("q8_0/decode").starts_with("FAILED"));
    set_tensor("q8_0.packed", {16, 64}, decoded, Format::q4_0);
    EXPECT_TRUE(fails_with(read(), "q8_0.packed is q4_0"));
}

TEST_F(CaseFile, TheSourceMustBeFinite) {
    std::vector<float> source = add_storage_type();
    source[3] = NAN;
    set_tensor("source", {16, 64}, source);
    EXPECT_TRUE(fails_with(read(), "the source is not finite"));
}

// Eight bits lose about 0.005 on this source.
TEST_F(CaseFile, AnEncoderIsHeldToTheTableBesideTheFile) {
    add_storage_type();
    EXPECT_TRUE(report("q8_0/encode").starts_with("unsupported"));
    write_table("type\tid\trmse\r\nq8_0\t8\t6e-3\r\n");
    EXPECT_TRUE(report("q8_0/encode").starts_with("ok"));
    write_table("type\trmse\nq8_0\t4e-3\n");
    EXPECT_TRUE(report("q8_0/encode").starts_with("FAILED"));
    write_table("type\trmse\nq8_0\n");
    EXPECT_TRUE(fails_with(read(), "line 2"));
    write_table("");
    EXPECT_TRUE(fails_with(read(), "no rmse column"));
}

}  // namespace
}  // namespace skiff::checks
