#!/usr/bin/env python3
"""Runs a table of benchmarks for Skiff and for any llama-bench programs, in turn, and prints Markdown or JSON.

    bench/compare.py gpu --8b 8b.gguf --1b 1b.gguf --peer llama.cpp=path/to/llama-bench
    bench/compare.py cpu --1b 1b.gguf --peer llama.cpp=llama-bench --peer 'ik=ik/llama-bench -rtr 1'

Rows whose model is not given are left out. Needs only Python's standard library.
"""

import argparse
import json
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    prompt: int = 0
    generated: int = 0
    depth: int = 0
    step: int = 1
    sequences: int = 1
    cache: str = "q4_0"


TABLES = {
    "gpu": [
        Case("generate, depth 0", "8b", generated=128),
        Case("generate, depth 16,384", "8b", generated=128, depth=16384),
        Case("generate, depth 65,536", "8b", generated=128, depth=65536),
        Case("generate, depth 16,384, q8_0 cache", "8b", generated=128, depth=16384, cache="q8_0"),
        Case("4 tokens a step, depth 16,384", "8b", generated=128, depth=16384, step=4),
        Case("16 tokens a step, depth 16,384", "8b", generated=128, depth=16384, step=16),
        Case("32 sequences of 2,048, generate", "8b", generated=128, depth=2048, sequences=32),
        Case("prompt 512", "8b", prompt=512),
        Case("prompt 4,096", "8b", prompt=4096),
        Case("prompt 512 at depth 16,384", "8b", prompt=512, depth=16384),
        Case("1B shapes, generate, depth 0", "1b", generated=128),
    ],
    "cpu": [
        Case("prompt 256", "1b", prompt=256),
        Case("prompt 4,096", "1b", prompt=4096),
        Case("generate, depth 0", "1b", generated=32),
        Case("generate, depth 4,096", "1b", generated=32, depth=4096),
    ],
}


class BenchError(Exception):
    pass


@dataclass
class Result:
    command: str = ""
    samples: list[float] = field(default_factory=list)  # tokens/s
    records: list[dict[str, Any]] = field(default_factory=list)  # as the program printed them
    error: str | None = None


def run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise BenchError(f"exit code {done.returncode}: {' '.join(done.stderr.strip().splitlines()[-1:])}")
    return done.stdout


def last_record(output: str) -> dict[str, Any]:
    """Some programs print other lines around their JSON."""
    for match in reversed(list(re.finditer(r"^\s*\{", output, re.MULTILINE))):
        try:
            record: dict[str, Any] = json.JSONDecoder().raw_decode(output, match.end() - 1)[0]
        except ValueError:
            continue
        if "samples_ts" in record or "speed_tg" in record:
            return record
    raise BenchError("it printed no result")


def shared_flags(case: Case, model: str, settings: argparse.Namespace) -> list[Any]:
    device = ["-ngl", 999] if settings.table == "gpu" else ["-ngl", 0, "-t", settings.threads]
    return ["-m", model, "-ctk", case.cache, "-ctv", case.cache, *device]


@dataclass
class Skiff:
    program: list[str]

    def command(self, case: Case, flags: list[Any], repetitions: int) -> list[Any] | None:
        sizes = ["-p", case.prompt, "-n", case.generated, "-d", case.depth, "--step", case.step, "-npl", case.sequences]
        return [self.program[0], "bench", *flags, *sizes, "-r", repetitions, "-o", "json", *self.program[1:]]


@dataclass
class Peer:
    program: list[str]

    def __post_init__(self) -> None:
        usage = subprocess.run([self.program[0], "--help"], capture_output=True, text=True, errors="replace")
        self.has_depth_flag = "--n-depth" in usage.stdout + usage.stderr

    def command(self, case: Case, flags: list[Any], repetitions: int) -> list[Any] | None:
        if case.sequences > 1:
            return self.batched_command(case, flags)
        # llama-bench has no steps of several tokens. A prompt of that size is the same work but for the logits.
        prompt, generated = (case.step, 0) if case.step > 1 else (case.prompt, case.generated)
        sizes: list[Any] = ["-p", prompt, "-n", generated]
        if case.depth and self.has_depth_flag:
            sizes += ["-d", case.depth]
        elif case.depth and generated:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{case.depth},{generated}"]  # ik_llama.cpp's spelling
        elif case.depth:
            return None
        return [self.program[0], *flags, *sizes, "-fa", 1, "-r", repetitions, "-o", "json", *self.program[1:]]

    def batched_command(self, case: Case, flags: list[Any]) -> list[Any] | None:
        program = Path(self.program[0]).with_name("llama-batched-bench")
        if not program.exists():
            return None
        context = case.sequences * (case.depth + case.generated)
        sizes = ["-c", context, "-npp", case.depth, "-ntg", case.generated, "-npl", case.sequences]
        return [program, *flags, *sizes, "-fa", "on", "--output-format", "jsonl"]


