"""The flags that divide a model among unlike devices. tests/engine/placement_test.cpp has their meanings."""

import json
import re

import numpy as np
import pytest

from harness import logits_of, refusal, relative_error, skiff
from test_gpu_apis import software_device
from tiny_models import write_mixture

TOKENS = [5, 9, 2]


def parts(result):
    return re.findall(r"^(\w+ has .*): .* of weights, .* of cache and .* to work in, of .* free$", result.stderr, re.M)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-dev interpreter -ngl 1", ["interpreter has the output", "cpu has the input, blocks 0-1"]),
        ("-dev CPU,interpreter -ts 2/1", ["cpu has the input, blocks 0-1", "interpreter has the output"]),
        ("-dev cpu,interpreter -sm none", []),
        (
            r"-dev cpu -ot blk\.[1-9]\.ffn_(up|gate)\.=Interpreter0",
            ["cpu has the input, blocks 0-1, the output", "interpreter0 has parts of block 1"],
        ),
        ("-dev interpreter --fit-target 2000000000", ["cpu has the input, blocks 0-1, the output"]),
    ],
)
def test_the_placement_is_printed(tmp_path, model, flags, expected):
    result = skiff("logits", "-m", model, "--tokens", 1, "-c", 64, "-o", tmp_path / "out", *flags.split())
    assert parts(result) == expected


def test_all_layers_must_fit_when_asked_for(model):
    flags = ["-dev", "interpreter", "-fitt", 2_000_000_000, "-ngl", "all"]
    assert "not enough memory" in refusal("run", "-m", model, "-p", "x", *flags)


@pytest.mark.unsanitized
def test_unlike_back_ends_mix(tmp_path, model):
    devices = ",".join([software_device("vulkan"), "cpu", software_device("opencl")])
    flags = ["-m", model, "-c", 64, "-ub", 1]
    mixed = logits_of(tmp_path, TOKENS, *flags, "-dev", devices, "-ts", "1,1,1", "-ot", "0.ffn_down=interpreter")
    assert relative_error(mixed, logits_of(tmp_path, TOKENS, *flags, "-dev", "cpu")) < 5e-3


@pytest.mark.unsanitized
@pytest.mark.parametrize("api", ["vulkan", "opencl", "webgpu"])
def test_a_software_driver_helps_with_the_cpus_experts(tmp_path, api):
    check_help_with_experts(tmp_path, software_device(api))


def test_a_gpu_helps_with_the_cpus_experts(tmp_path, device):
    if device.startswith("cpu"):
        pytest.skip("needs a GPU")
    check_help_with_experts(tmp_path, device)


def check_help_with_experts(folder, device):
    """The first 128 tokens are one streamed step, and the others too few for that."""
    tokens = np.random.default_rng(1).integers(0, 256, 160)
    flags = ["-m", write_mixture(folder / "mixture.gguf"), "-c", 192, "-ub", 128, "-dev", device]
    expected = logits_of(folder, tokens, *flags)
    arguments = ["--tokens", ",".join(map(str, tokens)), "-o", folder / "out", "-cmoe", "--hot-experts", 3, "-v"]
    log = skiff("logits", *flags, *arguments).stderr
    assert "6 of the CPU's 16 experts, room to stream experts" in log
    hot, all_choices = map(int, re.search(r"(\d+) of (\d+) choices met a hot expert", log).groups())
    assert 0 < hot < all_choices and "0 B of experts were streamed" not in log
    got = np.fromfile(folder / "out", np.float32).reshape(expected.shape)
    # The CPU rounds its activations to 8 bits, and with help does so for fewer experts.
    unhelped = logits_of(folder, tokens, *flags, "-cmoe", "--hot-experts", 0, "--no-op-offload")
    assert relative_error(got, expected) < relative_error(unhelped, expected) < 0.05


def test_bench_sweeps_placements(model):
    flags = ["-dev", "cpu/interpreter", "-ts", "1/0,2/1", "-p", 0, "-n", 1, "-r", 1, "-t", 1, "--no-warmup"]
    whole, split = json.loads(skiff("bench", "-m", model, *flags, "-o", "json").stdout)
    assert (whole["backends"], whole["tensor_split"]) == ("cpu", "1/0")
    assert (split["backends"], split["tensor_split"]) == ("cpu+interpreter", "2/1")
    assert whole["bandwidth_share"] > 0 and split["bandwidth_share"] is None
    assert split["logit_error"] < 0.01
