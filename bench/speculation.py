#!/usr/bin/env python3
"""Times `skiff run` with and without speculation, in turn, on a task that copies and on tasks that do not.

    bench/speculation.py --model='-hf HuggingFaceTB/SmolLM2-135M-Instruct'
    bench/speculation.py --model='-m 8b.gguf' --drafter='-md 1b.gguf'

Prints Markdown. Needs only Python's standard library.
"""

import argparse
import re
import resource
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

CODE = '''def summarize(orders):
    """Return the count, the total and the largest of the paid orders."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order.status != "paid":
            continue
        count += 1
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    return {"count": count, "total": round(total, 2), "largest": largest}
'''

GREEDY = ["--temp", "0"]
TASKS = {
    "edit": ["-p", f"```python\n{CODE}```\nRewrite this function with the variable total renamed to amount.", *GREEDY],
    "story": ["-p", "Write a story about a lighthouse keeper.", "-s", "1", "--ignore-eos"],
    # The penalty lets no token come twice, so nothing is ever found.
    "no-repeats": ["-p", "Describe the sea.", *GREEDY, "--ignore-eos", "--repeat-last-n=-1", "--presence-penalty=100"],
}


@dataclass(frozen=True)
class Run:
    text: str
    tokens: int
    speed: float
    drafts: str


def run(command: list[str]) -> Run:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=False)
    timings = re.search(r"generation: (\d+) tokens, ([\d.]+) tokens/s(?: \| drafts: (\d+ of \d+))?", result.stderr)
    if result.returncode != 0 or not timings:
        sys.exit(f"skiff gave no timings: {result.stderr.strip()}")
    return Run(result.stdout, int(timings[1]), float(timings[2]), timings[3] or "0 of 0")


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_by_processor_time(command: list[str]) -> Run:
    """On one thread, less the time of a run that ends with its second token."""
    start = processor_seconds()
    run([*command, "-t", "1", "-n", "2"])
    middle = processor_seconds()
    whole = run([*command, "-t", "1"])
    return replace(whole, speed=(whole.tokens - 2) / (processor_seconds() - middle - (middle - start)))


Timer = Callable[[list[str]], Run]


def run_pair(timed: Timer, command: list[str], drafter: list[str], drafted_first: bool) -> tuple[Run, Run]:
    if drafted_first:
        drafted = timed(command + drafter)
        return timed(command), drafted
    return timed(command), timed(command + drafter)


def measure(timed: Timer, command: list[str], drafter: list[str], repetitions: int) -> list[str]:
    pairs = [run_pair(timed, command, drafter, drafted_first=index % 2 == 1) for index in range(repetitions)]
    ratios = [drafted.speed / plain.speed for plain, drafted in pairs]
    return [
        str(pairs[0][1].tokens),
        f"{statistics.median(plain.speed for plain, _ in pairs):.1f}",
        f"{statistics.median(drafted.speed for _, drafted in pairs):.1f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        pairs[0][1].drafts,
        "yes" if all(plain.text == drafted.text for plain, drafted in pairs) else "no",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skiff", default="build/skiff", help="the program")
    parser.add_argument("--model", required=True, help="the flags for all runs")
    parser.add_argument("--drafter", default="--spec-type ngram-simple", help="the flags that turn speculation on")
    parser.add_argument("--task", action="append", choices=TASKS, help="repeatable (default: all)")
    parser.add_argument("-n", "--tokens", type=int, default=128, help="the most tokens in an answer")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine: time one CPU thread")
    options = parser.parse_args()
    if options.repetitions < 1:
        parser.error("-r must be at least 1")

    print("| Task | Tokens | Plain, tokens/s | Drafted, tokens/s | Ratio | Guesses accepted | Same text |")
    print("|---|---|---|---|---|---|---|")
    for task in options.task or TASKS:
        command = [options.skiff, "run", *shlex.split(options.model), "-n", str(options.tokens), *TASKS[task]]
        timed = run_by_processor_time if options.processor_time else run
        cells = measure(timed, command, shlex.split(options.drafter), options.repetitions)
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
