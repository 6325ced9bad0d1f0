"""The chat, on a pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios
import time

import pytest

from harness import command
from tiny_models import SCRIPT, chat_length

PATIENCE = 20
CONTROL_A, CONTROL_C, CONTROL_D, UP, BACKSPACE = "\x01", "\x03", "\x04", "\x1b[A", "\x7f"


class Terminal:
    def __init__(self, *arguments):
        self.keys, self.line = pty.openpty()
        self.seen = b""
        self.process = subprocess.Popen(
            command("run", *arguments),
            stdin=self.line,
            stdout=self.line,
            stderr=self.line,
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def expect(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (match := re.search(pattern.encode(), self.seen)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.seen[-500:]
            if select.select([self.keys], [], [], 0.1)[0]:
                self.seen += os.read(self.keys, 1 << 16)
        self.seen = self.seen[match.end() :]
        return match

    def is_editing(self):
        return not termios.tcgetattr(self.line)[3] & termios.ICANON

    def press(self, keys):
        os.write(self.keys, keys.encode())

    def type_at_prompt(self, keys):
        self.expect(r"\x1b\[\?2004h.*> ")
        deadline = time.monotonic() + PATIENCE
        while not self.is_editing():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self.press(keys)

    def ask(self, keys):
        """The length of the prompt that the keys lead to."""
        self.type_at_prompt(keys + "\r")
        return int(self.expect(r"prompt: (\d+) tokens")[1])

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keys)
        os.close(self.line)


@pytest.fixture
def chat(scripted):
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(contextlib.closing(Terminal("-m", scripted, *flags)))


@pytest.mark.parametrize("keys", [CONTROL_D, CONTROL_C, "half a line" + CONTROL_C, "/exit\r"])
def test_leaving_restores_the_terminal(chat, keys):
    terminal = chat()
    terminal.type_at_prompt(keys)
    assert terminal.process.wait(PATIENCE) == 0
    assert not terminal.is_editing()


def test_control_c_just_before_the_editor_reads(chat, tmp_path, monkeypatch):
    source = """
        #include <signal.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        ssize_t read(int file, void* bytes, size_t count) {
            static int reads;
            if (file == 0 && reads++ == 0) raise(SIGINT);
            return syscall(SYS_read, file, bytes, count);
        }"""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "early.so"], input=source, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "early.so"))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0", prepend=":")
    terminal = chat()
    assert terminal.process.wait(PATIENCE) == 0
    assert not terminal.is_editing()


def test_editing_and_history(chat):
    terminal = chat()
    first = ("user", "añb")
    assert terminal.ask(f"ñbé{BACKSPACE}{CONTROL_A}a") == chat_length(first)
    assert terminal.ask(UP) == chat_length(first, ("assistant", SCRIPT), first)


@pytest.mark.parametrize("keys", ["one\\\rtwo", "\x1b[200~one\rtwo\x1b[201~"], ids=["backslash", "paste"])
def test_a_message_of_two_lines(chat, keys):
    assert chat().ask(keys) == chat_length(("user", "one\ntwo"))


def test_control_c_stops_only_the_answer(chat):
    terminal = chat("-l", f"{ord('z')}+100")
    for _ in range(2):
        terminal.type_at_prompt("go\r")
        terminal.expect("zzz")
        terminal.press(CONTROL_C)
        terminal.expect("generation: ")
    terminal.type_at_prompt(CONTROL_D)
    assert terminal.process.wait(PATIENCE) == 0


def test_goes_on_after_a_message_that_is_too_long(chat):
    terminal = chat("-c", 40)
    terminal.type_at_prompt("x" * 50 + "\r")
    terminal.expect("error: .*context of 40")
    assert terminal.ask("x") == chat_length(("user", "x"))
