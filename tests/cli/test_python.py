"""The Python package, on the library of this build."""

import ctypes
import gc
import json
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import harness
import skiff
from built_library import BUILD, needs_plain_build, run
from served_models import ENDLESS, TOOLS, user
from skiff import _abi
from tiny_models import BEGIN, END, SCRIPT

pytestmark = needs_plain_build


def load(path, **options):
    return skiff.load(path, **{"device": "cpu", "threads": 1, "context_tokens": 512} | options)


@pytest.fixture(scope="module")
def agent(agent_model):
    with load(agent_model) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def embedder(model):
    with load(model, pooling="mean") as loaded:
        yield loaded


def test_the_binding_matches_the_header(tmp_path):
    header = re.sub(r"/\*.*?\*/", "", (harness.ROOT / "include/skiff.h").read_text(), flags=re.S)
    declared = re.findall(r"^SKIFF_API [^(]*?(\w+)\((.*?)\);", header, re.M | re.S)
    arities = {name: 0 if arguments == "void" else arguments.count(",") + 1 for name, arguments in declared}
    assert {name: len(types) - 1 for name, types in _abi.FUNCTIONS.items()} == arities

    claims = [f"SKIFF_{name} == {value}" for name, value in vars(_abi).items() if isinstance(value, int)]
    for name in re.findall(r"^typedef struct skiff_(\w+) \{", header, re.M):
        struct = getattr(_abi, name.title().replace("_", ""))
        claims.append(f"sizeof(skiff_{name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            claims.append(f"offsetof(skiff_{name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof(((skiff_{name}*)0)->{field}) == {ctypes.sizeof(kind)}")
    source = "#include <skiff.h>\n" + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    run("cc", "-fsyntax-only", "-I", harness.ROOT / "include", "-I", BUILD / "include", "-xc", "-", stdin=source)


def test_info_and_tokens(agent):
    assert skiff.version() == harness.skiff("--version").stdout.split()[1]
    assert (agent.info.family, agent.info.context_tokens, agent.info.embedding_size) == ("llama", 512, None)
    assert agent.tokenize("é\0") == [BEGIN, 0xC3, 0xA9, 0]
    assert agent.tokenize("<|end|>", add_special=False, control=True) == [END]
    assert agent.tokenize("", add_special=False) == []
    assert agent.detokenize([0xC3, 0xA9, END, 0xC3]) == "é\ufffd"
    assert agent.detokenize(np.array([END]), control=True) == "<|end|>"


def test_streams(agent):
    stream = agent.stream("\n", temperature=0)
    assert [piece.content for piece in stream] == list(SCRIPT)
    reply = stream.finish()
    assert (reply.content, reply.finish, reply.tokens) == (SCRIPT, "complete", [*SCRIPT.encode(), END])
    assert agent.generate([ord("\n")], temperature=0, stop=", ").content == "Hi"
    assert agent.generate("z", max_tokens=0).tokens == []
    assert agent.generate("\0", max_tokens=2, temperature=0).content == "\0\0"


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_sampling_is_the_programs(model, cache_type):
    settings = {"seed": 7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "repeat_last_n": 8}
    settings |= {"presence_penalty": 0.2, "frequency_penalty": 0.4}
    flags = [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]
    flags += [
        "--temp",
        1.2,
        "-n",
        40,
        "-ctk",
        cache_type,
        "-ctv",
        cache_type,
        "-dev",
        "cpu",
        "--grammar",
        "root ::= [a-z]+",
    ]
    with load(model, key_type=cache_type, value_type=cache_type) as loaded:
        reply = loaded.chat(user("Hello"), temperature=1.2, max_tokens=40, grammar="root ::= [a-z]+", **settings)
    assert len(set(reply.content)) > 5
    assert reply.content == harness.skiff("run", "-m", model, "-p", "Hello", *flags).stdout.rstrip("\n")


def test_a_chat_with_tools(agent):
    messages = user("!T")
    stream = agent.stream_chat(messages, tools=TOOLS, temperature=0)
    assert "".join(piece.reasoning for piece in stream) == "Look it up."
    reply = stream.finish()
    assert reply.content == "I will check."
    assert [json.loads(call.arguments) for call in reply.calls] == [{"city": "Paris"}, {"city": "Oslo"}]
    messages += [reply.message, *({"role": "tool", "tool_call_id": call.id, "content": "sun"} for call in reply.calls)]
    assert agent.chat(messages, tools=TOOLS, temperature=0).content == SCRIPT
    assert agent.chat(user("!T"), tools=TOOLS, tool_choice="none", temperature=0, max_tokens=20).calls == []


def test_a_call_that_is_demanded(model):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("on", "off")]
    with load(model, context_tokens=2048) as loaded:
        for name in ("on", "off"):
            assert [call.name for call in loaded.chat(user("Go"), tools=tools, tool_name=name, seed=1).calls] == [name]
        assert loaded.chat(user("Go"), tools=tools, tool_choice="required", seed=1).calls


def test_a_schema(model):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    with load(model) as loaded:
        reply = loaded.chat(user("Well?"), json_schema=schema | {"additionalProperties": False}, seed=1)
    assert json.loads(reply.content) in ({"ok": True}, {"ok": False})


def test_cancelling_and_closing(agent_model):
    with load(agent_model, sequences=1, context_tokens=1 << 20) as loaded:
        for _ in loaded.stream_chat(user(ENDLESS), temperature=0):
            break  # which must free the only place
        stream = loaded.stream_chat(user(ENDLESS), temperature=0)
    assert next(stream).content == "z"
    stream.cancel()
    assert stream.finish().finish == "cancelled"
    stream.close()
    with pytest.raises(skiff.ArgumentError, match="the Stream is closed"):
        next(stream)
    with pytest.raises(skiff.ArgumentError, match="the Model is closed"):
        loaded.tokenize("a")


def test_threads(agent):
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda letter: agent.generate(letter, max_tokens=50, temperature=0), "abcdef")
    assert [reply.content for reply in replies] == [letter * 50 for letter in "abcdef"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.generate("a", temprature=0), TypeError, "no option 'temprature'"),
        (lambda m: m.generate("a", tools=TOOLS), TypeError, "no option 'tools'"),
        (lambda m: m.generate("a", top_k=1 << 32), skiff.ArgumentError, "top_k is 4294967296"),
        (lambda m: m.generate("a", max_tokens=1.5), TypeError, "max_tokens must be an int"),
        (lambda m: m.generate("a", temperature="hot"), TypeError, "temperature"),
        (lambda m: m.generate("a", top_p=2), ValueError, "top-p must be from 0 to 1"),
        (lambda m: m.generate("a", stop=["a\0b"]), skiff.ArgumentError, "zero byte"),
        (lambda m: m.generate([1 << 32]), skiff.ArgumentError, "out of range"),
        (lambda m: m.generate(b"a"), TypeError, "decode"),
        (lambda m: m.generate("a" * 600), skiff.ArgumentError, "601 tokens do not fit"),
        (lambda m: m.chat("Hello"), TypeError, "must be a list"),
        (lambda m: m.chat([{"content": "a"}]), skiff.ArgumentError, "'role'"),
        (lambda m: m.chat(user("a"), tool_choice="weather"), skiff.ArgumentError, "tool_name"),
        (lambda m: m.embed(["a"]), skiff.UnsupportedError, "pooling"),
        (lambda m: m.embed("a"), TypeError, "must be a list"),
        (lambda m: skiff.load(Path("owner/name"), offline=True), skiff.LoadError, "No such file"),
        (lambda m: skiff.load("owner/name", offline=True), skiff.LoadError, "offline"),
        (lambda m: skiff.set_log_level("loud"), skiff.ArgumentError, "'loud'"),
    ],
)
def test_bad_input(agent, call, error, message):
    with pytest.raises(error, match=message):
        call(agent)


