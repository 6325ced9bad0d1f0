"""--deterministic: the logits do not depend on how the tokens fall into steps."""

import numpy as np
import pytest

from harness import ROOT, logits_of, refusal, relative_error, usable_devices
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


def test_another_device_is_refused(tmp_path, model):
    flags = ["-m", model, "-dev", "interpreter", "--deterministic", "--tokens", 1, "-o", tmp_path / "out"]
    assert "depend on the size of a batch" in refusal("logits", *flags)
