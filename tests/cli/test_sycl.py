"""The SYCL plug-in on Intel's CPU runtime. Its path for matrix units is tested in tests/sycl."""

import shutil
from pathlib import Path

import pytest

from harness import ROOT, SKIFF, attempt, logits_of, refusal, relative_error, skiff

TOOLCHAIN = ROOT / ".toolchains/sycl"


@pytest.fixture
def env():
    if not (Path(SKIFF).with_name("libskiff_sycl.so").exists() and TOOLCHAIN.exists()):
        pytest.skip("needs the plug-in and the runtime of ./dev install sycl")
    found = {"OCL_ICD_VENDORS": f"{TOOLCHAIN}/etc/OpenCL/vendors", "LD_PRELOAD": f"{TOOLCHAIN}/lib/libstdc++.so.6"}
    line = next(line for line in skiff("devices", env=found).stdout.splitlines() if line.startswith("sycl"))
    if "finds no device" in line:
        pytest.skip("Intel's runtime does not take this processor")
    assert line.endswith("(only when named)")
    return found


def test_passes_checks(env):
    for part in ["route/factors/8of8", "attention/chain/q4_0-q4_0", "matmul/tiny/q6_K/19x256/t1"]:
        skiff("check", "-dev", "sycl", "--size", "small", "--filter", part, env=env)


def test_runs_a_model(env, model, tmp_path):
    expected = logits_of(tmp_path, [5, 9, 2], "-m", model, "-dev", "cpu")
    assert relative_error(logits_of(tmp_path, [5, 9, 2], "-m", model, "-dev", "sycl", env=env), expected) < 5e-3


def test_a_missing_driver_is_an_error_with_a_reason(env, tmp_path):
    assert "finds no device" in refusal("check", "-dev", "sycl", env={**env, "OCL_ICD_VENDORS": str(tmp_path)})


def test_a_missing_or_broken_plug_in_is_an_error_with_a_reason(tmp_path):
    def message():
        return attempt("check", "-dev", "sycl", executable=program).stderr

    program = shutil.copy(SKIFF, tmp_path)
    assert "no SYCL plug-in" in message()
    (tmp_path / "libskiff_sycl.so").write_text("not a library")
    assert "the SYCL plug-in does not load" in message()
