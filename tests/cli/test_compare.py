"""bench/compare.py, with Skiff's own bench standing in for a llama-bench."""

import json
import statistics
import subprocess
import sys

import pytest

from harness import ROOT, SKIFF, TIMEOUT

pytestmark = pytest.mark.unsanitized


def compare(tmp_path, model, peer_script):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!/bin/sh\n{peer_script}\n")
    peer.chmod(0o755)
    command = [sys.executable, ROOT / "bench/compare.py", "cpu", "--1b", model, "--only", "generate", "-r", "1"]
    command += ["--rounds", "2", "--skiff", SKIFF, "--peer", f"other={peer}", "--json", tmp_path / "out.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    return result, json.loads((tmp_path / "out.json").read_text())


def test_both_programs_run_the_same_cases(tmp_path, model):
    result, rows = compare(tmp_path, model, f'echo a banner; exec "{SKIFF}" bench "$@"')
    assert result.returncode == 0, result.stderr
    for row, depth, line in zip(rows, [0, 4096], result.stdout.splitlines()[2:], strict=True):
        ours, theirs = row["results"]["Skiff"], row["results"]["other"]
        records = ours["records"] + theirs["records"]
        assert [(r["n_depth"], r["n_gen"], r["type_k"], r["n_threads"]) for r in records] == [
            (depth, 32, "q4_0", 2)
        ] * 4
        assert line.endswith(f"| {statistics.mean(ours['samples']) / statistics.mean(theirs['samples']):.2f} |")


def test_a_failure_is_shown_and_the_rest_goes_on(tmp_path, model):
    result, rows = compare(tmp_path, model, "echo broken >&2; exit 3")
    assert result.returncode == 1
    assert result.stdout.count("| failed |") == 2
    assert rows[1]["results"]["other"]["error"] == "exit code 3: broken"
    assert "-gp 4096,32" in rows[1]["results"]["other"]["command"]
