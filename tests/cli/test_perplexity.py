"""perplexity and imatrix, against NumPy's arithmetic on the model's logits and weights."""

import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from harness import ROOT, SKIFF, TIMEOUT, logits_of, refusal, skiff
from tiny_models import BEGIN, LAYERS, random_weights, write_model

TEXT = "It was a bright cold day, and nobody on the quay had seen the little boat come in at all."
CHUNK = 30


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def chunks():
    rows = np.array([BEGIN, *TEXT.encode()][: 3 * CHUNK]).reshape(3, CHUNK)
    rows[:, 0] = BEGIN
    return rows


def scored_log_probabilities(folder, *arguments):
    logits = np.concatenate([logits_of(folder, row, *arguments)[CHUNK // 2 : -1] for row in chunks()]).astype(float)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def figures(*arguments):
    lines = [re.split(r" {2,}", line.strip()) for line in skiff("perplexity", *arguments).stdout.splitlines()]
    return {name: [float(number) for number in value.split("+/-")] for name, value in lines}


def mean_and_error(values):
    return np.array([values.mean(), values.std(ddof=1) / np.sqrt(len(values))])


def test_perplexity_and_divergence(model, text, tmp_path, device):
    base, small = tmp_path / "base", tmp_path / "small.gguf"
    skiff("quantize", model, small, "Q4_0")
    p, q = (scored_log_probabilities(tmp_path, "-m", path, "-dev", device) for path in (model, small))
    losses = -p[np.arange(len(p)), chunks()[:, CHUNK // 2 + 1 :].ravel()]
    mean, error = mean_and_error(losses)

    alone = figures("-m", model, "-dev", device, "-f", text, "-c", CHUNK, "--kl-divergence-base", base)
    assert alone == {"tokens scored": [42], "perplexity": pytest.approx(np.exp(mean) * np.array([1, error]), rel=2e-3)}
    compare = ("-dev", device, "--kl-divergence-base", base, "--kl-divergence")
    compared = figures("-m", small, *compare)
    assert compared["base perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)
    assert compared["KL divergence"] == pytest.approx(mean_and_error((np.exp(p) * (p - q)).sum(axis=1)), rel=0.03)
    agreement = mean_and_error(100.0 * (p.argmax(axis=1) == q.argmax(axis=1)))
    assert compared["same top token, %"] == pytest.approx(agreement, abs=2.5)
    itself = figures("-m", model, *compare, "--chunks", 2, "-f", text)
    assert (itself["tokens scored"], itself["KL divergence"], itself["same top token, %"]) == ([28], [0, 0], [100, 0])


def test_refusals(model, text, tmp_path):
    base = tmp_path / "base"
    start = ("perplexity", "-m", model, "-dev", "cpu")
    compare = (*start, "--kl-divergence", "--kl-divergence-base")
    assert "use -f FILE" in refusal(*start)
    assert "fewer than one chunk of 512" in refusal(*start, "-f", text)
    assert "needs --kl-divergence-base" in refusal(*start, "--kl-divergence")
    assert "is an input" in refusal(*start, "-f", text, "-c", CHUNK, "--save-all-logits", model)
    assert "is an input" in refusal("imatrix", "-m", model, "-f", text, "-o", text)
    assert "not a base run" in refusal(*compare, text)
    skiff(*start, "-f", text, "-c", CHUNK, "--save-all-logits", base)
    assert f"have {CHUNK} tokens" in refusal(*compare, base, "-c", 16)
    text.write_text(TEXT.upper())
    assert "other tokens" in refusal(*compare, base, "-f", text)
    base.write_bytes(base.read_bytes()[:-1])
    assert "cut short" in refusal(*compare, base)


def importance_of(folder, *arguments):
    skiff("imatrix", "-o", folder / "imatrix.gguf", "-c", CHUNK, *arguments)
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "imatrix.gguf").tensors}


def test_imatrix_sums_the_squared_inputs(model, text, tmp_path, device):
    found = importance_of(tmp_path, "-m", model, "-f", text, "-dev", device, "-ub", 16)
    assert len(found) == 2 * 7 * LAYERS
    assert {values.item() for name, values in found.items() if name.endswith(".counts")} == {3 * CHUNK}
    embedded = random_weights()["token_embd.weight"][chunks().ravel()].astype(float)
    squares = embedded**2 / (np.mean(embedded**2, axis=1, keepdims=True) + 1e-5)
    for name in ("attn_q", "attn_v"):
        assert found[f"blk.0.{name}.weight.in_sum2"].ravel() == pytest.approx(squares.sum(axis=0), rel=1e-3)
    # A norm's output has a mean square of 1, also in the last block, which runs only for wanted tokens.
    assert found["blk.1.ffn_up.weight.in_sum2"].mean() == pytest.approx(3 * CHUNK, rel=1e-3)
    skiff("quantize", model, tmp_path / "small.gguf", "Q4_0", "--imatrix", tmp_path / "imatrix.gguf")


def test_imatrix_counts_each_expert_apart(text, tmp_path, device):
    weights = random_weights()
    weights["token_embd.weight"][:, 0] = 50  # so that the routers can favour the same experts for every token
    for layer in range(LAYERS):
        for name in ("up", "gate", "down"):
            weights[f"blk.{layer}.ffn_{name}_exps.weight"] = np.stack(
                [weights.pop(f"blk.{layer}.ffn_{name}.weight")] * 4
            )
        weights[f"blk.{layer}.ffn_gate_inp.weight"] = np.outer([0, 1, -1, 2], np.eye(64)[0]).astype(np.float32)
    model = write_model(
        tmp_path / "experts.gguf", weights, extra={"llama.expert_count": 4, "llama.expert_used_count": 2}
    )
    found = importance_of(tmp_path, "-m", model, "-f", text, "-dev", device)
    for name in ("up", "down"):
        assert found[f"blk.1.ffn_{name}_exps.weight.counts"].ravel().tolist() == [0, 3 * CHUNK, 0, 3 * CHUNK]
    sums = found["blk.1.ffn_up_exps.weight.in_sum2"].mean(axis=1)
    assert sums == pytest.approx([0, 3 * CHUNK, 0, 3 * CHUNK], rel=1e-3)


def test_the_cache_quality_script_repeats_the_commands(model, text, tmp_path):
    common = ["-m", model, "-f", text, "-c", CHUNK, "--chunks", 2]
    command = [sys.executable, ROOT / "bench/cache_quality.py", *common, "--types", "q4_0/q8_0", "--skiff", SKIFF]
    command += ["--peer", f"again='{SKIFF}' perplexity"]
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr

    common += ["--kl-divergence-base", tmp_path / "base"]
    skiff("perplexity", *common)
    divergence, error = figures(*common, "--kl-divergence", "-ctk", "q4_0", "-ctv", "q8_0")["KL divergence"]
    ours, theirs = result.stdout.splitlines()[2:]
    assert ours.startswith(f"| `q4_0/q8_0` | Skiff | {divergence:.5f} ± {error:.5f} |")
    assert theirs.endswith("| 1.00 |")
