"""Trained models against what transformers computed for them (tools/make_model_reference.py)."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import downloaded, logits_of, prompt_tokens, relative_error, skiff

pytestmark = pytest.mark.real_model

REFERENCE = json.loads((Path(__file__).parent / "data/real_models.json").read_text())

# By cache type: the relative error of the logits, and of the mean loss.
TOLERANCES = {"f16": (0.005, 0.001), "q8_0": (0.02, 0.005), "q4_0": (0.2, 0.05)}


@pytest.fixture(params=REFERENCE)
def name(request):
    return downloaded(request.param)


def mean_loss(logits, tokens):
    logits = logits[:-1].astype(np.float64)
    return np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), tokens[1:]])


def test_tokens(name):
    output = skiff("tokenize", "-hf", name, "--offline", "--ids", "-p", REFERENCE[name]["text"]).stdout
    assert json.loads(output) == REFERENCE[name]["tokens"]


@pytest.mark.parametrize("batch", [0, 1], ids=["whole", "one by one"])
@pytest.mark.parametrize("cache", TOLERANCES)
def test_logits(tmp_path, name, device, cache, batch):
    expected = REFERENCE[name]
    flags = ["-hf", name, "--offline", "-dev", device, "-ctk", cache, "-ctv", cache, "-ub", batch]
    logits = logits_of(tmp_path, expected["tokens"], *flags)
    centered = (logits - logits.mean(axis=1, keepdims=True))[:, :: expected["column_stride"]]
    logit_tolerance, loss_tolerance = TOLERANCES[cache]
    assert relative_error(centered, np.array(expected["centered_logits"])) < logit_tolerance
    assert mean_loss(logits, expected["tokens"]) == pytest.approx(expected["mean_loss"], rel=loss_tolerance)


@pytest.mark.parametrize("cache", TOLERANCES)
def test_greedy_answer(name, device, cache):
    expected = REFERENCE[name]
    flags = ["-hf", name, "--offline", "-dev", device, "-ctk", cache, "-ctv", cache, "--temp", 0, "--no-display-prompt"]
    result = skiff("run", *flags, "-p", expected["prompt"], "-n", expected["answer_tokens"])
    assert prompt_tokens(result) == [expected["prompt_tokens"]]
    assert result.stdout == expected["answer"] + "\n"


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_tuned_kernels_keep_the_plain_path_s_loss(tmp_path, name, device, cache):
    tokens = REFERENCE[name]["tokens"]
    flags = ["-hf", name, "--offline", "-dev", device, "-ctk", cache, "-ctv", cache]
    plain = mean_loss(logits_of(tmp_path, tokens, *flags, env={"SKIFF_KERNELS": "reference"}), tokens)
    assert mean_loss(logits_of(tmp_path, tokens, *flags), tokens) == pytest.approx(plain, rel=0.005)
