#!/usr/bin/env python3
"""Times causal f16 prompt attention in Skiff and in cuDNN, through PyTorch, on the same GPU.

    bench/attention.py 8b.gguf

Skiff's figure comes from a profile of one whole prompt in one step, whose logits it checks against its plain path.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def skiff_seconds(settings: argparse.Namespace) -> float:
    """The median over the model's layers."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        sizes = [word for flag in ("-p", "-b", "-ub") for word in (flag, str(settings.tokens))]
        command = [settings.skiff, "bench", "-m", settings.model, "-dev", "cuda", *sizes, "-n", "0", "-r", "1"]
        subprocess.run([*command, "--trace", trace], check=True, stdout=sys.stderr)
        events = json.loads(trace.read_text())["traceEvents"]
    return float(statistics.median(event["dur"] for event in events if event.get("cat") == "attention")) * 1e-6


def cudnn_seconds(settings: argparse.Namespace) -> float:
    queries, keys, values = (
        torch.randn(1, heads, settings.tokens, settings.head_size, device="cuda", dtype=torch.float16)
        for heads in (settings.heads, settings.kv_heads, settings.kv_heads)
    )
    events = [torch.cuda.Event(enable_timing=True) for _ in range(34)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for event in events:
            torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
            event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in zip(events[1:], events[2:], strict=False))) * 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--skiff", default=Path(__file__).resolve().parent.parent / "build/skiff")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--heads", type=int, default=32, help="the model's (default: Llama-3.1-8B's)")
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--head-size", type=int, default=128)
    settings = parser.parse_args()

    operations = 4 * settings.head_size * settings.heads * settings.tokens * (settings.tokens + 1) / 2
    ours, theirs = (operations / seconds(settings) / 1e12 for seconds in (skiff_seconds, cudnn_seconds))
    print(f"Skiff {ours:.0f} TFLOP/s, cuDNN {theirs:.0f} TFLOP/s: {ours / theirs:.0%}")


if __name__ == "__main__":
    main()
