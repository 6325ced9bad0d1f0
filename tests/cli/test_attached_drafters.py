"""Prediction heads and DFlash drafters, against their formulas in NumPy."""

import re

import numpy as np
import pytest

from harness import refusal, skiff
from tiny_models import BEGIN, LAYERS, SCRIPT, VOCABULARY, random_weights, scripted_weights, write_model

HEAD = ["--spec-type", "draft-mtp"]
HEAD_SETTINGS = {"llama.block_count": LAYERS + 1, "llama.nextn_predict_layers": 1}
MASK = 258
PROMPT = "The quick brown fox jumps over the lazy dog, and then it"
GUESSES = 6


class Network:
    """Blocks with two heads of 32 on one head of keys, in f64. Rows are positions from 0."""

    def __init__(self, weights, rope_halves=False):
        self.weights = {name.removesuffix(".weight"): values.astype(np.float64) for name, values in weights.items()}
        self.pairs = (slice(0, 16), slice(16, 32)) if rope_halves else (slice(0, 32, 2), slice(1, 32, 2))

    def linear(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weights[name]

    def turned_heads(self, name, x):
        heads = self.linear(name, x).reshape(len(x), -1, 32)
        if f"{name}_norm" in self.weights:
            heads = self.norm(f"{name}_norm", heads)
        real, imaginary = self.pairs
        angles = np.arange(len(x))[:, None, None] * 1e4 ** (-np.arange(16) / 16)
        return (heads[..., real] + 1j * heads[..., imaginary]) * np.exp(1j * angles)

    def block(self, number, x, visible, earlier=None):
        """`earlier` stands for the normed rows before x. visible(query, key) takes positions."""
        prefix = f"blk.{number}."
        rows = self.norm(prefix + "attn_norm", x)
        rows = rows if earlier is None else np.vstack([earlier, rows])
        queries, keys = self.turned_heads(prefix + "attn_q", rows), self.turned_heads(prefix + "attn_k", rows)[:, 0]
        scores = np.einsum("qhd,kd->hqk", queries, keys.conj()).real / np.sqrt(32)
        shares = np.exp(scores - scores.max(-1, keepdims=True)) * visible(*np.indices(scores.shape[1:]))
        mixed = (shares @ self.linear(prefix + "attn_v", rows) / shares.sum(-1, keepdims=True))[:, -len(x) :]
        x = x + self.linear(prefix + "attn_output", np.hstack(list(mixed)))
        rows = self.norm(prefix + "ffn_norm", x)
        gate = self.linear(prefix + "ffn_gate", rows)
        return x + self.linear(prefix + "ffn_down", gate / (1 + np.exp(-gate)) * self.linear(prefix + "ffn_up", rows))

    def streams(self, tokens):
        """What goes into each block, and out of the last."""
        streams = [self.weights["token_embd"][tokens]]
        for number in range(LAYERS):
            streams.append(self.block(number, streams[-1], np.greater_equal))
        return streams


def head_logits(model, history, guesses):
    prefix = f"blk.{LAYERS}.nextn."

    def own_or(own, shared):
        return prefix + own if prefix + own in model.weights else shared

    states = np.vstack([np.zeros(64), model.norm("output_norm", model.streams(history[:-1])[-1])])
    for count in range(len(guesses)):
        tokens = model.weights[own_or("embed_tokens", "token_embd")][history + guesses[:count]]
        joined = np.hstack([model.norm(prefix + "enorm", tokens), model.norm(prefix + "hnorm", states)])
        x = model.block(LAYERS, model.linear(prefix + "eh_proj", joined), np.greater_equal)
        states = np.vstack([states, model.norm(own_or("shared_head_norm", "output_norm"), x[-1])])
    return model.linear(own_or("shared_head_head", "output"), states[-len(guesses) :])


def dflash_logits(model, drafter, read_blocks, windows, history, guesses):
    streams = model.streams(history[:-1])
    features = drafter.norm("enc.output_norm", drafter.linear("fc", np.hstack([streams[i] for i in read_blocks])))
    x = model.weights["token_embd"][[history[-1]] + [MASK] * len(guesses)]
    for number, window in enumerate(windows):
        x = drafter.block(number, x, lambda query, key, window=window: query - key < window, features)
    return model.linear("output", drafter.norm("output_norm", x[1:]))


def random_tensors(shapes):
    """Queries and values are large, so that it matters which key lies where."""
    random = np.random.default_rng(2)
    return {
        f"{name}.weight": (
            (random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.standard_normal(shape) / np.sqrt(shape[1]))
            * (3 if name.endswith(("attn_q", "attn_q_norm", "attn_v")) else 1)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def block_shapes(number, width=64):
    first = {name: values.shape for name, values in random_weights(width).items() if name.startswith("blk.0.")}
    return {name.replace("0", str(number)).removesuffix(".weight"): shape for name, shape in first.items()}


def head_weights(width=64, own_tables=False):
    shapes = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
    if own_tables:
        shapes |= {"shared_head_norm": (width,)}
        shapes |= {"embed_tokens": (VOCABULARY, width), "shared_head_head": (VOCABULARY, width)}
    return random_tensors(block_shapes(LAYERS, width) | {f"blk.{LAYERS}.nextn.{k}": v for k, v in shapes.items()})


def dflash_weights(width=64):
    shapes = {"fc": (width, 2 * width), "enc.output_norm": (width,), "output_norm": (width,)}
    for number in range(LAYERS):
        shapes |= block_shapes(number, width) | {f"blk.{number}.attn_{part}_norm": (32,) for part in "qk"}
    return random_tensors(shapes)


def write_dflash(path, weights, **settings):
    settings = {"target_layers": [1, 0], "block_size": 8} | settings
    extra = {f"dflash.{key}": value for key, value in settings.items()} | {"tokenizer.ggml.mask_token_id": MASK}
    return write_model(path, weights, "dflash", extra=extra)


def expect_formula(formula, model, *flags):
    letters = [word for letter in b"abcdefghijklmnopqrstuvwxyz" for word in ("-l", f"{letter}+100")]
    run = ["run", "-m", model, "-no-cnv", "-p", PROMPT, "-n", 30, "--temp", 0, *letters]
    result = skiff(*run, "-v", "--draft-min", GUESSES, "--draft-max", GUESSES, *flags)
    tokens = [BEGIN, *result.stdout.encode()]
    drafts = re.findall(r"guessed after (\d+) tokens: (.*)", result.stderr)
    assert len(drafts) >= 7
    for length, words in drafts:
        guesses = [int(word) for word in words.split()]
        logits = formula(tokens[: int(length)], guesses)
        assert len(guesses) == GUESSES
        # The cache is f16, which may turn a near tie.
        assert np.all(logits[range(GUESSES), guesses] > logits.max(-1) - 0.03), f"after {length} tokens"


@pytest.mark.parametrize("own_tables", [False, True])
def test_a_head_follows_its_formula(tmp_path, device, own_tables):
    weights = random_weights() | random_tensors({"output_norm": (64,)}) | head_weights(own_tables=own_tables)
    path = write_model(tmp_path / "head.gguf", weights, extra=HEAD_SETTINGS)
    expect_formula(lambda *draft: head_logits(Network(weights), *draft), path, "-dev", device, *HEAD)


def test_a_head_may_lie_in_a_file_of_its_own(tmp_path, model):
    weights = head_weights() | {"output_norm.weight": np.zeros(64, np.float32)}
    path = write_model(tmp_path / "head.gguf", weights, extra=HEAD_SETTINGS)
    expect_formula(lambda *draft: head_logits(Network(weights | random_weights()), *draft), model, "-md", path)


@pytest.mark.parametrize("window", [0, 7])
def test_dflash_follows_its_formula(tmp_path, model, device, window):
    sliding = {"attention.sliding_window": window, "attention.sliding_window_pattern": [True, False]}
    path = write_dflash(tmp_path / "dflash.gguf", dflash_weights(), **sliding)
    networks = Network(random_weights()), Network(dflash_weights(), rope_halves=True)
    windows = [window or np.inf, np.inf]
    expect_formula(lambda *draft: dflash_logits(*networks, [1, 0], windows, *draft), model, "-dev", device, "-md", path)


def silenced(weights):
    return {name: values * ("attn_output" not in name and "ffn_down" not in name) for name, values in weights.items()}


def test_a_head_that_knows_the_script_is_accepted(tmp_path, device):
    width = 288
    head = silenced(head_weights(width))
    head[f"blk.{LAYERS}.nextn.eh_proj.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    path = write_model(tmp_path / "head.gguf", scripted_weights() | head, extra=HEAD_SETTINGS)
    result = skiff("run", "-m", path, "-dev", device, "-p", "Hello", "--temp", 0, "-n", 8, *HEAD)
    assert result.stdout == SCRIPT + "\n"
    assert "drafts: 5 of 5 accepted" in result.stderr


def test_a_dflash_drafter_that_copies_the_text_is_accepted(tmp_path, scripted, device):
    """The model repeats a letter. The drafter's masks take the mean of the features, and so find which."""
    width = 288
    weights = {name: np.ones_like(v) if v.ndim == 1 else v * 0 for name, v in dflash_weights(width).items()}
    weights["fc.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    weights["blk.0.attn_v.weight"] = np.eye(32, width, ord("a"), dtype=np.float32)
    weights["blk.0.attn_output.weight"] = np.eye(width, 64, -ord("a"), dtype=np.float32)
    path = write_dflash(tmp_path / "dflash.gguf", weights)
    result = skiff("run", "-m", scripted, "-dev", device, "-no-cnv", "-p", "kkkk", "--temp", 0, "-n", 81, "-md", path)
    assert result.stdout == "k" * 85 + "\n"
    assert "drafts: 70 of 70 accepted" in result.stderr


def test_refusals(tmp_path, model, scripted):
    def message(drafter, *flags, target=model):
        return refusal("run", "-m", target, "-p", "x", "-md", drafter, *flags)

    def dflash(weights=None, **settings):
        return write_dflash(tmp_path / "dflash.gguf", dflash_weights() | (weights or {}), **settings)

    assert "has no multi-token-prediction head" in refusal("run", "-m", model, "-p", "x", *HEAD)
    assert "has no multi-token-prediction head" in message(model, *HEAD)
    assert "it is a whole model" in message(model, "--spec-type", "draft-dflash")
    assert "only one draft- type" in message(model, "--spec-type", "draft-simple,draft-mtp")
    assert "cannot run alone" in refusal("run", "-m", dflash(), "-p", "x")
    assert "of width 64, not of 288" in message(dflash(), target=scripted)
    assert "reads block 2, which the model does not have" in message(dflash(target_layers=[0, 2]))
    assert "no room for a guess" in message(dflash(block_size=1))
    assert "markov_w1.weight has no use" in message(dflash(random_tensors({"markov_w1": (VOCABULARY, 32)})))
    longer = write_model(tmp_path / "longer.gguf", random_weights(), extra=HEAD_SETTINGS | {"llama.block_count": 9})
    assert "for a model of 8 blocks, not of 2" in message(longer, *HEAD)
