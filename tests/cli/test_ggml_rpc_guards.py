"""The commands of `skiff worker --ggml-rpc`, and what it does with bad ones."""

import contextlib
import struct

import numpy as np
import pytest

from ggml_client import OPS, Client, Type, ggml_worker, graph_message
from harness import refusal

ONES = np.ones((2, 32))


@pytest.fixture(scope="module")
def worker():
    with ggml_worker("--ggml-rpc", "-dev", "cpu,cpu", "--mem", 8) as started:
        yield started


@pytest.fixture
def client(worker):
    with Client(worker, size=1 << 16) as connected:
        yield connected
    expect_service(worker)


def expect_service(worker):
    with Client(worker) as other:
        ones = other.tensor(ONES)
        assert other.result(other.node("MUL_MAT", (2, 2), ones, ones)).tolist() == [[32, 32], [32, 32]]


def numbers(*values):
    return struct.pack(f"<{len(values)}Q", *values)


@pytest.mark.parametrize("version", [5, 6, 7])
def test_every_command(version):
    first = struct.pack("<I", 0)
    with ggml_worker("--ggml-rpc", version, "-dev", "cpu", "--mem", 8) as worker, Client(worker, 1 << 20) as client:
        assert client.greeting == bytes([version]) + bytes(27)
        assert client.ask("DEVICE_COUNT") == struct.pack("<I", 1)
        assert client.ask("GET_ALIGNMENT", first) == numbers(64)
        assert client.ask("GET_MAX_SIZE", first) == numbers(2**63 - 1)
        assert client.ask("GET_DEVICE_MEMORY", first) == numbers(7 << 20, 8 << 20)
        unplaced = client.empty((64, 3), Type.Q4_0).but(buffer=0, address=0)
        assert client.ask("GET_ALLOC_SIZE", first + unplaced.wire() + bytes(2960)) == numbers(108)

        client.tell("BUFFER_CLEAR", numbers(client.buffer) + b"\1")
        source, copy = client.empty((4,), Type.I32), client.empty((4,), Type.I32)
        client.tell("INIT_TENSOR", source.wire())
        assert client.ask("SET_TENSOR_HASH", source.wire() + numbers(0, 123)) == b"\0"
        client.write(source, [7], offset=4)
        client.tell("MEMSET_TENSOR", source.wire() + numbers(8, 4) + b"\xff")
        assert client.ask("COPY_TENSOR", source.wire() + copy.wire()) == b"\1"
        assert client.read(copy).tolist() == [0x01010101, 7, -1, 0x01010101]

        x = client.tensor([1, 2])
        client.node("ADD", x, x, x)
        client.compute()
        client.recompute()
        assert client.read(x).tolist() == [4, 8]
        client.tell("FREE_BUFFER", numbers(client.buffer))
        assert client.ask("GET_DEVICE_MEMORY", first) == numbers(8 << 20, 8 << 20)


def test_flags_that_would_mislead_are_refused():
    assert "neither keys nor TLS" in refusal("worker", "--ggml-rpc", "--rpc-key", "secret")
    assert "only for --ggml-rpc" in refusal("worker", "--insecure")
    assert "--ggml-rpc" in refusal("worker", "--ggml-rpc", 4)


def test_leaving_loopback_needs_a_flag(worker):
    """The port is taken, so that nothing ever listens there."""
    arguments = "worker", "--ggml-rpc", "-dev", "cpu", "--host", "0.0.0.0", "-p", worker.port
    assert "no authentication" in refusal(*arguments)
    assert f"cannot listen on 0.0.0.0:{worker.port}" in refusal(*arguments, "--insecure")


def test_strangers_are_told_apart(worker):
    with Client(worker, greet=False) as browser:
        browser.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert "does not speak ggml's protocol" in browser.refusal()
    with Client(worker, size=0) as of_another_version:
        pass
    assert "on hearing version 7" in of_another_version.last_words()


def test_a_graph_whose_buffer_was_freed_is_stale(client):
    ones = client.tensor(ONES)
    client.node("MUL_MAT", (2, 2), ones, ones)
    client.compute()
    client.tell("FREE_BUFFER", numbers(client.buffer))
    assert client.allocate(1 << 16) != client.buffer
    client.recompute()
    assert f"buffer {client.buffer:#x} is stale" in client.refusal()


def test_a_graph_outlives_another_buffer(client):
    x = client.tensor([1, 2])
    client.node("ADD", x, x, x)
    client.compute()
    client.tell("FREE_BUFFER", numbers(client.allocate(64)))
    client.recompute()
    assert client.read(x).tolist() == [4, 8]


