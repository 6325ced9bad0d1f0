"""Prediction heads in folders, under their makers' names. transformers makes the models, but has no such heads."""

import json

import numpy as np
import pytest

from harness import logits_of, skiff
from test_transformers_families import FULL, HYBRID_EXPERTS, MIXTURE, SLIDING, rewrite_config, save_random, text_config
from test_transformers_sparse import DEEPSEEK_4, INDEXER, QWEN_4
from tiny_models import byte_pieces

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

WIDTH = 64
EYE, ZEROS = torch.eye(WIDTH), torch.zeros(WIDTH, WIDTH)
LATENT_MIXTURE = MIXTURE | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
AFTER_THE_LAYERS = (
    {"model.layers.0.": "model.layers.1.", "model.norm.": "model.layers.1.shared_head.norm."},
    {"model.layers.1.eh_proj": torch.hstack([EYE, ZEROS])}
    | {f"model.layers.1.{name}": torch.ones(WIDTH) for name in ("enorm", "hnorm")},
)
QWEN = (
    {"model.layers.0.": "mtp.layers.0.", "model.norm.": "mtp.norm."},
    {"mtp.fc": torch.hstack([EYE, ZEROS])}
    | {f"mtp.pre_fc_norm_{name}": torch.zeros(WIDTH) for name in ("embedding", "hidden")},
)
# The settings, the tensors that the head copies, and its own.
CASES = {
    "deepseek_v3": (LATENT_MIXTURE, *AFTER_THE_LAYERS),
    "glm_moe_dsa": (LATENT_MIXTURE | INDEXER, *AFTER_THE_LAYERS),
    "qwen3_next": (HYBRID_EXPERTS | {"layer_types": [FULL]}, *QWEN),
    "qwen3_5_moe_text": (HYBRID_EXPERTS | {"layer_types": [FULL]}, *QWEN),
    "qwen4_exp_text": (
        QWEN_4 | {"layer_types": [FULL], "ple_layer_ids": []},
        {"model.layers.0.": "mtp.layers.0.", "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer."},
        {"mtp.fc_embedding": EYE, "mtp.fc_hidden": ZEROS, "mtp.pre_fc_norm_embedding": torch.zeros(WIDTH)}
        | {"mtp.pre_fc_norm_hidden": torch.zeros(3 * WIDTH)},
    ),
    "deepseek_v4": (
        DEEPSEEK_4 | {"layer_types": [SLIDING], "mlp_layer_types": ["moe"]},
        {"model.layers.0.": "mtp.0.", "model.norm.": "mtp.0.norm.", "model.hc_head.hc_": "mtp.0.hc_head_"},
        {
            "mtp.0.e_proj": EYE,
            "mtp.0.h_proj": ZEROS,
            "mtp.0.enorm": torch.ones(WIDTH),
            "mtp.0.hnorm": torch.ones(WIDTH),
        },
    ),
}


def save_with_head(kind, folder):
    """The model has one layer. The head is a copy that is handed the plain embedding, so the two compute the same."""
    settings, copies, own = CASES[kind]
    save_random(text_config(kind, settings | {"num_hidden_layers": 1, "vocab_size": 256}), folder)
    rewrite_config(folder, lambda config: config.update(num_nextn_predict_layers=1, eos_token_id=None))
    (folder / "model" / "generation_config.json").unlink()
    path = folder / "model" / "model.safetensors"
    tensors = {name: values.clone() for name, values in safetensors.load_file(path).items()}
    for name, values in list(tensors.items()):
        if "embed" in name:
            values.sign_()
        for source, target in copies.items():
            if name.startswith(source):
                tensors[target + name.removeprefix(source)] = values.clone()
    safetensors.save_file(tensors | {f"{name}.weight": values.clone() for name, values in own.items()}, path)
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(byte_pieces())}, "merges": []}
    words = {"type": "ByteLevel", "add_prefix_space": False}
    (folder / "model" / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": words}))
    return folder / "model"


@pytest.mark.parametrize("kind", CASES)
def test_a_faultless_head_is_accepted(tmp_path, device, kind):
    folder, converted = save_with_head(kind, tmp_path), tmp_path / "model.gguf"
    skiff("convert", folder, converted)
    lent = ["-md", folder] if kind == "deepseek_v4" else []
    for model in ([folder], [converted, *lent]):
        run = ["run", "-m", *model, "-dev", device, "-p", "Some words to start with", "--temp", 0, "-n", 21]
        assert "drafts: 15 of 15 accepted" in skiff(*run, "--spec-type", "draft-mtp").stderr
    skiff("convert", "--no-mtp", folder, converted)
    assert np.array_equal(*(logits_of(tmp_path, [1, 2], "-m", model, "-dev", device) for model in (folder, converted)))
    assert "blk.1." not in skiff("inspect", converted).stdout
