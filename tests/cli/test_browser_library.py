"""The JavaScript library in headless Chromium, on the CPU and on WebGPU."""

import base64
import json
import os
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from browser_site import NO_ADAPTER, NO_JSPI, NO_WEBGPU, PLAIN_WEBGPU, REAL_GPU, WEBGPU_FLAGS, serve_site
from chromium import launch, playwright, watched_page
from harness import ROOT, downloaded, logits_of, relative_error, skiff
from served_models import ENDLESS, user
from tiny_models import SCRIPT, VOCABULARY, chat_length, random_weights, write_model

CONFORMANCE = ROOT.parent / "shared/conformance/models"
FAMILIES = sorted(path.stem for path in CONFORMANCE.glob("*.gguf"))
# SwiftShader compiles slowly, so by default it gets one of each kind of layer.
GPU_FAMILIES = FAMILIES if os.environ.get("SKIFF_TEST_SWEEP") == "full" else ["llama", "gpt-oss", "qwen35"]
TOKENS = [token * 37 % VOCABULARY for token in range(70)]
BOTH = pytest.mark.parametrize("backend", ["cpu", "webgpu"])


class Tab:
    """A page with the library as `skiff`, and the latest model as `model`."""

    def __init__(self, page, site):
        self.page, self.site = page, site
        page.goto(f"{site.url}/blank.html")
        self.run("""async () => {
            window.skiff = await import('./skiff.js');
            window.chosen = () => document.querySelector('input').files[0];
        }""")

    def run(self, script, operand=None):
        return self.page.evaluate(script, operand)

    def choose(self, path):
        self.page.locator("input").set_input_files(path)

    def load(self, path, **options):
        self.choose(path)
        script = "async (options) => (window.model?.dispose(), window.model = await skiff.load(chosen(), options)).info"
        return self.run(script, options)

    def logits(self, tokens):
        script = "async (tokens) => (await model.logits(tokens)).map((row) => new Uint8Array(row.buffer).toBase64())"
        return np.array([np.frombuffer(base64.b64decode(row), np.float32) for row in self.run(script, tokens)])

    def pieces(self, method, given, **options):
        script = "([method, given, options]) => Array.fromAsync(model[method](given, options))"
        return self.run(script, [method, given, options])


def joined(pieces, part="text"):
    return "".join(piece[part] for piece in pieces)


def fails(message):
    return pytest.raises(playwright.Error, match=message)


@pytest.fixture(scope="module")
def browser():
    with launch(*WEBGPU_FLAGS) as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with serve_site() as site, watched_page(browser) as page:
        yield Tab(page, site)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "wide.gguf", random_weights(256))


@pytest.fixture(scope="module")
def importance(wide):
    (text := wide.with_name("text.txt")).write_text("The smallest types need to know which columns matter. " * 20)
    skiff("imatrix", "-m", wide, "-dev", "cpu", "-f", text, "-c", 256, "-o", path := wide.with_name("imatrix.gguf"))
    return path


# ---- Logits


def assert_conforms(tab, family, count=None, **options):
    if not CONFORMANCE.exists():
        pytest.skip(f"{CONFORMANCE} is not there")
    case = json.loads((CONFORMANCE / f"{family}.json").read_text())
    expected = np.fromfile(CONFORMANCE / f"{family}.logits", np.float32).reshape(len(case["tokens"]), -1)
    assert tab.load(CONFORMANCE / f"{family}.gguf", **options)["device"] == options["device"]
    logits = tab.logits(case["tokens"][:count])
    rows = [row for row in case.get("rows", range(len(logits))) if row < len(logits)]
    assert relative_error(logits[rows], expected[rows]) < case["tolerance"]


@pytest.mark.parametrize("family", FAMILIES or ["llama"])
def test_conformance_on_the_cpu(tab, family):
    for batch in (64, 1):
        assert_conforms(tab, family, device="cpu", batchTokens=batch)


