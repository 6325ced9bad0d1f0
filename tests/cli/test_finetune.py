"""`skiff finetune`."""

import json
import re
import signal
import subprocess

import gguf
import numpy as np
import pytest

from harness import ROOT, attempt, command, downloaded, logits_of, refusal, skiff
from test_logits import CONFORMANCE
from tiny_models import BEGIN, END, TEMPLATE, byte_pieces, finish_file, random_weights, write_model

TEXT = "a skiff is a small boat. " * 6


def finetune(folder, model, *flags, data=TEXT, name="data.txt", run=skiff):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    usual = ["-c", 32, "--rank", 4, "--alpha", 8, "-dev", "cpu", "-t", 1]
    return run("finetune", "-m", model, "-f", folder / name, "-o", folder / "adapter.gguf", *usual, *flags)


def held_out_losses(result):
    return [float(loss) for loss in re.findall(r"held-out loss after \d+ steps: (\S+)", result.stdout)]


def token_losses(folder, tokens, *flags):
    """By the engine."""
    logits = logits_of(folder, tokens[:-1], "-dev", "cpu", *flags).astype(float)
    return np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), tokens[1:]]


def factors_in(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def test_the_engine_agrees_on_the_loss_before_and_after(tmp_path, model, device):
    (tmp_path / "held.txt").write_text("a small skiff")
    result = finetune(tmp_path, model, "--val-file", tmp_path / "held.txt", "--epochs", 10, "-lr", 0.01, "-dev", device)
    before, *_, after = held_out_losses(result)
    tokens = [BEGIN, *b"a small skiff"]
    assert token_losses(tmp_path, tokens, "-m", model).mean() == pytest.approx(before, rel=2e-3)
    adapted = token_losses(tmp_path, tokens, "-m", model, "--lora", tmp_path / "adapter.gguf")
    assert adapted.mean() == pytest.approx(after, rel=5e-3) and after < before / 2
    assert re.search(r"^step 20/20: loss \S+, rate \S+, \d+ tokens/s, 0:00 left$", result.stdout, re.M)
    assert not (tmp_path / "adapter.gguf.checkpoint").exists()


def with_bytes_as_tokens(source, path):
    """A conformance model, which has no tokenizer, with one for the first bytes."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(
                name, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
            )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*byte_pieces(), "\u0100\u0100"])
    writer.add_token_merges(["\u0100 \u0100"])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish_file(writer)
    return path


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gpt2",
        "qwen2",
        "qwen3",
        "phi3",
        "gemma3",
        "gemma4",
        "gemma4-moe",
        "minicpm3",
        "deepseek2",
        "qwen3moe",
        "gpt-oss",
    ],
)
@pytest.mark.unsanitized
def test_a_step_of_sgd_follows_the_engines_slope(tmp_path, family):
    """The second factors become minus the rate times the gradient, so the loss falls by their square over the rate."""
    if not CONFORMANCE.exists():
        pytest.skip(f"{CONFORMANCE} is not there")
    model, rate = with_bytes_as_tokens(CONFORMANCE / f"{family}.gguf", tmp_path / "model.gguf"), 0.01
    tokens = [*TEXT[:24].encode()]
    result = finetune(tmp_path, model, "-opt", "sgd", "-lr", rate, "--clip", 0, "--val-split", 0, data=TEXT[:24])

    def loss(scale):
        flags = ["-m", model, "-c", 32, "--lora-scaled", f"{tmp_path}/adapter.gguf:{scale}"]
        logits = logits_of(tmp_path, tokens[:-1], *flags, env={"SKIFF_KERNELS": "reference"})
        return np.mean(np.logaddexp.reduce(logits.astype(float), 1) - logits[range(len(logits)), tokens[1:]])

    assert float(re.search(r"loss (\S+),", result.stdout)[1]) == pytest.approx(loss(0), rel=5e-3)
    fall = sum(np.sum(b**2) for name, b in factors_in(tmp_path / "adapter.gguf").items() if name.endswith("_b")) / rate
    scale = 0.01 / fall
    assert (loss(-scale) - loss(scale)) / (2 * scale) == pytest.approx(fall, rel=0.05)


@pytest.mark.unsanitized
def test_a_recurrent_model_is_refused(tmp_path):
    if not CONFORMANCE.exists():
        pytest.skip(f"{CONFORMANCE} is not there")
    model = with_bytes_as_tokens(CONFORMANCE / "qwen3next.gguf", tmp_path / "model.gguf")
    assert "cannot be trained, since causal_conv has no gradient" in finetune(tmp_path, model, run=refusal)


def test_only_the_assistant_is_learned(tmp_path, model):
    turns = [("user", "hi"), ("assistant", "<|end|>"), ("user", "and"), ("assistant", "so")]
    line = json.dumps({"messages": [{"role": role, "content": content} for role, content in turns]})
    tokens, learned = [], []
    for role, content in turns:
        tokens += [BEGIN, *f"{role}\n{content}".encode(), END]
        learned += [False] * (len(role) + 2) + [role == "assistant"] * (len(content) + 1)
    result = finetune(tmp_path, model, "-c", 64, data=f"\ufeff{line}\r\n\r\n", name="chats.jsonl")
    assert "1 examples" in result.stderr
    expected = token_losses(tmp_path, tokens, "-m", model)[learned[1:]].mean()
    assert float(re.search(r"loss (\S+),", result.stdout)[1]) == pytest.approx(expected, rel=2e-3)


def test_a_turn_that_the_template_words_anew_is_not_learned(tmp_path):
    template = "{% if add_generation_prompt %}Answer this:{% endif %}" + TEMPLATE
    model = write_model(tmp_path / "model.gguf", random_weights(), template=template)
    line = json.dumps({"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}]})
    result = finetune(tmp_path, model, data=line, name="chats.jsonl")
    tokens = [BEGIN, *b"user\nhi", END, BEGIN, *b"assistant\nso", END]
    expected = token_losses(tmp_path, tokens, "-m", model)[-3:].mean()
    assert float(re.search(r"loss (\S+),", result.stdout)[1]) == pytest.approx(expected, rel=2e-3)


def test_a_text_is_learned_whole_however_it_was_saved(tmp_path, model):
    def adapter(data):
        assert "3 examples" in finetune(tmp_path, model, "--targets", "attn_v,ffn_up", data=data).stderr
        return (tmp_path / "adapter.gguf").read_bytes()

    text = "a line\n" * 10
    assert adapter(text) == adapter(text.replace("\n", "\r\n").encode("utf-16"))
    assert {name.split(".")[2] for name in factors_in(tmp_path / "adapter.gguf")} == {"attn_v", "ffn_up"}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, model, optimizer):
    def interrupted(*arguments):
        with subprocess.Popen(
            command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stdout if line.startswith("step 3/"))
            process.send_signal(signal.SIGINT)
            assert "go on with --resume" in process.communicate()[1]
        assert process.returncode == 130

    flags = ["--epochs", 30, "--batch", 2, "-opt", optimizer, "--val-split", 0]
    adapter, checkpoint = tmp_path / "adapter.gguf", tmp_path / "adapter.gguf.checkpoint"
    finetune(tmp_path, model, *flags)
    expected = adapter.read_bytes()
    adapter.unlink()
    finetune(tmp_path, model, *flags, run=interrupted)
    saved = checkpoint.read_bytes()
    assert not adapter.exists()

    assert "from an earlier run" in finetune(tmp_path, model, *flags, run=refusal)
    flags.append("--resume")
    assert "another --batch: '2', not '3'" in finetune(tmp_path, model, *flags, "--batch", 3, run=refusal)
    assert "another set of examples" in finetune(tmp_path, model, *flags, data=TEXT + "!", run=refusal)
    checkpoint.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    assert "checksum is wrong" in finetune(tmp_path, model, *flags, run=refusal)
    checkpoint.write_bytes(saved.replace(b"version\4\0\0\0\1", b"version\4\0\0\0\2"))
    assert "of version 2" in finetune(tmp_path, model, *flags, run=refusal)
    checkpoint.write_bytes(saved)
    assert "step 1/" not in finetune(tmp_path, model, *flags).stdout
    assert adapter.read_bytes() == expected


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        ([], '{"text": "a"}\n{"text": 1}', 'line 2: it needs a string "text"'),
        ([], '{"text": "ab"}\n\n{', "line 3: it"),
        ([], '{"messages": [{"role": "user", "content": "a"}]}', "no turn of the assistant"),
        (
            [],
            json.dumps({"messages": [{"role": "assistant", "content": "a"}]}),
            "cannot start with a turn of the assistant",
        ),
        (
            [],
            json.dumps({"messages": [{"role": role, "content": TEXT} for role in ("user", "assistant")]}),
            "more than the context of 32",
        ),
        ([], "\n", "has nothing to learn"),
        (["--targets", "attn_x"], '{"text": "ab"}', "no matrix 'attn_x' to adapt: choose from attn_k"),
        (["-lr", 0], '{"text": "ab"}', "--learning-rate must be above 0"),
    ],
)
def test_mistakes_are_named(tmp_path, model, flags, data, message):
    assert message in finetune(tmp_path, model, *flags, data=data, name="data.jsonl", run=refusal)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


def test_a_loss_that_is_not_finite_writes_no_adapter(tmp_path):
    model = write_model(tmp_path / "a.gguf", random_weights() | {"output_norm.weight": np.full(64, np.nan, np.float32)})
    result = finetune(tmp_path, model, run=attempt)
    assert result.returncode == 1 and "step 1 is not finite" in result.stderr
    assert not (tmp_path / "adapter.gguf").exists()


@pytest.mark.real_model
def test_a_quantized_real_model_learns(tmp_path):
    model = tmp_path / "model.gguf"
    skiff("convert", downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), model, "--type", "Q8_0")
    flags = ["-c", 64, "--rank", 8, "--batch", 1, "--steps", 8, "-lr", 1e-3, "--val-split", 0.05, "-t", 0]
    before, after = held_out_losses(finetune(tmp_path, model, *flags, data=(ROOT / "src/graph/ops.cpp").read_text()))
    assert after < before - 0.05
