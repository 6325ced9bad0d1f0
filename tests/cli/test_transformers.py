"""Folders that transformers writes give the logits that it computes. Runs where PyTorch is installed."""

import json

import pytest

from harness import logits_of, refusal, relative_error, vectors_of

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "llama": {"rope_parameters": LLAMA_3_ROPE},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_folder(tmp_path, device, family):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(SIZES["vocab_size"], (1, 100))
    with torch.no_grad():
        # The initial weights are too small, and norms and biases too regular, to show a fault.
        for name, values in model.named_parameters():
            values.normal_(1.0 if "norm" in name else 0.0, 0.15)
        expected = model(tokens).logits[0].numpy()
    model.save_pretrained(tmp_path / "model", max_shard_size="100KB")

    for batch in (0, 1):
        logits = logits_of(tmp_path, tokens[0].tolist(), "-m", tmp_path / "model", "-dev", device, "-ub", batch)
        assert relative_error(logits, expected) < 0.005


def save_with_letters(model, folder):
    """Randomizes the model, and saves it with a WordPiece tokenizer, which it returns."""
    torch.manual_seed(1)
    for name, values in model.eval().requires_grad_(False).named_parameters():
        values.normal_(1.0 if "norm.weight" in name.lower() else 0.0, 0.15)
    model.save_pretrained(folder)
    pieces = ["[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
    tokenizer = tokenizers.BertWordPieceTokenizer({piece: token for token, piece in enumerate(pieces)})
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_random_classifier(tmp_path, device, family):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, num_labels=3, hidden_act="relu" if family == "bert" else "silu"
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    pair = save_with_letters(model, tmp_path).encode("a b c", "d e f g h")
    types = {"token_type_ids": torch.tensor([pair.type_ids])} if family == "bert" else {}
    expected = model(torch.tensor([pair.ids]), **types).logits.numpy()
    assert relative_error(vectors_of("rerank", ["a b c\td e f g h"], "-m", tmp_path, "-dev", device), expected) < 0.005


def test_random_decoder_for_embeddings(tmp_path, device):
    """Laid out as Qwen3-Embedding is: no output matrix, and the last token's state."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("qwen3", **SIZES))
    tokenizer = save_with_letters(model, tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    texts = ["a b c", "h g " * 50]
    states = [model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0, -1] for text in texts]
    actual = vectors_of("embed", texts, "-m", tmp_path, "-dev", device, "-ub", 40)
    assert relative_error(actual, torch.stack(states).numpy()) < 0.005
    assert "no output matrix" in refusal("run", "-m", tmp_path, "-p", "a")
