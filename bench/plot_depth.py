#!/usr/bin/env python3
"""Plots generation speed against depth, from the JSON that `skiff bench` and `llama-bench` print with -o json.

bench/plot_depth.py docs/depth.svg Skiff=skiff.json llama.cpp=peer.json

Each file gives a line for each cache type in it. Needs matplotlib.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DASHES = {"q4_0": "solid", "q8_0": "dashdot", "f16": "dashed"}


def generation_speeds(path: Path) -> dict[str, dict[int, float]]:
    """By cache type and depth."""
    speeds: dict[str, dict[int, float]] = defaultdict(dict)
    for record in json.loads(path.read_text()):
        if record["n_prompt"] == 0 and record.get("n_step", 1) == record.get("n_parallel", 1) == 1:
            speeds[record["type_k"]][record["n_depth"]] = record["avg_ts"]
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("results", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--title", default="")
    settings = parser.parse_args()

    plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for index, result in enumerate(settings.results):
        name, _, path = result.partition("=")
        for cache, speeds in generation_speeds(Path(path)).items():
            depths = sorted(speeds)
            style = {"color": f"C{index}", "linestyle": DASHES.get(cache, "dotted"), "marker": "o", "markersize": 4}
            axes.plot(depths, [speeds[depth] for depth in depths], label=f"{name}, {cache} cache", **style)
    axes.set(title=settings.title, xlabel="tokens in the cache", ylabel="generated tokens/s", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper right")
    figure.savefig(settings.output, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
