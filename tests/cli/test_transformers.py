"""Folders that transformers writes give the logits that it computes. Runs where PyTorch is installed."""

import pytest

from harness import logits_of, relative_error

torch = pytest.importorskip("torch")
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
