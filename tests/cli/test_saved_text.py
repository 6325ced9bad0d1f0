"""Text as people save it gives what a clean file gives, or a message that names the file and the cause."""

import json
import select
import subprocess
from typing import NamedTuple

import pytest

from harness import TIMEOUT, command, prompt_tokens, refusal, skiff
from served_models import post, serve
from test_quantize import write_folder
from test_workers import workers_in
from tiny_models import SCRIPT, chat_length


def with_crlf(text):
    return text.replace("\n", "\r\n")


FORMS = {
    "CRLF": lambda text: with_crlf(text).encode(),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with CRLF": lambda text: ("\ufeff" + with_crlf(text)).encode("utf-16-le"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "blank lines": lambda text: (text + "\n\r\n").encode(),
}
UNREADABLE = {
    "not UTF-8 (byte 0xE9": lambda text: text.encode("latin-1"),
    "UTF-16 without a byte-order mark": lambda text: text.encode("utf-16-le"),
    "cut short": lambda text: text.encode("utf-16")[:-1],
    "UTF-32": lambda text: text.encode("utf-32"),
}

PIECES = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab"]
TOKENIZER = {
    "model": {"type": "BPE", "byte_fallback": True, "vocab": {p: i for i, p in enumerate(PIECES)}, "merges": ["a b"]},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
}
CONFIG = {"_name_or_path": "café", "model_type": "llama", "vocab_size": len(PIECES) + 3, "hidden_size": 32}
CONFIG |= {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
PROSE = "Le café est près du port,\net le bateau\nest déjà là.\n"
RUN = "run -m {scripted} -dev cpu -t 1 -c 256 --no-warmup --temp 0 -n 8"


def as_json(value):
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


class Reader(NamedTuple):
    arguments: str
    text: str
    output: str  # a part of it
    skips_blank_lines: bool = False
    file_name: str = "thé vert.txt"


READERS = {
    "prompt": Reader(RUN + " -no-cnv -f {file}", PROSE, PROSE.rstrip()),
    "system prompt": Reader(RUN + " -p x -sysf {file}", PROSE, SCRIPT),
    "template": Reader(RUN + " -p x --chat-template-file {file}", "{{ messages[0].content }}\ncafé\nq\n", "qqq"),
    "schema": Reader(RUN + " -p x -l 116+99 -jf {file}", as_json({"description": "café", "const": True}), "true", True),
    "grammar": Reader(RUN + " -p x --grammar-file {file}", 'root ::= a "é"\n# a word\na ::= "caf"\n', "café", True),
    "config": Reader("inspect {folder}", as_json(CONFIG), '"llama"', True, "config.json"),
    "perplexity": Reader("perplexity -m {model} -dev cpu -t 1 -c 16 -f {file}", PROSE, "perplexity"),
    "embed": Reader("embed -m {model} -dev cpu -t 1 --pooling last -f {file}", PROSE, "embedding 2:"),
}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "mes modèles à essayer", TOKENIZER)


@pytest.fixture
def saving(folder, model, scripted):
    """Saves the bytes where a reader looks, and gives its arguments."""

    def save(reader, contents):
        file = folder / reader.file_name
        file.write_bytes(contents)
        paths = {"file": file, "folder": folder, "model": model, "scripted": scripted}
        return [word.format(**paths) for word in reader.arguments.split()]

    return save


@pytest.mark.parametrize("reader", READERS.values(), ids=list(READERS))
def test_every_form_gives_what_a_clean_file_gives(saving, reader):
    def outcome(contents):
        result = skiff(*saving(reader, contents))
        return result.stdout, prompt_tokens(result)

    clean = outcome(reader.text.encode())
    assert reader.output in clean[0]
    for form, encode in FORMS.items():
        if form != "blank lines" or reader.skips_blank_lines:
            assert outcome(encode(reader.text)) == clean, form


KEY_READERS = {
    "API keys": Reader("serve --port 0 --api-key-file {file}", "clé\n", ""),
    "worker key": Reader("devices --rpc-key-file {file}", "clé\n", ""),
}


@pytest.mark.parametrize("reader", (READERS | KEY_READERS).values(), ids=list(READERS | KEY_READERS))
def test_what_cannot_be_read_is_named(saving, folder, reader):
    for cause, encode in UNREADABLE.items():
        message = refusal(*saving(reader, encode(reader.text)))
        assert f"{folder / reader.file_name}: " in message and cause in message


def test_all_texts_of_a_folder(tmp_path, folder):
    def converted():
        skiff("convert", folder, tmp_path / "out.gguf", "-t", 1)
        return (tmp_path / "out.gguf").read_bytes()

    texts = {"config.json": as_json(CONFIG), "tokenizer.json": as_json(TOKENIZER), "chat_template.jinja": "{{ a }}\n"}
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    clean = converted()
    for name, text in texts.items():
        (folder / name).write_bytes(FORMS["UTF-16 with CRLF"](text))
    assert converted() == clean


def test_api_keys(folder, model):
    flags, keys = [], []
    for number, (form, encode) in enumerate(FORMS.items()):
        keys += [f"first{number}", f"last{number}"]
        (folder / form).write_bytes(encode(f"{keys[-2]}\n# à moi\n{keys[-1]}\n"))
        flags += ["--api-key-file", folder / form]
    with serve("-m", model, "-c", 64, *flags) as server:

        def status(key):
            return post(server, "/tokenize", {}, headers={"x-api-key": key}).status_code

        assert [status(key) for key in keys] == [200] * len(keys)
        assert status("") == status("another") == 401


def test_a_workers_key(tmp_path, folder, model):
    (folder / "sa clé").write_bytes(FORMS["UTF-16 with CRLF"]("sesame\n\n"))
    (folder / "ma clé").write_bytes(FORMS["UTF-8 with a mark"]("sesame"))
    with workers_in(tmp_path) as start:
        address = start("--rpc-key-file", folder / "sa clé").address
        run = ["run", "-m", model, "-p", "x", "-n", 1, "-c", 64, "--rpc", address, "-dev", "rpc"]
        skiff(*run, "--rpc-key", "sesame")
        skiff(*run, "--rpc-key-file", folder / "ma clé")


def test_a_piped_chat(scripted):
    def chat(contents):
        arguments = command(*(word.format(scripted=scripted) for word in RUN.split()), "-cnv")
        result = subprocess.run(arguments, input=contents, capture_output=True, timeout=TIMEOUT)
        result.stderr = result.stderr.decode()
        return result

    # In UTF-16, one byte of the last letter is a newline's.
    lengths = [chat_length(("user", "café")), chat_length(("user", "Ċ"))]
    for form, encode in FORMS.items():
        result = chat(encode("café\n/clear\nĊ\n"))
        assert (result.returncode, prompt_tokens(result)) == (0, lengths), form
    result = chat("tea\ncafé\n".encode("latin-1"))
    assert result.returncode == 1
    assert "standard input: the text is not UTF-8 (byte 0xE9 on line 2)" in result.stderr


def test_a_piped_chat_answers_before_its_input_ends(scripted):
    arguments = command(*(word.format(scripted=scripted) for word in RUN.split()), "-cnv", "--no-perf")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdin.write(FORMS["UTF-8 with a mark"]("x\n"))
            assert select.select([process.stdout], [], [], TIMEOUT)[0]
            assert process.stdout.readline().decode() == SCRIPT + "\n"
        finally:
            process.kill()
