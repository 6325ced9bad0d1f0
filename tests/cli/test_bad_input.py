"""Every bad model or prompt gets exit code 1 and one message that names the cause."""

import resource
import struct

import gguf
import numpy as np
import pytest

from harness import attempt, refusal
from tiny_models import random_weights, write_model


@pytest.fixture(params=["run", "bench", "logits"])
def use(request, tmp_path):
    """The arguments of each command that runs a model."""
    extra = {
        "run": ["-p", "x", "-n", 1],
        "bench": ["-p", 2, "-n", 1],
        "logits": ["--tokens", 1, "-o", tmp_path / "out"],
    }
    yield [request.param, *extra[request.param]]
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS"),
        (bytes(range(256)), "not a GGUF"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60) + bytes(64), "damaged"),
    ],
    ids=["empty", "web page", "pointer", "noise", "version", "huge count", "huge string"],
)
def test_not_a_model(tmp_path, use, contents, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(contents)
    message = refusal(*use, "-m", path)
    assert str(path) in message
    assert cause in message.replace(str(path), "")


def test_missing_files(tmp_path, use):
    assert "No such file" in refusal(*use, "-m", tmp_path / "missing.gguf")
    assert "config.json" in refusal(*use, "-m", tmp_path)


def test_cut_model(tmp_path, model, use):
    whole = model.read_bytes()
    for size in (10, 300, len(whole) // 2, len(whole) - 64):
        (tmp_path / "a.gguf").write_bytes(whole[:size])
        assert "cut short" in refusal(*use, "-m", tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({}, {"family": "nosuchfamily"}, "nosuchfamily"),
        ({}, {"heads": 0}, "head_count"),
        ({}, {"heads": 4}, "blk.0.attn_q.weight"),
        ({"blk.1.ffn_up.weight": None}, {}, "blk.1.ffn_up.weight"),
        ({"blk.1.ffn_up.weight": np.zeros((32, 64), np.float16)}, {}, "blk.1.ffn_up.weight"),
        ({"blk.1.ffn_up.weight": np.zeros((64, 64), np.int16)}, {}, "i16"),
        ({"output_norm.weight": np.full(64, np.nan, np.float32)}, {}, "finite"),
    ],
    ids=["family", "no heads", "wrong heads", "missing tensor", "wrong shape", "type", "nan"],
)
def test_inconsistent_model(tmp_path, use, tensors, settings, cause):
    weights = {name: values for name, values in (random_weights() | tensors).items() if values is not None}
    assert cause in refusal(*use, "-m", write_model(tmp_path / "a.gguf", weights, **settings))


def test_unknown_type_id(tmp_path, model, use):
    data = bytearray(model.read_bytes())
    name = b"output_norm.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 8, 777)  # after its rank and its one size
    (tmp_path / "a.gguf").write_bytes(data)
    assert "777" in refusal(*use, "-m", tmp_path / "a.gguf")


def test_damage_anywhere_in_the_header_never_crashes(tmp_path, model):
    whole = model.read_bytes()
    random = np.random.default_rng(2)
    for place in random.integers(0, gguf.GGUFReader(model).data_offset, 40):
        (tmp_path / "a.gguf").write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        result = attempt("run", "-m", tmp_path / "a.gguf", "-p", "x", "-n", 1)
        assert result.returncode in (0, 1), (place, result.stderr)
        assert result.stderr.count("error: ") == result.returncode


def test_prompt_longer_than_the_context(tmp_path, model):
    assert "context of 16" in refusal("run", "-m", model, "-c", 16, "-p", "x" * 20)
    assert "context of 512" in refusal("run", "-m", model, "-no-cnv", "-p", "x" * 600)
    assert "context of 2" in refusal("logits", "-m", model, "-c", 2, "--tokens", "1,2,3", "-o", tmp_path / "out")


def test_cache_larger_than_memory(model):
    assert "memory" in refusal("run", "-m", model, "-p", "x", "-c", 2_000_000_000)
    assert "memory" in refusal("bench", "-m", model, "-d", 2_000_000_000)


@pytest.mark.limits_memory
def test_address_space_limit(model, use):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))

    size = ["-d" if use[0] == "bench" else "-c", 4_000_000]
    assert "memory" in refusal(*use, "-m", model, "-dev", "cpu", *size, preexec_fn=limit)


def test_model_without_a_tokenizer(tmp_path):
    path = write_model(tmp_path / "a.gguf", random_weights(), tokenizer=False)
    assert "tokenizer" in refusal("run", "-m", path, "-p", "x").replace(str(path), "")


def test_bad_prompt_files(tmp_path, model):
    (tmp_path / "latin1.txt").write_bytes(b"caf\xe9")
    assert "not UTF-8" in refusal("run", "-m", model, "-f", tmp_path / "latin1.txt")
    assert "No such file" in refusal("run", "-m", model, "-f", tmp_path / "missing.txt")
    assert "Is a directory" in refusal("run", "-m", model, "-f", tmp_path)
    assert "no prompt" in refusal("run", "-m", model)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--chat-template", "chatml"], "not a Jinja template"),
        (["--chat-template", "{{ messages"], "line 1"),
        (["--chat-template", "{{ raise_exception('no thanks') }}"], "no thanks"),
        (["--chat-template-kwargs", "[1]"], "not a JSON object"),
        (["--chat-template-kwargs", '{"a":' + "[" * 50000], "nested"),
        (["-no-cnv", "-sys", "x"], "needs a chat template"),
        (["-l", "999+1"], "outside the vocabulary"),
    ],
    ids=["name", "syntax", "raises", "array", "deep", "system", "bias"],
)
def test_bad_settings(model, flags, cause):
    assert cause in refusal("run", "-m", model, "-p", "x", *flags)


def test_not_downloaded_and_offline(tmp_path):
    message = refusal("run", "-hf", "owner/name", "--offline", "-p", "x", env={"HF_HUB_CACHE": str(tmp_path)})
    assert "owner/name" in message
