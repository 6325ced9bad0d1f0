"""Grammars and schemas in `run`, judged by jsonschema and, where it is installed, llguidance."""

import json
import re

import jsonschema
import pytest

from harness import ROOT, refusal, skiff

CASES = [json.loads(line) for line in (ROOT / "tests/text/data/schema_cases.jsonl").read_text("utf-8").splitlines()]
SUMS = """root ::= (sum "\\n"){20}
sum ::= term (" "? [-+×] term){1,3}
term ::= [1-9] [0-9]{0,2} | "(" name ")"
name ::= [^\\x00-\\x7F] | "x" name"""


def is_valid(schema, value):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return jsonschema.Draft202012Validator(schema, format_checker=checker).is_valid(value)


def random_answer(model, *arguments):
    """From a model of noise. Biases keep its strings and lists short."""
    biases = [word for byte in b'"]}' for word in ("-l", f"{byte}+6")]
    flags = ["-t", 1, "-dev", "cpu", "-s", 1, "--temp", 2, "--top-k", 0, "--top-p", 1, "--min-p", 0, *biases]
    return skiff("run", "-m", model, "-c", 16384, "-p", "Go", *flags, *arguments).stdout.removesuffix("\n")


def several_of(schema):
    moved = json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/items'))
    return {"type": "array", "items": moved, "minItems": 6, "maxItems": 6}


def llguidance_accepts(kind, grammar, text):
    llguidance = pytest.importorskip("llguidance")
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), llguidance.grammar_from(kind, grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def test_jsonschema_agrees_with_the_cases():
    for case in CASES:
        for value in case["valid"] + case["invalid"]:
            assert is_valid(case["schema"], value) == any(value is other for other in case["valid"]), (case, value)


def test_llguidance_agrees_with_the_cases():
    llguidance = pytest.importorskip("llguidance")
    grammars = [llguidance.grammar_from("json_schema", json.dumps(case["schema"])) for case in CASES]
    known = [CASES[i] for i, grammar in enumerate(grammars) if not llguidance.LLMatcher.validate_grammar(grammar)]
    assert len(known) > len(CASES) * 3 // 4
    disputed = [
        value
        for case in known
        for kind in ("valid", "invalid")
        for value in case[kind]
        if llguidance_accepts("json_schema", json.dumps(case["schema"]), json.dumps(value, ensure_ascii=False))
        != (kind == "valid")
    ]
    # llguidance 1.9 refuses 1.5 as a multiple of 0.25 and knows no leap years. jsonschema sides with the cases.
    assert all(value in (1.5, "2023-02-29", "1900-02-29") for value in disputed), disputed


@pytest.mark.unsanitized
def test_random_answers_satisfy_their_schemas(model):
    for case in CASES:
        values = json.loads(random_answer(model, "-j", json.dumps(several_of(case["schema"]))))
        assert len(values) == 6
        for value in values:
            assert is_valid(case["schema"], value), (case["schema"], value)


def test_a_random_answer_follows_a_grammar(model, tmp_path):
    (tmp_path / "sums.gbnf").write_text(SUMS, "utf-8")
    answer = random_answer(model, "--grammar-file", tmp_path / "sums.gbnf")
    term = r"([1-9][0-9]{0,2}|\(x*[^\x00-\x7F]\))"
    assert re.fullmatch(f"({term}( ?[-+×]{term}){{1,3}}\n){{20}}", answer)


def test_llguidance_accepts_a_random_answer(model):
    assert not llguidance_accepts("gbnf", SUMS, "1+1\n")
    assert llguidance_accepts("gbnf", SUMS, random_answer(model, "--grammar", SUMS))


def test_every_device_and_speculation_keep_to_the_grammar(model, device):
    arguments = ["run", "-m", model, "-dev", device, "-p", "abc abc abd", "--grammar", 'root ::= "abc abc abd "{3}']
    assert skiff(*arguments).stdout == "abc abc abd " * 3 + "\n"
    drafted = skiff(*arguments, "--spec-type", "ngram-simple")
    assert drafted.stdout == "abc abc abd " * 3 + "\n"
    assert re.search(r"drafts: [1-9]", drafted.stderr)


def test_bad_constraints_are_refused(model, tmp_path):
    run = ["run", "-m", model, "-p", "Go"]
    (tmp_path / "schema.json").write_text('{"items": {"uniqueItems": true}}')
    assert "#/items/uniqueItems" in refusal(*run, "--json-schema-file", tmp_path / "schema.json")
    assert "is not JSON" in refusal(*run, "-j", "{")
    assert "line 1: 'a' is not defined" in refusal(*run, "--grammar", "root ::= a")
    assert "absent" in refusal(*run, "--grammar-file", tmp_path / "absent")
    assert "only one of" in refusal(*run, "-j", "{}", "--grammar", "root ::= .")
    assert "--ignore-eos" in refusal(*run, "-j", "{}", "--ignore-eos")
    assert "grammar allows none" in refusal(*run, "--grammar", 'root ::= "a"', "-l", "97-inf")
