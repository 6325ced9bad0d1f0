"""A tokenizer built as Gemma's are, read from a folder and from a GGUF file, against the tokenizers package."""

import json

import gguf
import pytest

from harness import skiff
from tiny_models import finish_file

tokenizers = pytest.importorskip("tokenizers")

SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CORPUS = "the cat sat on  the mat,\n\nand then    the other cat sat on the hat.\n" * 3
TEXT = " then the  cat\n\n\n sat<turn|>     on the é mat, and the 日 other "


def train():
    """Returns the pieces and the merges, some of which reach across spaces and lines."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.train_from_iterator([CORPUS.replace(" ", "▁")], tokenizers.trainers.BpeTrainer(vocab_size=45))
    model = json.loads(tokenizer.to_str())["model"]
    return SPECIAL + BYTES + list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


def write_folder(folder, pieces, merges):
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | sizes))
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return tokenizer


def write_gguf(path, pieces, merges):
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(pieces)
    kinds = dict.fromkeys(SPECIAL, gguf.TokenType.CONTROL) | dict.fromkeys(BYTES, gguf.TokenType.BYTE)
    writer.add_token_types([kinds.get(piece, gguf.TokenType.NORMAL) for piece in pieces])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(2)
    finish_file(writer)


def test_both_forms_give_the_same_ids(tmp_path):
    pieces, merges = train()
    expected = write_folder(tmp_path, pieces, merges).encode(TEXT).ids
    write_gguf(tmp_path / "model.gguf", pieces, merges)
    for model in (tmp_path, tmp_path / "model.gguf"):
        assert json.loads(skiff("tokenize", "-m", model, "--stdin", "--ids", stdin=TEXT).stdout) == expected
