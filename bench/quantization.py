#!/usr/bin/env python3
"""Quantizes a model to each mix, and measures the file's size, its KL divergence from the model, and the CPU time.

    bench/quantization.py model-f16.gguf calibration.txt test.txt --plot docs/quantization.svg
    bench/quantization.py model-f16.gguf calibration.txt test.txt --peer path/to/llama-quantize --mixes Q4_K_M,IQ4_XS

Both programs get the same importance matrix, and Skiff scores every file. Prints Markdown. The plot needs matplotlib.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIXES = "Q8_0,Q6_K,Q5_K_M,Q4_K_M,IQ4_XS,Q3_K_M,IQ3_XXS,Q2_K,IQ2_XS,IQ1_M"
PEER_MIXES = "Q4_K_M,IQ4_XS,IQ2_XS"
OURS, PEER = "Skiff", "llama-quantize"
# Across the curve, so that neighbours stay apart.
LABEL: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "va": "center", "size": 9}
LABEL |= {"rotation": 25, "rotation_mode": "anchor"}


@dataclass(frozen=True)
class Measurement:
    mix: str
    maker: str
    megabytes: float
    divergence: float
    uncertainty: float
    seconds: float


def run(*words: object) -> tuple[str, float]:
    """What a command printed, and its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, errors="replace")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode != 0:
        sys.exit(f"{words[0]} failed: {result.stderr[-2000:]}")
    return result.stdout, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(settings: argparse.Namespace, folder: Path) -> list[Measurement]:
    importance, base, small = folder / "imatrix.gguf", folder / "base.kld", folder / "small.gguf"
    skiff, model, threads = settings.skiff, settings.model, settings.threads
    limits = ["--chunks", settings.chunks, "-t", threads]
    run(skiff, "imatrix", "-m", model, "-f", settings.calibration, "-o", importance, *limits)
    run(skiff, "perplexity", "-m", model, "-f", settings.test, "--kl-divergence-base", base, *limits)
    measurements = []
    for mix in settings.mixes.split(","):
        makers = {OURS: [skiff, "quantize"]}
        if settings.peer and mix in settings.peer_mixes.split(","):
            makers[PEER] = [settings.peer]
        for maker, program in makers.items():
            _, seconds = run(*program, "--imatrix", importance, model, small, mix, threads)
            scores, _ = run(skiff, "perplexity", "-m", small, "--kl-divergence-base", base, "--kl-divergence", *limits)
            found = re.search(r"KL divergence\s+(\S+) \+/- (\S+)", scores)
            if not found:
                sys.exit(f"no KL divergence in: {scores}")
            size = small.stat().st_size / 1e6
            measurements.append(Measurement(mix, maker, size, float(found[1]), float(found[2]), seconds))
            print(measurements[-1], file=sys.stderr)
    return measurements


def table(measurements: list[Measurement]) -> str:
    lines = ["| Mix | Made by | MB | KL divergence | CPU seconds |", "|---|---|--:|--:|--:|"]
    for row in measurements:
        divergence = f"{row.divergence:#.3g} ± {row.uncertainty:.1g}"
        lines.append(f"| `{row.mix}` | {row.maker} | {row.megabytes:.1f} | {divergence} | {row.seconds:.1f} |")
    return "\n".join(lines)


def plot(measurements: list[Measurement], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for maker, style in ((OURS, "o-"), (PEER, "x")):
        rows = sorted((row for row in measurements if row.maker == maker), key=lambda row: row.megabytes)
        if rows:
            axes.plot([row.megabytes for row in rows], [row.divergence for row in rows], style, label=maker)
    for row in measurements:
        if row.maker == OURS:
            axes.annotate(row.mix, (row.megabytes, row.divergence), (-5, -5), **LABEL)
    axes.set(title=title, xlabel="file size in MB", ylabel="KL divergence from 16 bits", yscale="log")
    axes.margins(x=0.13, y=0.1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Creator": None, "Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file of 16 bits")
    parser.add_argument("calibration", type=Path, help="the text for the importance matrix")
    parser.add_argument("test", type=Path, help="the text to score")
    parser.add_argument("--skiff", default="build/skiff")
    parser.add_argument("--peer", help="llama-quantize")
    parser.add_argument("--mixes", default=MIXES)
    parser.add_argument("--peer-mixes", default=PEER_MIXES, help="those of them that the peer makes too")
    parser.add_argument("--chunks", type=int, default=64, help="the most chunks of 512 tokens from each text")
    parser.add_argument("-t", "--threads", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--title", default="")
    settings = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        measurements = measure(settings, Path(folder))
    print(table(measurements))
    if settings.plot:
        plot(measurements, settings.title, settings.plot)


if __name__ == "__main__":
    main()
