"""The shared library of the build under test."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, SKIFF, TIMEOUT

BUILD = Path(SKIFF).parent
LIBRARY = BUILD / "libskiff.so"
_CACHE = BUILD / "CMakeCache.txt"
_SANITIZED = _CACHE.exists() and re.search(r"^SKIFF_SANITIZE:\w+=.", _CACHE.read_text(), re.M)

needs_plain_build = pytest.mark.skipif(
    bool(_SANITIZED), reason="only a program built with the sanitizers, as test_capi is, can load this library"
)

# The package opens the library at its first call. Other Pythons that the tests start find both the same way.
os.environ["SKIFF_LIBRARY"] = str(LIBRARY)
WITH_PACKAGE = {"PYTHONPATH": str(ROOT / "python")}


def run(*arguments, stdin="", env=None, **options):
    """The output of a program that must succeed."""
    result = subprocess.run(
        list(map(str, arguments)),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
