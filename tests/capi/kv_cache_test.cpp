// tests/cli/test_python_attention.py compares the results with NumPy's. These are for the sanitizers, and for C's ways
// to go wrong.
#include <cmath>
#include <thread>

#include "fixtures.h"

namespace skiff::test {
namespace {

using KvCache = std::unique_ptr<skiff_kv_cache, decltype(&skiff_kv_cache_free)>;

constexpr int64_t head_size = 40;

skiff_kv_cache_options small_cache(const char* type) {
    skiff_kv_cache_options options;
    skiff_kv_cache_options_init(&options, sizeof options);
    options.heads = 2;
    options.key_value_heads = 1;
    options.key_size = head_size;
    options.max_tokens = 70;
    options.threads = 1;
    options.device = "cpu";
    options.key_type = options.value_type = type;
    return options;
}

KvCache make_cache(const skiff_kv_cache_options& options) {
    skiff_kv_cache* cache = nullptr;
    EXPECT_EQ(skiff_kv_cache_create(&options, &cache), SKIFF_OK) << skiff_last_error();
    return {cache, skiff_kv_cache_free};
}

// Each head of token t begins with t * step, and the rest is 0. Rotated, its elements are equal, which any type holds.
struct Ramp {
    Ramp(int64_t tokens, int64_t heads, float step) : values(tokens * heads * head_size) {
        for (int64_t t = 0; t < tokens; t++)
            for (int64_t h = 0; h < heads; h++) values[(t * heads + h) * head_size] = step * static_cast<float>(t);
        const int64_t shape[] = {tokens, heads, head_size};
        skiff_tensor* wrapped = nullptr;
        EXPECT_EQ(skiff_tensor_wrap(SKIFF_TYPE_F32, shape, 3, values.data(), &wrapped), SKIFF_OK);
        tensor = Tensor(wrapped);
    }
    skiff_tensor* get() const { return tensor.handle(); }

    std::vector<float> values;
    Tensor tensor;
};

// With equal scores, a query gets the mean of the values up to its own.
void expect_running_means(const char* type, float step) {
    const KvCache cache = make_cache(small_cache(type));
    const Ramp keys(70, 1, 0), values(70, 1, step), queries(70, 2, 1);
    ASSERT_EQ(skiff_kv_cache_append(cache.get(), keys.get(), values.get(), queries.get()), SKIFF_OK);
    skiff_tensor* result = nullptr;
    ASSERT_EQ(skiff_kv_cache_attend(cache.get(), queries.get(), &result), SKIFF_OK) << skiff_last_error();
    const Tensor heads(result);
    ASSERT_THAT(heads.shape(), testing::ElementsAre(70, 2, head_size));
    for (int t = 0; t < 70; t++) {
        const float mean = step * static_cast<float>(t) / 2;
        EXPECT_NEAR(heads.floats()[(2 * t + 1) * head_size], mean, 0.01 * mean) << type << ", token " << t;
    }
}

TEST(KvCaches, ShareADeviceAmongThreads) {
    const std::jthread one(expect_running_means, "f16", 1), two(expect_running_means, "q8_0", 2),
        three(expect_running_means, "q4_0", 3);
}

TEST(KvCaches, RefuseBadSizes) {
    const auto refuses = [](int32_t skiff_kv_cache_options::* field, int32_t value, std::string_view part) {
        skiff_kv_cache_options options = small_cache("f16");
        options.heads = 4;
        options.*field = value;
        skiff_kv_cache* cache = nullptr;
        return is_refusal(skiff_kv_cache_create(&options, &cache), part);
    };
    EXPECT_TRUE(refuses(&skiff_kv_cache_options::heads, 0, "heads is 0"));
    EXPECT_TRUE(refuses(&skiff_kv_cache_options::key_value_heads, 3, "does not divide 4 heads"));
    EXPECT_TRUE(refuses(&skiff_kv_cache_options::key_size, 577, "key_size is 577"));
    EXPECT_TRUE(refuses(&skiff_kv_cache_options::max_tokens, INT32_MAX, "max_tokens is 2147483647"));
}

TEST(KvCaches, StayAsTheyWereAfterARefusal) {
    const KvCache cache = make_cache(small_cache("q4_0"));
    const auto append = [&](const Ramp& keys, const Ramp& values) {
        return skiff_kv_cache_append(cache.get(), keys.get(), values.get(), nullptr);
    };
    skiff_tensor* result = nullptr;
    EXPECT_EQ(append({0, 1, 1}, {0, 1, 1}), SKIFF_OK);
    EXPECT_EQ(append({2, 1, 1}, {2, 1, 1}), SKIFF_OK);
    EXPECT_TRUE(is_refusal(append({2, 2, 1}, {2, 1, 1}), "the keys are [2, 2, 40], not [tokens, 1, 40]"));
    EXPECT_TRUE(is_refusal(append({2, 1, 1}, {3, 1, 1}), "the values are [3, 1, 40], not [2, 1, 40]"));
    EXPECT_TRUE(is_refusal(append({2, 1, NAN}, {2, 1, 1}), "the keys are not all finite"));
    EXPECT_TRUE(is_refusal(append({69, 1, 1}, {69, 1, 1}), "no room for 69 more"));
    EXPECT_TRUE(is_refusal(skiff_kv_cache_attend(cache.get(), Ramp(3, 2, 1).get(), &result), "the cache holds 2"));
    EXPECT_TRUE(is_refusal(skiff_kv_cache_truncate(cache.get(), 3), "cannot be cut to 3"));
    EXPECT_EQ(skiff_kv_cache_length(cache.get()), 2);
}

TEST(Tensors, RefuseImpossibleShapes) {
    float data = 0;
    skiff_tensor* tensor = nullptr;
    const int64_t negative[] = {-1}, huge[] = {INT64_MAX / 8, 4}, one[] = {1};
    EXPECT_TRUE(is_refusal(skiff_tensor_wrap(SKIFF_TYPE_F32, negative, 1, &data, &tensor), "size -1"));
    EXPECT_TRUE(is_refusal(skiff_tensor_wrap(SKIFF_TYPE_F32, huge, 2, &data, &tensor), "more elements"));
    EXPECT_TRUE(is_refusal(skiff_tensor_wrap(SKIFF_TYPE_F32, one, 1, nullptr, &tensor), "data is NULL"));
    EXPECT_TRUE(is_refusal(skiff_tensor_wrap(99, one, 1, &data, &tensor), "type 99"));
}

}  // namespace
}  // namespace skiff::test
