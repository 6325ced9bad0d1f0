"""`serve`: llama-server's routes, flags, the engine's side, and stopping."""

import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from harness import ROOT, SKIFF, refusal
from served_models import ENDLESS, HTTP, TOOLS, post, serve, user, wait_until
from tiny_models import BEGIN, END, SCRIPT, random_weights, write_model

CHAT = "/v1/chat/completions"


def complete(server, prompt, **request):
    return server.json("/completion", {"prompt": prompt, "n_predict": 8, "temperature": 0, **request})


def test_completion(agent_server):
    whole = complete(agent_server, "a\n", return_tokens=True, n_probs=1)
    assert (whole["content"], whole["tokens"], whole["stop_type"]) == (SCRIPT, [*SCRIPT.encode(), END], "eos")
    assert [entry["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    *parts, last = agent_server.events("/completion", {"prompt": "a\n", "stop": ["é"]})
    assert "".join(part["content"] for part in parts) == "Hi, "
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", "é")
    assert (last["tokens_evaluated"], last["timings"]["cache_n"], last["timings"]["prompt_n"]) == (3, 2, 1)
    assert complete(agent_server, "a\n", cache_prompt=False)["timings"]["cache_n"] == 0
    assert complete(agent_server, "a", grammar='root ::= "yes"')["content"] == "yes"
    assert complete(agent_server, "\n", logit_bias=[["H", False], [113, 5]], n_predict=1)["content"] == "q"
    assert complete(agent_server, "z" * 4090)["truncated"]


def test_infill(agent_server):
    answer = agent_server.json("/infill", {"input_prefix": "ab", "input_suffix": "<|end|>"})
    assert (answer["content"], answer["tokens_evaluated"]) == (SCRIPT, 1 + 3 + len("ab<|end|>"))


def test_tokens(agent_server):
    def tokenize(**request):
        return agent_server.json("/tokenize", {"content": "é<|end|>", **request})["tokens"]

    assert tokenize() == [0xC3, 0xA9, END]
    assert tokenize(add_special=True, parse_special=False) == [BEGIN, *"é<|end|>".encode()]
    assert [entry["piece"] for entry in tokenize(with_pieces=True)] == [[0xC3], [0xA9], "<|end|>"]
    assert agent_server.json("/detokenize", {"tokens": [*tokenize(), 0xFF]})["content"] == "é<|end|>\ufffd"


def test_templates(agent_server):
    def prompt(messages, **request):
        return agent_server.json("/apply-template", {"messages": messages, **request})["prompt"]

    instructions = [{"role": role, "content": role} for role in ("system", "system", "developer")]
    assert prompt([*instructions, *user("a")]).startswith("<|begin|>system\nsystem\n\nsystem\n\ndeveloper<|end|>")
    tools = [{"type": "function", "function": {"name": "z", "description": "<&'", "parameters": {"type": "object"}}}]
    assert """{"name": "z", "description": "<&'", "parameters": {""" in prompt(user("a"), tools=tools)
    assert "noted<|begin|>" in prompt(user("a"), chat_template_kwargs={"note": "noted"})

    def length(result):
        messages = [*user("a"), {"role": "tool", "content": result}]
        return agent_server.json(CHAT, {"messages": messages})["usage"]["prompt_tokens"]

    assert length("<|end|>") == length("1234567")


def test_monitoring(agent_server):
    assert agent_server.json("/health") == agent_server.json("/v1/health") == {"status": "ok"}
    properties = agent_server.json("/props")
    assert (properties["total_slots"], properties["default_generation_settings"]["n_ctx"]) == (4, 4096)
    before = agent_server.metrics()
    complete(agent_server, "monitor", cache_prompt=False)
    growth = {name: value - before[name] for name, value in agent_server.metrics().items()}
    assert (growth["prompt_tokens_total"], growth["tokens_predicted_total"], growth["n_decode_total"]) == (8, 8, 8)
    assert agent_server.json("/slots")[0]["next_token"]["n_decoded"] == 8
    assert re.fullmatch(r"(# HELP (\S+) .+\n# TYPE \2 \w+\n\2 \S+\n)+", HTTP.get(agent_server.url + "/metrics").text)


def test_flags_and_variables(agent_model):
    variables = {"MODEL": agent_model, "ALIAS": "boat", "CTX_SIZE": 64, "N_PARALLEL": 2, "UI": "false", "THINK": "none"}
    variables |= {"N_PREDICT": 3, "CHAT_TEMPLATE_KWARGS": '{"note": "noted"}', "PORT": 1}
    with serve(
        "-c", 256, "--jinja", env={f"LLAMA_ARG_{name}": str(value) for name, value in variables.items()}
    ) as server:
        properties = server.json("/props")
        assert (properties["model_alias"], properties["total_slots"]) == ("boat", 2)
        assert properties["default_generation_settings"]["n_ctx"] == 256
        assert HTTP.get(server.url).status_code == 404
        assert "noted" in server.json("/apply-template", {"messages": user("a")})["prompt"]
        answer = server.json(CHAT, {"messages": user("!T"), "max_tokens": 100})["choices"][0]["message"]
        assert re.fullmatch(r"<think>\s*Look it up.\s*</think>\s*I will check.", answer["content"])


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {"LLAMA_ARG_PORT": "many"}, "LLAMA_ARG_PORT: 'many'"),
        (["--api-key", ""], {}, "no key"),
        (["--cache-disk", 1], {}, "needs --slot-save-path"),
        (["--slot-save-path", "/dev/null"], {}, "is not a folder"),
        (["--chat-template-kwargs", "[]"], {}, "--chat-template-kwargs"),
        (["--chat-template", "{{"], {}, "chat template"),
        (["--deterministic", "-dev", "interpreter", "-c", 64, "-ub", 1], {}, "--deterministic"),
    ],
)
def test_bad_flags(model, flags, variables, message):
    assert message in refusal("serve", "-m", model, "--port", 0, *flags, env=variables)