@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_conformance_on_webgpu(tab, family):
    assert_conforms(tab, family, device="webgpu")


def test_conformance_on_webgpu_one_by_one(tab):
    assert_conforms(tab, "llama", 20, device="webgpu", batchTokens=1)


@BOTH
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_agrees_with_the_program(tab, tmp_path, model, backend, cache):
    tab.load(model, device=backend, cacheType=cache)
    flags = ["-m", model, "-dev", "cpu", "-ctk", cache, "-ctv", cache]
    expected = logits_of(tmp_path, TOKENS, *flags, env={"SKIFF_KERNELS": "reference"})
    assert relative_error(tab.logits(TOKENS), expected) < {"f16": 0.005, "q8_0": 0.02}[cache]


def test_webgpu_without_optional_features(tab, tmp_path, wide):
    skiff("quantize", wide, path := tmp_path / "a.gguf", "q4_k_m")
    tab.site.prelude = PLAIN_WEBGPU
    assert "subgroups of 1;" in tab.load(path, device="webgpu")["deviceName"]
    tokens = TOKENS[:65]  # a whole step, and a token by itself
    expected = logits_of(tmp_path, tokens, "-m", path, "-dev", "cpu", env={"SKIFF_KERNELS": "reference"})
    assert relative_error(tab.logits(tokens), expected) < 0.02


WEIGHT_TYPES = """bf16 q8_0 q6_K q5_K q5_1 q5_0 q4_K q4_1 q4_0 q3_K q2_K iq4_xs iq4_nl iq3_s iq3_xxs iq2_s iq2_xs
    iq2_xxs iq1_m iq1_s tq2_0 tq1_0 mxfp4 nvfp4 q1_0 q2_0"""


@pytest.mark.parametrize("weights", WEIGHT_TYPES.split())
def test_vector_kernels_of_each_weight_type(tab, tmp_path, wide, importance, weights):
    """The program's portable kernels do the same arithmetic, without fused multiply-adds."""
    path = tmp_path / "a.gguf"
    skiff("quantize", wide, path, "q8_0", "--tensor-type", f"blk={weights}", "--imatrix", importance)
    assert weights in skiff("inspect", "-m", path).stdout
    expected = logits_of(tmp_path, TOKENS, "-m", path, "-dev", "cpu", env={"SKIFF_CPU": "portable"})
    for batch in (64, 1):  # 64 leaves a step of 6, which has kernels of its own
        assert "simd128" in tab.load(path, device="cpu", batchTokens=batch)["deviceName"]
        assert relative_error(tab.logits(TOKENS), expected) < 1e-5


@pytest.mark.real_model
def test_a_trained_model_against_transformers(tab, tmp_path):
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = json.loads((Path(__file__).parent / "data/real_models.json").read_text())[name]
    skiff("convert", name, path := tmp_path / "smol.gguf", "--offline")
    tab.load(path, device="cpu")
    assert tab.run("(text) => model.tokenize(text)", expected["text"]) == expected["tokens"]
    logits = tab.logits(expected["tokens"])
    centered = (logits - logits.mean(axis=1, keepdims=True))[:, :: expected["column_stride"]]
    assert relative_error(centered, np.array(expected["centered_logits"])) < 0.005
    pieces = tab.pieces("chat", user(expected["prompt"]), temperature=0, maxTokens=expected["answer_tokens"])
    assert (joined(pieces), pieces[-1]["end"]["promptTokens"]) == (expected["answer"], expected["prompt_tokens"])


# ---- Answers


@BOTH
def test_a_chat_streams_and_reuses_its_start(tab, scripted, backend):
    tab.load(scripted, device=backend)
    question = "A question that fills pages. " * 3
    pieces = tab.pieces("chat", user(question), temperature=0)
    assert [piece["text"] for piece in pieces if piece["text"]] == ["H", "i", ",", " é", "!"]
    assert pieces[-1]["end"] == {
        "reason": "complete",
        "promptTokens": chat_length(("user", question)),
        "cachedTokens": 0,
    }
    again = tab.pieces(
        "chat", [*user(question), {"role": "assistant", "content": SCRIPT}, *user("More")], temperature=0
    )
    assert joined(again) == SCRIPT
    assert again[-1]["end"]["cachedTokens"] >= len(question)


