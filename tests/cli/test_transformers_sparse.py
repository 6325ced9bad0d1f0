"""The types with sparse attention, against transformers. Runs where PyTorch is installed."""

import pytest

from harness import refusal
from test_transformers_families import MIXTURE, SIZES, SLIDING, YARN, assert_matches, rewrite_config, text_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = 80
INDEXED, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
INDEXER = {"index_n_heads": 12, "index_head_dim": 24, "index_topk": 10}
DEEPSEEK_4 = INDEXER | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 40,
    "qk_rope_head_dim": 10,
    "q_lora_rank": 48,
    "o_groups": 2,
    "o_lora_rank": 24,
    "sliding_window": 6,
    "index_topk": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
    "swiglu_limit": 1.5,
    "rope_theta": 300.0,
    "compress_rope_theta": 2000.0,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
}
PUBLISHED_DEEPSEEK_4 = DEEPSEEK_4 | {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1}
QWEN_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
    "ple_layer_ids": [3],
    "ple_embed_dim": 48,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 12,
}
CASES = {
    "deepseek_v32": MIXTURE
    | INDEXER
    | {"n_group": 2, "topk_group": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": MIXTURE | INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": DEEPSEEK_4
    | {
        "hc_mult": 3,
        "layer_types": [HEAVY, SLIDING, INDEXED],
        "compress_rates": {INDEXED: 3, HEAVY: 10},
        "mlp_layer_types": ["hash_moe"] * 3,
    },
    "qwen4_exp_text": QWEN_4 | {"output_gate_type": None},
}


class NearTies(torch.overrides.TorchFunctionMode):
    """Finds the tokens for which rounding could change a router's or an indexer's choice."""

    def __init__(self):
        super().__init__()
        self.found = torch.zeros(TOKENS, dtype=torch.bool)

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = arguments[0], options.get("k") or arguments[1]
            if k < scores.shape[-1]:
                best = scores.sort(descending=True).values
                size = scores.nan_to_num(neginf=0).abs().amax(-1)
                self.found |= (best[..., k - 1] - best[..., k] <= 0.002 * size).reshape(TOKENS, -1).any(-1)
        return function(*arguments, **options)


def save_random(kind, config, folder):
    """Returns tokens without near ties, and their logits."""
    torch.manual_seed(1)
    model = kind.from_config(config).eval()
    tokens = torch.randint(1, SIZES["vocab_size"], (1, TOKENS))
    tokens[0, [20, 41, 42]] = SIZES["eos_token_id"]
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if "tid2eid" in name:
                values.random_(config.n_routed_experts)
            elif values.is_floating_point():
                is_factor = ("norm" in name or "scale" in name) and (
                    "qwen" not in config.model_type or "linear_attn" in name
                )
                values.normal_(1.0 if is_factor else 0.0, 0.15)
        for _ in range(5 * TOKENS):
            with NearTies() as ties:
                logits = model(input_ids=tokens, use_cache=False).logits[0].numpy()
            if not ties.found.any():
                model.save_pretrained(folder / "model")
                return tokens[0].tolist(), logits
            tokens[0, ties.found] = torch.randint(2, SIZES["vocab_size"], (int(ties.found.sum()),))
    pytest.fail("near ties remain")


@pytest.mark.parametrize("case", CASES)
def test_random_folder(tmp_path, device, case):
    config = text_config(case, CASES[case])
    assert_matches(tmp_path, device, *save_random(transformers.AutoModelForCausalLM, config, tmp_path))


def test_deepseek4_as_published(tmp_path, device):
    reference = save_random(
        transformers.AutoModelForCausalLM, text_config("deepseek_v4", PUBLISHED_DEEPSEEK_4), tmp_path
    )

    def respell(settings):
        for key in ("rope_parameters", "partial_rotary_factor", "layer_types", "mlp_layer_types", "compress_rates"):
            del settings[key]
        settings |= PUBLISHED_DEEPSEEK_4

    rewrite_config(tmp_path, respell)
    assert_matches(tmp_path, device, *reference)
    rewrite_config(tmp_path, lambda settings: settings.update(scoring_func="tanh"))
    assert "scoring_func" in refusal("logits", "-m", tmp_path / "model", "--tokens", "1", "-o", tmp_path / "out")


def test_qwen4_as_published(tmp_path, device):
    """It comes with a vision tower, and may list its end tokens."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    text = text_config("qwen4_exp_text", QWEN_4 | {"eos_token_id": [1, 5]})
    config = transformers.Qwen4ExpConfig(text_config=text, vision_config=vision)
    assert_matches(tmp_path, device, *save_random(transformers.AutoModelForImageTextToText, config, tmp_path))
    rewrite_config(tmp_path, lambda settings: settings["text_config"].update(ple_layer_ids=[1]))
    assert "layer_multipliers is missing" in refusal("inspect", "-m", tmp_path / "model")