def test_log_levels(model, capfd):
    def logged(level):
        skiff.set_log_level(level)
        load(model, context_tokens=1024).close()
        return capfd.readouterr().err

    assert logged("nothing") == ""
    assert "llama on " in logged("details")
    assert re.fullmatch("warning: the context of 1024 tokens .*\n", logged("progress"))


def test_embeddings_are_the_programs(embedder, model):
    texts = ["one", "and two", "three more"]
    expected = harness.vectors_of("embed", texts, "-m", model, "--pooling", "mean", "-dev", "cpu")
    assert np.asarray(embedder.embed(texts)) == pytest.approx(expected, abs=1e-6)
    assert embedder.embed([]).shape == (0, embedder.info.embedding_size)


def test_numpy_shares_a_tensor_and_keeps_it_alive(embedder):
    tensor = embedder.embed(["a", "b"])
    memory = weakref.ref(tensor._array.base)
    address = skiff._library.library().skiff_tensor_describe(memory()._handle).contents.data
    shared, copied = np.from_dlpack(tensor), np.array(tensor)
    assert shared.ctypes.data == np.asarray(tensor).ctypes.data == address != copied.ctypes.data
    tensor.numpy()[0, 0] = 5
    del tensor
    gc.collect()
    assert memory() is not None
    assert shared[0, 0] == 5
    del shared
    assert memory() is None


def test_torch_shares_a_tensor(embedder):
    torch = pytest.importorskip("torch")
    tensor = embedder.embed(["a", "b"])
    torch.from_dlpack(tensor)[1, 2] = 5
    assert tensor.numpy()[1, 2] == 5


@pytest.mark.real_model
def test_a_trained_encoder():
    reference = json.loads((Path(__file__).parent / "data/real_encoders.json").read_text())
    expected = reference["embedder"]
    with skiff.load(harness.downloaded(expected["name"]), offline=True) as encoder:
        vectors = np.from_dlpack(encoder.embed(reference["texts"]))
    for vector, wanted in zip(vectors, expected["embeddings"], strict=True):
        assert harness.relative_error(vector[:: expected["column_stride"]], np.array(wanted)) < 0.005
