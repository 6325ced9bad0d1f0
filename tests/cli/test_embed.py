"""`embed` and `rerank` on small models, against BERT's formulas in NumPy."""

import json
import math
import string

import gguf
import numpy as np
import pytest

from harness import logits_of, refusal, relative_error, skiff, vectors_of
from tiny_models import BEGIN, finish_file, random_weights, write_model

WIDTH, HEADS, LAYERS, CONTEXT = 64, 2, 2, 100
PIECES = ["[UNK]", "[CLS]", "[SEP]", *("▁" + letter for letter in string.ascii_lowercase)]
CLS, SEP = 1, 2
TEXTS = ["a b c", " ".join("thequickbrownfox" * 6), "", "z y", " ".join("lazydog" * 10)]


def tokens_of(text):
    return [*(PIECES.index("▁" + letter) for letter in text.split()), SEP]


def bert_weights():
    random = np.random.default_rng(2)
    tables = {"token_embd": len(PIECES), "position_embd": CONTEXT, "token_types": 2}
    weights = {f"{name}.weight": random.standard_normal((rows, WIDTH)) for name, rows in tables.items()}
    linears, norms = {"cls": (WIDTH, WIDTH), "cls.output": (2, WIDTH)}, ["token_embd_norm"]
    for layer in range(LAYERS):
        linears |= {f"blk.{layer}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        linears |= {f"blk.{layer}.ffn_up": (96, WIDTH), f"blk.{layer}.ffn_down": (WIDTH, 96)}
        norms += [f"blk.{layer}.attn_output_norm", f"blk.{layer}.layer_output_norm"]
    for name, shape in linears.items():
        weights[f"{name}.weight"] = (random.standard_normal(shape) / np.sqrt(shape[1])).astype(np.float16)
        weights[f"{name}.bias"] = random.normal(0, 0.2, shape[0])
    for name in norms:
        weights |= {f"{name}.weight": random.normal(1, 0.2, WIDTH), f"{name}.bias": random.normal(0, 0.2, WIDTH)}
    return {name: values.astype(np.float32) if values.dtype == float else values for name, values in weights.items()}


WEIGHTS = bert_weights()


def linear(name, x):
    return x @ WEIGHTS[f"{name}.weight"].T.astype(float) + WEIGHTS[f"{name}.bias"]


def norm(name, x):
    standard = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    return standard * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]


def states(text, second=None, causal=False):
    first, rest = [CLS, *tokens_of(text)], [] if second is None else tokens_of(second)
    x = WEIGHTS["token_embd.weight"][first + rest] + WEIGHTS["token_types.weight"][[0] * len(first) + [1] * len(rest)]
    x = norm("token_embd_norm", x + WEIGHTS["position_embd.weight"][: len(x)])
    for block in (f"blk.{layer}." for layer in range(LAYERS)):
        q, k, v = (linear(f"{block}attn_{part}", x).reshape(len(x), HEADS, -1) for part in "qkv")
        shares = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(WIDTH / HEADS))
        shares = np.tril(shares) if causal else shares
        heads = np.einsum("hij,jhd->ihd", shares / shares.sum(axis=2, keepdims=True), v)
        x = norm(f"{block}attn_output_norm", x + linear(f"{block}attn_output", heads.reshape(x.shape)))
        up = linear(f"{block}ffn_up", x)
        hidden = up * (1 + np.vectorize(math.erf)(up / np.sqrt(2))) / 2
        x = norm(f"{block}layer_output_norm", x + linear(f"{block}ffn_down", hidden))
    return x


def scores(text, second=None):
    return linear("cls.output", np.tanh(linear("cls", states(text, second)[0])))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "bert.gguf"
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(96)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_classifier_output_labels(["near", "far"])
    writer.add_tokenizer_model("bert")
    writer.add_token_list(PIECES)
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 26)
    for name, values in WEIGHTS.items():
        writer.add_tensor(name, values)
    finish_file(writer)
    return path


