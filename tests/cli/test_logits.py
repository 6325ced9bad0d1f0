import json
import resource

import numpy as np
import pytest

from harness import ROOT, logits_of, refusal, relative_error, skiff
from tiny_models import VOCABULARY, random_weights, write_model

TOKENS = [token * 37 % VOCABULARY for token in range(70)]
CONFORMANCE = ROOT.parent / "shared/conformance/models"


def assert_conforms(folder, family, count, *flags):
    """Compares the first `count` tokens, or all."""
    if not CONFORMANCE.exists():
        pytest.skip(f"{CONFORMANCE} is not there")
    case = json.loads((CONFORMANCE / f"{family}.json").read_text())
    logits = logits_of(folder, case["tokens"][:count], "-m", CONFORMANCE / f"{family}.gguf", *flags)
    expected = np.fromfile(CONFORMANCE / f"{family}.logits", np.float32).reshape(len(case["tokens"]), -1)
    assert relative_error(logits, expected[:count]) < case["tolerance"]


@pytest.mark.parametrize("batch", [[], ["-ub", 1], ["-b", 7]], ids=["whole", "one by one", "by seven"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3"])
def test_conformance(tmp_path, device, family, batch):
    assert_conforms(tmp_path, family, None, "-dev", device, *batch)


@pytest.mark.parametrize(
    "family", ["phi3", "gemma3", "gemma4", "gemma4-moe", "minicpm3", "deepseek2", "qwen3moe", "gpt-oss"]
)
@pytest.mark.unsanitized
def test_portable_kernels_conform(tmp_path, family):
    assert_conforms(tmp_path, family, 3, "-dev", "interpreter", "-ub", 2, "-c", 128)


def test_needs_no_tokenizer_and_any_batch_agrees(tmp_path, device):
    flags = ["-m", write_model(tmp_path / "a.gguf", random_weights(), tokenizer=False), "-dev", device]
    whole = logits_of(tmp_path, TOKENS, *flags)
    assert whole.shape == (len(TOKENS), VOCABULARY)
    assert relative_error(logits_of(tmp_path, TOKENS, *flags, "-ub", 1), whole) < 5e-3


def test_a_matrix_is_multiplied_by_its_scale(tmp_path, device):
    def logits(weights):
        return logits_of(tmp_path, TOKENS[:5], "-m", write_model(tmp_path / "a.gguf", weights), "-dev", device)

    scaled = random_weights()
    for name, scale in {"blk.0.attn_q": 4, "blk.0.ffn_gate": 0.25, "blk.1.ffn_down": 0.5, "output": 2}.items():
        scaled[f"{name}.weight"] /= scale
        scaled[f"{name}.scale"] = np.float32([scale])
        scaled[f"{name}.input_scale"] = np.float32([3])
    assert relative_error(logits(scaled), logits(random_weights())) < 5e-3


def test_cache_types_take_effect(tmp_path, model, device):
    def error(*flags):
        return relative_error(logits_of(tmp_path, TOKENS, "-m", model, "-dev", device, *flags), exact)

    exact = logits_of(tmp_path, TOKENS, "-m", model, "-dev", device)
    for flag in ("-ctk", "-ctv"):
        assert 0 < error(flag, "q8_0") < error(flag, "q5_1") < error(flag, "q4_0") < 0.2


def test_flash_attention_off_is_the_reference(tmp_path, model, device):
    flags = ["-m", model, "-dev", device, "-ctk", "q4_0", "-ctv", "q4_0"]
    reference = logits_of(tmp_path, TOKENS, *flags, env={"SKIFF_ATTENTION": "reference"})
    assert np.array_equal(logits_of(tmp_path, TOKENS, *flags, "-fa", "off"), reference)


def test_reads_what_tokenize_prints(tmp_path, model):
    (tmp_path / "ids").write_text(skiff("tokenize", "-m", model, "-p", "ab", "--ids", "--no-bos").stdout)
    skiff("logits", "-m", model, "--tokens-file", tmp_path / "ids", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == logits_of(tmp_path, b"ab", "-m", model).tobytes()


def test_a_failure_leaves_the_old_file(tmp_path, model):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    output = tmp_path / "out"
    output.write_text("old")
    flags = ["logits", "-m", model, "-dev", "cpu", "-o", output, "--tokens"]
    assert "vocabulary" in refusal(*flags, f"1,{VOCABULARY}")
    assert "File too large" in refusal(*flags, "1,2,3", preexec_fn=limit_file_size)
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "old"


def test_the_model_is_never_the_output(tmp_path):
    path = write_model(tmp_path / "a.gguf", random_weights())
    assert "is an input" in refusal("logits", "-m", path, "--tokens", 1, "-o", path)


def test_guided_keys_do_not_depend_on_the_batch(tmp_path, model):
    flags = ["-m", model, "-dev", "cpu", "-ctk", "q4_0", "-ctv", "q4_0"]
    whole = logits_of(tmp_path, TOKENS, *flags)
    for step in (1, 9):
        assert relative_error(logits_of(tmp_path, TOKENS, *flags, "-ub", step), whole) < 1e-5
