"""Vulkan as a user meets it. Kernels and the device's errors are tested in tests/vulkan."""

import pytest

from harness import attempt, logits_of, refusal, relative_error, skiff


def vulkan_lines(**options):
    return [line for line in skiff("devices", **options).stdout.splitlines() if line.startswith("vulkan")]


def drivers(path):
    return {"VK_DRIVER_FILES": str(path), "VK_ICD_FILENAMES": str(path)}


@pytest.fixture(scope="module")
def software():
    names = [line.split()[0] for line in vulkan_lines() if "(software," in line]
    if not names:
        pytest.skip(f"no software Vulkan driver: {vulkan_lines()[0]}")
    return names[0]


def test_a_software_driver_runs_a_model_when_named(software, model, tmp_path):
    assert all(line.endswith("(only when named)") for line in vulkan_lines() if "(software," in line)
    tokens = [5, 9, 2]
    expected = logits_of(tmp_path, tokens, "-m", model, "-dev", "cpu")
    assert relative_error(logits_of(tmp_path, tokens, "-m", model, "-dev", software), expected) < 5e-3


def test_a_missing_driver_is_an_error_with_a_reason(software, model, tmp_path):
    env = drivers(tmp_path / "absent.json")
    assert "unusable: no driver could be loaded" in vulkan_lines(env=env)[0]
    assert "cannot use vulkan: no driver could be loaded" in refusal(
        "run", "-m", model, "-dev", "vulkan", "-p", "a", env=env
    )


def test_a_broken_driver_is_named(software, tmp_path):
    manifest = tmp_path / "broken.json"
    manifest.write_text(
        '{"file_format_version": "1.0.0", "ICD": {"library_path": "libgone.so", "api_version": "1.3.0"}}'
    )
    assert "libgone.so" in vulkan_lines(env=drivers(manifest))[0]


def test_a_run_on_the_cpu_loads_no_driver(model):
    result = attempt("run", "-m", model, "-dev", "cpu", "-p", "a", "-n", 1, env={"LD_DEBUG": "files"})
    assert "libc.so" in result.stderr and "libvulkan" not in result.stderr
