"""Mixtures of experts that transformers writes give the logits that it computes. Runs where PyTorch is installed."""

import json

import pytest

from harness import logits_of, relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "num_experts_per_tok": 2,
}
UNTRUNCATED_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
}
QWEN = {"num_experts": 5, "moe_intermediate_size": 40, "head_dim": 32}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 24}),
    "qwen3_moe": ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
    "qwen3_moe_with_a_dense_layer": ("qwen3_moe", {**QWEN, "norm_topk_prob": False, "mlp_only_layers": [1]}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "head_dim": 32, "sliding_window": 24, "rope_parameters": UNTRUNCATED_YARN},
    ),
    "gpt_oss_with_other_layer_types": (
        "gpt_oss",
        {"num_local_experts": 4, "sliding_window": 24, "layer_types": ["full_attention"] + 2 * ["sliding_attention"]},
    ),
}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_model(name):
    torch.manual_seed(1)
    family, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter, values in model.named_parameters():
        values.normal_(1.0 if "norm" in parameter else 0.0, 0.15)
    return model


def assert_same_logits(model, folder, device, tolerance):
    tokens = torch.randint(SIZES["vocab_size"], (1, 100))
    expected = model(tokens).logits[0].numpy()
    for batch in (0, 1):
        logits = logits_of(folder, tokens[0].tolist(), "-m", folder / "model", "-dev", device, "-ub", batch)
        assert relative_error(logits, expected) < tolerance


# Checkpoints have a matrix for each expert. transformers 5 stacks them, and can save either form.
@pytest.mark.parametrize("as_checkpoint", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_random_folder(tmp_path, device, name, as_checkpoint):
    model = random_model(name)
    model.save_pretrained(tmp_path / "model", max_shard_size="200KB", save_original_format=as_checkpoint)
    assert_same_logits(model, tmp_path, device, 0.005)


def test_mxfp4_folder(tmp_path, device):
    model = random_model("gpt_oss")
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        weights = tensors.pop(name)
        experts, inputs, outputs = weights.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(120, 123, codes.shape[:-1])
        weights.copy_((torch.tensor(E2M1)[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).transpose(1, 2))
        tensors[name + "_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[name + "_scales"] = exponents.to(torch.uint8)
    (tmp_path / "model").mkdir()
    safetensors.save_file(tensors, tmp_path / "model/model.safetensors")
    config = {**model.config.to_dict(), "quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    # Quantized weights meet activations rounded to 8 bits.
    assert_same_logits(model, tmp_path, device, 0.02)
