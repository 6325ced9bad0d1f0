#!/usr/bin/env python3
"""Records what transformers computes for a real embedding model and a real reranker.

Needs torch and transformers. Rewrites tests/cli/data/real_encoders.json.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from make_model_reference import TEXT

OUTPUT = Path(__file__).resolve().parent.parent / "tests/cli/data/real_encoders.json"

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where did the sailors spend the night?"
TEXTS = [
    TEXT,
    "They slept on a low island.",
    "Crème brûlée costs $4.50 in İzmir — unbelievably cheap! 你好, 한국어, ΟΔΟΣ 🙂",
    "x",
    " ".join([TEXT] * 5),  # nearly as long as the models take
]
COLUMN_STRIDE = 4


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def record_embedder() -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER, dtype=torch.float32).eval()
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    means = [torch.nn.functional.normalize(state.mean(dim=0), dim=0) for state in states]
    return {
        "name": EMBEDDER,
        "tokens": [tokenizer.encode(text) for text in TEXTS[:-1]],
        "column_stride": COLUMN_STRIDE,
        "embeddings": [rounded(mean[::COLUMN_STRIDE]) for mean in means],
    }


def record_reranker() -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER, dtype=torch.float32).eval()
    scores = [model(**tokenizer(QUERY, text, return_tensors="pt")).logits[0] for text in TEXTS]
    return {"name": RERANKER, "query": QUERY, "scores": rounded(torch.cat(scores))}


def main() -> None:
    with torch.no_grad():
        parts = {"texts": TEXTS, "embedder": record_embedder(), "reranker": record_reranker()}
    lines = [f"{json.dumps(name)}:{json.dumps(part, separators=(',', ':'))}" for name, part in parts.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
