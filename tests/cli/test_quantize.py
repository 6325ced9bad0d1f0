"""quantize, convert and split. The gguf package reads the results, and decodes them by itself."""

import json
import resource
import signal
import struct
import subprocess
import time

import gguf
import numpy as np
import pytest

from harness import command, logits_of, refusal, relative_error, skiff
from tiny_models import byte_pieces, finish_file, random_weights, write_model

WIDE = "blk.0.ffn_up.weight"  # 64 rows of 256
NARROW = "blk.1.ffn_down.weight"  # 256 rows of 64


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "wide.gguf", random_weights(256))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def values_of(path, name):
    tensor = tensors_of(path)[name]
    return gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)


def planned(*arguments):
    rows = [line.split("|") for line in skiff("quantize", "--dry-run", *arguments).stdout.splitlines()[2:-2]]
    return {row[1].strip(): row[3].strip() for row in rows}


def write_importance(path, entries):
    weights = {}
    for name, sums in entries.items():
        sums = np.atleast_2d(sums).astype(np.float32)
        weights |= {f"{name}.in_sum2": sums, f"{name}.counts": np.ones((len(sums), 1), np.float32)}
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, values in weights.items():
        writer.add_tensor(name, values)
    finish_file(writer)
    return path


def test_a_mix_keeps_the_model_and_names_its_fallbacks(wide, tmp_path):
    out = tmp_path / "out.gguf"
    result = skiff("quantize", wide, out, "q4_k_m")
    assert "q5_0 takes the place of q4_K" in result.stderr
    types = types_of(out)
    expected = {WIDE: "Q4_K", NARROW: "Q8_0", "blk.0.ffn_down.weight": "Q5_0", "blk.1.attn_v.weight": "Q6_K"}
    expected |= {"output.weight": "Q6_K", "token_embd.weight": "Q4_K", "output_norm.weight": "F32"}
    assert {name: types[name] for name in expected} == expected
    assert gguf.GGUFReader(out).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert 0.05 < relative_error(values_of(out, WIDE), values_of(wide, WIDE)) < 0.075
    decoded = write_model(tmp_path / "decoded.gguf", {name: values_of(out, name) for name in types})
    logits = [logits_of(tmp_path, [1, 2, 3], "-m", path) for path in (out, decoded)]
    assert relative_error(*logits) < 0.04  # products round their inputs to eight bits
    skiff("quantize", wide, tmp_path / "again.gguf", "15", "3")
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


def test_flags_choose_types(wide, tmp_path):
    assert planned(wide, "Q4_0", "--pure")["output.weight"] == "q4_0"
    assert planned(wide, "Q4_0", "--leave-output-tensor")["output.weight"] == "f16"
    types = planned(
        *(wide, tmp_path / "out.gguf", "IQ2_XS", "--output-tensor-type", "bf16", "--token-embedding-type", "Q8_0"),
        *("--tensor-type", r"\.\d+\.ffn_up=q3_K", "--tensor-type", "ffn_(up|gate)=tq1_0"),
    )
    names = ["output.weight", "token_embd.weight", WIDE, "blk.0.ffn_gate.weight", "blk.0.attn_q.weight", NARROW]
    assert [types[name] for name in names] == ["bf16", "q8_0", "q3_K", "tq1_0", "iq2_xs", "iq4_nl"]
    assert list(tmp_path.iterdir()) == []


