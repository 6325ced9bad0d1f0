import re
import subprocess

import pytest

from harness import ROOT, command, refusal, skiff, usable_devices

COMMANDS = [
    "run",
    "serve",
    "worker",
    "embed",
    "rerank",
    "bench",
    "convert",
    "quantize",
    "split",
    "imatrix",
    "finetune",
    "perplexity",
    "logits",
    "tokenize",
    "inspect",
    "check",
    "tune",
    "devices",
]


def test_version_and_overview():
    assert re.fullmatch(r"skiff \d+\.\d+\.\d+\n", skiff("--version").stdout)
    assert re.findall(r"^  (\w+)", skiff("--help").stdout, re.MULTILINE) == COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_flags_that_the_manual_has_too(name):
    text = skiff(name, "--help").stdout
    assert text == skiff("help", name).stdout
    assert f"Usage: skiff {name}" in text
    manual = set(
        re.findall(
            r"(?<![\w-])-[\w-]+", "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "server.md"))
        )
    )
    for spellings in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", text, re.MULTILINE):
        assert manual & set(spellings.split(", ")), spellings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no command"),
        ("bnech", "did you mean 'bench'"),
        ("-m x", "a command must come before -m"),
        ("run --tempp 1", "did you mean --temp?"),
        ("run --ngl 1", "did you mean -ngl?"),
        ("run --zzzzzz", "skiff run --help"),
        ("run stray", "unexpected argument 'stray'"),
        ("run -p", "-p needs a value"),
        ("run --ignore-eos=1", "takes no value"),
        ("run -n 1.5", "'1.5' is not a whole number"),
        ("run -c -1", "--ctx-size"),
        ("run -c 99999999999999999999", "not a whole number"),
        ("run -b 0", "--batch-size"),
        ("run --temp 0,8", "'0,8' is not a number"),
        ("run --temp nan", "temperature"),
        ("run --top-p 2", "top-p"),
        ("run -l 5", "signed bias"),
        ("run -ctk q4_k", "not one of f16, q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, bf16"),
        ("run -fa maybe", "not one of on, off, auto"),
        ("run -dev cuda0,,cuda1", "has an empty name"),
        ("run -devd cuda0,cuda1", "takes one device"),
        ("run -sm column", "tensor"),
        ("run -ts 1,-1", "not a share"),
        ("run -ts nan", "not a share"),
        ("run -ot exps", "not like exps=CPU"),
        ("run -ot (=CPU", "not a regular expression"),
        ("run -ncmoe -1", "--n-cpu-moe"),
        ("run --fit-target 1G", "not a whole number"),
        ("run --rpc 127.0.0.1", "not like HOST:PORT"),
        ("run --rpc 127.0.0.1:1,127.0.0.1:1", "listed twice"),
        ("devices --rpc-key x", "no worker is named"),
        ("run -p x", "no model"),
        ("run -m a -hf b/c", "only one"),
        ("run -cnv -no-cnv", "contradict"),
        ("bench -p 0 -n 0", "nothing to measure"),
        ("bench -p 0-8*2", "never advances"),
        ("bench -p 8-4", "not a whole number from 8"),
        ("bench -p 1-2000000000", "combinations"),
        ("bench -t 1-200 -b 1-200", "combinations"),
        ("bench -p 1,,2", "not a whole number"),
        ("bench -pg 4", "two numbers"),
        ("bench -n 4 --step 8", "--step 8"),
        ("bench -r 0", "--repetitions"),
        ("bench -o xml", "not one of md, csv"),
        ("logits -o x", "no tokens"),
        ("logits --tokens 1", "no output"),
        ("logits --tokens 1,,2", "not a whole number"),
        ("logits --tokens -1", "not a whole number"),
        ("logits --tokens []", "empty"),
        ("tokenize -p a -f b", "exactly one"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize("text", ["-ngl", "--help", "--", "-p=1", "[a,b]", "a=b", "%%", "{}", "", " a ", "-5"])
def test_values_are_left_untouched(model, text):
    expected = f"{list(text.encode())}\n"
    assert skiff("tokenize", "-m", model, "-p", text, "--ids", "--no-bos").stdout == expected
    assert skiff("tokenize", "-m", model, f"--prompt={text}", "--ids", "--no-bos").stdout == expected


@pytest.mark.parametrize(
    "flags",
    [
        "-n3",
        "--n_predict 3",
        "-n 9 --predict=3",
        "-n 3 -fa -ctk Q8_0 -dev CPU -t -1",
        "-n 3 -fa OFF -ngl 0 --jinja --no-warmup",
        "-n 3 -dev none -ngl all -s -1",
    ],
)
def test_spellings(scripted, flags):
    assert skiff("run", "-m", scripted, "-p", "x", *flags.split()).stdout == "Hi,\n"


def test_devices():
    lines = skiff("devices").stdout.splitlines()
    assert "cpu" in usable_devices()
    assert sum(line.endswith("(default)") for line in lines) == 1
    assert all(re.search(r"unusable: \w| free", line) for line in lines)


def test_unknown_device(model):
    assert "unknown device 'tpu'" in refusal("run", "-m", model, "-p", "x", "-dev", "tpu")


def test_gpu_layers(scripted):
    arguments = ["run", "-m", scripted, "-p", "x", "-ngl"]
    if usable_devices() == ["cpu"]:
        assert "-ngl has no effect" in skiff(*arguments, 99).stderr
    else:
        assert "warning" not in skiff(*arguments, 99).stderr
        assert "cpu has the input, blocks 0-1" in skiff(*arguments, 1).stderr


def test_a_full_disk_is_an_error():
    result = subprocess.run(["sh", "-c", '"$@" >/dev/full', "sh", *command("--help")], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "error: cannot write to standard output: No space left on device\n",
    )


@pytest.mark.parametrize(("typed", "offered"), [("se", ["serve"]), ("run -ctk", ["-ctk", "-ctkd"]), ("run -m a", [])])
def test_bash_completes(typed, offered):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _skiff "$1"; echo "${COMPREPLY[@]}"'
    words = ["bash", "-c", script, ROOT / "completions/skiff.bash", *command(*typed.split())]
    assert subprocess.check_output(words, text=True).split() == offered
