"""Names of types and devices mean the same in any letter case, in every command that takes one."""

import json

import pytest

from harness import skiff
from served_models import post, serve
from test_quantize import write_folder
from test_saved_text import TOKENIZER
from test_workers import workers_in

RUN = "run -m {model} -p x -n 8 --temp 0 -t 1 -dev CPU"
COMMANDS = {
    "run": RUN + " -ctk Q4_0 -ctv BF16 -ot ffn_up=Cpu",
    "drafts": RUN + " -md {model} -devd CPU -ctkd Q8_0 -ctvd IQ4_NL --spec-type DRAFT-SIMPLE",
    "embed and rerank": "embed -m {model} -p x -t 1 -dev CPU -ctk Q8_0 --pooling LAST --attention CAUSAL",
    "convert": "convert {folder} {out} --type Q8_0",
    "quantize": "quantize {model} {out} Q4_0 --tensor-type ffn_up=Q8_0 --output-tensor-type Q5_1",
    "imatrix": "imatrix -m {model} -f {text} -c 32 -o {out} -t 1 -dev CPU -ctk F16",
    "finetune": "finetune -m {model} -f {text} -c 32 -o {out} --rank 4 --steps 1 -t 1 -dev CPU -opt SGD",
    "perplexity": "perplexity -m {model} -f {text} -c 32 -t 1 -dev None -ctv Q4_1",
    "logits": "logits -m {model} --tokens 1,2 -o {out} -t 1 -dev CPU0 -ctk Q5_0",
    "check": "check -dev CPU --size SMALL --filter sum/ -q",
    "tune": "tune -dev Interpreter --reset",
}


@pytest.mark.parametrize("line", COMMANDS.values(), ids=list(COMMANDS))
def test_capitals_give_the_same_result(tmp_path, model, line):
    out, text = tmp_path / "out.gguf", tmp_path / "text.txt"
    text.write_text("a skiff is a small boat. " * 6)
    paths = {"model": model, "out": out, "text": text, "folder": write_folder(tmp_path / "folder", TOKENIZER)}

    def outcome(words):
        out.unlink(missing_ok=True)
        result = skiff(*(word.format(**paths) for word in words.split()), env={"SKIFF_CACHE": str(tmp_path)})
        return out.read_bytes() if "{out}" in words else result.stdout

    assert outcome(line) == outcome(line.lower())


def test_bench(model):
    flags = "-o JSON -r 1 -p 0 -n 1 -dev CPU -ctk Q8_0 -ctv Iq4_Nl"
    (record,) = json.loads(skiff("bench", "-m", model, *flags.split()).stdout)
    assert (record["backends"], record["type_k"], record["type_v"]) == ("cpu", "q8_0", "iq4_nl")


def test_serve(model):
    with serve("-m", model, "-c", 64, "-dev", "CPU", "-ctk", "Q8_0", env={"LLAMA_ARG_CACHE_TYPE_V": "Q4_0"}) as server:
        assert post(server, "/completion", {"prompt": "x", "n_predict": 1}).status_code == 200


def test_a_worker_and_its_client(tmp_path, model):
    with workers_in(tmp_path) as start:
        skiff("run", "-m", model, "-p", "x", "-n", 1, "-c", 64, "--rpc", start("-dev", "CPU").address, "-dev", "RPC0")