def test_reasoning_is_parted_from_the_text(tab, agent_model):
    tab.load(agent_model, device="cpu")
    pieces = tab.pieces("chat", user("!M"), temperature=0)
    assert joined(pieces, "reasoning") == "A little *thought*."
    assert joined(pieces).startswith("## Boats")


def test_each_way_to_end(tab, scripted):
    def ending(prompt, **options):
        pieces = tab.pieces("generate", prompt, temperature=0, **options)
        return joined(pieces), pieces[-1]["end"]["reason"]

    tab.load(scripted, device="cpu", contextTokens=32)
    assert ending("\n") == (SCRIPT, "complete")
    assert ending("\n", stop=[", "]) == ("Hi", "stop")
    assert ending("z", maxTokens=3) == ("zzz", "maxTokens")
    assert ending("z", maxTokens=0) == ("", "maxTokens")
    assert ending("z")[1] == "contextFull"


def test_sampling_is_the_program_s(tab, model):
    tab.load(model, device="cpu")
    options = {"temperature": 1.5, "topK": 20, "topP": 0.9, "minP": 0.01, "repeatPenalty": 1.3, "maxTokens": 12}
    flags = ["--temp", 1.5, "--top-k", 20, "--top-p", 0.9, "--min-p", 0.01, "--repeat-penalty", 1.3, "-n", 12]
    flags += ["-m", model, "-dev", "cpu", "-p", "abc", "-no-cnv", "--no-display-prompt"]
    texts = [joined(tab.pieces("generate", "abc", seed=seed, **options)) + "\n" for seed in (1, 2)]
    assert texts[0] != texts[1]
    assert [text.replace("\r", "\n") for text in texts] == [skiff("run", *flags, "--seed", s).stdout for s in (1, 2)]


@BOTH
@pytest.mark.parametrize("way", ["break", "abort"])
def test_cancelling_frees_the_model(tab, agent_model, backend, way):
    tab.load(agent_model, device=backend, contextTokens=1 << 18)  # which would take hours to fill
    script = """async ([messages, way]) => {
        const stopper = new AbortController();
        let text = '';
        try {
            for await (const piece of model.chat(messages, {temperature: 0, signal: stopper.signal})) {
                text += piece.text;
                if ((await model.tokenize(text)).length < 4) continue;
                if (way === 'break') break;
                stopper.abort();
            }
        } catch (error) {
            return [text, error.name];
        }
        return [text];
    }"""
    assert tab.run(script, [user(ENDLESS), way]) == ["zzz", *(["AbortError"] if way == "abort" else [])]
    assert joined(tab.pieces("chat", user("Hello"), temperature=0)) == SCRIPT


def test_calls_at_once_take_turns(tab, scripted):
    tab.load(scripted, device="cpu")
    script = """() => {
        const text = async (prompt) =>
            (await Array.fromAsync(model.generate(prompt, {temperature: 0, maxTokens: 9}), (it) => it.text)).join('');
        return Promise.all([text('a'), model.logits(Int32Array.of(1, 2)).then((rows) => rows.length), text('\\n')]);
    }"""
    assert tab.run(script) == ["a" * 9, 2, SCRIPT]


def test_disposing_ends_calls_and_the_worker(tab, scripted):
    tab.load(scripted, device="cpu")
    with tab.page.workers[0].expect_event("close"), fails("disposed"):
        tab.run("async () => { for await (const _ of model.generate('z', {temperature: 0})) model.dispose(); }")
    with fails("disposed"):
        tab.logits([1])


