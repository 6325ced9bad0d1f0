"""`serve` through the official clients of OpenAI, Anthropic and Ollama."""

import json
import math

import anthropic
import ollama
import openai
import pytest

from harness import downloaded
from served_models import CITY, ENDLESS, TOOLS, WEATHER, post, serve, user
from tiny_models import SCRIPT

CALLS = [{"city": "Paris"}, {"city": "Oslo"}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The weather", "input_schema": CITY}]
RESPONSE_TOOLS = [{"type": "function", **WEATHER}, {"type": "web_search"}]
SMALL = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}
STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def gpt(agent_server):
    return openai_client(agent_server)


@pytest.fixture(scope="module")
def claude(agent_server):
    return anthropic_client(agent_server)


@pytest.fixture(scope="module")
def llama(agent_server):
    return ollama.Client(agent_server.url)


def chat(client, stream, **request):
    if not stream:
        return client.chat.completions.create(model="any", **request)
    with client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **request) as events:
        return events.until_done().current_completion_snapshot


def respond(client, stream, **request):
    if not stream:
        return client.responses.create(model="any", **request)
    with client.responses.stream(model="any", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


def message(client, stream, max_tokens=100, **request):
    if not stream:
        return client.messages.create(model="any", max_tokens=max_tokens, **request)
    with client.messages.stream(model="any", max_tokens=max_tokens, **request) as events:
        return events.get_final_message()


def prompt_length(server, messages, tools=None):
    prompt = post(server, "/apply-template", {"messages": messages, "tools": tools}).json()["prompt"]
    return len(post(server, "/tokenize", {"content": prompt}).json()["tokens"])


def tool_turn(content="I will check.", reasoning="Look it up."):
    """What every API's conversation after the two calls must come to."""
    calls = [{"id": call["city"], "function": {"name": "weather", "arguments": call}} for call in CALLS]
    results = [{"role": "tool", "tool_call_id": call["city"], "content": "Rain"} for call in CALLS]
    answer = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}
    return [*user("!T"), answer, *results]


@STREAMED
def test_chat(gpt, stream):
    parts = [{"type": "text", "text": f"Hello {stream}"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    first, again = (chat(gpt, stream, messages=messages, n=2, extra_body={"unknown": [1]}) for _ in range(2))
    assert [(c.index, c.message.content, c.finish_reason) for c in first.choices] == [
        (i, SCRIPT, "stop") for i in (0, 1)
    ]
    assert first.usage.completion_tokens == 2 * (len(SCRIPT.encode()) + 1)
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert first.model == gpt.models.list().data[0].id == gpt.models.retrieve("any").id == "agent.gguf"


@STREAMED
@pytest.mark.parametrize(
    ("request_", "content", "reason"),
    [
        ({"messages": user("a"), "stop": ["x", ", é"]}, "Hi", "stop"),
        ({"messages": user(ENDLESS), "max_completion_tokens": 3}, "zzz", "length"),
        ({"messages": user("a"), "max_tokens": 2, "logit_bias": {"113": 100}}, "qq", "length"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "Hi,"}]}, " é!", "stop"),
        ({"messages": user("!U")}, "\U0001f600", "stop"),
        ({"messages": user("!X")}, "A\ufffdB", "stop"),
        ({"messages": user("!Y"), "max_tokens": 2}, "\ufffd", "length"),
    ],
    ids=["stop", "limit", "bias", "continued", "one character", "a bad byte", "half a character"],
)
def test_chat_endings(gpt, stream, request_, content, reason):
    choice = chat(gpt, stream, **request_).choices[0]
    assert (choice.message.content, choice.finish_reason) == (content, reason)


@STREAMED
def test_chat_tool_calls(gpt, agent_server, stream):
    choice = chat(gpt, False, messages=user("!T"), tools=TOOLS).choices[0]
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in gpt.chat.completions.create(model="any", messages=user("!T"), tools=TOOLS, stream=True):
            state.handle_chunk(chunk)
        choice = state.get_final_completion().choices[0]
    answer = choice.message
    assert (answer.reasoning_content, answer.content, choice.finish_reason) == (
        "Look it up.",
        "I will check.",
        "tool_calls",
    )
    assert [(c.function.name, json.loads(c.function.arguments)) for c in answer.tool_calls] == [
        ("weather", c) for c in CALLS
    ]
    assert len({call.id for call in answer.tool_calls}) == 2


