"""Runs the skiff program."""

import functools
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
SKIFF = str(Path(os.environ.get("SKIFF", ROOT / "build/skiff")).resolve())
TIMEOUT = 300


def command(*arguments):
    return [SKIFF, *map(str, arguments)]


def attempt(*arguments, stdin="", env=None, **options):
    """Decodes strictly, so every test also checks that the output is UTF-8."""
    return subprocess.run(
        command(*arguments),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT,
        env={**os.environ, **(env or {})},
        **options,
    )


def skiff(*arguments, **options):
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def refusal(*arguments, **options):
    """The message of a run that must end with exit code 1, one line of error and no output."""
    result = attempt(*arguments, **options)
    assert result.returncode == 1, result.stderr
    assert re.fullmatch(r"error: [^\n]+\n", result.stderr), result.stderr
    assert result.stdout == ""
    return result.stderr


@functools.cache
def usable_devices():
    """All but the interpreter and software drivers, which are too slow for whole models."""
    lines = [line for line in skiff("devices").stdout.splitlines() if "unusable:" not in line]
    return [line.split()[0] for line in lines if not line.endswith("(only when named)")]


def logits_of(folder, tokens, *arguments, **options):
    path = folder / "logits.bin"
    skiff("logits", "--tokens", ",".join(map(str, tokens)), "-o", path, *arguments, **options)
    return np.fromfile(path, np.float32).reshape(len(tokens), -1)


def vectors_of(name, texts, *arguments):
    """The rows that `embed` or `rerank` gives."""
    return np.array(json.loads(skiff(name, "-p", "\n".join(texts), "--embd-output-format", "array", *arguments).stdout))


@functools.cache
def download(name):
    return attempt("tokenize", "-hf", name, "-p", "x")


def downloaded(name):
    """Only a failed download may skip: a model that is here and does not load is a fault."""
    if download(name).returncode != 0 and "offline" in attempt("inspect", "-hf", name, "--offline").stderr:
        pytest.skip(f"cannot download {name}: {download(name).stderr.strip()}")
    return name


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def prompt_tokens(result):
    """The length of each prompt, from the timings."""
    return [int(count) for count in re.findall(r"prompt: (\d+) tokens", result.stderr)]
