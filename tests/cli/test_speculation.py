import re
import subprocess
import sys

import pytest

from harness import ROOT, SKIFF, TIMEOUT, refusal, skiff
from tiny_models import SCRIPT, byte_pieces, random_weights, scripted_weights, write_model

LOOKUP = ["--spec-type", "ngram-simple"]


def accepted_of_drafted(result):
    found = re.search(r"drafts: (\d+) of (\d+) accepted", result.stderr)
    return tuple(map(int, found.groups())) if found else (0, 0)


@pytest.mark.parametrize(
    ("flags", "drafts"),
    [
        (LOOKUP, (3 + 7 + 15 + 7, 32)),
        (["--spec-type", "none,ngram-mod", "--draft-max", 1], (18, 18)),
        ([*LOOKUP, "--spec-ngram-simple-size-n", 50], (0, 0)),
        (["--spec-type", "none"], (0, 0)),
    ],
)
def test_lookup_continues_a_repetition(scripted, device, flags, drafts):
    result = skiff("run", "-m", scripted, "-dev", device, "-no-cnv", "-p", "a", "-n", 39, "--temp", 0, *flags)
    assert result.stdout == "a" * 40 + "\n"
    assert accepted_of_drafted(result) == drafts


def test_a_draft_model_changes_no_answer(scripted, model, device):
    run = ["run", "-m", scripted, "-dev", device, "-p", "Hello", "--temp", 0]
    twin, stranger = skiff(*run, "-md", scripted), skiff(*run, "-md", model, "-ctkd", "q8_0", "-ngld", 0)
    assert twin.stdout == stranger.stdout == SCRIPT + "\n"
    assert accepted_of_drafted(twin)[0] == 6
    assert accepted_of_drafted(stranger)[0] < accepted_of_drafted(stranger)[1]
    assert accepted_of_drafted(skiff(*run, "-md", model, "--draft-p-min", 0.9)) == (0, 0)


def test_refusals(tmp_path, model, monkeypatch):
    run = ["run", "-m", model, "-p", "x"]
    assert "none is given: use -md" in refusal(*run, "--spec-type", "draft-simple")
    assert "draft-eagle3" in refusal(*run, "--spec-type", "draft-eagle3")
    assert "missing.gguf" in refusal(*run, "-md", tmp_path / "missing.gguf")
    assert "at least 5 tokens and at most 3" in refusal(*run, "-md", model, "--draft-min", 5)
    assert "from 0 to 1" in refusal(*run, "-md", model, "--draft-p-min", 2)
    monkeypatch.setattr("tiny_models.byte_pieces", lambda pieces=byte_pieces: pieces()[::-1])
    other = write_model(tmp_path / "other.gguf", random_weights())
    assert "the draft model: its vocabulary is not the model's" in refusal(*run, "-md", other)


def test_the_benchmark_prints_its_table(tmp_path):
    plain = write_model(tmp_path / "plain.gguf", scripted_weights(), template=None, context=1024)
    script = [sys.executable, ROOT / "bench/speculation.py", "--skiff", SKIFF, f"--model=-m {plain}", "-r1", "-n20"]
    table = subprocess.run([*script, "--task=edit"], capture_output=True, text=True, check=True, timeout=TIMEOUT).stdout
    assert re.search(r"^\| edit \| 20 \|.* \| (\d\d) of \1 \| yes \|$", table, re.MULTILINE), table
