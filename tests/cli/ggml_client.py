"""A small client of ggml's RPC protocol, and a worker for it to talk to."""

import contextlib
import dataclasses
import itertools
import math
import re
import socket
import struct
import subprocess
import threading

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from harness import command
from served_models import wait_until
from serving import PATIENCE

COMMANDS = ["ALLOC_BUFFER", "GET_ALIGNMENT", "GET_MAX_SIZE", "BUFFER_GET_BASE", "FREE_BUFFER", "BUFFER_CLEAR"]
COMMANDS += ["SET_TENSOR", "SET_TENSOR_HASH", "GET_TENSOR", "COPY_TENSOR", "GRAPH_COMPUTE", "GET_DEVICE_MEMORY"]
COMMANDS += ["INIT_TENSOR", "GET_ALLOC_SIZE", "HELLO", "DEVICE_COUNT", "GRAPH_RECOMPUTE", "MEMSET_TENSOR"]
OPS = {"NONE": 0, "ADD": 2, "ADD_ID": 3, "MUL": 7, "DIV": 8, "SUM_ROWS": 15, "REPEAT": 20, "CONCAT": 22, "RMS_NORM": 25}
OPS |= {"MUL_MAT": 29, "MUL_MAT_ID": 30, "SCALE": 32, "CPY": 34, "GET_ROWS": 40, "SET_ROWS": 42, "SOFT_MAX": 46}
OPS |= {"ROPE": 48, "ARGSORT": 69, "FLASH_ATTN_EXT": 74, "SSM_SCAN": 77, "UNARY": 91, "GLU": 100}
INTEGERS = {Type.I32: np.int32, Type.I64: np.int64}
TO_BE_COMPUTED = 16
ids = itertools.count(1)


class Worker:
    def __init__(self, *flags):
        arguments = command("worker", "-t", 1, "-p", 0, "-v", *flags)
        self.process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.fullmatch(r"lending .* by version (\d) .* at \S+:(\d+)\n", line):
                self.version, self.port = map(int, found.groups())
                threading.Thread(target=self.log.extend, args=[self.process.stderr]).start()
                return
        raise AssertionError("".join(self.log))


@contextlib.contextmanager
def ggml_worker(*flags):
    worker = Worker(*flags)
    try:
        yield worker
    finally:
        worker.process.terminate()
    assert worker.process.wait(PATIENCE) == 0, "".join(worker.log)


@dataclasses.dataclass
class Tensor:
    """Sizes and strides list the fastest axis first."""

    type: int
    sizes: tuple
    strides: tuple
    buffer: int
    address: int
    op: int = 0
    sources: tuple = ()
    parameters: tuple = ()
    flags: int = TO_BE_COMPUTED
    id: int = dataclasses.field(default_factory=lambda: next(ids))

    def but(self, **changes):
        return dataclasses.replace(self, id=next(ids), **changes)

    def view(self, sizes, strides=None, offset=0):
        sizes, dense = layout(self.type, sizes)
        strides = (*strides, 0, 0, 0)[:4] if strides else dense
        return self.but(sizes=sizes, strides=strides, address=self.address + offset, op=0, sources=())

    def permuted(self, *order):
        return self.view([self.sizes[axis] for axis in order], [self.strides[axis] for axis in order])

    @property
    def bytes(self):
        return self.strides[3] * self.sizes[3]

    def wire(self):
        parameters = b"".join(struct.pack("<f" if isinstance(p, float) else "<i", p) for p in self.parameters)
        sources = [source.id if source else 0 for source in (*self.sources, *[None] * 10)[:10]]
        head = struct.pack("<QIQ8II", self.id, self.type, self.buffer, *self.sizes, *self.strides, self.op)
        return head + struct.pack("<64si13Q64si", parameters, self.flags, *sources, 0, 0, self.address, b"t", 0)


def layout(kind, sizes):
    sizes = (*sizes, 1, 1, 1)[:4]
    block, block_bytes = GGML_QUANT_SIZES[kind]
    row = sizes[0] // block * block_bytes
    return sizes, (block_bytes, row, row * sizes[1], row * sizes[1] * sizes[2])


def encode(values, kind):
    if kind in INTEGERS:
        return np.asarray(values, INTEGERS[kind]).tobytes()
    return quants.quantize(np.asarray(values, np.float32), kind).tobytes()


