"""The C and C++ interfaces, and the installed package as other programs use it."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from PIL import Image

import skiff
from built_library import BUILD, LIBRARY, needs_plain_build, run
from harness import ROOT, SKIFF, downloaded, relative_error
from tiny_models import SCRIPT, random_weights, write_model

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def test_the_interfaces(tmp_path, model, agent_model):
    shutil.copy(model, tmp_path / "random.gguf")
    shutil.copy(agent_model, tmp_path / "agent.gguf")
    (tmp_path / "truncated.gguf").write_bytes(model.read_bytes()[:5000])
    damaged = random_weights() | {"output_norm.weight": np.full(64, np.nan, np.float32)}
    write_model(tmp_path / "damaged.gguf", damaged, template=None)
    output = run(BUILD / "tests/test_capi", env={"SKIFF_TEST_MODELS": str(tmp_path)})
    assert re.search(r"PASSED  \] [1-9]\d+ tests", output)


def test_only_the_header_is_exported():
    declared = set(re.findall(r"^SKIFF_API .*?(\w+)\(", (ROOT / "include/skiff.h").read_text(), re.M))
    lines = [line.split() for line in run("nm", "--dynamic", "--defined-only", LIBRARY).splitlines()]
    assert "skiff_model_load" in declared
    assert {name.split("@")[0] for _, kind, name in lines if kind != "A"} == declared


def test_the_chat_is_short():
    assert len((ROOT / "examples/chat.c").read_text().splitlines()) < 50


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed, so nothing in it can depend on its place."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libskiff.so")).parent


@pytest.fixture(scope="module")
def examples(tmp_path_factory, prefix):
    folder = tmp_path_factory.mktemp("examples")
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(STRICT)}" for language in ("C", "CXX")]
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    run("cmake", "-S", ROOT / "examples", "-B", folder, *generator, f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    run("cmake", "--build", folder)
    return folder


@needs_plain_build
def test_what_is_installed(prefix, libraries):
    version = run(SKIFF, "--version").split()[1]
    assert run(prefix / "bin/skiff", "--version").split()[1] == version
    assert run("pkg-config", "--modversion", libraries / "pkgconfig/skiff.pc").strip() == version
    assert f'SKIFF_VERSION "{version}"' in (prefix / "include/skiff/version.h").read_text()
    assert "Library soname: [libskiff.so.0]" in run("readelf", "-d", libraries / "libskiff.so.0", env={"LC_ALL": "C"})
    headers = {path.relative_to(prefix / "include").as_posix() for path in (prefix / "include").rglob("*.h*")}
    assert headers == {"skiff.h", "skiff.hpp", "skiff/ops.hpp", "skiff/version.h"}


@needs_plain_build
def test_examples_through_cmake(examples, scripted):
    assert run(examples / "chat", scripted, stdin="Hello\nAgain") == f"{SCRIPT}\n" * 2
    assert run(examples / "complete", scripted, "\n") == f"{SCRIPT}\n"
    failed = subprocess.run([examples / "chat", "absent.gguf"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert re.fullmatch(r"error: .*absent\.gguf.*\n", failed.stderr)


@needs_plain_build
def test_example_through_pkg_config(tmp_path, libraries, scripted):
    flags = run("pkg-config", "--cflags", "--libs", "skiff", env={"PKG_CONFIG_PATH": str(libraries / "pkgconfig")})
    run("cc", "-std=c99", *STRICT, ROOT / "examples/chat.c", "-o", tmp_path / "chat", *shlex.split(flags))
    assert run(tmp_path / "chat", scripted, stdin="Hello\n", env={"LD_LIBRARY_PATH": str(libraries)}) == f"{SCRIPT}\n"


@needs_plain_build
@pytest.mark.real_model
def test_a_trained_model_by_name(examples):
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert run(examples / "complete", name, "The capital of France is", env={"HF_HUB_OFFLINE": "1"}).startswith(
        " Paris"
    )


@needs_plain_build
def test_a_small_network_learns(examples):
    assert float(run(examples / "train").split()[-1]) > 0.97


def recorded(name):
    """What transformers gave, from tools/make_example_reference.py."""
    record = json.loads((ROOT / "tests/cli/data/real_examples.json").read_text())[name]
    if not Path(record["input"]).exists():
        pytest.skip(f"needs {record['input']}")
    try:
        skiff.TensorFile(record["model"])
    except skiff.LoadError as error:
        pytest.skip(f"cannot download {record['model']}: {error}")
    return record


@needs_plain_build
@pytest.mark.real_model
def test_the_classifier_matches_transformers(examples, tmp_path):
    def classify(picture):
        lines = run(
            examples / "classify", record["model"], picture, tmp_path / "logits.gguf", env={"HF_HUB_OFFLINE": "1"}
        )
        return lines.splitlines()[0].split("% ")[1], np.array(
            gguf.GGUFReader(tmp_path / "logits.gguf").tensors[0].data[0]
        )

    # Decoders of JPEG round differently, and Pillow rounds what it resizes. A corner needs no resizing.
    record = recorded("classify")
    Image.open(record["input"]).crop(record["corner"]).save(tmp_path / "corner.png")
    assert relative_error(classify(tmp_path / "corner.png")[1], np.array(record["corner_logits"])) < 1e-4
    label, logits = classify(record["input"])
    assert label == record["label"] and relative_error(logits, np.array(record["logits"])) < 2e-2


@needs_plain_build
@pytest.mark.real_model
def test_the_transcript_matches_transformers(examples):
    record = recorded("transcribe")
    assert (
        run(examples / "transcribe", record["model"], record["input"], env={"HF_HUB_OFFLINE": "1"})
        == record["text"] + "\n"
    )
