"""The host code that CUDA and HIP share, and HIP's kernels, on the stand-in libraries of tests/mock_gpu."""

import functools
import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import ROOT, SKIFF, attempt, refusal, skiff
from tiny_models import write_mixture

LIBRARIES = ["libcuda.so.1", "libnvrtc.so.13", "libnccl.so.2", "libamdhip64.so.7", "libhiprtc.so.7"]
# The numbers that a code object's header gives them.
MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx1100": 0x41, "gfx1201": 0x4E}
SMALL = ["check", "-dev", "hip", "--size", "small"]


@functools.cache
def clang():
    for version in range(30, 18, -1):
        if shutil.which(f"clang++-{version}") and shutil.which(f"ld.lld-{version}"):
            return f"clang++-{version}"
    pytest.skip("needs Clang and LLD, 19 or later")


@pytest.fixture
def env(tmp_path):
    library = Path(SKIFF).parent / "tests/libmock_gpu.so"
    if not library.exists():
        pytest.skip(f"{library} is not built")
    for name in LIBRARIES:
        (tmp_path / name).symlink_to(library)
    return {
        "LD_LIBRARY_PATH": str(tmp_path),
        "ROCM_PATH": "",
        "SKIFF_CACHE": str(tmp_path / "cache"),
        "MOCK_GPU_TRACE": str(tmp_path / "trace"),
        "MOCK_GPU_FOLDER": str(tmp_path),
        "MOCK_GPU_WAVE": str(ROOT / "tests/mock_gpu/wave.h"),
        "MOCK_GPU_ARCH": "gfx1100",
        "MOCK_GPU_CLANG": "false",
    }


@pytest.fixture
def hip(env):
    return {**env, "MOCK_GPU_CLANG": clang()}


def calls(env, name):
    return [line for line in Path(env["MOCK_GPU_TRACE"]).read_text().splitlines() if line.split()[0] == name]


@pytest.mark.unsanitized
@pytest.mark.parametrize("gpu", MACHINES)
def test_hip_kernels_link_and_are_right_when_emulated(gpu, hip, tmp_path):
    hip["MOCK_GPU_ARCH"] = gpu
    # Each has its own matrix and dot instructions. The rest they share out.
    for part in ["attention/pair/q4_0-q4_0", "matmul/tiny/q6_K/19x256/t1"]:
        skiff(*SMALL, "--filter", part, env=hip)
    first_of_each_op = {name.split("/")[0]: name for name in reversed(skiff(*SMALL, "--list").stdout.splitlines())}
    for name in sorted(first_of_each_op.values())[list(MACHINES).index(gpu) :: len(MACHINES)]:
        skiff(*SMALL, "--filter", name, env=hip)
        assert calls(hip, "alive") == ["alive 0"]
    objects = [path.read_bytes() for path in tmp_path.glob("*.hsaco")]
    assert len(objects) > 5
    shared_object, amdgpu = 3, 224
    assert {(code[:4], code[16], code[18], code[48]) for code in objects} == {
        (b"\x7fELF", shared_object, amdgpu, MACHINES[gpu])
    }


@pytest.mark.unsanitized
def test_hip_keeps_kernels_on_disk_for_each_gpu(hip):
    flags = [*SMALL, "--filter", "elementwise/add/"]
    skiff(*flags, env=hip)
    hip["MOCK_GPU_CLANG"] = "false"
    skiff(*flags, env=hip)
    assert "could not compile a kernel for gfx1201" in attempt(*flags, env={**hip, "MOCK_GPU_ARCH": "gfx1201"}).stdout


def test_hip_describes_its_gpu(env):
    def line(**more):
        return attempt(*SMALL, "--filter", "elementwise/add/", env={**env, **more}).stdout.splitlines()[0]

    assert line(MOCK_GPU_ARCH="gfx90a:xnack-") == "Checking Mock GPU (gfx90a, waves of 64, matrices; HIP 7.0.1)"
    assert "(gfx1100, waves of 32;" in line(SKIFF_HIP_WITHOUT="matrices")
    assert "choose from matrices" in refusal(*SMALL, env={**env, "SKIFF_HIP_WITHOUT": "dot"})
    assert "finds no GPU" in refusal(*SMALL, env={**env, "MOCK_GPU_FAIL": "count 100"})


def test_cuda_records_a_token_once_and_frees_everything(env, model):
    skiff("run", "-m", model, "-dev", "cuda", "-p", "a", "-n", 20, "--ignore-eos", "-no-cnv", env=env)
    assert len(calls(env, "capture")) <= 3
    assert len(calls(env, "replay")) >= 20
    assert any(line.endswith("early6") for line in calls(env, "launch"))
    assert len(calls(env, "map")) == len(calls(env, "unmap")) > 0
    assert calls(env, "alive") == ["alive 0"]


