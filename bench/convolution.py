#!/usr/bin/env python3
"""Times ResNet-50's 3 x 3 convolutions with f16 filters at batch 32 in Skiff and in cuDNN, through PyTorch.

Skiff's times come from bench_kernels, which checks its results. Its images are f32, and cuDNN's f16 in either order.
"""

import argparse
import re
import statistics
import subprocess
from pathlib import Path

import torch


def cudnn_microseconds(channels: int, side: int, stride: int, order: torch.memory_format) -> float:
    images, filters = (
        torch.randn(shape, device="cuda", dtype=torch.float16).contiguous(memory_format=order)
        for shape in ((32, channels, side, side), (channels, channels, 3, 3))
    )
    events = [torch.cuda.Event(enable_timing=True) for _ in range(100)]
    for event in events:
        torch.nn.functional.conv2d(images, filters, stride=stride, padding=1)
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in zip(events[1:], events[2:], strict=False))) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default=Path(__file__).resolve().parent.parent / "build/bench_kernels")
    command = [parser.parse_args().bench, "-dev", "cuda", "--filter", "convolution/"]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(report)
    torch.backends.cudnn.benchmark = True
    for name, *sizes, ours in re.findall(r"^(convolution/(\d+)x(\d+)x\d+ stride (\d)) +([\d.]+)", report, re.M):
        channels, side, stride = map(int, sizes)
        first, last = (
            cudnn_microseconds(channels, side, stride, order)
            for order in (torch.contiguous_format, torch.channels_last)
        )
        print(f"{name}: Skiff {ours} µs; cuDNN {first:.1f} with channels first, and {last:.1f} with channels last")


if __name__ == "__main__":
    main()
