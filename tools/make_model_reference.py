#!/usr/bin/env python3
"""Records what transformers computes for real models, so that the tests can compare without PyTorch.

Needs torch and transformers. Rewrites tests/cli/data/real_models.json.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

OUTPUT = Path(__file__).resolve().parent.parent / "tests/cli/data/real_models.json"

# Longer than a page of the cache.
TEXT = (
    "The skiff left the harbour at six in the morning, with two people and a dog on board. By noon the wind had "
    "turned to the north, so they lowered the sail and began to row. Nobody spoke for an hour. At last the older "
    "of the two pointed to a low island, about 3.5 miles away, and said that they would spend the night there. "
    "The dog, who had been asleep under the bench, woke up and began to bark."
)
# Each answer is sure enough that 8-bit arithmetic does not change it.
PROMPTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "What is the capital of France?",
    "openai-community/gpt2": "Monday, Tuesday, Wednesday, Thursday,",
}
COLUMNS = 48
ANSWER_TOKENS = 16
SURE_MARGIN = 0.5


def greedy_answer(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    """The greedy answer, up to the first token that leads the next best by less than SURE_MARGIN."""
    text = prompt
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    answer: list[int] = []
    while len(answer) < ANSWER_TOKENS and tokenizer.eos_token_id not in answer:
        best = model(torch.tensor([tokens + answer])).logits[0, -1].topk(2)
        if best.values[0] - best.values[1] < SURE_MARGIN:
            break
        answer.append(int(best.indices[0]))
    return {
        "prompt": prompt,
        "prompt_tokens": len(tokens),
        "answer_tokens": len(answer),
        "answer": tokenizer.decode(answer, skip_special_tokens=True),
    }


def record(name: str, prompt: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = tokenizer.encode(TEXT)
    logits = model(torch.tensor([tokens])).logits[0]
    centered = logits - logits.mean(dim=1, keepdim=True)
    stride = logits.shape[1] // COLUMNS
    return {
        **greedy_answer(model, tokenizer, prompt),
        "text": TEXT,
        "tokens": tokens,
        "mean_loss": float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]))),
        "column_stride": stride,
        "centered_logits": [[round(value, 3) for value in row] for row in centered[:, ::stride].tolist()],
    }


def main() -> None:
    with torch.no_grad():
        models = {name: record(name, prompt) for name, prompt in PROMPTS.items()}
    lines = [f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in models.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
