"""Small llama models with one token for each byte, written by the gguf package rather than by Skiff."""

import re

import gguf
import numpy as np

BEGIN, END = 256, 257
VOCABULARY = 259
LAYERS = 2
TEMPLATE = (
    "{% for m in messages %}<|begin|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|begin|>assistant\n{% endif %}"
)
SCRIPT = "Hi, é!"


def chat_length(*messages):
    """How many tokens TEMPLATE makes of (role, content) pairs."""
    return sum(len((role + content).encode()) + 3 for role, content in messages) + len("assistant\n") + 1


def byte_pieces():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def random_weights(width=64, queries=64, keys=32):
    random = np.random.default_rng(1)

    def matrix(rows, columns):
        return (random.standard_normal((rows, columns)) / np.sqrt(columns)).astype(np.float16)

    weights = {"token_embd": matrix(VOCABULARY, width) * 8, "output": matrix(VOCABULARY, width)}
    weights["output_norm"] = np.ones(width, np.float32)
    for layer in range(LAYERS):
        shapes = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        shapes |= {"attn_output": (width, queries)}
        shapes |= {"ffn_gate": (64, width), "ffn_up": (64, width), "ffn_down": (width, 64)}
        weights |= {f"blk.{layer}.{name}": matrix(*shape) for name, shape in shapes.items()}
        weights |= {f"blk.{layer}.{name}": np.ones(width, np.float32) for name in ("attn_norm", "ffn_norm")}
    return {f"{name}.weight": values for name, values in weights.items()}


def write_mixture(path, experts=8, used=2):
    """Its experts are q8_0."""
    weights, random, kind = random_weights(), np.random.default_rng(2), gguf.GGMLQuantizationType.Q8_0
    for layer in range(LAYERS):
        weights[f"blk.{layer}.ffn_gate_inp.weight"] = random.standard_normal((experts, 64), np.float32)
        for name in ("gate", "up", "down"):
            del weights[f"blk.{layer}.ffn_{name}.weight"]
            values = random.standard_normal((experts, 64, 64), np.float32) / 8
            weights[f"blk.{layer}.ffn_{name}_exps.weight"] = (gguf.quantize(values, kind), kind)
    return write_model(path, weights, extra={"llama.expert_count": experts, "llama.expert_used_count": used})


def weights_with_successors(successors):
    """Token i is always followed by successors[i]."""
    width = 288
    weights = random_weights(width)
    for name, values in weights.items():
        if "attn_output" in name or "ffn_down" in name:
            values[:] = 0
    weights["token_embd.weight"] = np.eye(len(successors), width, dtype=np.float16)
    weights["output.weight"] = np.zeros((len(successors), width), np.float16)
    weights["output.weight"][successors, range(len(successors))] = 1
    return weights


def scripted_weights():
    """A newline is followed by SCRIPT and END. Any other token is followed by itself, for ever."""
    chain = [*b"\n", *SCRIPT.encode(), END]
    following = dict(zip(chain, chain[1:], strict=False))
    return weights_with_successors([following.get(token, token) for token in range(VOCABULARY)])


def finish_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(
    path, weights, family="llama", template=TEMPLATE, tokenizer=True, context=512, heads=2, extra=None, more_pieces=()
):
    """Of `more_pieces`, those in angle brackets are control tokens."""
    writer = gguf.GGUFWriter(path, family)
    if weights:
        writer.add_context_length(context)
        writer.add_embedding_length(len(weights["output_norm.weight"]))
        writer.add_block_count(LAYERS)
        writer.add_feed_forward_length(64)
        writer.add_head_count(heads)
        writer.add_head_count_kv(1)
        writer.add_key_length(32)
        writer.add_value_length(32)
        writer.add_rope_dimension_count(32)
        writer.add_layer_norm_rms_eps(1e-5)
    if tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        pieces = [*byte_pieces(), "<|begin|>", "<|end|>", "\u0100\u0100", *more_pieces]
        writer.add_token_list(pieces)
        writer.add_token_types(
            [gguf.TokenType.CONTROL if re.fullmatch("<.+>", piece) else gguf.TokenType.NORMAL for piece in pieces]
        )
        writer.add_token_merges(["\u0100 \u0100"])  # two zero bytes: the list may not be empty
        writer.add_bos_token_id(BEGIN)
        writer.add_eos_token_id(END)
        writer.add_add_bos_token(True)
    if template:
        writer.add_chat_template(template)
    for key, value in (extra or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in weights.items():
        values, stored_as = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, values, raw_dtype=stored_as)
    finish_file(writer)
    return path