def kernels_of_a_run(env, model):
    """The code that the driver was given, and whether any had to be compiled."""
    log = skiff("run", "-m", model, "-dev", "cuda", "-p", "a", "-n", 1, "-no-cnv", "-v", env=env).stderr
    assert "not being kept" not in log
    return sorted(calls(env, "load")), "kernel(s)" in log


def kept_kernels(env):
    return {path: path.read_bytes() for path in Path(env["SKIFF_CACHE"], "cuda").iterdir()}


def test_damaged_and_stale_kernels_are_compiled_again(env, model):
    loaded, _ = kernels_of_a_run(env, model)
    kept = kept_kernels(env)
    changes = [
        lambda entry: b"",
        lambda entry: entry[:-3],
        lambda entry: entry[:-3] + b"???",
        lambda entry: entry.replace(b"skiff-kernel 1", b"skiff-kernel 0"),
        lambda entry: next(other for other in kept.values() if other != entry),
    ]
    for (path, entry), change in zip(kept.items(), itertools.cycle(changes)):
        path.write_bytes(change(entry))
    assert kernels_of_a_run(env, model) == (loaded, True)
    assert kept_kernels(env) == kept
    assert kernels_of_a_run(env, model) == (loaded, False)


def test_processes_fill_one_cache_together(env, model, tmp_path):
    each = [{**env, "MOCK_GPU_TRACE": str(tmp_path / f"trace{i}")} for i in range(3)]
    with ThreadPoolExecutor(len(each)) as threads:
        runs = list(threads.map(kernels_of_a_run, each, itertools.repeat(model)))
    loaded, compiled = kernels_of_a_run(env, model)
    assert loaded and not compiled
    assert all(own == loaded for own, _ in runs)
    assert not any(path.suffix for path in kept_kernels(env))


def test_cuda_repacks_the_cpus_experts_as_they_arrive(env, tmp_path):
    run = ["run", "-m", write_mixture(tmp_path / "mixture.gguf"), "-dev", "cuda", "-n", 1, "-no-cnv", "--no-warmup"]

    def repacks(prompt, hot):
        skiff(*run, "-p", prompt, "-cmoe", "--hot-experts", hot, env=env)
        assert calls(env, "alive") == ["alive 0"]
        return sum("repack" in line for line in calls(env, "launch"))

    assert repacks("a", 0) < repacks("a", 3) < repacks("a" * 200, 3)


def test_nvidia_gpus_sum_split_tensors_through_nccl(env, model):
    env["MOCK_GPU_TWINS"] = "yes"
    run = ["run", "-m", model, "-sm", "tensor", "-p", "", "-n", 1, "-no-cnv", "--no-warmup"]
    skiff(*run, env=env)
    assert calls(env, "join") == ["join 2 1"] and calls(env, "alive") == ["alive 0"]
    sums = [line.split()[1:] for line in calls(env, "all_reduce")]
    assert (
        len(sums) == 2 * len(calls(env, "begin_group")) == 2 * len(calls(env, "end_group")) == 4
    )  # attention stays whole
    assert all(source == target and rest == ["64", "7", "0"] for source, target, *rest, _ in sums)
    assert len({stream for *_, stream in sums}) == 2
    reads = len(calls(env, "read"))

    for other, flags in [({"SKIFF_NCCL": "off"}, []), ({}, ["--deterministic"])]:
        assert "sums pass through the host" in skiff(*run, *flags, "-v", env={**env, **other}).stderr
        assert not calls(env, "join") and len(calls(env, "read")) > reads
    failed = attempt(*run, env={**env, "MOCK_GPU_FAIL": "join 2"})
    assert failed.returncode == 1 and "NCCL failed while joining the GPUs: as the test asked" in failed.stderr


def test_the_cases_of_a_group_share_their_kernels(env):
    def kernels(part):
        attempt("check", "-dev", "cuda", "--filter", part, env=env)
        return len(calls(env, "load"))

    group = "attention/grid/q8_0-f16/d64-64/"
    first = skiff("check", "--list", "--filter", group).stdout.splitlines()[0]
    assert kernels(group) == kernels(first) > 0


@pytest.mark.parametrize("api", ["cuda", "hip"])
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("count 999", "{} failed while counting GPUs: as the test asked \\(error 999\\)"),
        ("create_stream 719", "{} failed while creating a stream"),
        ("pin 2", "{} failed while pinning"),
        ("allocate 2", "out of memory on Mock GPU"),
        ("finish 700", "{} failed while (running kernels|loading weights)"),
    ],
)
def test_a_failure_of_the_driver_is_an_error_with_its_reason(api, failure, message, env, model):
    error = refusal("run", "-m", model, "-dev", api, "-p", "a", "-n", 1, env={**env, "MOCK_GPU_FAIL": failure})
    assert re.search(message.format(api.upper()), error)
