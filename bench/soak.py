#!/usr/bin/env python3
"""Runs many clients, some of which leave, against `skiff serve` with a cache too small for all.

    bench/soak.py --model='-hf HuggingFaceTB/SmolLM2-135M-Instruct'

Every reply must equal the one that its prompt got alone. At the end no page may be held, and memory must not have
grown in the second half. Needs only Python's standard library.
"""

import argparse
import itertools
import random
import shlex
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from serving import PATIENCE, Client, Server

MEBIBYTE = 1 << 20


@dataclass
class Case:
    request: dict[str, Any]
    tokens: list[int]


def make_cases(server: Client, count: int) -> list[Case]:
    """Prompts that share their starts, each answered alone and from nothing."""
    draw = random.Random(1)
    vocabulary = server.json("/v1/models")["data"][0]["meta"]["n_vocab"]
    starts = [draw.choices(range(vocabulary), k=length) for length in (0, 70, 130)]
    cases = []
    for seed in range(count):
        prompt = draw.choice(starts) + draw.choices(range(vocabulary), k=draw.randint(1, 200))
        request = {"prompt": prompt, "n_predict": draw.randint(1, 70), "seed": seed}
        request |= {"ignore_eos": True, "return_tokens": True}
        cases.append(Case(request, server.json("/completion", request | {"cache_prompt": False})["tokens"]))
    return cases


def visit(server: Client, case: Case, draw: random.Random, exact: bool) -> str:
    manner = draw.choices(["whole", "streamed", "left at once", "left midway"], [3, 3, 1, 1])[0]
    if manner == "left at once":
        with closing(server.send("/completion", case.request | {"stream": draw.random() < 0.5})):
            time.sleep(draw.random() / 20)
        return manner
    wanted = case.tokens[: draw.randint(1, len(case.tokens))] if manner == "left midway" else case.tokens
    if manner == "whole":
        tokens = server.json("/completion", case.request)["tokens"]
    else:
        stream = (token for event in server.events("/completion", case.request) for token in event["tokens"])
        tokens = list(itertools.islice(stream, len(wanted) if manner == "left midway" else None))
    return manner if tokens == wanted or (not exact and len(tokens) == len(wanted)) else "wrong"


def run_clients(server: Client, cases: list[Case], options: argparse.Namespace, half: int) -> Counter[str]:
    end = time.monotonic() + options.seconds / 2

    def client(number: int) -> Counter[str]:
        draw, outcomes = random.Random(2 * number + half), Counter[str]()
        while outcomes.total() < 2 or time.monotonic() < end:
            outcomes[visit(server, draw.choice(cases), draw, not options.inexact)] += 1
        return outcomes

    with ThreadPoolExecutor(options.clients) as pool:
        return sum(pool.map(client, range(options.clients)), Counter())


def metrics_at_rest(server: Client) -> dict[str, float]:
    end = time.monotonic() + PATIENCE
    while (now := server.metrics())["requests_processing"] + now["requests_deferred"] > 0 and time.monotonic() < end:
        time.sleep(0.05)
    return now


def soak(server: Client, options: argparse.Namespace) -> list[str]:
    """Gives what went wrong."""
    cases = make_cases(server, options.prompts)
    outcomes = run_clients(server, cases, options, 0)
    midway = metrics_at_rest(server)
    outcomes += run_clients(server, cases, options, 1)
    end = metrics_at_rest(server)

    print(", ".join(f"{count} {manner}" for manner, count in sorted(outcomes.items())))
    for name in ["tokens_predicted", "requests_cancelled", "preemptions", "spilled_tokens", "restored_tokens"]:
        print(f"{name}: {end[name + '_total']:.0f}")
    before, after = (
        (now["process_resident_private_memory_bytes"] - now["spill_ram_bytes"]) / MEBIBYTE for now in (midway, end)
    )
    print(f"memory, less spilled prefixes: {before:.1f} MiB midway, {after:.1f} MiB at the end")
    faults = {
        "replies were wrong": outcomes["wrong"] > 0,
        "requests never ended": end["requests_processing"] + end["requests_deferred"] > 0,
        "pages leaked": end["kv_cache_tokens"] > 0,
        "memory grew": after > before + options.growth,
        "a budget was passed": max(end["spill_ram_bytes"], end["spill_disk_bytes"] / 2) > options.spill * MEBIBYTE,
        "the cache was never too small": end["preemptions_total"] + end["restored_tokens_total"] == 0,
    }
    return [fault for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skiff", default="build/skiff")
    parser.add_argument("--model", required=True, help="flags for skiff serve")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--spill", type=int, default=64, help="MiB of RAM for evicted prefixes; the disk gets twice")
    parser.add_argument("--growth", type=float, default=32, help="MiB by which memory may grow")
    parser.add_argument("--inexact", action="store_true", help="compare only lengths, without --deterministic")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        flags = ["-np", 8, "-c", 1024, "--cache-ram", options.spill, "--cache-disk", 2 * options.spill]
        flags += ["--slot-save-path", folder, *([] if options.inexact else ["--deterministic"])]
        with Server(options.skiff, [*flags, *shlex.split(options.model)]) as server:
            faults = soak(server, options)
    if faults:
        sys.exit(f"failed: {', '.join(faults)}")


if __name__ == "__main__":
    main()
