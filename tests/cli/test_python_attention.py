"""skiff.KVCache against attention's formula in float64."""

import numpy as np
import pytest

import skiff
from built_library import needs_plain_build
from harness import relative_error

pytestmark = needs_plain_build

# Rounding normal values to n bits in blocks of 32 leaves an error of about 1.4 / 2^n. Keys and values each add that.
TOLERANCES = {"f16": 0.003, "bf16": 0.015, "q8_0": 0.02, "q5_1": 0.08, "q5_0": 0.08}
TOLERANCES |= dict.fromkeys(["q4_1", "q4_0", "iq4_nl"], 0.16)


def random_heads(tokens, heads=4, key_value_heads=2, key_size=64, value_size=None, seed=0):
    random = np.random.default_rng(seed)
    shapes = [(heads, key_size), (key_value_heads, key_size), (key_value_heads, value_size or key_size)]
    return [random.standard_normal((tokens, *shape), np.float32) for shape in shapes]


def formula(queries, keys, values, scale=None, soft_cap=None, window=None):
    keys, values = (np.repeat(x.astype(float), queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * (scale or keys.shape[2] ** -0.5)
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    ages = np.arange(len(keys))[-len(queries) :, None] - np.arange(len(keys))
    weights = np.exp(scores) * ((ages >= 0) & (ages < (window or len(keys))))
    return (weights / weights.sum(axis=2, keepdims=True) @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def cache_for(queries, keys, values, **options):
    sizes = {"heads": queries.shape[1], "key_value_heads": keys.shape[1], "max_tokens": len(keys)}
    sizes |= {"key_size": keys.shape[2], "value_size": values.shape[2]}
    return skiff.KVCache(**sizes | {"device": "cpu", "threads": 1} | options)


def in_steps(cache, queries, keys, values, ends):
    results = []
    for step in map(slice, [0, *ends], ends):
        cache.append(keys[step], values[step], queries[step])
        results.append(np.from_dlpack(cache.attend(queries[step])))
    return np.concatenate(results)


@pytest.mark.parametrize("cache_type", TOLERANCES)
def test_a_prompt_and_then_single_tokens(device, cache_type):
    heads = random_heads(132)
    cache = cache_for(*heads, key_type=cache_type, value_type=cache_type, device=device)
    result, expected = in_steps(cache, *heads, [120, 127, 128, 129, 132]), formula(*heads)
    assert cache.length == 132
    assert relative_error(result, expected) < TOLERANCES[cache_type]
    assert relative_error(result[127:], expected[127:]) < TOLERANCES[cache_type]
    assert relative_error(result, expected) > TOLERANCES[cache_type] / 30, "it was not stored in that type"


@pytest.mark.parametrize("options", [{"window": 50}, {"scale": 0.3, "soft_cap": 2.0}], ids=str)
def test_padded_heads_in_several_steps(device, options):
    heads = random_heads(1100, heads=3, key_value_heads=1, key_size=80, value_size=48)
    cache = cache_for(*heads, key_type="q8_0", value_type="q8_0", device=device, **options)
    assert relative_error(in_steps(cache, *heads, [1099, 1100]), formula(*heads, **options)) < TOLERANCES["q8_0"]


def test_queries_guide_the_rounding():
    queries, keys, values = random_heads(256)
    queries = queries[:1] + 0.1 * queries  # alike, as a real head's are

    def error(guides):
        cache = cache_for(queries, keys, values, key_type="q4_0")
        cache.append(keys, values, guides)
        return relative_error(cache.attend(queries).numpy(), formula(queries, keys, values))

    assert error(queries) < 0.7 * error(None)


def test_truncation_and_caches_that_share_a_device():
    first, second = random_heads(100, seed=1), random_heads(100, seed=2)
    caches = [cache_for(*first), cache_for(*second)]
    for cache in caches:
        cache.append(*first[1:])
    caches[1].truncate(70)
    caches[1].append(second[1][70:], second[2][70:])
    mixed = [np.concatenate([old[:70], new[70:]]) for old, new in zip(first, second, strict=True)]
    for cache, heads in zip(caches, [first, mixed], strict=True):
        assert relative_error(cache.attend(heads[0][-40:]).numpy(), formula(*heads)[-40:]) < TOLERANCES["f16"]


def test_other_layouts_and_types():
    heads = [x.astype(np.float16).transpose(1, 0, 2).copy().transpose(1, 0, 2) for x in random_heads(9)]
    cache = cache_for(*heads)
    assert relative_error(in_steps(cache, *heads, [9]), formula(*heads)) < TOLERANCES["f16"]
    assert cache.attend(cache.attend(heads[0])).shape == (9, 4, 64)
    assert cache.attend(heads[0][:0]).shape == (0, 4, 64)
    with pytest.raises(skiff.ArgumentError, match="float32 or float16, not int64"):
        cache.attend(heads[0].astype(np.int64))
    with pytest.raises(TypeError, match="__dlpack__, not list"):
        cache.attend(heads[0].tolist())


def test_values_beyond_the_type_are_an_error():
    queries, keys, values = random_heads(4)
    cache = cache_for(queries, keys, values)
    cache.append(keys, values * 1e9)
    with pytest.raises(skiff.ComputeError, match="not finite"):
        cache.attend(queries)


def test_against_torch():
    torch = pytest.importorskip("torch")
    queries, keys, values = (torch.from_numpy(x).transpose(0, 1).contiguous() for x in random_heads(70))
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    queries, keys, values = (x.transpose(0, 1) for x in (queries, keys, values))
    cache = cache_for(queries, keys, values, key_type="q8_0", value_type="q8_0")
    cache.append(keys, values)
    result = torch.from_dlpack(cache.attend(queries)).transpose(0, 1)
    assert relative_error(result.numpy(), expected.numpy()) < TOLERANCES["q8_0"]
    with pytest.raises(skiff.ArgumentError, match="float32 or float16"):
        cache.attend(queries.bfloat16())
