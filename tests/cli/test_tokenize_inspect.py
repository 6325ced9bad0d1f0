import json
import re

import pytest

from harness import refusal, skiff
from tiny_models import BEGIN, END, random_weights, write_model


@pytest.fixture
def vocabulary(tmp_path):
    return write_model(tmp_path / "vocabulary.gguf", {})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [BEGIN, END, *b"\t\n"]),
        (["--no-bos"], [END, *b"\t\n"]),
        (["--no-parse-special"], [BEGIN, *b"<|end|>\t\n"]),
        (["--no-escape"], [BEGIN, END, *b"\\t\n"]),
    ],
)
def test_tokenize_a_file(tmp_path, vocabulary, flags, expected):
    (tmp_path / "text").write_bytes(b"<|end|>\\t\r\n")
    assert json.loads(skiff("tokenize", "-m", vocabulary, "-f", tmp_path / "text", "--ids", *flags).stdout) == expected


def test_tokenize_other_sources(tmp_path, vocabulary):
    (tmp_path / "bytes").write_bytes(b"\xff\x00\\n\r\n")
    flags = ["tokenize", "-m", vocabulary, "--no-bos"]
    assert skiff(*flags, "--ids", "-bf", tmp_path / "bytes").stdout == "[255, 0, 92, 110, 13, 10]\n"
    listing = skiff(*flags, "--stdin", "--show-count", stdin="a\x1b").stdout
    assert listing == "    97 -> 'a'\n    27 -> '\\x1b'\nTotal number of tokens: 2\n"


def test_inspect(model):
    text = re.sub(" +", " ", skiff("inspect", model).stdout)
    weights = random_weights().values()
    assert '| general.architecture | string | "llama" |' in text
    assert "| blk.1.attn_k.weight | f16 | 32 x 64 | 4.00 KiB |" in text
    assert f"| total | {len(weights)} | {sum(values.size for values in weights)} |" in text
    assert "attn_k" not in skiff("inspect", "-m", model, "--no-tensors").stdout
    assert "<|end|>" in skiff("inspect", model, "--full").stdout.replace("\\|", "|")


def test_a_file_cannot_drive_the_terminal(tmp_path):
    nasty = "a\x1b[2J\x07\x9b\u202e\nb"
    weights = random_weights()
    weights[nasty] = weights["output_norm.weight"]
    path = write_model(tmp_path / "a.gguf", weights, family=nasty, extra={nasty: nasty})
    for text in (skiff("inspect", path, "--full").stdout, refusal("run", "-m", path, "-p", "x")):
        assert "[2J" in text
        assert all(line.isprintable() and not line.startswith("b") for line in text.split("\n"))