# ---- Devices


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [(NO_WEBGPU, "has no WebGPU"), (NO_ADAPTER, "finds no GPU"), (NO_JSPI, "lacks JSPI"), ("", "in software")],
    ids=["no WebGPU", "no adapter", "no JSPI", "software"],
)
def test_without_a_gpu_it_uses_the_cpu_and_says_so(tab, scripted, prelude, reason):
    tab.site.prelude = prelude
    info = tab.load(scripted)
    assert info["device"] == "cpu"
    assert re.fullmatch(f"The model runs on the CPU, .*{reason}.*", info["notice"])
    assert joined(tab.pieces("generate", "\n", temperature=0)) == SCRIPT
    assert "notice" not in tab.load(scripted, device="cpu")
    if prelude:
        with fails(f"cannot use webgpu: .*{reason}"):
            tab.load(scripted, device="webgpu")


def test_a_gpu_is_the_default(tab, model):
    tab.site.prelude = REAL_GPU
    info = tab.load(model)
    assert info.pop("deviceName").startswith("acme one")
    assert info == {"family": "llama", "device": "webgpu", "contextTokens": 512, "vocabularySize": VOCABULARY}


def test_a_lost_device_is_an_error(tab, model):
    tab.site.prelude = """const open = GPUAdapter.prototype.requestDevice;
        GPUAdapter.prototype.requestDevice = async function (wanted) {
            return self.device = await open.call(this, wanted);
        };"""
    tab.load(model, device="webgpu")
    tab.page.workers[0].evaluate("device.destroy(), device.lost")
    with fails("the device was lost"):
        tab.logits([1])


def test_an_error_in_queued_work_is_reported(tab, model):
    tab.site.prelude = """const write = GPUQueue.prototype.writeBuffer;
        GPUQueue.prototype.writeBuffer = function (buffer, _, bytes) { write.call(this, buffer, 2, bytes); };"""
    with fails("WebGPU refused it: .*multiple of 4"):
        tab.load(model, device="webgpu")


# ---- Files and memory


def test_progress_and_giving_up(tab, tmp_path):
    tab.choose(write_hollow_model(tmp_path / "a.gguf", 1 << 19))
    shares = tab.run("async (seen) => (await skiff.load(chosen(), {onProgress: (it) => seen.push(it)}), seen)", [])
    assert shares == sorted(shares)
    assert any(0.3 < share < 0.7 for share in shares)
    assert shares[-1] == 1
    with fails("AbortError"):
        tab.run("""() => {
            const stopper = new AbortController();
            return skiff.load(chosen(), {signal: stopper.signal, onProgress: () => stopper.abort()});
        }""")


def test_bad_files_are_named(tab, tmp_path, model):
    whole = model.read_bytes()
    cases = {b"": "empty", b"<html>": "web page", whole[:200]: "cut short", whole[:-100]: "cut short"}
    for contents, reason in cases.items():
        (path := tmp_path / "bad.gguf").write_bytes(contents)
        with fails(f"bad.gguf: .*{reason}"):
            tab.load(path)
    skiff("split", model, tmp_path / "part.gguf", "--split-max-tensors", 12)
    with fails("is one of 2 parts: join them"):
        tab.load(tmp_path / "part-00001-of-00002.gguf")
    with fails("unheard-of"):
        tab.load(write_model(tmp_path / "a.gguf", random_weights(), family="unheard-of"))
    with fails("must be a File or a Blob"):
        tab.run("skiff.load('model.gguf')")


def write_hollow_model(path, vocabulary):
    """Its embedding table, of 128 bytes a token, is also its output. Those bytes are a hole, which takes no disk."""
    weights = {name: values for name, values in random_weights().items() if name != "output.weight"}
    weights["token_embd.weight"] = weights.pop("token_embd.weight")[:1]
    table = gguf.GGUFReader(write_model(path, weights, tokenizer=False), "r+").tensors[-1]
    table.field.parts[3][1] = vocabulary
    os.truncate(path, table.data_offset + 128 * vocabulary)
    return path