def test_a_failed_read_ends_only_its_session(worker, client):
    kept = client.tensor([1, 2])
    with Client(worker, size=8 << 20) as leaving:
        for _ in range(4):
            leaving.send(
                "GET_TENSOR", leaving.empty((2 << 20,)).but(address=leaving.buffer).wire() + numbers(0, 8 << 20)
            )
        leaving.receive(100)
    assert "GET_TENSOR: cannot send" in leaving.last_words()
    assert client.read(kept).tolist() == [1, 2]


def test_buffers_are_of_one_session(worker, client):
    tensor = client.tensor([1, 2])
    with Client(worker, size=0) as other:
        other.send("GET_TENSOR", tensor.wire() + numbers(0, 8))
        assert "never allocated" in other.refusal()


def test_buffers_are_bounded_on_each_device(client):
    assert client.allocate(2**64 - 1) == client.allocate(8 << 20) == 0
    assert client.allocate(8 << 20, device=1) != 0


def test_working_memory_is_bounded(worker):
    with Client(worker, size=6 << 20) as client:
        x = client.empty((1 << 20,))
        client.node("SCALE", x, x, parameters=(2.0,))
        client.compute()
        assert "--mem leaves" in client.refusal()


BAD_REQUESTS = {
    "where version 7 has 8": lambda t: ("FREE_BUFFER", b"1234"),
    "greeted before": lambda t: ("HELLO", bytes(24)),
    "no device 2": lambda t: ("GET_DEVICE_MEMORY", struct.pack("<I", 2)),
    "no graph was sent": lambda t: ("GRAPH_RECOMPUTE", bytes(4)),
    "never allocated": lambda t: ("BUFFER_CLEAR", numbers(t.buffer + 64) + b"\0"),
    "type 4 is unknown": lambda t: ("INIT_TENSOR", t.but(type=4).wire()),
    "not whole blocks": lambda t: ("INIT_TENSOR", t.but(type=Type.Q4_K).wire()),
    "too large": lambda t: ("INIT_TENSOR", t.but(sizes=[2**32 - 1] * 4).wire()),
    "at offset -4 does not lie": lambda t: ("INIT_TENSOR", t.but(address=t.address - 4).wire()),
    "at offset 65532 does not lie": lambda t: ("INIT_TENSOR", t.but(address=t.address + 65532).wire()),
    "f32[32, 2, 1, 1] at offset 0": lambda t: ("INIT_TENSOR", t.but(strides=(4, 2**32 - 4, 0, 0)).wire()),
    "f32[32, 1000000, 1, 1] at": lambda t: ("INIT_TENSOR", t.view((32, 10**6), (4, 0)).wire()),
    "257 bytes at offset 0": lambda t: ("GET_TENSOR", t.wire() + numbers(0, 257)),
    f"2 bytes at offset {2**64 - 1}": lambda t: ("MEMSET_TENSOR", t.wire() + numbers(2**64 - 1, 2) + b"\0"),
    "4 bytes at offset 254": lambda t: ("SET_TENSOR", t.wire() + b"\0" + numbers(254) + b"1234"),
    "256 bytes at offset 0": lambda t: ("COPY_TENSOR", t.wire() + t.view((8,)).wire()),
    "cut short": lambda t: ("GRAPH_COMPUTE", graph_message([t])[:-1]),
    "1 bytes follow": lambda t: ("GRAPH_COMPUTE", graph_message([t]) + b"\0"),
    "which it lacks": lambda t: ("GRAPH_COMPUTE", struct.pack("<IIQI", 0, 1, 0, 1) + t.wire()),
    "not on device 1": lambda t: ("GRAPH_COMPUTE", graph_message([t.but(op=OPS["ADD"], sources=(t, t))], device=1)),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_is_named(client, cause):
    client.send(*BAD_REQUESTS[cause](client.tensor(ONES)))
    assert cause in client.refusal()


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"\x12", "command 18 is not in version 7"), (b"\x0a" + numbers(1 << 40) + bytes(4), "above the limit")],
)
def test_a_request_is_refused_before_it_is_read(client, start, cause):
    client.socket.sendall(start)
    assert cause in client.refusal()


