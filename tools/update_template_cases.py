#!/usr/bin/env python3
"""Records what transformers renders for the chat template tests in tests/text/data.

jinja_cases.jsonl holds one [template, output] a line, with null where transformers raises an error; this fills in
the outputs. chat_digests.json gets a digest, or "refused", for each published template on each conversation of
chat_conversations.json. The templates are their publishers', so neither they nor their output are stored.
"""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).resolve().parent.parent / "tests" / "text" / "data"
NOW = datetime(2025, 3, 9, 14, 5, 7)  # as in tests/text/chat_support.h

# Jinja compiles a template to Python, and lets Python's own errors through.
TEMPLATE_FAILURES = (
    TemplateError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


def render(tokenizer: Any, template: str, conversation: dict[str, Any]) -> str | None:
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = NOW
        try:
            text = tokenizer.apply_chat_template(
                conversation["messages"],
                tools=conversation.get("tools"),
                add_generation_prompt=conversation.get("add_generation_prompt", True),
                chat_template=template,
                tokenize=False,
                **conversation.get("variables", {}),
            )
        except TEMPLATE_FAILURES:
            return None
    return str(text)


def digest(text: str | None) -> str:
    """64-bit FNV-1a."""
    if text is None:
        return "refused"
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return f"{state:016x}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, help="a folder of .jinja chat templates")
    templates = sorted(parser.parse_args().templates.glob("*.jinja"))
    if not templates:
        parser.error("the folder has no .jinja files")

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>")
    conversations = json.loads((DATA / "chat_conversations.json").read_bytes())

    cases = DATA / "jinja_cases.jsonl"
    sources = [json.loads(line)[0] for line in cases.read_bytes().splitlines()]
    rows = [[source, render(tokenizer, source, conversations["language"])] for source in sources]
    cases.write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        encoding="utf-8",
    )

    digests = {
        path.name: {
            name: digest(render(tokenizer, path.read_bytes().decode(), conversation))
            for name, conversation in conversations.items()
        }
        for path in templates
    }
    (DATA / "chat_digests.json").write_text(json.dumps(digests, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
