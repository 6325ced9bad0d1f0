#!/usr/bin/env python3
"""Times `skiff run` with and without speculation, in turn, on a task that copies and on tasks that do not.

    bench/speculation.py --model='-hf HuggingFaceTB/SmolLM2-135M-Instruct'
    bench/speculation.py --model='-m 8b.gguf' --drafter='-md 1b.gguf'

Prints Markdown. Needs only Python's standard library.
"""

import argparse
import re
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass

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


def run_pair(command: list[str], drafter: list[str], drafted_first: bool) -> tuple[Run, Run]:
    if drafted_first:
        drafted = run(command + drafter)
        return run(command), drafted
    return run(command), run(command + drafter)


def measure(command: list[str], drafter: list[str], repetitions: int) -> list[str]:
    pairs = [run_pair(command, drafter, drafted_first=index % 2 == 1) for index in range(repetitions)]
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
    options = parser.parse_args()
    if options.repetitions < 1:
        parser.error("-r must be at least 1")

    print("| Task | Tokens | Plain, tokens/s | Drafted, tokens/s | Ratio | Guesses accepted | Same text |")
    print("|---|---|---|---|---|---|---|")
    for task in options.task or TASKS:
        command = [options.skiff, "run", *shlex.split(options.model), "-n", str(options.tokens), *TASKS[task]]
        cells = measure(command, shlex.split(options.drafter), options.repetitions)
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
