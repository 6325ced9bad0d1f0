import csv
import itertools
import json
import statistics

import pytest

from harness import refusal, skiff
from tiny_models import LAYERS


def bench(model, flags):
    return json.loads(skiff("bench", "-m", model, "-o", "json", *flags.split()).stdout)


def values(records, *fields):
    return [tuple(record[field] for field in fields) for record in records]


@pytest.mark.unsanitized
def test_defaults_are_llama_benchs(model):
    records = bench(model, "")
    fields = ["n_prompt", "n_gen", "n_depth", "type_k", "type_v"]
    assert values(records, *fields) == [(512, 0, 0, "f16", "f16"), (0, 128, 0, "f16", "f16")]
    assert len(records[0]["samples_ns"]) == 5


def test_sweeps(model):
    records = bench(model, "-r 1 -p 1-4*2 -p 9 -n 0,2-3 -pg 5,6 -d 0-70+70 -ctk f16,Q4_0")
    jobs = [(1, 0), (2, 0), (4, 0), (9, 0), (0, 2), (0, 3), (5, 6)]
    expected = [(kind, depth, *job) for kind, depth, job in itertools.product(["f16", "q4_0"], [0, 70], jobs)]
    assert values(records, "type_k", "n_depth", "n_prompt", "n_gen") == expected


def test_speed_counts_all_sequences(model):
    (record,) = bench(model, "-r 3 -p 0 -n 0 -pg 8,4 -npl 3")
    speeds = [3 * 12 * 1e9 / nanoseconds for nanoseconds in record["samples_ns"]]
    assert record["avg_ts"] == pytest.approx(statistics.mean(speeds))
    assert record["stddev_ts"] == pytest.approx(statistics.stdev(speeds))
    assert record["peak_host_bytes"] > record["model_size"]


def test_bandwidth_counts_weights_once_and_each_cache(model):
    def bytes_read(record):
        return record["bandwidth_share"] * record["read_bandwidth"] * record["avg_ns"] / 1e9

    shallow, deep = bench(model, "-r 1 -p 0 -n 4 --step 2 -npl 3 -d 0,100")
    token_bytes = LAYERS * 2 * 32 * 2
    assert bytes_read(deep) - bytes_read(shallow) == pytest.approx(2 * 3 * 100 * token_bytes)


def test_every_kind_of_case_matches_the_plain_path(model, device):
    records = bench(model, f"-dev {device} -r 2 -p 40 -n 7 -pg 3,4 --step 1,3 -d 70,0,130 -npl 1,3 -ub 32 --verify on")
    assert len(records) == 5 * 3 * 2
    assert all(record["logit_error"] < 0.01 for record in records)


def test_the_plain_path_is_another_path(model, device):
    (record,) = bench(model, f"-dev {device} -r 1 -p 0 -n 2 -d 70 -ctk q4_0 -ctv q4_0 --verify on")
    assert 0 < record["logit_error"] < 0.1


def test_verifies_by_default_only_on_a_gpu(model, device):
    (record,) = bench(model, f"-dev {device} -r 1 -p 0 -n 1")
    assert (record["logit_error"] is None) == (device == "cpu")


def test_output_formats(tmp_path, model):
    path = tmp_path / 'a,"b".gguf'
    path.symlink_to(model)
    flags = ["bench", "-m", path, "-r", 1, "-p", 4, "-n", 2, "-d", 8, "-ctv", "q8_0"]
    rows = list(csv.DictReader(skiff(*flags, "-o", "CSV").stdout.splitlines()))
    assert values(rows, "model_filename", "n_prompt", "type_v") == [(str(path), "4", "q8_0"), (str(path), "0", "q8_0")]
    assert [json.loads(line)["n_gen"] for line in skiff(*flags, "-o", "jsonl").stdout.splitlines()] == [0, 2]

    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in skiff(*flags).stdout.splitlines())
    assert "type_k" not in header
    table = [dict(zip(header, line, strict=True)) for line in lines]
    assert values(table, "test", "type_v") == [("pp4 @ d8", "q8_0"), ("tg2 @ d8", "q8_0")]


def test_profile_and_trace(tmp_path, model, device):
    flags = ["bench", "-m", model, "-dev", device, "-r", 1, "-p", 0, "-n", 1, "-d", "0,100", "--profile"]
    assert skiff(*flags).stdout.count("| total") == 2

    result = skiff(*flags, "-o", "json", "--trace", tmp_path / "trace.json")
    assert len(json.loads(result.stdout)) == 2
    assert "of limit" in result.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    attention = [event["args"]["bytes"] for event in events if event.get("cat") == "attention"]
    assert len(attention) == 2 * LAYERS
    assert attention[-1] - attention[0] == 100 * 2 * 32 * 2 + 4  # keys, values and one more page number


def test_a_step_without_logits_counts_no_bytes_for_them(tmp_path, model):
    skiff("bench", "-m", model, "-r", 1, "-p", 48, "-n", 0, "-ub", 16, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    products = [event["args"]["bytes"] for event in events if event.get("cat") == "matmul"]
    each = len(products) // 3
    assert [size > 0 for size in products[each - 1 :: each]] == [False, False, True]
    assert all(products[-each:]) and products[0] > 0


def test_a_bad_trace_path_fails_before_the_run(tmp_path, model):
    assert "cannot create" in refusal("bench", "-m", model, "--trace", tmp_path / "missing/trace.json")
