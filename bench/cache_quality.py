#!/usr/bin/env python3
"""Measures how far each cache type moves a model's predictions from those of an f16 cache.

    bench/cache_quality.py -m model.gguf -f book.txt -c 8192 --types q4_0 --peer llama.cpp=llama-perplexity

Each program is compared with its own f16 run, over the second half of each chunk. Prints Markdown. Needs only Python's
standard library, and temporary room for two bytes a logit.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# As `skiff perplexity` prints them, and as llama-perplexity does.
DIVERGENCE = re.compile(r"^(?:KL divergence|Mean +KLD:) +(\S+) +(?:\+/-|±) +(\S+)", re.MULTILINE)
SAME_TOP = re.compile(r"^(?:same top token, %|Same top p:) +(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Quality:
    divergence: float
    error: float
    same_top: float


def run(command: list[str], cache: str) -> str:
    """`cache` is one type for both planes, or KEYS/VALUES."""
    keys, _, values = cache.partition("/")
    command = [*command, "-ctk", keys, "-ctv", values or keys]
    print(shlex.join(command), file=sys.stderr)
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    output = (result.stdout + result.stderr).decode(errors="replace")
    if result.returncode != 0:
        sys.exit(f"{command[0]} ended with code {result.returncode}: {output.strip()[-500:]}")
    return output


def measure(command: list[str], caches: list[str]) -> list[Quality]:
    qualities = []
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "--kl-divergence-base", str(Path(folder) / "base.kld")]
        run(command, "f16")
        for cache in caches:
            output = run([*command, "--kl-divergence"], cache)
            divergence, same_top = DIVERGENCE.search(output), SAME_TOP.search(output)
            if not divergence or not same_top:
                sys.exit(f"{command[0]} gave no KL divergence: {output.strip()[-500:]}")
            qualities.append(Quality(float(divergence[1]), float(divergence[2]), float(same_top[1])))
    return qualities


def named_command(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if not name or not command.strip():
        raise argparse.ArgumentTypeError(f"'{text}' is not like llama.cpp=path/to/llama-perplexity")
    return name, shlex.split(command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("-f", "--file", required=True, help="the text")
    parser.add_argument("-c", "--context", type=int, default=8192, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=1)
    parser.add_argument("--types", default="q8_0,q5_1,q5_0,q4_1,iq4_nl,q4_0", help="each TYPE or KEYS/VALUES")
    parser.add_argument("--skiff", default="build/skiff", help="the program")
    parser.add_argument("--flags", default="", help="more for Skiff, as in --flags='-dev cuda -ub 1'")
    parser.add_argument("--peer", type=named_command, action="append", default=[], metavar="NAME=COMMAND")
    options = parser.parse_args()

    caches = options.types.split(",")
    shared = ["-m", options.model, "-f", options.file, "-c", str(options.context), "--chunks", str(options.chunks)]
    ours = measure([options.skiff, "perplexity", *shared, *shlex.split(options.flags)], caches)
    peers = [(name, measure([*command, *shared, "-fa", "on"], caches)) for name, command in options.peer]

    print("| Cache | Program | KL divergence | Same top token | Skiff's divergence over this |\n|---|---|--:|--:|--:|")
    for index, cache in enumerate(caches):
        for name, qualities in [("Skiff", ours), *peers]:
            own = qualities[index]
            ratio = f"{ours[index].divergence / own.divergence:.2f}" if qualities is not ours and own.divergence else ""
            print(f"| `{cache}` | {name} | {own.divergence:.5f} ± {own.error:.5f} | {own.same_top:.1f}% | {ratio} |")


if __name__ == "__main__":
    main()
