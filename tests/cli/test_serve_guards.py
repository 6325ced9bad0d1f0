"""What `serve` refuses, and how."""

import json
import re
import socket

import pytest

from served_models import HTTP, TOOLS, post, serve, user

CHAT = "/v1/chat/completions"
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ODD_TOOL = {"name": "odd", "parameters": {"type": "object", "properties": {"a": {"$dynamicRef": "#b"}}}}


def error_of(path, body):
    """The message, from the shape that the path's API gives its errors."""
    if path.startswith("/api/"):
        assert set(body) == {"error"}
        assert isinstance(body["error"], str)
        return body["error"]
    if path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) >= {"type", "message", "code"}
    return body["error"]["message"]


def exchange(server, data):
    """All that the server sends until it closes."""
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(data.encode())
        return connection.makefile("rb").read().decode()


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/api/chat", "/completion"])
def test_bad_json(agent_server, path):
    cases = {
        b'{"messages": ': "not JSON: parse error at line 1",
        b'{"a": "\xff"}': "UTF-8",
        b'{"a": 1e999}': "overflow",
        b"[]": "not a JSON object",
        b'{"a": ' + b"[" * 100_000: "nested more than 128 deep",
        json.dumps(dict.fromkeys(range(20_000), 0)).encode(): "too many keys",
    }
    for body, cause in cases.items():
        response = post(agent_server, path, content=body)
        assert response.status_code == 400
        assert cause in error_of(path, response.json())


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": None}, "'messages' is required"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": [1]}, "'messages[0]' must be an object"),
        (CHAT, {"messages": user([IMAGE])}, "'messages[0].content[0].type' is 'image_url'"),
        (CHAT, {"messages": [*user("a"), {"role": "system", "content": "b"}]}, "a late system message"),
        (CHAT, {"temperature": "hot"}, "'temperature' must be a number"),
        (CHAT, {"top_p": 2, "stream": True}, "top-p"),
        (CHAT, {"n": 0}, "'n' must be a whole number from 1 to 128"),
        (CHAT, {"max_tokens": 1.5}, "'max_tokens' must be a whole number"),
        (CHAT, {"logit_bias": {"999": 1}}, "999"),
        (CHAT, {"logit_bias": {"x": 1}}, "'logit_bias.x' is not a token id"),
        (CHAT, {"tools": [*TOOLS, {"type": "function", "function": ODD_TOOL}]}, "$dynamicRef"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema' is required"),
        ("/v1/completions", {"prompt": [1, 999]}, "'prompt[1]' is 999, which is not a token id"),
        ("/v1/completions", {"prompt": [-1]}, "is -1"),
        ("/v1/completions", {"prompt": []}, "'prompt' is empty"),
        ("/v1/completions", {"prompt": ["a"] * 300}, "300 answers"),
        ("/v1/responses", {"input": "a", "previous_response_id": "b"}, "nothing is stored"),
        ("/v1/messages", {"messages": user([{"type": "image"}])}, "is 'image'"),
        ("/v1/messages/count_tokens", {"tool_choice": {"type": "tool"}}, "'tool_choice.name' is required"),
        ("/api/chat", {"options": {"seed": []}}, "'options.seed'"),
        ("/api/generate", {"prompt": "a", "images": ["AAAA"]}, "'images' is not supported"),
        ("/completion", {"prompt": "a", "grammar": "root ::= nothing"}, "nothing"),
        ("/completion", {"prompt": "a", "id_slot": 4}, "'id_slot'"),
        ("/detokenize", {"tokens": [1 << 40]}, "not a token id"),
        ("/slots/9?action=erase", {}, "from 0 to 3"),
    ],
)
def test_bad_requests(agent_server, path, body, cause):
    response = post(agent_server, path, {"messages": user("a"), **body})
    assert response.status_code == 400
    assert cause in error_of(path, response.json())


def test_no_value_of_any_field_breaks_the_server(agent_server):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    items = [{"type": "reasoning", "summary": []}, {"type": "function_call", "call_id": "a", "name": "weather"}]
    requests = {
        CHAT: {"messages": [*user("a"), {"role": "assistant", "content": "b", "tool_calls": [call]}], "tools": TOOLS},
        "/v1/messages": {"system": [{"text": "a"}], "messages": [{"role": "assistant", "content": [use]}]},
        "/v1/responses": {"input": items, "text": {"format": {"type": "text"}}, "tool_choice": "auto"},
        "/api/chat": {"messages": [{"role": "assistant", "tool_calls": [call]}], "think": True, "format": ""},
        "/completion": {"prompt": ["a", 1], "logit_bias": [[1, 1]], "stop": ["a"], "seed": 1, "repeat_last_n": 1},
    }

    def variants(value):
        yield from [None, 1e30, "", [[]], {"a": 1}]
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
            for variant in variants(value[key]):
                changed = value.copy()
                changed[key] = variant
                yield changed

    for path, request in requests.items():
        for body in variants(request):
            limit = {"max_tokens": 1, "options": {"num_predict": 1}}
            response = post(agent_server, path, body | limit if isinstance(body, dict) else body)
            assert response.status_code in (200, 400), body


