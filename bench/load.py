#!/usr/bin/env python3
"""Times a server over HTTP: many clients at once, and the first token of a long prompt that is repeated.

    bench/load.py --model='-m 8b.gguf -ctk q4_0 -ctv q4_0'
    bench/load.py --address 127.0.0.1:8080      # a server that is running, such as llama-server

Prints Markdown. Needs only Python's standard library.
"""

import argparse
import random
import shlex
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from serving import Client, Server


def arrival_times(server: Client, prompt: list[int], tokens: int) -> list[float]:
    """One for each token. The events are only counted, so that the client keeps up."""
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    times = [time.perf_counter() for line in server.lines("/completion", request) if b'"stop":false' in line]
    if len(times) != tokens:
        raise RuntimeError(f"{len(times)} tokens came, of {tokens}")
    return times


def speed_together(server: Client, prompts: list[list[int]], tokens: int) -> float:
    """Tokens a second, from when the last client gets its first token until the first gets its last."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(lambda prompt: arrival_times(server, prompt, tokens), prompts))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    if end <= start:
        raise RuntimeError("the clients never ran all at once: raise --tokens, or the server's -np and -c")
    return sum(start < moment <= end for times in streams for moment in times) / (end - start)


def first_token_seconds(server: Client, prompt: list[int]) -> float:
    start = time.perf_counter()
    return arrival_times(server, prompt, 1)[0] - start


def row(case: str, samples: list[float], unit: str) -> str:
    return f"| {case} | {statistics.median(samples):,.1f} {unit} | {min(samples):,.1f} to {max(samples):,.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="flags for skiff serve")
    source.add_argument("--address", help="HOST:PORT")
    parser.add_argument("--skiff", default="build/skiff")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in each client's prompt")
    parser.add_argument("--tokens", type=int, default=512, help="tokens in each answer")
    parser.add_argument("--long-prompt", type=int, default=16384, help="tokens in the repeated prompt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    # Room for every answer, so that nothing spills unless --model has a smaller -c.
    answers = (options.rounds + 1) * (options.tokens + 128)
    cache = options.clients * (options.prompt + answers) + options.long_prompt + 1024
    flags = ["-np", options.clients, "-c", cache, *shlex.split(options.model or "")]
    with nullcontext(Client(options.address)) if options.address else Server(options.skiff, flags) as server:
        draw = random.Random(1)
        vocabulary = range(server.json("/v1/models")["data"][0]["meta"]["n_vocab"])
        prompts = [draw.choices(vocabulary, k=options.prompt) for _ in range(options.clients)]
        long_prompt = draw.choices(vocabulary, k=options.long_prompt)
        # The first of each computes the prompts, and compiles kernels.
        firsts = [1e3 * first_token_seconds(server, long_prompt) for _ in range(options.rounds + 2)]
        speeds = [speed_together(server, prompts, options.tokens) for _ in range(options.rounds + 1)]

    print("| Case | Median | Range |\n|---|--:|--:|")
    print(row(f"{options.clients} clients, prompts of {options.prompt} tokens", speeds[1:], "tokens/s"))
    print(row(f"First token of a repeated prompt of {options.long_prompt}", firsts[2:], "ms"))


if __name__ == "__main__":
    main()
