import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, SKIFF, refusal, skiff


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


def test_shares_together_have_every_case():
    def names(*flags):
        return skiff("check", "--size", "small", "--list", *flags).stdout.splitlines()

    assert sorted(names("--share", "1/2") + names("--share", "2/2")) == sorted(names())
    for share in ["3/2", "0/2", "1", "1/0", "a/b"]:
        assert "--share" in refusal("check", "--share", share)


def test_records_become_the_table_of_back_ends(tmp_path):
    def make_table(*flags):
        return subprocess.run([sys.executable, ROOT / "tools/backend_table.py", *flags]).returncode

    assert make_table("--check") == 0
    for name in ["backends.md", "checked-otherwise.tsv"]:
        shutil.copy(ROOT / "docs" / name, tmp_path)
    flags = ["check", "--size", "small", "--filter", "attention/prompt/f16", "--record"]
    for device in ["cpu", "interpreter"]:
        skiff(*flags, tmp_path / "checked.tsv", "-dev", device)
    assert make_table("--docs", tmp_path, "--check") == 1
    assert make_table("--docs", tmp_path) == 0
    rows = re.findall(
        r"^\| `(\w+)` \| ([\w ]+) \| .*prompt/f16`: 1 passed", (tmp_path / "backends.md").read_text(), re.M
    )
    assert rows == [("cpu", "Ran on hardware"), ("interpreter", "Ran under emulation")]
    assert "not a record" in refusal(*flags, tmp_path / "backends.md")
    assert "absent" in refusal(*flags, tmp_path / "absent/checked.tsv")


def test_a_record_may_have_been_saved_on_windows(tmp_path):
    path = tmp_path / "checked.tsv"
    flags = ["check", "-dev", "cpu", "--size", "small", "--filter", "sum/", "--record", path]
    skiff(*flags)
    lines = path.read_text("utf-8").splitlines()
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    skiff(*flags)
    assert path.read_text("utf-8").splitlines() == [*lines, lines[-1]]
