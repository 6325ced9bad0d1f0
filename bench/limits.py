#!/usr/bin/env python3
"""Measures how time and memory grow from an input's usual size to ten times that, and how soon a larger one is refused.

    bench/limits.py [-hf NAME]

Each case checks its answer. Memory is the growth of the process's peak. Needs the gguf package and GNU time.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from serving import Server

SENTENCE = "The 3 quick foxes jumped over naïve dogs, twice.\n"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Case:
    name: str
    usual: int
    path: str
    body: Callable[[int], object]
    holds: Callable[[Any, int], bool]
    too_large: int = 0


def tokens_case(name: str, unit: str) -> Case:
    def body(size: int) -> object:
        return {"content": unit * (size // len(unit.encode()))}

    return Case(name, 400_000, "/tokenize", body, lambda answer, size: len(answer["tokens"]) > size / 100, 40 << 20)


def constrained_case(name: str, usual: int, fields: Callable[[int], dict[str, object]], too_large: int = 0) -> Case:
    def body(size: int) -> object:
        return {"messages": HELLO, "max_tokens": 4, "temperature": 0, **fields(size)}

    def holds(answer: Any, _: int) -> bool:
        return bool(answer["usage"]["completion_tokens"] > 0)

    return Case(name, usual, "/v1/chat/completions", body, holds, too_large)


def object_schema(size: int) -> dict[str, object]:
    return {"type": "object", "properties": {f"field_{i}": {"type": "string", "maxLength": 80} for i in range(size)}}


def nested_schema(depth: int) -> object:
    return {"type": "array", "items": nested_schema(depth - 1)} if depth else {"type": "integer"}


def tools(size: int) -> object:
    listed = [{"type": "function", "function": {"name": f"f{i}", "parameters": object_schema(5)}} for i in range(size)]
    return {"messages": HELLO, "tools": listed, "tool_choice": "required"}


def grammar(size: int) -> dict[str, object]:
    rules = [f'r{i} ::= "word{i} " r{i + 1} | [0-9]+' for i in range(size)]
    return {"grammar": "\n".join(["root ::= r0", *rules, f'r{size} ::= "."'])}


def chat(size: int) -> object:
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": SENTENCE * 20} for i in range(size + 1)]}


CASES = [
    tokens_case("Prose, in bytes", SENTENCE),
    tokens_case("One word, in bytes", "ab"),
    tokens_case("Spaces, in bytes", " "),
    Case("Messages of 1 KB", 200, "/apply-template", chat, lambda answer, n: len(answer["prompt"]) > 900 * n, 40_000),
    Case("Tools", 30, "/apply-template", tools, lambda answer, n: f"f{n - 1}" in answer["prompt"], 100_000),
    constrained_case("Properties in a schema", 50, lambda n: {"json_schema": object_schema(n)}, 20_000),
    constrained_case("Values of an enum", 500, lambda n: {"json_schema": {"enum": [f"v{i}" for i in range(n)]}}),
    constrained_case("Depth of a schema", 6, lambda n: {"json_schema": nested_schema(n)}, 200),
    constrained_case("Rules in a grammar", 200, grammar),
    constrained_case("Stop strings", 20, lambda n: {"stop": [f"<end {i}>" for i in range(n)]}, 1000),
]


def kibibytes(process: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def cell(seconds: float, kib: int) -> str:
    return f"{seconds * 1e3:,.0f} ms, {max(kib, 0) / 1024:,.0f} MiB"


@contextlib.contextmanager
def warm_server(settings: argparse.Namespace, case: Case) -> Iterator[Server]:
    with Server(settings.skiff, ["-hf", settings.hf, "-dev", "cpu"]) as server:
        server.json(case.path, case.body(2))
        yield server


def measure_request(settings: argparse.Namespace, case: Case, size: int) -> str:
    body = case.body(size)
    with warm_server(settings, case) as server:
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before, start = kibibytes(server.process.pid, "VmHWM"), time.perf_counter()
        answer = b"".join(server.lines(case.path, body))
        seconds = time.perf_counter() - start
        if not case.holds(json.loads(answer), size):
            raise RuntimeError(f"{case.name}: a wrong answer at {size}")
        return cell(seconds, kibibytes(server.process.pid, "VmHWM") - before)


def measure_refusal(settings: argparse.Namespace, case: Case) -> str:
    if not case.too_large:
        return ""
    body = case.body(case.too_large)
    with warm_server(settings, case) as server, contextlib.closing(server.send(case.path, body)) as connection:
        start = time.perf_counter()
        status = connection.getresponse().status
        if status not in (400, 413):
            raise RuntimeError(f"{case.name}: {case.too_large} gave {status}")
        return f"{case.too_large:,}: {(time.perf_counter() - start) * 1e3:,.0f} ms"


def inspect(settings: argparse.Namespace, tensors: int, pieces: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
        writer.add_token_list([f"piece{i}" for i in range(pieces)])
        for i in range(tensors):
            writer.add_tensor(f"blk.{i}.weight", np.zeros(8, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        start = time.perf_counter()
        command = ["/usr/bin/time", "-f", "%M", settings.skiff, "inspect", "-m", f"{folder}/model.gguf"]
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        if f"blk.{tensors - 1}.weight" not in done.stdout:
            raise RuntimeError("a tensor is not listed")
        return time.perf_counter() - start, int(done.stderr.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skiff", default=str(Path(__file__).resolve().parent.parent / "build/skiff"))
    parser.add_argument("-hf", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = parser.parse_args()

    print("| Input | Usual size | At that | At ten times that | Refusing |\n|---|--:|--:|--:|--:|")
    for case in CASES:
        cells = [measure_request(settings, case, case.usual * times) for times in (1, 10)]
        print(f"| {case.name} | {case.usual:,} | {' | '.join(cells)} | {measure_refusal(settings, case)} |", flush=True)
    _, least = inspect(settings, 1, 1)
    for name, tensors, pieces in (("Tensors in a GGUF", 2000, 1), ("Pieces in a GGUF", 1, 250_000)):
        runs = [inspect(settings, tensors * times, pieces * times) for times in (1, 10)]
        cells = [cell(seconds, peak - least) for seconds, peak in runs]
        print(f"| {name} | {max(tensors, pieces):,} | {' | '.join(cells)} | |", flush=True)


if __name__ == "__main__":
    main()
