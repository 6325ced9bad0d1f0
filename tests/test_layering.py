"""Each folder under src/ includes only the folders that it may use, and those that they may use."""

import posixpath
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent.parent / "src"

USES = {
    "base": [],
    "formats": ["base"],
    "gguf": ["formats"],
    "quantize": ["gguf"],
    "hub": ["base"],
    "graph": ["formats"],
    "device": ["graph"],
    "kernels": ["device"],
    "backends": ["device"],  # the list of built-in back ends
    "backends/*": ["kernels"],  # so no back end includes another
    "backends/hip": ["backends/cuda"],  # but for this one, which shares CUDA's host code
    "backends/openvino": ["backends/cpu"],  # and this one, whose tensors lie in the CPU's memory
    "check": ["device", "quantize"],
    "runtime": ["device"],
    "remote": ["device"],
    "ggml_rpc": ["remote"],
    "cache": ["base"],
    "layers": ["graph", "cache"],
    "models": ["layers"],
    "text": ["base"],
    "engine": ["runtime", "models", "gguf", "text"],
    "tensor": ["kernels", "gguf"],
    "train": ["engine", "tensor"],
    "server": ["engine"],
    "cli": ["server", "train", "quantize", "check", "hub", "remote", "ggml_rpc", "backends"],
    "capi": ["engine", "tensor", "hub", "backends"],
}


def folder_of(path):
    parts = path.split("/")
    return "/".join(parts[:2]) if parts[0] == "backends" and len(parts) > 2 else parts[0]


def reachable_from(folder):
    uses = USES[folder if folder in USES or not folder.startswith("backends/") else "backends/*"]
    return {folder}.union(*map(reachable_from, uses))


def forbidden_includes(path, text):
    found = []
    for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)[">]', text, re.MULTILINE):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) if ".." in name else name
        if target.split("/")[0] in USES and folder_of(target) not in reachable_from(folder_of(path)):
            found.append(name)
    return found


def test_every_folder_has_a_rule():
    assert {path.name for path in SOURCE.iterdir()} - set(USES) == set()


def test_includes_follow_the_rules():
    files = [path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*") if path.is_file()]
    assert "base/result.h" in files
    faults = {path: forbidden_includes(path, (SOURCE / path).read_text(errors="replace")) for path in files}
    assert {path: names for path, names in faults.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "line", "allowed"),
    [
        ("engine/a.cpp", '#include "base/result.h"', True),
        ("cli/main.cpp", '#include "backends/builtin.h"', True),
        ("base/a.cpp", "#include <sys/mman.h>", True),
        ("base/a.cpp", '#include "engine/context.h"', False),
        ("base/a.cpp", "#  include <engine/context.h>", False),
        ("base/a.cpp", '#include "../engine/context.h"', False),
        ("engine/a.cpp", '#include "backends/builtin.h"', False),
        ("cli/main.cpp", '#include "backends/cpu/device.h"', False),
        ("backends/cuda/a.cpp", '#include "backends/cpu/device.h"', False),
    ],
)
def test_the_check_tells_good_from_bad(path, line, allowed):
    assert (forbidden_includes(path, line) == []) == allowed