def test_only_a_calls_first_delta_names_it(agent_server):
    chunks = agent_server.events("/v1/chat/completions", {"messages": user("!T"), "tools": TOOLS})
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    first, *rest = [delta for delta in deltas if delta["index"] == 0]
    assert first == {
        "index": 0,
        "id": first["id"],
        "type": "function",
        "function": {"name": "weather", "arguments": ""},
    }
    assert len(rest) >= 3
    assert all(set(delta) == {"index", "function"} and set(delta["function"]) == {"arguments"} for delta in rest)


def test_tool_choice(gpt):
    def calls(**request):
        return (
            chat(gpt, False, messages=user("!T"), tools=TOOLS, max_tokens=30, **request).choices[0].message.tool_calls
        )

    assert calls(tool_choice="none") is None
    assert len(calls(parallel_tool_calls=False)) == 1
    with pytest.raises(openai.BadRequestError, match="'clock'"):
        calls(tool_choice={"type": "function", "function": {"name": "clock"}})


@STREAMED
def test_log_probabilities(gpt, stream):
    entries = chat(gpt, stream, messages=user("a"), logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == SCRIPT.encode() + b"<|end|>"
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.bytes, best.logprob) == (entry.bytes, entry.logprob)
        # The scripted token's logit is the square root of the width, and all others are 0.
        assert best.logprob - second.logprob == pytest.approx(math.sqrt(288), rel=0.01)


def test_seeds(gpt):
    def texts(seed):
        request = {"prompt": "z", "max_tokens": 12, "temperature": 50, "top_p": 1, "n": 2, "seed": seed}
        return [
            choice.text for choice in gpt.completions.create(model="any", **request, extra_body={"min_p": 0}).choices
        ]

    assert texts(1) == texts(1) != texts(7)
    assert len(set(texts(1))) == 2


def test_completions(gpt):
    def complete(**request):
        return gpt.completions.create(model="any", max_tokens=3, **request)

    assert [choice.text for choice in complete(prompt=["q", [114], [1, "s"]]).choices] == ["qqq", "rrr", "sss"]
    assert complete(prompt=[1, 113]).usage.prompt_tokens == 2
    assert complete(prompt="<|begin|>q").usage.prompt_tokens == complete(prompt="q").usage.prompt_tokens == 2
    assert complete(prompt="pq", echo=True).choices[0].text == "pqqqq"
    assert complete(prompt="p", suffix="q").choices[0].text == "Hi,"
    assert "".join(chunk.choices[0].text for chunk in complete(prompt="\n", stream=True)) == "Hi,"
    lists = complete(prompt=" ", logprobs=1).choices[0].logprobs
    assert (lists.tokens, lists.text_offset) == (["bytes:\\xc3", "bytes:\\xa9", "!"], [0, 1, 1])


def test_formats(gpt, claude, llama):
    wrapped = {"type": "json_schema", "json_schema": {"name": "small", "schema": SMALL}}
    flat = {"type": "json_schema", "schema": SMALL}
    texts = [
        chat(gpt, False, messages=user("!J"), response_format=wrapped, max_tokens=200).choices[0].message.content,
        respond(gpt, False, input="!J", text={"format": {"name": "small", **flat}}, max_output_tokens=200).output_text,
        message(claude, False, 200, messages=user("!J"), output_config={"format": flat}).content[-1].text,
        llama.chat("any", user("!J"), format=SMALL, options={"num_predict": 200}).message.content,
    ]
    assert [json.loads(text) for text in texts] == [{"ok": True}] * 4


