"""A trained embedding model and a reranker against what transformers computed (tools/make_encoder_reference.py)."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import downloaded, refusal, relative_error, skiff, vectors_of

pytestmark = pytest.mark.real_model

REFERENCE = json.loads((Path(__file__).parent / "data/real_encoders.json").read_text())
TEXTS, EMBEDDER, RERANKER = REFERENCE["texts"], REFERENCE["embedder"], REFERENCE["reranker"]


def model_flags(reference):
    return ["-hf", downloaded(reference["name"]), "--offline"]


def test_tokens():
    for text, tokens in zip(TEXTS, EMBEDDER["tokens"], strict=False):
        assert json.loads(skiff("tokenize", *model_flags(EMBEDDER), "--ids", "-p", text).stdout) == tokens


@pytest.mark.parametrize("parallel", [8, 1], ids=["together", "one by one"])
def test_embeddings(device, parallel):
    vectors = vectors_of("embed", TEXTS, *model_flags(EMBEDDER), "-dev", device, "-np", parallel)
    for vector, expected in zip(vectors, EMBEDDER["embeddings"], strict=True):
        assert relative_error(vector[:: EMBEDDER["column_stride"]], np.array(expected)) < 0.005


def test_scores(device):
    scores = vectors_of("rerank", TEXTS, *model_flags(RERANKER), "-dev", device, "--query", RERANKER["query"])
    assert scores[:, 0] == pytest.approx(RERANKER["scores"], abs=0.02)


def test_a_long_text_is_refused():
    message = refusal("embed", *model_flags(EMBEDDER), "-p", "short\n" + "word " * 511)
    assert "input 1: it has 513 tokens, more than the context of 512" in message
