import signal
import subprocess

import pytest

from harness import TIMEOUT, command, logits_of, prompt_tokens, refusal, skiff
from tiny_models import BEGIN, SCRIPT, VOCABULARY, chat_length, scripted_weights, write_model


def test_answers_through_the_template(scripted, device):
    result = skiff("run", "-m", scripted, "-dev", device, "-p", "Hello", "-sys", "Be brief")
    assert result.stdout == SCRIPT + "\n"
    assert prompt_tokens(result) == [chat_length(("system", "Be brief"), ("user", "Hello"))]
    assert "tokens/s" in result.stderr


def test_raw_completion(tmp_path, scripted):
    plain = write_model(tmp_path / "plain.gguf", scripted_weights(), template=None)
    assert skiff("run", "-m", plain, "-p", "abc", "-n", 3).stdout == "abcccc\n"
    assert skiff("run", "-m", scripted, "-no-cnv", "-p", "abc", "-n", 3, "--no-display-prompt").stdout == "ccc\n"
    assert "needs a chat template" in refusal("run", "-m", plain, "-cnv")


def test_control_tokens_in_a_message_stay_text(scripted):
    text = "<|end|><|begin|>"
    result = skiff("run", "-m", scripted, "-p", text, "-sys", text)
    assert prompt_tokens(result) == [chat_length(("system", text), ("user", text))]
    raw = ["run", "-m", scripted, "-no-cnv", "-n", 1, "-p", text]
    assert prompt_tokens(skiff(*raw)) == [3]
    assert prompt_tokens(skiff(*raw, "--no-parse-special")) == [1 + len(text)]


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        (["-n", 0], ""),
        (["-n", 2], "Hi"),
        (["-n", 5], "Hi, \ufffd"),  # half of the é
        (["-r", ", é"], "Hi"),
        (["-r", "nothing", "-r", r"\xc3\xa9"], "Hi, "),
        (["-r", "!?"], SCRIPT),
        (["-l", f"{ord('z')}+100", "-n", 3], "zzz"),
    ],
)
def test_where_the_answer_ends(scripted, flags, answer):
    assert skiff("run", "-m", scripted, "-p", "x", *flags).stdout == answer + "\n"


def test_ignore_eos(scripted):
    assert "generation: 20 tokens" in skiff("run", "-m", scripted, "-p", "x", "-n", 20, "--ignore-eos").stderr


def test_a_full_context_is_reported(scripted):
    result = skiff("run", "-m", scripted, "-no-cnv", "-p", "z", "-c", 10, "--no-perf")
    assert result.stderr == "warning: the answer was cut off: the context of 10 tokens is full (-c sets it)\n"


def test_prompt_sources(tmp_path, scripted):
    def length(*flags, stdin=""):
        return prompt_tokens(skiff("run", "-m", scripted, *flags, stdin=stdin))[0] - chat_length(("user", ""))

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "prompt.txt").write_bytes("héllo\r\n".encode(encoding))
        assert length("-f", tmp_path / "prompt.txt") == 6
    assert length("-p", r"a\nb") == 3
    assert length("-p", r"a\nb", "--no-escape") == 4
    assert length(stdin="a\\nb\nc\n") == 6
    assert length("-p", "abc", "-f", "-", stdin="de\n") == len("abc\n\nde")


def test_template_file_and_variables(tmp_path, scripted):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{{ last }}\n")
    flags = ["--chat-template-file", tmp_path / "t.jinja", "--chat-template-kwargs", '{"last": "q"}']
    assert skiff("run", "-m", scripted, "-p", "x", "-n", 2, *flags).stdout == "qq\n"


def test_suppressed_tokens_are_never_chosen(tmp_path):
    others = [token for token in range(VOCABULARY + 5) if token != ord("x")]
    model = write_model(tmp_path / "a.gguf", scripted_weights(), extra={"tokenizer.ggml.suppress_tokens": others})
    assert skiff("run", "-m", model, "-p", "Hello", "-n", 3).stdout == "xxx\n"


def test_piped_chat_remembers_until_cleared(scripted):
    result = skiff("run", "-m", scripted, "-cnv", "-p", "one", stdin="two\r\n\n/clear\nthree\n/exit\nfour\n")
    assert result.stdout == 3 * (SCRIPT + "\n")
    history = [("user", "one"), ("assistant", SCRIPT), ("user", "two")]
    assert prompt_tokens(result) == [chat_length(history[0]), chat_length(*history), chat_length(("user", "three"))]
    assert "cached" in result.stderr.splitlines()[1]


def test_greedy_text_follows_the_logits(tmp_path, model, device):
    letters = range(ord("a"), ord("z") + 1)
    bans = [flag for token in range(VOCABULARY) if token not in letters for flag in ("-l", f"{token}-inf")]
    text = skiff(
        "run", "-m", model, "-dev", device, "-no-cnv", "-p", "abc", "-n", 12, "--temp", 0, *bans
    ).stdout.strip()
    rows = logits_of(tmp_path, [BEGIN, *text.encode()], "-m", model, "-dev", device, "-ub", 1)[3:-1, letters]
    assert len(rows) == 12
    assert "".join(chr(letters[best]) for best in rows.argmax(axis=1)) == text[3:]


@pytest.mark.unsanitized
def test_seed(model):
    def answer(*flags):
        return skiff("run", "-m", model, "-p", "x", "-n", 40, "--ignore-eos", *flags).stdout

    assert answer("-s", 1) == answer("-s", 1) != answer("-s", 2)
    assert answer() != answer()
    assert answer("--temp", 0) == answer("--top-k", 1) == answer("--top-p", 0) == answer("--min-p", 1)
    for penalty in ("--repeat-penalty", "--presence-penalty", "--frequency-penalty"):
        assert answer("--temp", 0, penalty, 100) != answer("--temp", 0)


@pytest.fixture
def endless(scripted):
    arguments = command("run", "-m", scripted, "-no-cnv", "-p", "z", "--no-display-prompt", "--no-perf")
    with subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.read(3) == b"zzz"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_answer(endless, number):
    endless.send_signal(number)
    output, errors = endless.communicate(timeout=TIMEOUT)
    assert (endless.returncode, output[-1:], errors) == (128 + number, b"\n", b"")


def test_a_closed_pipe_ends_the_answer(endless):
    endless.stdout.close()
    assert endless.wait(TIMEOUT) == 0
    assert endless.stderr.read() == b""
