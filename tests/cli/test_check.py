import re
import subprocess
from pathlib import Path

import pytest

from harness import SKIFF, refusal, skiff


def test_runs_the_case_that_it_lists(device):
    flags = ["check", "-dev", device, "--size", "small"]
    name = skiff(*flags, "--list").stdout.splitlines()[0]
    assert name in skiff(*flags, "--filter", name).stdout


def test_a_model_is_not_a_file_of_cases(model):
    assert str(model) in refusal("check", model)


def test_the_kernel_benchmark_times_a_checked_case(device):
    program = Path(SKIFF).with_name("bench_kernels")
    if not program.exists():
        pytest.skip(f"{program} is not built")

    def run(*arguments):
        return subprocess.run([program, "-dev", device, *arguments], capture_output=True, encoding="utf-8")

    result = run("--filter", "Mamba-2.8B/generation")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^scan/.* [\d.]+ µs  error ", result.stdout, re.MULTILINE)) == 1
    for arguments, message in [(["--filter", "?"], "no case"), (["--filter"], "needs a value"), (["-x"], "usage")]:
        result = run(*arguments)
        assert result.returncode == 1
        assert message in result.stderr
