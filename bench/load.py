#!/usr/bin/env python3
"""Times a server over HTTP: many clients at once, and the first token of a long prompt that is repeated.

    bench/load.py --model='-m 8b.gguf -ctk q4_0 -ctv q4_0'
    bench/load.py --address 127.0.0.1:8080      # a server that is running, such as llama-server

One token of each timed reply is checked: with all before it computed anew and alone, it must be among the likeliest.
Exact equality would fail, since other sizes of step round otherwise.

Prints Markdown. Needs only Python's standard library.
"""

import argparse
import json
import random
import shlex
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

from serving import Client, Server

LIKELIEST = 100


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    start: float
    times: list[float]
    events: list[bytes]  # parsed only later, so that the client keeps up

    def tokens(self) -> list[int]:
        return [token for event in self.events for token in json.loads(event.removeprefix(b"data: "))["tokens"]]


def greedy_request(prompt: list[int], tokens: int) -> dict[str, object]:
    return {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}


def timed_reply(server: Client, prompt: list[int], tokens: int) -> Reply:
    reply = Reply(prompt, time.perf_counter(), [], [])
    for line in server.lines("/completion", greedy_request(prompt, tokens) | {"stream": True}):
        if b'"stop":false' in line:
            reply.times.append(time.perf_counter())
            reply.events.append(line)
    if len(reply.times) != tokens:
        raise RuntimeError(f"{len(reply.times)} tokens came, of {tokens}")
    return reply


def replies_together(server: Client, prompts: list[list[int]], tokens: int) -> list[Reply]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: timed_reply(server, prompt, tokens), prompts))


def speed_of(replies: list[Reply]) -> float:
    """Tokens a second, from when the last client gets its first token until the first gets its last."""
    start, end = max(reply.times[0] for reply in replies), min(reply.times[-1] for reply in replies)
    if end <= start:
        raise RuntimeError("the clients never ran all at once: raise --tokens, or the server's -np and -c")
    return sum(start < moment <= end for reply in replies for moment in reply.times) / (end - start)


def checked_rank(server: Client, reply: Reply, draw: random.Random) -> int:
    """Of a token in the reply's second half; 1 is the likeliest."""
    tokens = reply.tokens()
    place = draw.randrange(len(tokens) // 2, len(tokens))
    request = greedy_request(reply.prompt + tokens[:place], 1) | {"cache_prompt": False, "n_probs": LIKELIEST}
    likeliest = [
        each["id"] for each in server.json("/completion", request)["completion_probabilities"][0]["top_logprobs"]
    ]
    if tokens[place] not in likeliest:
        raise RuntimeError(f"token {place} of a reply is {tokens[place]}, which is not among the {LIKELIEST} likeliest")
    return likeliest.index(tokens[place]) + 1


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
        firsts = [timed_reply(server, long_prompt, 1) for _ in range(options.rounds + 2)][2:]
        rounds = [replies_together(server, prompts, options.tokens) for _ in range(options.rounds + 1)][1:]
        ranks = [checked_rank(server, reply, draw) for replies in (firsts, *rounds) for reply in replies]

    speeds = [speed_of(replies) for replies in rounds]
    waits = [1e3 * (reply.times[0] - reply.start) for reply in firsts]
    print("| Case | Median | Range |\n|---|--:|--:|")
    print(row(f"{options.clients} clients, prompts of {options.prompt} tokens", speeds, "tokens/s"))
    print(row(f"First token of a repeated prompt of {options.long_prompt}", waits, "ms"))
    print(f"\nOf {len(ranks)} checked tokens, {ranks.count(1)} were the likeliest. The worst rank was {max(ranks)}.")


if __name__ == "__main__":
    main()
