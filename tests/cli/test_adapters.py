"""--lora and --lora-scaled, with adapters that the gguf package wrote."""

import gguf
import numpy as np
import pytest

from harness import logits_of, refusal, relative_error, skiff
from test_attached_drafters import HEAD, HEAD_SETTINGS, Network, expect_formula, head_logits, head_weights
from test_prompt_cache import TEXT, cached, completion
from tiny_models import finish_file, random_weights, write_model

ALPHA = 2


def write_adapter(path, weights, rank):
    """Returns what it adds to each matrix."""
    random = np.random.default_rng(rank)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", ALPHA)
    changes = {}
    for name, values in weights.items():
        if values.ndim == 2:
            left, right = (random.normal(0, 0.2, (size, rank)).astype(np.float32) for size in values.shape)
            a, b = (left, right) if name == "token_embd.weight" else (right.T.copy(), left)
            writer.add_tensor(f"{name}.lora_a", a)
            writer.add_tensor(f"{name}.lora_b", b)
            changes[name] = ALPHA / rank * left @ right.T
    finish_file(writer)
    return changes


@pytest.fixture
def adapters(tmp_path):
    paths = {4: tmp_path / "first.gguf", 9: tmp_path / "with:colon.gguf"}
    return [(path, write_adapter(path, random_weights(), rank)) for rank, path in paths.items()]


def test_the_flags_add_up(tmp_path, model, adapters, device):
    (first, ones), (second, others) = adapters
    weights = {name: v + ones.get(name, 0) - 0.5 * others.get(name, 0) for name, v in random_weights().items()}
    tokens = [1, 50, 7, 200, 9]
    wanted = logits_of(tmp_path, tokens, "-m", write_model(tmp_path / "merged.gguf", weights))
    for flags in (
        ["--lora", first, "--lora-scaled", f"{second}:-0.5"],
        ["--lora", f"{first},{second}", "--lora-scaled", f"{second}:-1.5,{first}:0"],
    ):
        assert relative_error(logits_of(tmp_path, tokens, "-m", model, "-dev", device, *flags), wanted) < 0.005


def test_a_prediction_head_is_adapted_too(tmp_path):
    weights = random_weights() | head_weights()
    path, adapter = write_model(tmp_path / "head.gguf", weights, extra=HEAD_SETTINGS), tmp_path / "adapter.gguf"
    changes = write_adapter(adapter, weights, 4)
    merged = Network({name: values + changes.get(name, 0) for name, values in weights.items()})
    expect_formula(lambda *draft: head_logits(merged, *draft), path, "--lora", adapter, *HEAD)
    skiff("run", "-m", path, "--lora", adapter, "-p", "The head need not run.", "-n", 1)


def test_a_saved_state_needs_the_same_adapters(tmp_path, model, adapters):
    (first, _), (second, _) = adapters
    run = completion(model, tmp_path / "state")
    skiff(*run, "--lora", f"{first},{second}")
    assert cached(skiff(*run, "--lora", second, "--lora-scaled", f"{first}:1,{second}:0")) == [len(TEXT)]
    for flags in ([], ["--lora", first], ["--lora", first, "--lora-scaled", f"{second}:0.9"]):
        assert "with other adapters" in refusal(*run, *flags)


def test_refusals(tmp_path, model, scripted, adapters):
    def message(*flags, target=model):
        return refusal("run", "-m", target, "-p", "x", *flags)

    path = adapters[0][0]
    assert "is it for another model?" in message("--lora", path, target=scripted)
    assert f"{model}: it is not an adapter" in message("--lora", model)
    assert "cannot open" in message("--lora", tmp_path / "missing.gguf")
    assert "is not like adapter.gguf:0.5" in message("--lora-scaled", "first.gguf")
    assert "half" in message("--lora-scaled", f"{path}:half")
    assert "give it to its model with --lora" in message(target=path)
