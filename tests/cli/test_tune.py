"""The store of tuned sizes as a user meets it. The search itself is tested in tests/check."""

from pathlib import Path

import pytest

from harness import refusal, skiff


@pytest.mark.unsanitized
def test_sizes_are_stored_checked_and_forgotten(tmp_path):
    env = {"SKIFF_CACHE": str(tmp_path)}
    report = skiff("tune", "-dev", "interpreter", env=env).stdout
    assert report.count("times the default's speed") == 12
    path = Path(report.splitlines()[-1].removeprefix("Stored in "))
    head = "skiff-tuning 1\ndevice interpreter GPU kernel interpreter (subgroups of 32)\n"
    assert path.read_text().startswith(head)

    def check(text):
        path.write_text(text)
        return skiff("check", "-dev", "interpreter", "--size", "small", "--filter", "attention/sinks/", env=env)

    assert check(head + "key_splits 16\n").stderr == ""
    assert check(head + "key_splits 16\r\n\r\n").stderr == ""
    for text, reason in [
        (head.replace("tuning 1", "tuning 2"), "starts with 'skiff-tuning 2'"),
        (head.replace("32", "64"), "is for another device"),
        (head + "key_splits 1000\n", "'key_splits 1000' is not a size"),
    ]:
        assert reason in check(text).stderr
    skiff("tune", "-dev", "interpreter", "--reset", env=env)
    assert not path.exists()


def test_refuses_what_it_cannot_tune():
    assert "no sizes to tune" in refusal("tune", "-dev", "cpu")
    assert "SKIFF_KERNELS is set" in refusal("tune", "-dev", "interpreter", env={"SKIFF_KERNELS": "reference"})
