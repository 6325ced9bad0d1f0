"""Phi-3, Gemma, Mistral, latent attention and recurrent layers, against transformers, where PyTorch is installed."""

import json

import pytest

from harness import logits_of, refusal, relative_error, skiff

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
MISTRAL_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 40,
}
MIXTURE = LATENT | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
GEMMA_3 = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 20, "num_hidden_layers": 3}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "vocab_size_per_layer_input": 96,
    "final_logit_softcapping": 5.0,
}
GEMMA_4_EXPERTS = GEMMA_4 | {
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
MAMBA_2 = {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 64, "chunk_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3,
}
HYBRID_EXPERTS = HYBRID | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def long_rope(pairs):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + pair for pair in range(pairs)]}
    return {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 32} | factors


CASES = {
    "phi3": {"original_max_position_embeddings": 32, "rope_parameters": long_rope(6) | {"partial_rotary_factor": 0.75}},
    "phi3/window": {"sliding_window": 20},
    "mistral": {"sliding_window": 20},
    "ministral": {"head_dim": 16, "sliding_window": 256, "layer_types": [FULL, SLIDING]},
    "ministral3": {"head_dim": 32, "rope_parameters": MISTRAL_YARN},
    "gemma3_text": GEMMA_3 | {"layer_types": [SLIDING, FULL, SLIDING]},
    "gemma4_text/shared": GEMMA_4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
    },
    "gemma4_text/experts": GEMMA_4_EXPERTS,
    "minicpm3": LATENT | {"scale_emb": 5, "scale_depth": 0.9, "dim_model_base": 16, "rope_parameters": long_rope(4)},
    "deepseek_v2/lite": MIXTURE
    | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": MIXTURE
    | {"n_group": 4, "topk_group": 2, "rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": MIXTURE,
    "mamba": {"use_bias": True, "state_size": 12},
    "falcon_mamba": {"use_conv_bias": False, "mixer_rms_eps": 0.1, "tie_word_embeddings": False},
    "mamba2": MAMBA_2,
    "qwen3_next": HYBRID_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": HYBRID | {"attention_bias": True},
    "qwen3_5_moe_text": HYBRID_EXPERTS,
    "mistral4": MIXTURE | {"rope_parameters": MISTRAL_YARN},
}


def save_random(config, folder):
    """Returns some tokens and their logits."""
    torch.manual_seed(1)
    sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    model = kind.from_config(config).eval()
    tokens = torch.randint(2, SIZES["vocab_size"], (1, 100))
    with torch.no_grad():
        for name, values in model.state_dict().items():
            is_factor = ("norm" in name or "scal" in name) and "gemma3" not in config.model_type
            values.normal_(1.0 if is_factor else 0.0, 0.15)
        logits = model(input_ids=tokens).logits[0].numpy()
    model.save_pretrained(folder / "model")
    return tokens[0].tolist(), logits


def assert_matches(folder, device, tokens, expected):
    for batch in (0, 1):
        logits = logits_of(folder, tokens, "-m", folder / "model", "-dev", device, "-ub", batch)
        assert relative_error(logits, expected) < 0.005


def text_config(kind, settings):
    return transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings)))


def rewrite_config(folder, change):
    path = folder / "model" / "config.json"
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("case", CASES)
def test_random_folder(tmp_path, device, case):
    config = text_config(case.split("/")[0], CASES[case])
    assert_matches(tmp_path, device, *save_random(config, tmp_path))


def test_gemma3_as_published(tmp_path, device):
    """It comes with a vision tower, and in the older spelling."""
    older = {
        "sliding_window_pattern": 2,
        "rope_theta": 300.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    }
    text = text_config("gemma3_text", GEMMA_3 | older)
    config = transformers.Gemma3Config(text_config=text, vision_config=VISION)
    reference = save_random(config, tmp_path)

    def respell(settings):
        del settings["text_config"]["rope_parameters"], settings["text_config"]["layer_types"]
        settings["text_config"] |= older

    rewrite_config(tmp_path, respell)
    assert_matches(tmp_path, device, *reference)


def test_gemma4_as_published(tmp_path, device):
    config = transformers.Gemma4Config(text_config=text_config("gemma4_text", GEMMA_4_EXPERTS))
    reference = save_random(config, tmp_path)

    def respell(settings):
        del settings["text_config"]["per_layer_config"]
        settings["text_config"] |= GEMMA_4_EXPERTS

    rewrite_config(tmp_path, respell)
    assert_matches(tmp_path, device, *reference)


def test_gemma4_unified(tmp_path, device):
    settings = {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = transformers.Gemma4UnifiedConfig(text_config=text_config("gemma4_unified_text", GEMMA_4 | settings))
    assert_matches(tmp_path, device, *save_random(config, tmp_path))


def test_mistral_with_a_vision_tower(tmp_path, device):
    text = text_config("mistral", {"sliding_window": None})
    config = transformers.Mistral3Config(
        text_config=text, vision_config=VISION | {"model_type": "pixtral"}, tie_word_embeddings=False
    )
    assert_matches(tmp_path, device, *save_random(config, tmp_path))


def test_qwen3_5_as_published(tmp_path, device):
    """It comes with a vision tower, and a config may give the pattern of layers by its period alone."""
    text = text_config("qwen3_5_moe_text", HYBRID_EXPERTS)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    reference = save_random(config, tmp_path)

    def respell(settings):
        del settings["text_config"]["layer_types"]
        settings["text_config"]["full_attention_interval"] = 2

    rewrite_config(tmp_path, respell)
    assert_matches(tmp_path, device, *reference)


def test_mamba2_as_published(tmp_path, device):
    """Its config has a bare Infinity, which is not JSON."""
    reference = save_random(text_config("mamba2", MAMBA_2), tmp_path)
    rewrite_config(tmp_path, lambda settings: settings.update(time_step_limit=[0.0, float("inf")], note='"Infinity'))
    assert_matches(tmp_path, device, *reference)
    rewrite_config(tmp_path, lambda settings: settings.update(time_step_limit=[0.0, 0.1]))
    assert "time_step_limit" in refusal("inspect", "-m", tmp_path / "model")


@pytest.mark.parametrize(("kind", "name"), [("qwen3_5_text", "Qwen3_5Tokenizer"), ("mamba", "GPTNeoXTokenizer")])
def test_tokenizer_of_a_recurrent_family(tmp_path, kind, name):
    text = "They'LL see नमस्ते, the cafe\u0301 of 2026!\n\n       if x:\n\treturn<|endoftext|> 日本語  "
    tokenizer = getattr(transformers, name)().train_new_from_iterator([text] * 3, 330)
    if kind == "mamba":
        tokenizer.add_tokens([" " * count for count in (2, 3, 4)])
    tokenizer.save_pretrained(tmp_path)
    text_config(kind, {"tie_word_embeddings": True}).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    ids = json.loads(skiff("tokenize", "-m", tmp_path, "--stdin", "--ids", stdin=text).stdout)
    assert ids == tokenizer.encode(text)