def test_a_port_in_use(agent_server, model):
    assert "in use" in refusal("serve", "-m", model, "--port", agent_server.address.split(":")[1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(agent_model, stream):
    with serve("-m", agent_model, "-c", 1 << 19, "-ub", 16, "-np", 2) as server:
        # Hours of work.
        with closing(server.send("/completion", {"prompt": "z" * 500_000, "stream": stream})):
            wait_until(lambda: server.json("/slots")[0]["n_past"] > 0)
            assert complete(server, "\n")["content"] == SCRIPT, "a short request overtakes it"
        wait_until(lambda: server.metrics()["requests_cancelled_total"] == 1)
        assert server.metrics()["kv_cache_tokens"] == 0
        assert not any(slot["is_processing"] for slot in server.json("/slots"))


def test_a_full_queue(agent_model):
    request = {"messages": user(ENDLESS)}
    with serve("-m", agent_model, "-c", 1 << 19, "-np", 1, "--max-queue", 1) as server:
        with closing(server.send(CHAT, request)), closing(server.send(CHAT, request)):
            wait_until(lambda: (now := server.metrics())["requests_processing"] == now["requests_deferred"] == 1)
            refused = post(server, "/v1/messages", request)
            assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
            assert HTTP.get(server.url + "/slots?fail_on_no_slot=1").status_code == 503
        wait_until(lambda: server.metrics()["requests_cancelled_total"] == 2)
        assert complete(server, "\n")["content"] == SCRIPT


def test_a_model_without_a_tokenizer_takes_token_ids(tmp_path):
    with serve("-m", write_model(tmp_path / "a.gguf", random_weights(), tokenizer=False, template=None)) as server:
        answer = complete(server, [1, 2, 3], return_tokens=True)
        assert len(answer["tokens"]) == 8
        assert answer["content"].split() == [str(token) for token in answer["tokens"]]
        refused = post(server, "/completion", {"prompt": "text"})
        assert refused.status_code == 400
        assert "has no tokenizer" in refused.text


def test_a_failure_within_an_answer(tmp_path):
    weights = random_weights()
    weights["output.weight"][:] = float("nan")
    with serve("-m", write_model(tmp_path / "broken.gguf", weights)) as server:
        request = {"messages": user("a"), "input": "a"}
        assert post(server, CHAT, request).status_code == 500
        for path in [CHAT, "/v1/messages", "/v1/responses", "/api/chat"]:
            assert "non-finite logits" in post(server, path, request | {"stream": True}).text.strip().split("\n")[-1]


def test_saved_slots_and_prefixes_survive_a_restart(model, tmp_path):
    def act(action, name="chat.state"):
        return post(server, f"/slots/1?action={action}", {"filename": name})

    saved, evicted, idle = (letter * 200 for letter in "sei")
    with serve("-m", model, "--slot-save-path", tmp_path) as server:
        assert "nothing to save" in act("save").json()["error"]["message"]
        first = complete(server, saved, id_slot=1)
        assert act("save").json()["n_written"] == (tmp_path / "chat.state").stat().st_size
        assert [act("save", name).status_code for name in ["../x", "/x", "..", "", "a\0b"]] == [400] * 5
        assert act("erase").json()["n_erased"] > 200
        assert complete(server, saved)["tokens_cached"] == 0
        server.process.kill()
        server.process.wait()

    flags = ["-m", model, "--slot-save-path", tmp_path, "-c", 256, "--cache-disk", 1]
    with serve(*flags) as server:
        assert act("restore", "missing").status_code == 400
        assert act("restore").json()["n_restored"] > 200
        again = complete(server, saved)
        assert (again["tokens_cached"], again["content"]) == (200, first["content"])
        answers = [complete(server, prompt)["content"] for prompt in (evicted, idle)]
    with serve(*flags) as server:
        again = [complete(server, prompt) for prompt in (evicted, idle)]
        assert [(one["tokens_cached"], one["content"]) for one in again] == [(200, answer) for answer in answers]


def test_sigterm_drains(agent_model):
    with serve("-m", agent_model, "-c", 1 << 19) as server, closing(server.send("/health")) as idle:
        idle.getresponse().read()
        stream = server.events(CHAT, {"messages": user("!T"), "tools": TOOLS, "n": 40})
        next(stream)
        endless = server.events(CHAT, {"messages": user(ENDLESS)})
        next(endless)
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        assert sum(chunk["choices"][0]["finish_reason"] == "tool_calls" for chunk in stream) == 40
        assert next(endless)["choices"][0]["delta"]["content"] == "z"
        assert server.process.poll() is None
        endless.close()
        assert server.process.wait() == 0


def test_a_second_signal_ends_at_once(agent_model):
    with serve("-m", agent_model, "-c", 1 << 19) as server, closing(server.send(CHAT, {"messages": user(ENDLESS)})):
        wait_until(lambda: server.metrics()["requests_processing"] == 1)
        server.process.terminate()
        wait_until(lambda: "finishing" in server.log[-1])
        server.process.terminate()
        assert server.process.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("script", "options"),
    [
        # AddressSanitizer holds on to freed memory, and so short a run would show no leak anyway.
        ("soak.py", "--seconds 2 --prompts 24 --spill 1 --growth inf"),
        ("load.py", "--clients 2 --prompt 10 --tokens 400 --long-prompt 100 --rounds 1"),
    ],
)
def test_bench_scripts(model, script, options):
    command = [sys.executable, ROOT / "bench" / script, "--skiff", SKIFF, f"--model=-m {model} -t 1 -dev cpu"]
    result = subprocess.run([*command, *options.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