def decode(stored, kind, shape):
    if kind in INTEGERS:
        return np.frombuffer(stored, INTEGERS[kind]).reshape(shape)
    return quants.dequantize(np.frombuffer(stored, np.uint8), kind).reshape(shape)


def rounded(values, kind):
    return decode(encode(values, kind), kind, values.shape)


def graph_message(nodes, device=0):
    tensors = {tensor.id: tensor for node in nodes for tensor in (*node.sources, node) if tensor}
    order = struct.pack(f"<II{len(nodes)}QI", device, len(nodes), *[node.id for node in nodes], len(tensors))
    return order + b"".join(tensor.wire() for tensor in tensors.values())


class Client:
    """Places tensors one after another in one buffer, and gathers nodes until compute()."""

    def __init__(self, worker, size=1 << 22, greet=True):
        self.worker, self.nodes, self.log_start = worker, [], len(worker.log)
        self.socket = socket.create_connection(("127.0.0.1", worker.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self.socket.getsockname()[1]
        if greet:
            self.greeting = self.ask("HELLO", bytes(24))
        if greet and size:
            self.buffer = self.allocate(size)
            (self.next_address,) = struct.unpack("<Q", self.ask("BUFFER_GET_BASE", struct.pack("<Q", self.buffer)))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def send(self, name, body=b""):
        self.socket.sendall(struct.pack("<BQ", COMMANDS.index(name), len(body)) + body)

    def receive(self, count):
        data = b""
        while len(data) < count:
            if not (part := self.socket.recv(count - len(data))):
                raise ConnectionError(self.last_words())
            data += part
        return data

    def ask(self, name, body=b""):
        self.send(name, body)
        return self.receive(*struct.unpack("<Q", self.receive(8)))

    def tell(self, name, body):
        """For the commands that only version 5 acknowledges."""
        if self.worker.version == 5:
            assert self.ask(name, body) == b""
        else:
            self.send(name, body)

    def last_words(self):
        """What the worker logged about this client."""
        pattern = rf"the client at \S+:{self.port}\b:? (.*)"
        return wait_until(lambda: re.search(pattern, "".join(self.worker.log[self.log_start :])))[1]

    def refusal(self):
        """Why the worker has ended the session, which it must."""
        with contextlib.suppress(ConnectionResetError):
            assert self.socket.recv(1) == b""
        return self.last_words()

    def leave(self):
        """The graphs, launches, plans and mirrored bytes of the session."""
        self.socket.close()
        return [*map(int, re.findall(r"\d+", self.last_words()))]

    def allocate(self, size, device=0):
        return struct.unpack("<QQ", self.ask("ALLOC_BUFFER", struct.pack("<IQ", device, size)))[0]

    def empty(self, sizes, kind=Type.F32):
        tensor = Tensor(kind, *layout(kind, sizes), self.buffer, self.next_address)
        self.next_address += math.ceil(tensor.bytes / 64) * 64
        return tensor

    def tensor(self, values, kind=Type.F32):
        tensor = self.empty(np.shape(values)[::-1], kind)
        self.write(tensor, values)
        return tensor

    def write(self, tensor, values, offset=0):
        cache_flag = b"\0" * (self.worker.version >= 7)
        self.send("SET_TENSOR", tensor.wire() + cache_flag + struct.pack("<Q", offset) + encode(values, tensor.type))

    def read(self, tensor):
        stored = self.ask("GET_TENSOR", tensor.wire() + struct.pack("<QQ", 0, tensor.bytes))
        return decode(stored, tensor.type, tensor.sizes[::-1]).squeeze()

    def node(self, op, result, *sources, parameters=()):
        """`result` is a tensor to write into, or the sizes of a new one."""
        result = result if isinstance(result, Tensor) else self.empty(result)
        self.nodes.append(result.but(op=OPS.get(op, op), sources=sources, parameters=parameters))
        return self.nodes[-1]

    def compute(self):
        self.send("GRAPH_COMPUTE", graph_message(self.nodes))
        self.nodes = []

    def recompute(self):
        self.send("GRAPH_RECOMPUTE", struct.pack("<I", 0))

    def result(self, tensor):
        self.compute()
        return self.read(tensor)
