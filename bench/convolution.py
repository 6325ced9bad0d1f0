#!/usr/bin/env python3
"""Times ResNet-50's 3 x 3 convolutions with f16 filters at batch 32 in Skiff and in cuDNN, through PyTorch.

Skiff's times come from bench_kernels, which checks its results. Its images are f32, and cuDNN's f16 in either order.
Both are timed between two events of a recorded graph, so that the host's pace does not show. Prints Markdown.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

import torch


def cudnn_microseconds(channels: int, side: int, stride: int, order: torch.memory_format) -> float:
    images, filters = (
        torch.randn(shape, device="cuda", dtype=torch.float16).contiguous(memory_format=order)
        for shape in ((32, channels, side, side), (channels, channels, 3, 3))
    )
    torch.nn.functional.conv2d(images, filters, stride=stride, padding=1)  # chooses the kernel
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        start.record()
        torch.nn.functional.conv2d(images, filters, stride=stride, padding=1)
        end.record()
    samples = []
    for _ in range(25):
        graph.replay()
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end))
    return float(statistics.median(samples)) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default=Path(__file__).resolve().parent.parent / "build/bench_kernels")
    command = [parser.parse_args().bench, "-dev", "cuda", "--filter", "convolution/"]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(report, file=sys.stderr)
    torch.backends.cudnn.benchmark = True
    print("| Image | Stride | Skiff, µs | cuDNN, channels first | Channels last | Share of the faster's speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for *sizes, ours in re.findall(r"^convolution/(\d+)x(\d+)x\d+ stride (\d) +([\d.]+)", report, re.M):
        channels, side, stride = map(int, sizes)
        first, last = (
            cudnn_microseconds(channels, side, stride, order)
            for order in (torch.contiguous_format, torch.channels_last)
        )
        share = min(first, last) / float(ours)
        print(f"| {channels} x {side} x {side} | {stride} | {ours} | {first:.1f} | {last:.1f} | {share:.0%} |")


if __name__ == "__main__":
    main()