def test_each_expert_has_its_own_importance(tmp_path):
    name = "blk.0.ffn_up_exps.weight"
    stack = np.random.default_rng(2).standard_normal((2, 9, 256)).astype(np.float32)
    model = write_model(tmp_path / "in.gguf", {"output_norm.weight": np.ones(256, np.float32), name: stack})
    importance = np.ones((2, 256))
    importance[0, 0::8] = importance[1, 1::8] = 100
    skiff(
        "quantize",
        model,
        tmp_path / "new.gguf",
        "IQ2_XS",
        "--imatrix",
        write_importance(tmp_path / "i", {name: importance}),
    )
    errors = (values_of(tmp_path / "new.gguf", name) - stack) ** 2
    assert errors[0, :, 0::8].mean() < errors[0, :, 1::8].mean() / 2
    assert errors[1, :, 1::8].mean() < errors[1, :, 0::8].mean() / 2

    old = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 1, 512) + importance.astype("<f4").tobytes()
    (tmp_path / "old.dat").write_bytes(old)
    skiff("quantize", model, tmp_path / "old.gguf", "IQ2_XS", "--imatrix", tmp_path / "old.dat")
    assert (tmp_path / "old.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()
    (tmp_path / "old.dat").write_bytes(old[:-1])
    assert "cut short" in refusal("quantize", model, tmp_path / "x", "IQ2_XS", "--imatrix", tmp_path / "old.dat")


def test_refusals_write_nothing(wide, tmp_path):
    def refused(*arguments, model=wide):
        return refusal("quantize", model, tmp_path / "out.gguf", *arguments)

    assert "Q4_K_M" in refused("Q4_Z")
    assert "give IN, OUT and TYPE" in refused()
    assert "--imatrix" in refused("IQ1_S")
    assert "not a regular expression" in refused("Q8_0", "--tensor-type", "(=q4_0")
    assert "no entries" in refused("Q8_0", "--imatrix", wide)
    for entries, message in [
        ({WIDE: np.ones(128)}, "128 values"),
        ({"other": np.ones(256)}, "another model"),
        ({WIDE: np.full(256, np.nan)}, "not finite"),
    ]:
        assert message in refused("Q8_0", "--imatrix", write_importance(tmp_path / "in.imatrix", entries))
    weights = random_weights()
    weights[NARROW][5, 5] = np.inf
    assert f"{NARROW} has a value that is not finite" in refused(
        "Q8_0", model=write_model(tmp_path / "in.bad", weights)
    )
    skiff("quantize", wide, tmp_path / "in.q8", "Q8_0")
    assert "--allow-requantize" in refused("Q4_0", model=tmp_path / "in.q8")
    assert planned(tmp_path / "in.q8", "Q4_0", "--allow-requantize")[WIDE] == "q4_0"
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("in.")] == []


def test_the_input_is_never_replaced(wide, tmp_path):
    (tmp_path / "link.gguf").symlink_to(wide)
    assert "is an input" in refusal("quantize", tmp_path / "link.gguf", wide, "Q8_0")
    skiff("split", wide, tmp_path / "p.gguf", "--split-max-tensors", 11)
    first, second = sorted(tmp_path.glob("p-*"))
    assert "is an input" in refusal("split", "--merge", first, second)
    assert "is an input" in refusal("split", first, tmp_path / "p.gguf", "--split-max-tensors", 12)


def test_a_full_disk_keeps_the_earlier_file(wide, tmp_path):
    out = tmp_path / "out.gguf"
    out.write_text("earlier")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "cannot write" in refusal("quantize", wide, out, "Q8_0", preexec_fn=limit)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_text() == "earlier"


@pytest.mark.unsanitized
def test_an_interruption_leaves_nothing(tmp_path):
    weights = {"output_norm.weight": np.ones(256, np.float32), "token_embd.weight": np.ones((1 << 16, 256), np.float16)}
    model = write_model(tmp_path / "in.gguf", weights)
    with subprocess.Popen(command("quantize", model, tmp_path / "out.gguf", "IQ1_S", "--pure", "-t", 1)) as process:
        while not list(tmp_path.glob("*.part")) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert list(tmp_path.iterdir()) == [model]


