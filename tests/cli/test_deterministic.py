"""--deterministic: the logits do not depend on how the tokens fall into steps, or on what else those hold."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import ROOT, logits_of, refusal, relative_error, usable_devices
from served_models import serve
from tiny_models import random_weights, write_model

CONFORMANCE = ROOT.parent / "shared/conformance/models"
# Past two of the segments in which CUDA takes keys.
TOKENS = np.random.default_rng(1).integers(0, 128, 2200).tolist()


@pytest.fixture(params=["cpu", "cuda"])
def steady_device(request):
    if request.param not in usable_devices():
        pytest.skip("there is no NVIDIA GPU")
    return request.param


def assert_same_in_any_steps(folder, tokens, steps, *flags):
    flags = [*flags, "-c", len(tokens)]
    first, *others = (logits_of(folder, tokens, *flags, "--deterministic", "-ub", step) for step in steps)
    for step, other in zip(steps[1:], others, strict=True):
        differing = np.flatnonzero((first != other).any(axis=1))
        assert not differing.size, f"in steps of {step}, from token {differing[0]}: {relative_error(other, first)}"
    return first


@pytest.mark.unsanitized
@pytest.mark.parametrize("cache", ["f16", "q4_0", "q5_1"])
def test_cache_types(tmp_path, steady_device, cache):
    model = write_model(tmp_path / "long.gguf", random_weights(), context=4096)
    flags = ["-m", model, "-dev", steady_device, "-ctk", cache, "-ctv", cache]
    logits = assert_same_in_any_steps(tmp_path, TOKENS, [2048, 1, 200], *flags)
    assert relative_error(logits, logits_of(tmp_path, TOKENS, *flags)) < (5e-3 if cache == "f16" else 5e-2)


@pytest.mark.unsanitized
@pytest.mark.parametrize("family", sorted(path.stem for path in CONFORMANCE.glob("*.gguf")))
def test_families(tmp_path, steady_device, family):
    # GPT-2 has no further positions, and the CPU has no segments.
    tokens = TOKENS[:64] if family == "gpt2" else TOKENS[:300] if steady_device == "cpu" else TOKENS
    assert_same_in_any_steps(tmp_path, tokens, [1, 200], "-m", CONFORMANCE / f"{family}.gguf", "-dev", steady_device)


def test_one_block_takes_several_segments(tmp_path):
    """CUDA splits keys only while the partial results fit 32 MiB. With 128 such queries that ends at 4,096 keys."""
    if "cuda" not in usable_devices():
        pytest.skip("there is no NVIDIA GPU")
    heads, size = 32, 256
    shape = {"head_count_kv": heads, "key_length": size, "value_length": size}
    extra = {f"llama.attention.{key}": value for key, value in shape.items()}
    weights = random_weights(queries=heads * size, keys=heads * size)
    model = write_model(tmp_path / "wide.gguf", weights, context=8192, heads=heads, extra=extra)
    assert_same_in_any_steps(tmp_path, TOKENS * 3, [2048, 128, 1], "-m", model, "-dev", "cuda")


def assert_same_among_others(prompts, *flags):
    def ask(prompt, cached=True):
        request = {"prompt": prompt, "n_predict": 8, "temperature": 0, "n_probs": 5, "ignore_eos": True}
        answer = server.json("/completion", request | {"cache_prompt": cached})
        return answer["completion_probabilities"], answer["timings"]["cache_n"]

    with serve(*flags, "--deterministic", "-np", 8, "-ub", 50) as server, ThreadPoolExecutor(8) as pool:
        alone = [ask(prompt, cached=False) for prompt in prompts]
        assert list(pool.map(lambda prompt: ask(prompt, cached=False), prompts * 3)) == alone * 3
        warm = list(pool.map(ask, prompts))
        assert [answer for answer, _ in warm] == [answer for answer, _ in alone]
        assert any(cached for _, cached in warm)


@pytest.mark.parametrize("cache", ["f16", "q4_0"])
def test_a_request_is_the_same_alone_in_a_batch_and_from_the_cache(tmp_path, steady_device, cache):
    model = write_model(tmp_path / "long.gguf", random_weights(), context=4096)
    prompts = [TOKENS[:7], TOKENS[7:160], TOKENS[160 : 300 if steady_device == "cpu" else None]]
    assert_same_among_others(prompts, "-m", model, "-dev", steady_device, "-ctk", cache, "-ctv", cache)


@pytest.mark.unsanitized
@pytest.mark.parametrize("family", ["qwen3moe", "qwen35", "mamba2", "gemma3", "deepseek32"])
def test_requests_of_other_families(steady_device, family):
    if not (model := CONFORMANCE / f"{family}.gguf").exists():
        pytest.skip("there is no reference data")
    assert_same_among_others(
        [TOKENS[:7], TOKENS[7:160], TOKENS[160:800]], "-m", model, "-dev", steady_device, "-c", 8192
    )


def test_another_device_is_refused(tmp_path, model):
    flags = ["-m", model, "-dev", "interpreter", "--deterministic", "--tokens", 1, "-o", tmp_path / "out"]
    assert "depend on the size of a batch" in refusal("logits", *flags)
