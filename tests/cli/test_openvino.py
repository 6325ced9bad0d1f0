"""`-dev openvino`."""

import re

import pytest

from harness import logits_of, refusal, relative_error, skiff
from served_models import post, serve
from test_logits import CONFORMANCE, TOKENS, assert_conforms

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module", autouse=True)
def installed():
    line = next(line for line in skiff("devices").stdout.splitlines() if line.startswith("openvino"))
    if "unusable:" in line:
        pytest.skip(line)
    assert line.endswith("(only when named)")


@pytest.mark.parametrize("batch", [[], ["-ub", 1], ["-b", 7]], ids=["whole", "one by one", "by seven"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3moe"])
def test_conformance(tmp_path, family, batch):
    assert_conforms(tmp_path, family, None, "-dev", "openvino", *batch)


@pytest.mark.parametrize(
    "family", ["gpt2", "qwen2", "phi3", "gemma3", "gemma4-moe", "minicpm3", "deepseek2", "gpt-oss"]
)
def test_other_families_conform(tmp_path, family):
    assert_conforms(tmp_path, family, None, "-dev", "openvino", "-b", 7)


def test_a_recurrent_family_is_refused():
    if not CONFORMANCE.exists():
        pytest.skip(f"{CONFORMANCE} is not there")
    flags = ["-m", CONFORMANCE / "qwen3next.gguf", "-dev", "openvino", "--tokens", "1", "-o", "/dev/null"]
    assert "has no kernel for causal_conv" in refusal("logits", *flags)


def test_a_quantized_cache_is_as_close_as_on_the_cpu(tmp_path, model):
    exact = logits_of(tmp_path, TOKENS, "-m", model, "-dev", "cpu")
    flags = ["-m", model, "-ctk", "q4_0", "-ctv", "q8_0", "-ub", 9]
    errors = [relative_error(logits_of(tmp_path, TOKENS, *flags, "-dev", name), exact) for name in ("openvino", "cpu")]
    assert errors[0] <= errors[1]


def test_generation_goes_on_from_its_variables(model):
    run = ["run", "-m", model, "-p", "a skiff", "-n", 150, "--temp", 0, "--ignore-eos", "-no-cnv", "--no-warmup", "-v"]
    result = skiff(*run, "-dev", "openvino")
    assert re.findall(r"OpenVINO starts from (\d+)", result.stderr) == ["0"]
    assert result.stdout == skiff(*run, "-dev", "cpu").stdout


def test_requests_share_steps_and_prefixes(model):
    """The long one leaves the first one's rows masked, so that they come back from the pages."""

    def answers(device):
        prompts = [TOKENS, [TOKENS[:66], TOKENS[5:20], TOKENS[::-1]], TOKENS[::2] * 12, [1, 2], [*TOKENS, 5]]
        with serve("-m", model, "-c", 1024, "-dev", device) as server:
            replies = [
                post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 6, "temperature": 0}).json()
                for prompt in prompts
            ]
        assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
        return [choice["text"] for reply in replies for choice in reply["choices"]]

    assert answers("openvino") == answers("cpu")