def measure(engine: Skiff | Peer, case: Case, settings: argparse.Namespace, result: Result) -> None:
    words = engine.command(case, shared_flags(case, vars(settings)[case.model], settings), settings.repetitions)
    if words is None:
        return
    command = [str(word) for word in words]
    result.command = shlex.join(command)
    print(result.command, file=sys.stderr, flush=True)
    try:
        record = last_record(run(command))
        if settings.table == "gpu" and str(record.get("backends")).lower() == "cpu":
            raise BenchError("it ran on the CPU")
        result.records.append(record)
        result.samples += record["samples_ts"] if "samples_ts" in record else [record["speed_tg"]]
    except BenchError as error:
        result.error = str(error)
        print(f"failed: {error}", file=sys.stderr)


def speed_cell(result: Result) -> str:
    if result.error or not result.samples:
        return "failed" if result.error else "n/a"
    mean = statistics.mean(result.samples)
    digits = 1 if mean < 1000 else 0
    spread = f" ± {statistics.stdev(result.samples):,.{digits}f}" if len(result.samples) > 1 else ""
    return f"{mean:,.{digits}f}{spread}"


def ratio_cell(ours: Result, theirs: Result) -> str:
    if any(result.error or not result.samples for result in (ours, theirs)):
        return ""
    return f"{statistics.mean(ours.samples) / statistics.mean(theirs.samples):.2f}"


def markdown(results: dict[Case, dict[str, Result]], peers: list[str]) -> str:
    titles = ["Case (tokens/s)", "Skiff", *(title for peer in peers for title in (peer, f"Skiff / {peer}"))]
    rows = [titles, ["---", *["---:"] * (len(titles) - 1)]]
    for case, row in results.items():
        rows.append([case.name, speed_cell(row["Skiff"])])
        for peer in peers:
            rows[-1] += [speed_cell(row[peer]), ratio_cell(row["Skiff"], row[peer])]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def program_of(text: str) -> list[str]:
    words = shlex.split(text)
    if not words or not (path := shutil.which(str(Path(words[0]).expanduser()) if text[0] == "~" else words[0])):
        raise argparse.ArgumentTypeError(f"'{text}' does not start with a program")
    return [path, *words[1:]]


def peer_of(text: str) -> tuple[str, list[str]]:
    name, separator, program = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=PROGRAM")
    return name, program_of(program)


def count_of(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def main() -> int:
    built = shlex.quote(str(Path(__file__).resolve().parent.parent / "build/skiff"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--8b", metavar="GGUF", help="a model with Llama-3.1-8B's shapes")
    parser.add_argument("--1b", metavar="GGUF", help="a model with Llama-3.2-1B's shapes")
    parser.add_argument("--skiff", type=program_of, default=built, metavar="'PROGRAM [FLAGS]'")
    parser.add_argument("--peer", type=peer_of, action="append", default=[], metavar="'NAME=PROGRAM [FLAGS]'")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose name holds this")
    parser.add_argument("-t", "--threads", type=count_of, default=2, help="for the CPU table (default: 2)")
    parser.add_argument("-r", "--repetitions", type=count_of, default=3, help="in each run (default: 3)")
    parser.add_argument("--rounds", type=count_of, default=1, help="how often the programs take turns on each row")
    parser.add_argument("-o", "--output", choices=["md", "json"], default="md")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON here, after each row")
    settings = parser.parse_args()

    cases = [case for case in TABLES[settings.table] if vars(settings)[case.model] and settings.only in case.name]
    if not cases:
        parser.error("no row is left to run: give the table's models with --8b or --1b, and check --only")
    engines: dict[str, Skiff | Peer] = {"Skiff": Skiff(settings.skiff)}
    engines |= {name: Peer(program) for name, program in settings.peer}
    if len(engines) != 1 + len(settings.peer):
        parser.error("each program needs a name of its own")

    results: dict[Case, dict[str, Result]] = {}
    report = []
    for case in cases:
        row = results[case] = {name: Result() for name in engines}
        for _ in range(settings.rounds):
            for name, engine in engines.items():
                measure(engine, case, settings, row[name])
        report.append({**asdict(case), "results": {name: asdict(result) for name, result in row.items()}})
        if settings.json:
            settings.json.write_text(json.dumps(report, indent=1) + "\n")
    print(markdown(results, list(engines)[1:]) if settings.output == "md" else json.dumps(report, indent=1))
    return int(any(result.error for row in results.values() for result in row.values()))


if __name__ == "__main__":
    sys.exit(main())
