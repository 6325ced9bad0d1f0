"""The flags that divide a model among unlike devices. tests/engine/placement_test.cpp has their meanings."""

import json
import re

import pytest

from harness import logits_of, refusal, relative_error, skiff
from test_gpu_apis import software_device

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


def test_bench_sweeps_placements(model):
    flags = ["-dev", "cpu/interpreter", "-ts", "1/0,2/1", "-p", 0, "-n", 1, "-r", 1, "-t", 1, "--no-warmup"]
    whole, split = json.loads(skiff("bench", "-m", model, *flags, "-o", "json").stdout)
    assert (whole["backends"], whole["tensor_split"]) == ("cpu", "1/0")
    assert (split["backends"], split["tensor_split"]) == ("cpu+interpreter", "2/1")
    assert whole["bandwidth_share"] > 0 and split["bandwidth_share"] is None
    assert split["logit_error"] < 0.01
