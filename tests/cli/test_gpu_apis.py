"""The portable back ends as a user meets them. Their kernels and errors are tested in tests/vulkan and the like."""

import pytest

from harness import attempt, logits_of, refusal, relative_error, skiff

DRIVER_LISTS = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"]


def lines_of(api, **options):
    return [line for line in skiff("devices", **options).stdout.splitlines() if line.startswith(api)]


def software_device(api):
    lines = [line for line in lines_of(api) if "(software," in line]
    if not lines:
        pytest.skip(f"no software driver: {lines_of(api)[0]}")
    assert all(line.endswith("(only when named)") for line in lines)
    return lines[0].split()[0]


@pytest.mark.parametrize("api", ["vulkan", "webgpu"])
@pytest.mark.unsanitized
def test_a_software_driver_runs_a_model_when_named(api, model, tmp_path):
    device, tokens = software_device(api), [5, 9, 2]
    expected = logits_of(tmp_path, tokens, "-m", model, "-dev", "cpu")
    assert relative_error(logits_of(tmp_path, tokens, "-m", model, "-dev", device), expected) < 5e-3


@pytest.mark.parametrize("api", ["vulkan", "webgpu", "opencl"])
def test_a_missing_driver_is_an_error_with_a_reason(api, model, tmp_path):
    software_device(api)
    env = dict.fromkeys(DRIVER_LISTS, str(tmp_path / "absent"))
    assert "driver could be loaded" in lines_of(api, env=env)[0]
    assert "driver could be loaded" in refusal("run", "-m", model, "-dev", api, "-p", "a", env=env)


def test_a_broken_vulkan_driver_is_named(tmp_path):
    software_device("vulkan")
    manifest = tmp_path / "broken.json"
    driver = '{"library_path": "libgone.so", "api_version": "1.3.0"}'
    manifest.write_text(f'{{"file_format_version": "1.0.0", "ICD": {driver}}}')
    assert "libgone.so" in lines_of("vulkan", env=dict.fromkeys(DRIVER_LISTS, str(manifest)))[0]


def test_a_run_on_the_cpu_loads_no_driver(model):
    loaded = attempt("run", "-m", model, "-dev", "cpu", "-p", "a", "-n", 1, env={"LD_DEBUG": "files"}).stderr
    assert "libc.so" in loaded and not any(name in loaded for name in ("libvulkan", "libwgpu", "libOpenCL"))