POOLINGS = {
    "none": lambda rows: rows,
    "mean": lambda rows: rows.mean(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("flags", [[], ["-ub", 1], ["--attention", "causal", "-ub", 7]], ids=str)
def test_pooling(bert, device, pooling, flags):
    flags = ["-m", bert, "-dev", device, "--pooling", pooling, "--embd-normalize", -1, *flags]
    expected = np.vstack([POOLINGS[pooling](states(text, causal="causal" in flags)) for text in TEXTS])
    assert relative_error(vectors_of("embed", TEXTS, *flags), expected) < 0.005


def test_a_quantized_cache(bert, device):
    flags = ["-m", bert, "-dev", device, "--pooling", "none", "--embd-normalize", -1, "-ctk", "q8_0", "-ctv", "q8_0"]
    assert relative_error(vectors_of("embed", TEXTS, *flags), np.vstack([states(text) for text in TEXTS])) < 0.02


def test_pairs_have_token_types(bert, device):
    actual = vectors_of("rerank", ["a b\tc d e", "a b c d e", "q\t" + TEXTS[4]], "-m", bert, "-dev", device)
    assert (
        relative_error(actual, np.array([scores("a b", "c d e"), scores("a b c d e"), scores("q", TEXTS[4])])) < 0.005
    )


def test_the_best_come_first(bert):
    documents = ["a", "b c", "d e f", "g"]
    best = np.argsort([-scores("q", document)[0] for document in documents])[:2]
    output = skiff("rerank", "-m", bert, "--query", "q", "--top-n", 2, stdin="\n".join(documents) + "\n").stdout
    lines = [line.split() for line in output.splitlines()]
    assert [(line[2], line[4]) for line in lines] == [(f"{i}:", label) for i in best for label in ("[near]", "[far]")]


@pytest.mark.parametrize(("order", "length"), [(None, 1), (1, 1), (3, 1), (0, 32760)])
def test_norms(bert, order, length):
    vector = vectors_of("embed", ["a b"], "-m", bert, *([] if order is None else ["--embd-normalize", order]))[0]
    assert np.linalg.norm(vector, {None: 2, 0: np.inf}.get(order, order)) == pytest.approx(length, rel=1e-5)


def test_output_forms(bert):
    def output(*flags):
        return skiff("embed", "-m", bert, "-p", "a b<#>c", "--embd-separator", "<#>", *flags).stdout

    vectors = vectors_of("embed", ["a b", "c"], "-m", bert)
    assert np.array_equal(np.loadtxt(output("--embd-output-format", "raw").splitlines()), vectors)
    answer = json.loads(output("--embd-output-format", "json+"))
    assert np.array(answer.pop("cosineSimilarity")) == pytest.approx(vectors @ vectors.T, abs=0.006)
    data = [{"object": "embedding", "index": i, "embedding": list(vector)} for i, vector in enumerate(vectors)]
    assert answer == json.loads(output("--embd-output-format", "json")) == {"object": "list", "data": data}
    assert f"embedding 1: {vectors[1, 0]:7.4f}"[:-1] in output()


def test_a_decoder_gives_what_its_output_matrix_would_read(tmp_path, model, device):
    vector = vectors_of(
        "embed", ["x", "hello"], "-m", model, "-dev", device, "--pooling", "last", "--embd-normalize", -1
    )
    expected = logits_of(tmp_path, [BEGIN, *b"hello"], "-m", model, "-dev", device)[-1]
    assert relative_error(random_weights()["output.weight"] @ vector[1], expected) < 0.005


def test_a_decoder_reranks_through_its_template(tmp_path, model):
    weights = random_weights()
    weights["cls.output.weight"] = weights.pop("output.weight")[list(b"yn")]
    extra = {"tokenizer.chat_template.rerank": "{query}?{document}<|end|>"}
    reranker = write_model(tmp_path / "reranker.gguf", weights, extra=extra)
    odds = np.exp(logits_of(tmp_path, [BEGIN, *b"{document}?b", BEGIN + 1], "-m", model)[-1, list(b"yn")])
    assert vectors_of("rerank", ["{document}\tb"], "-m", reranker)[0] == pytest.approx(odds / odds.sum(), abs=0.005)


def test_refusals(bert, model):
    assert "input 1: it has 101 tokens, more than the context of 100" in refusal(
        "embed", "-m", bert, "-p", "a\n" + "a " * 99
    )
    assert "100 positions" in refusal("embed", "-m", bert, "-p", "a", "-c", 101)
    assert "--embd-separator: the value is empty" in refusal("embed", "-m", bert, "-p", "a", "--embd-separator", "")
    assert "--pooling rank" in refusal("embed", "-m", bert, "-p", "a", "--query", "b")
    assert "no classification head" in refusal("rerank", "-m", model, "-p", "a\tb")
    assert "try 'skiff embed'" in refusal("run", "-m", bert, "-p", "a")