@STREAMED
def test_responses(gpt, agent_server, stream):
    developers = [{"role": "developer", "content": [{"type": "input_text", "text": text}]} for text in ("One", "Two")]
    response = respond(gpt, stream, input=[*developers, *user("a")])
    assert (response.output_text, response.status) == (SCRIPT, "completed")
    cut = respond(gpt, stream, input=ENDLESS, instructions="Go on.", max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("zz", "incomplete", "max_output_tokens")

    output = respond(gpt, stream, input="!T", tools=RESPONSE_TOOLS).output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert [json.loads(item.arguments) for item in output[2:]] == CALLS
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Rain"} for item in output[2:]]
    last = respond(gpt, stream, input=[*user("!T"), *output, *results], tools=RESPONSE_TOOLS)
    assert (last.output_text, last.usage.input_tokens) == (SCRIPT, prompt_length(agent_server, tool_turn(), TOOLS) + 1)


@STREAMED
def test_anthropic(claude, agent_server, stream):
    answer = message(claude, stream, system="Be brief.", messages=user("a"), stop_sequences=["é"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("Hi, ", "stop_sequence", "é")
    assert message(claude, stream, 2, messages=user(ENDLESS)).stop_reason == "max_tokens"

    thinking = {"type": "enabled", "budget_tokens": 1024}
    answer = message(claude, stream, messages=user("!T"), tools=ANTHROPIC_TOOLS, thinking=thinking)
    thought, text, *uses = answer.content
    assert (thought.thinking, text.text, answer.stop_reason) == ("Look it up.", "I will check.", "tool_use")
    assert [use.input for use in uses] == CALLS

    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Rain"}]} for use in uses
    ]
    request = {"messages": [*user("!T"), {"role": "assistant", "content": answer.content}, *user(results)]}
    last = message(claude, stream, **request, tools=ANTHROPIC_TOOLS)
    assert (last.content[0].text, last.stop_reason) == (SCRIPT, "end_turn")
    counted = claude.messages.count_tokens(model="any", **request, tools=ANTHROPIC_TOOLS).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert counted == prompt_length(agent_server, tool_turn(), TOOLS) + 1


@STREAMED
def test_ollama(llama, agent_server, stream):
    def parts(method, *arguments, **request):
        answer = method("any", *arguments, stream=stream, **request)
        return list(answer) if stream else [answer]

    answer = parts(llama.chat, user("!T"), tools=TOOLS, think=True)
    assert "".join(part.message.thinking or "" for part in answer) == "Look it up."
    assert "".join(part.message.content for part in answer) == "I will check."
    calls = [call for part in answer for call in part.message.tool_calls or []]
    assert [call.function.arguments for call in calls] == CALLS
    assert [part.done for part in answer] == [False] * (len(answer) - 1) + [True]

    said = {"role": "assistant", "content": "I will check.", "thinking": "Look it up.", "tool_calls": calls}
    results = [{"role": "tool", "tool_name": "weather", "content": "Rain"}] * 2
    last = parts(llama.chat, [*user("!T"), said, *results])[-1]
    assert (last.done_reason, last.prompt_eval_count) == ("stop", prompt_length(agent_server, tool_turn()))

    assert "".join(part.response for part in parts(llama.generate, "a", system="Be brief.")) == SCRIPT
    raw = parts(llama.generate, "q", raw=True, options={"num_predict": 2})
    assert ("".join(part.response for part in raw), raw[-1].done_reason, raw[-1].eval_count) == ("qq", "length", 2)


def test_ollama_describes_the_model(llama, agent_server):
    assert [(model.model, model.details.family) for model in llama.list().models] == [("agent.gguf", "llama")]
    shown = llama.show("any")
    assert (shown.modelinfo["llama.context_length"], shown.capabilities[:2]) == (4096, ["completion", "tools"])
    assert llama.generate("any").done_reason == "load"
    assert agent_server.json("/api/version")["version"].startswith("0.")


def test_clients_raise_their_own_errors(gpt, claude, llama):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(gpt, True, messages=user("a" * 5000))
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095"):
        message(claude, True, messages=user("a" * 5000))
    with pytest.raises(ollama.ResponseError, match="too long"):
        llama.generate("any", "a" * 5000)


@pytest.mark.real_model
def test_a_real_model():
    question = user("What is the capital of France?")
    city = {**CITY, "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "additionalProperties": False}
    with serve("-hf", downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), "--offline", "--temp", 0, "-n", 40) as server:
        gpt, claude, llama = openai_client(server), anthropic_client(server), ollama.Client(server.url)
        text = chat(gpt, True, messages=question, max_tokens=8).choices[0].message.content
        assert "Paris" in text
        assert respond(gpt, True, input=question, max_output_tokens=8).output_text == text
        assert message(claude, True, 8, messages=question).content[0].text == text
        assert llama.chat("any", question, options={"num_predict": 8}).message.content == text

        question = user("What is the weather in Paris?")
        tools = [{"type": "function", "function": {**WEATHER, "parameters": city}}]
        choice = chat(gpt, False, messages=question, tools=tools, tool_choice="required", parallel_tool_calls=False)
        (call,) = choice.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
        tools, choice = [{**ANTHROPIC_TOOLS[0], "input_schema": city}], {"type": "tool", "name": "weather"}
        assert message(claude, True, messages=question, tools=tools, tool_choice=choice).content[-1].input == CALLS[0]