def test_split_and_merge(wide, tmp_path):
    skiff("split", wide, tmp_path / "p.gguf", "--split-max-size", "300K")
    parts = sorted(tmp_path.iterdir())
    assert [part.name for part in parts] == [f"p-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    assert all(sum(tensor.n_bytes for tensor in tensors_of(part).values()) <= 300_000 for part in parts)
    skiff("split", "--merge", parts[1], tmp_path / "whole.gguf")
    assert (tmp_path / "whole.gguf").read_bytes() == wide.read_bytes()
    assert "not a size" in refusal("split", wide, tmp_path / "p.gguf", "--split-max-size", "2")


def test_the_last_norm_says_which_columns_of_the_output_matter(tmp_path):
    errors = []
    for size in (1, 30):
        weights = random_weights(256)
        weights["output_norm.weight"][::32] = size
        skiff("quantize", "--pure", write_model(tmp_path / "in.gguf", weights), tmp_path / "out.gguf", "Q4_0")
        stored = tensors_of(tmp_path / "out.gguf")["output.weight"]
        errors.append(np.std((gguf.dequantize(stored.data, stored.tensor_type) - weights["output.weight"])[:, ::32]))
    assert errors[1] < errors[0] / 2


def test_keep_split(wide, tmp_path):
    skiff("split", wide, tmp_path / "p.gguf", "--split-max-size", "300K")
    parts = sorted(tmp_path.iterdir())
    skiff("quantize", "--keep-split", parts[1], tmp_path / "q.gguf", "Q8_0")
    kept = sorted(tmp_path.glob("q-*"))
    assert [list(tensors_of(part)) for part in kept] == [list(tensors_of(part)) for part in parts]
    skiff("quantize", "--keep-split", wide, tmp_path / "whole.gguf", "Q8_0")
    skiff("split", "--merge", kept[0], tmp_path / "merged.gguf")
    assert (tmp_path / "merged.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    limited = ["--keep-split", "--split-max-tensors", 2]
    assert "takes no limit" in refusal("quantize", *limited, parts[0], tmp_path / "r.gguf", "Q8_0")


def write_folder(folder, tokenizer, scores=False):
    """A llama model that has only its embeddings, and perhaps a head, which is enough to convert."""
    folder.mkdir()
    rows = len(tokenizer["model"]["vocab"]) + 3
    config = {"model_type": "llama", "vocab_size": rows, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    size = rows * 64
    entries = {"model.embed_tokens.weight": {"dtype": "F16", "shape": [rows, 32], "data_offsets": [0, size]}}
    if scores:
        entries["score.weight"] = {"dtype": "F16", "shape": [1, 32], "data_offsets": [size, size + 64]}
        size += 64
    header = json.dumps(entries).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(size))
    return folder


def test_convert_turns_merges_into_sentencepiece_scores(tmp_path):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc"]
    model = {"type": "BPE", "byte_fallback": True, "vocab": {piece: i for i, piece in enumerate(pieces)}}
    model["merges"] = ["b c", "a b"]
    folder = write_folder(
        tmp_path / "model", {"model": model, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}
    )
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [259, 260]}))
    out = tmp_path / "out.gguf"
    skiff("convert", folder, out)
    assert json.loads(skiff("tokenize", "-m", out, "-p", "abc", "--ids").stdout) == [257, 258, 262]
    fields = gguf.GGUFReader(out).fields
    assert fields["tokenizer.ggml.tokens"].contents()[-1] == "[PAD265]"
    assert fields["tokenizer.ggml.suppress_tokens"].contents() == [259, 260]
    assert fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert "is an input" in refusal("convert", folder, folder / "model.safetensors")
    assert "GGUF already" in refusal("convert", out, tmp_path / "again.gguf")


def test_convert_refuses_words_that_gguf_cannot_name(tmp_path):
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(byte_pieces())}, "merges": []}
    steps = [{"type": "Split", "pattern": {"Regex": "[aeiou]"}}, {"type": "ByteLevel"}]
    folder = write_folder(
        tmp_path / "model", {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    )
    assert "no name for the way" in refusal("convert", folder, tmp_path / "out.gguf")


def write_pair_folder(folder, single, pair, scores=True):
    """In the two templates A and B are the texts, and a digit is that token."""

    def items(template):
        return [{"SpecialToken" if name.isdigit() else "Sequence": {"id": name}} for name in template]

    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(byte_pieces())}, "merges": []}
    step = {"type": "TemplateProcessing", "single": items(single), "pair": items(pair)}
    step["special_tokens"] = {name: {"ids": [int(name)]} for name in "12"}
    words = {"type": "ByteLevel", "add_prefix_space": False}
    return write_folder(folder, {"model": model, "pre_tokenizer": words, "post_processor": step}, scores)


@pytest.mark.parametrize(
    ("single", "pair", "separator"), [("1A", "1A1B", 1), ("1A2", "1A21B2", 1), ("A2", "A2B2", None)]
)
def test_convert_keeps_what_parts_a_pair(tmp_path, single, pair, separator):
    skiff("convert", write_pair_folder(tmp_path / "model", single, pair), tmp_path / "out.gguf")
    keys = {name: field.contents() for name, field in gguf.GGUFReader(tmp_path / "out.gguf").fields.items()}
    assert keys.get("tokenizer.ggml.seperator_token_id") == separator
    assert keys.get("tokenizer.ggml.add_sep_token", False) == (separator is not None)


@pytest.mark.parametrize(("single", "pair", "cause"), [("A2", "AB2", "[2], not []"), ("A", "A12B", "[2], not [1, 2]")])
def test_convert_refuses_a_pair_that_gguf_cannot_part(tmp_path, single, pair, cause):
    assert cause in refusal("convert", write_pair_folder(tmp_path / "ranks", single, pair), tmp_path / "out.gguf")
    skiff("convert", write_pair_folder(tmp_path / "writes", single, pair, scores=False), tmp_path / "out.gguf")