BAD_NODES = {
    "SSM_SCAN 't': Skiff does not have this op": lambda t: ("SSM_SCAN", t, [t], ()),
    "XIELU 't': Skiff does not have this op": lambda t: ("UNARY", t, [t], (17,)),
    "op number 101 is unknown": lambda t: (101, t, [t], ()),
    "source 1 is missing": lambda t: ("MUL_MAT", t, [t], ()),
    "is empty": lambda t: ("MUL_MAT", t, [t, t.view((0, 2))], ()),
    "does not fit the weight": lambda t: ("MUL_MAT", t.view((2, 2)), [t, t.view((16, 2))], ()),
    "the result is f32[32, 2, 1, 1], not f32[2, 2, 1, 1]": lambda t: ("MUL_MAT", t, [t, t], ()),
    "cannot be repeated": lambda t: ("ADD", t, [t, t.view((5,))], ()),
    "does not fit into": lambda t: ("CPY", t.view((8,)), [t], ()),
    "rope cannot turn 0": lambda t: ("ROPE", t, [t, t.view((1,)).but(type=Type.I32)], ()),
    "the mask f32": lambda t: ("FLASH_ATTN_EXT", t.view((32, 1, 2)), [t, t, t, t], ()),
}


@pytest.mark.parametrize("cause", BAD_NODES)
def test_a_bad_node_is_named(client, cause):
    op, result, sources, parameters = BAD_NODES[cause](client.tensor(ONES))
    client.node(op, result, *sources, parameters=parameters)
    client.compute()
    assert cause in client.refusal()


@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize("op", ["GET_ROWS", "SET_ROWS", "MUL_MAT_ID", "ADD_ID"])
def test_indices_are_checked_at_every_run(client, op, index):
    table, row = client.tensor(ONES), client.tensor(ONES[0])
    indices = client.tensor([1], Type.I64 if op == "SET_ROWS" else Type.I32)
    result, *sources = {
        "GET_ROWS": [row, table, indices],
        "SET_ROWS": [table, row, indices],
        "MUL_MAT_ID": [(1,), table.view((32, 1, 2)), row, indices],
        "ADD_ID": [row, row, table, indices],
    }[op]
    assert client.result(client.node(op, result, *sources)).min() >= 1
    client.write(indices, [index])
    client.recompute()
    assert f"{op} 't': index {index} is not from 0 to 1" in client.refusal()


def test_any_node_is_computed_or_refused(worker):
    """Valid nodes, each with its op, or one type, size, stride or parameter, changed at random."""
    generator, outcomes = np.random.default_rng(3), []
    for _ in range(300):
        with Client(worker, size=1 << 16) as client:
            x, ids = client.tensor(ONES), client.tensor([1, 0], Type.I32)
            mask, deep = client.empty((2, 2), Type.F16), x.view((32, 1, 2))
            op, parameters, *tensors = [
                ("MUL_MAT", [], x.view((2, 2)), x, x),
                ("MUL_MAT_ID", [], x.view((1, 2)), deep, x, ids),
                ("FLASH_ATTN_EXT", [1.0], deep, x, x, x, mask, x.view((1,))),
                ("ROPE", [0, 32, 0, 0, 0, 100.0, 1.0], deep, deep, ids, x.view((16,))),
                ("SOFT_MAX", [1.0, 1.0], x, x, x, x.view((1,))),
                ("GET_ROWS", [], x, x, ids),
                ("SET_ROWS", [], x, x, ids),
                ("GLU", [], x.view((16, 2)), x),
                ("ADD", [], x, x, x),
            ][generator.integers(9)]
            parameters += [0] * (16 - len(parameters))
            slot, axis, change = generator.integers([len(tensors), 4, 5])
            sizes, strides = list(tensors[slot].sizes), list(tensors[slot].strides)
            if change == 0:
                op = generator.integers(101)
            elif change == 1:
                tensors[slot] = tensors[slot].but(type=generator.choice([1, 8, 24, 26, 27, 30, 39]))
            elif change == 2:
                parameters[generator.integers(16)] = generator.choice([-1, 1, 3, 8, 2**31 - 1, -(2**31)])
            else:
                (sizes if change == 3 else strides)[axis] = generator.choice([0, 1, 2, 3, 64, 2**31])
                tensors[slot] = tensors[slot].but(sizes=sizes, strides=strides)
            client.node(op, *tensors, parameters=parameters)
            client.compute()
            outcomes.append(False)
            with contextlib.suppress(ConnectionError):
                outcomes[-1] = bool(client.ask("DEVICE_COUNT"))
    assert 50 < sum(outcomes) < 250
    expect_service(worker)