def test_routes_that_do_not_apply(agent_server):
    assert post(agent_server, "/api/pull").json() == {"error": "there is no route /api/pull"}
    assert HTTP.get(agent_server.url + CHAT).status_code == 405
    assert "--embeddings" in post(agent_server, "/v1/embeddings", {"input": "a"}).json()["error"]["message"]
    assert post(agent_server, "/slots/0?action=save", {"filename": "a"}).status_code == 501


def test_sizes(agent_server):
    response = post(agent_server, "/v1/messages", content=b" " * ((32 << 20) + 1))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
    assert "32 MiB" in response.text
    chunked = "POST /api/chat HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2000001\r\n"
    assert exchange(agent_server, chunked).startswith("HTTP/1.1 413")
    assert HTTP.get(agent_server.url + "/health", headers={"a": "b" * 40_000}).status_code == 431


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_could_be_huge(agent_model, stream):
    request = {"messages": user("a"), "n": 128, "logprobs": True, "top_logprobs": 100, "stream": stream}
    with serve("-m", agent_model, "-c", 32768) as server:
        response = post(server, CHAT, request)
        assert response.status_code == 400
        assert f"more than {1 << 28}" in error_of(CHAT, response.json())
        # A generous limit does no harm to an answer that ends early.
        assert post(server, CHAT, request | {"n": 2, "temperature": 0}).status_code == 200


@pytest.mark.unsanitized
def test_too_many_log_probabilities_for_one_response(model):
    request = {"prompt": "a", "n": 128, "max_tokens": 400, "logprobs": 100, "ignore_eos": True}
    with serve("-m", model, "-np", 32) as server:
        response = post(server, "/v1/completions", request)
        assert response.status_code == 400
        assert f"more than {1 << 22} log probabilities" in error_of("/v1/completions", response.json())
        assert post(server, "/v1/completions", request | {"max_tokens": 1}).status_code == 200


def test_too_many_vectors_for_one_response(scripted):
    with serve("-m", scripted, "-c", 512, "--embeddings", "--pooling", "none") as server:
        response = post(server, "/embedding", {"content": ["a" * 499] * 500})
        assert response.status_code == 400
        assert "each of 250000 tokens" in error_of("/embedding", response.json())


def test_many_blocks_are_joined_in_linear_time(agent_server):
    # Copying the first for each of the others would take hours. The fault is found after them, and spares tokenizing.
    request = {"system": ["a" * (24 << 20), *["a"] * 200_000], "messages": user("a"), "tool_choice": {"type": "tool"}}
    assert "'tool_choice.name' is required" in post(agent_server, "/v1/messages", request).text


def test_the_protocol(agent_server):
    assert exchange(agent_server, "hello\r\n\r\n").startswith("HTTP/1.1 400")
    pipelined = exchange(
        agent_server,
        "HEAD / HTTP/1.1\r\n\r\n"
        "POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
        '5\r\n{"con\r\nb\r\ntent": "a"}\r\n0\r\n\r\n'
        "GET /nothing HTTP/1.1\r\nConnection: close\r\n\r\n",
    )
    assert re.findall(r"HTTP/1.1 (\d+)", pipelined) == ["200", "100", "200", "404"]
    assert '{"tokens":[97]}' in pipelined
    assert "<html" not in pipelined


def test_idle_clients_are_dropped(agent_model):
    with serve("-m", agent_model, "-c", 64, "--timeout", 1) as server:
        assert exchange(server, "") == ""
        assert exchange(server, "GET /health HT")[:12] in ("HTTP/1.1 408", "")


def test_other_sites_cannot_use_the_server(agent_server):
    def status(**headers):
        response = post(agent_server, "/tokenize", {}, headers=headers)
        allowed = headers.get("origin") if response.status_code == 200 else None
        assert response.headers.get("access-control-allow-origin") == allowed
        return response.status_code

    for origin in ["https://example.org", "null", "http://localhost.example.org", "http://127.0.0.1.example.org"]:
        assert status(origin=origin) == 403
    assert status(host="example.org:8080") == status(host="example.org", origin="http://example.org") == 403
    assert status(origin=agent_server.url) == status(origin="http://localhost:3000") == status(host="[::1]:80") == 200


def test_keys_and_listed_origins(agent_model):
    flags = ["-m", agent_model, "-c", 64, "--api-key", "one,two", "--cors-origins", "https://example.org"]
    with serve(*flags, env={"LLAMA_API_KEY": "three"}) as server:
        for path in [CHAT, "/v1/messages", "/api/chat", "/tokenize", "/slots/0?action=erase"]:
            for headers in [{}, {"authorization": "Bearer on"}, {"x-api-key": "one,two"}]:
                response = post(server, path, {}, headers=headers)
                assert response.status_code == 401
                assert "API key" in error_of(path, response.json())
        for headers in [{"authorization": "Bearer one"}, {"x-api-key": "two"}, {"authorization": "bearer three"}]:
            assert post(server, "/tokenize", {}, headers=headers | {"host": "proxy.example.org"}).status_code == 200
        paths = ["/", "/health", "/props", "/metrics", "/v1/models"]
        assert [HTTP.get(server.url + path).status_code for path in paths] == [200, 200, 401, 401, 401]

        asked = {"origin": "https://example.org", "access-control-request-headers": "x-api-key"}
        preflight = HTTP.options(server.url + CHAT, headers=asked)
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "x-api-key")
        assert HTTP.options(server.url + CHAT, headers={"origin": "http://localhost:3000"}).status_code == 403