def test_too_little_memory_is_an_error(tab, tmp_path, scripted):
    with fails(r"not enough memory: WebAssembly .* needs 5\.00 GiB for weights"):
        tab.load(write_hollow_model(tmp_path / "large.gguf", 40 << 20), device="cpu")
    with fails(r"a tensor or a header of 2\.50 GiB"):
        tab.load(write_hollow_model(tmp_path / "large.gguf", 20 << 20), device="cpu")
    with fails(r"out of memory: .* 1\.88 GiB"):  # it fits, but not while it is also being read
        tab.load(write_hollow_model(tmp_path / "large.gguf", 15 << 20), device="cpu", contextTokens=2 << 20)
    with fails("not enough memory: .* for a cache of 100000000 tokens"):
        tab.load(scripted, device="cpu", contextTokens=10**8)


def test_addresses_beyond_two_gibibytes(tab, tmp_path, model):
    """The cache is placed first, so the weights come to lie behind its 3 GiB."""
    tab.load(model, device="cpu", contextTokens=12 << 20, batchTokens=8)
    assert relative_error(tab.logits(TOKENS), logits_of(tmp_path, TOKENS, "-m", model, "-dev", "cpu")) < 0.005


def test_a_tensor_beyond_four_gibibytes_of_its_file(tab, tmp_path, model):
    gap = 5 << 30
    (path := tmp_path / "far.gguf").write_bytes(model.read_bytes())
    last = gguf.GGUFReader(path, "r+").tensors[-1]
    last.field.parts[-1][0] += gap
    with path.open("r+b") as file:
        file.seek(last.data_offset + gap)
        file.write(last.data.tobytes())
    last.data[:] = 0
    tab.load(path, device="cpu")
    assert relative_error(tab.logits(TOKENS), logits_of(tmp_path, TOKENS, "-m", model, "-dev", "cpu")) < 0.005


def test_a_file_that_goes_away_is_named(tab, tmp_path, model):
    (path := tmp_path / "a.gguf").write_bytes(model.read_bytes())
    tab.choose(path)
    assert tab.run("chosen().size") > 0
    path.unlink()
    with fails("a.gguf: the file cannot be read"):
        tab.run("skiff.load(chosen())")


def test_bad_requests_are_named_and_harm_nothing(tab, tmp_path, scripted):
    refused = {"'gpu'": {"device": "gpu"}, "'cacheType'": {"cacheType": "q4_K"}, "no option 'context'": {"context": 1}}
    for message, options in (refused | {"'contextTokens'": {"contextTokens": 1.5}}).items():
        with fails(message):
            tab.load(scripted, **options)
    tab.load(scripted, contextTokens=64)
    calls = {
        "model.logits([259])": "not a token id",
        "model.logits([])": "no tokens",
        "model.tokenize(5)": "'text' must be a string",
        "model.generate().next()": "'prompt' is required",
        "model.generate('a'.repeat(99)).next()": "more than the context of 64",
        "model.generate('a', {topP: 2}).next()": "top.p",
        "model.generate('a', {temperature: NaN}).next()": "'temperature' is NaN",
        "model.generate('a', {top_k: 1}).next()": "no option 'top_k'",
        "model.chat([]).next()": "message",
        "model.chat('Hi').next()": "'messages' must be an array",
        "model.chat([{role: 'user'}]).next()": r"'messages\[0\].content' is required",
    }
    for call, message in calls.items():
        with fails(message):
            tab.run(call)
    assert tab.run(r"model.tokenize('\ud800<|end|>')") == [256, *"\ufffd".encode(), 257]
    assert joined(tab.pieces("generate", "\n", temperature=0)) == SCRIPT

    for lack, message in {"template": "no chat template", "tokenizer": "no tokenizer"}.items():
        tab.load(write_model(tmp_path / f"{lack}.gguf", random_weights(), **{lack: None}))
        with fails(message):
            tab.pieces("chat", user("Hi"))
