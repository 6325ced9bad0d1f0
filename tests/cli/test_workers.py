"""`skiff worker` and --rpc, between processes on the loopback interface or in network namespaces of their own."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

from harness import SKIFF, attempt, command, logits_of, refusal, skiff
from served_models import post, wait_until
from serving import PATIENCE, Server
from test_attached_drafters import HEAD, HEAD_SETTINGS, head_weights
from test_logits import TOKENS, assert_conforms
from tiny_models import random_weights, write_model

LEAVING = r"has left, after (\d+) requests of (\d+) bytes"


class Worker:
    def __init__(self, folder, *flags, prefix=(), env=None):
        self.process = subprocess.Popen(
            [*prefix, *command("worker", "-dev", "cpu", "-t", 1, "-p", 0, "-v", *flags)],
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "SKIFF_CACHE": str(folder), **(env or {})},
        )
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.fullmatch(r"lending .* at (\S+:(\d+))\n", line):
                self.address, self.port = found.groups()
                threading.Thread(target=self.log.extend, args=[self.process.stderr]).start()
                return
        self.process.wait()
        if "built without gRPC" in "".join(self.log):
            pytest.skip(self.log[-1])
        pytest.fail("".join(self.log))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def traffic_of(self, action):
        """The requests and bytes of the one session that the action has."""
        before = len(self.log)
        action()
        return [*map(int, wait_until(lambda: re.search(LEAVING, "".join(self.log[before:]))).groups())]


@contextlib.contextmanager
def workers_in(folder):
    workers = []

    def start(*flags, **options):
        workers.append(Worker(folder, *flags, **options))
        return workers[-1]

    try:
        yield start
    finally:
        running = [worker for worker in workers if worker.process.returncode is None]
        for worker in running:
            worker.process.terminate()
            worker.process.send_signal(signal.SIGCONT)
    assert [worker.process.wait(PATIENCE) for worker in running] == [0] * len(running)


@pytest.fixture
def start(tmp_path):
    with workers_in(tmp_path) as starter:
        yield starter


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    with workers_in(tmp_path_factory.mktemp("workers")) as starter:
        yield [starter("--cache-disk", 0).address for _ in range(3)]


def test_workers_give_the_same_logits(tmp_path, model, addresses):
    flags = ["-m", model, "-ctk", "q4_0", "-ctv", "q8_0", "-ub", 16]
    local = logits_of(tmp_path, TOKENS, *flags, "-dev", "cpu")
    for devices in ("rpc0", "rpc0,rpc1,rpc2", "rpc2,cpu"):
        remote = logits_of(tmp_path, TOKENS, *flags, "--rpc", ",".join(addresses), "-dev", devices)
        assert np.array_equal(remote, local), devices


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("family", ["llama", "qwen3moe", "qwen3next"])
@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.unsanitized
def test_conformance(tmp_path, addresses, family, count, mode):
    assert_conforms(tmp_path, family, None, "--rpc", ",".join(addresses[:count]), "-sm", mode, "-ub", 16)


def needs_ucx(log):
    if re.search("built without UCX|libucp", log):
        pytest.skip("needs UCX")


@pytest.mark.parametrize("transport", ["posix", "tcp"])
def test_tensors_go_through_ucx(tmp_path, start, transport):
    """Its weights and logits are long messages, and its commands short ones."""
    flags = ["-m", write_model(tmp_path / "wide.gguf", random_weights(2048)), "-ub", 64]
    env = {"UCX_TLS": transport, "UCX_LOG_LEVEL": "info"}
    remote = [*flags, "--rpc", start("--cache-disk", 0, env={"UCX_TLS": transport}).address, "-dev", "rpc"]
    result = skiff("logits", *remote, "--tokens", 1, "-o", tmp_path / "out", "-v", env=env)
    needs_ucx(result.stderr)
    assert "through UCX" in result.stderr and f"tag({transport}/" in result.stdout
    expected = logits_of(tmp_path, TOKENS, *flags, "-dev", "cpu", "-t", 1)
    assert np.array_equal(logits_of(tmp_path, TOKENS, *remote, env=env), expected)


@pytest.mark.parametrize(
    ("own", "other", "reason"),
    [
        ({"SKIFF_UCX": "off"}, {}, "SKIFF_UCX is off"),
        ({}, {"SKIFF_UCX": "off"}, "the other side does not offer UCX"),
        ({"UCX_TLS": "tcp"}, {}, "UCX failed while connecting"),
    ],
)
def test_tensors_stay_with_grpc_unless_ucx_works_for_both(scripted, start, own, other, reason):
    remote = ["--rpc", start(env=other).address, "-dev", "rpc"]
    result = skiff("run", "-m", scripted, "-p", "x", "-n", 3, *remote, "-v", env=own)
    needs_ucx(result.stderr)
    assert result.stdout == "Hi,\n" and f"through gRPC: {reason}" in result.stderr


def test_states_and_drafts_span_workers(tmp_path, addresses):
    path = write_model(tmp_path / "head.gguf", random_weights() | head_weights(), extra=HEAD_SETTINGS)
    run = ["run", "-m", path, "-no-cnv", "-p", "abc" * 30, "-n", 12, "--temp", 0, "-ctk", "q8_0", "-ub", 32, *HEAD]
    remote = ["--rpc", ",".join(addresses[:2]), "-dev", "rpc0,rpc1", "-ts", "1,2"]
    expected = skiff(*run, "-dev", "cpu", "--prompt-cache", tmp_path / "local").stdout
    assert skiff(*run, *remote, "--prompt-cache", tmp_path / "remote").stdout == expected
    assert (tmp_path / "remote").read_bytes() == (tmp_path / "local").read_bytes()
    restored = skiff(*run, *remote, "--prompt-cache", tmp_path / "local")
    assert restored.stdout == expected and "cached" in restored.stderr


def test_a_token_is_one_round_trip_and_weights_are_sent_once(tmp_path, start):
    path = write_model(tmp_path / "wide.gguf", random_weights(4096))
    worker = start()

    def traffic(tokens):
        flags = ["-no-cnv", "-p", "", "-n", tokens, "--temp", 0, "--ignore-eos", "-c", 64, "-ub", 1]
        return worker.traffic_of(lambda: skiff("run", "-m", path, "--rpc", worker.address, "-dev", "rpc", *flags))

    first, second, longer = traffic(2), traffic(2), traffic(7)
    assert first[1] > 0.99 * path.stat().st_size and second[1] < 0.01 * path.stat().st_size
    assert longer[0] - second[0] == 5


def test_keys_and_devices(tmp_path, start):
    assert "needs --rpc-key" in refusal("worker", "--host", "0.0.0.0", "-p", 0, "-dev", "cpu")
    (tmp_path / "key").write_text("sesame\n")
    worker = start("--rpc-key-file", tmp_path / "key", "-dev", "cpu,interpreter")
    assert worker.address.startswith("127.0.0.1:")
    for key in ([], ["--rpc-key", "barley"]):
        assert f"{worker.address}: the key is wrong" in refusal("devices", "--rpc", worker.address, *key)
    listing = skiff("devices", "--rpc", worker.address, "--rpc-key", "sesame").stdout
    assert re.search(rf"^rpc1 +GPU kernel interpreter .* at {worker.address}, .*\(default\)$", listing, re.M)
    check = ["check", "--rpc", worker.address, "--rpc-key", "sesame", "--size", "small", "--filter", "sum/"]
    assert f"{worker.address}: cannot use interpreter: --deterministic" in refusal(
        *check, "-dev", "rpc1", "--deterministic"
    )
    skiff(*check, "--deterministic")
    assert "cannot listen" in refusal("worker", "-p", worker.port, "-dev", "cpu")


def test_tls(tmp_path, model, start):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    for name in ("own", "other"):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=worker"
        files = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(f"{request} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    assert "needs both" in refusal("worker", "--ssl-cert-file", tmp_path / "own.pem")
    worker = start("--ssl-cert-file", tmp_path / "own.pem", "--ssl-key-file", tmp_path / "own.key")
    run = ["run", "-m", model, "-p", "x", "-n", 1, "--rpc", worker.address]
    assert "through gRPC: UCX has no TLS" in skiff(*run, "--rpc-ca", tmp_path / "own.pem", "-v").stderr
    assert worker.address in refusal(*run, "--rpc-ca", tmp_path / "other.pem")
    assert worker.address in refusal(*run)


def test_a_bounded_worker_gets_what_fits(scripted, start):
    run = ["run", "-m", scripted, "-p", "x", "-n", 3, "-c", 64, "--rpc", start("--mem", 1).address, "-dev", "rpc"]
    assert "has 1.00 MiB free" in refusal(*run, "-ngl", "all")
    result = skiff(*run)
    assert result.stdout == "Hi,\n" and "rpc has " in result.stderr and "cpu has the input" in result.stderr


@pytest.mark.parametrize(
    ("loss", "mode"),
    [("killed", "layer"), ("killed", "tensor"), pytest.param("silent", "layer", marks=pytest.mark.unsanitized)],
)
def test_a_server_outlives_a_worker(scripted, start, loss, mode):
    steady, worker = start(), start()
    flags = ["-m", scripted, "-t", 1, "-c", 65536, "--rpc", f"{steady.address},{worker.address}", "-dev", "rpc0,rpc1"]
    with Server(SKIFF, [*flags, "-ts", "1,2", "-sm", mode]) as server:

        def ask():
            return post(server, "/completion", {"prompt": "a long enough prompt\n", "n_predict": 3, "temperature": 0})

        assert ask().json()["content"] == "Hi,"
        events = server.events("/completion", {"prompt": "z", "temperature": 0})
        assert next(events)["content"] == "z"
        worker.kill() if loss == "killed" else worker.process.send_signal(signal.SIGSTOP)
        since = time.monotonic()
        *_, last = events
        assert worker.address in last["error"]["message"]
        assert time.monotonic() - since < 10
        if loss == "killed":
            assert worker.address in ask().json()["error"]["message"]
            worker = start("-p", worker.port)
        else:
            worker.process.send_signal(signal.SIGCONT)
        answer = ask().json()
        assert answer["content"] == "Hi," and answer["timings"]["cache_n"] == 0

        # A loss between requests fails none of them.
        worker.kill()
        start("-p", worker.port)
        assert ask().json()["content"] == "Hi,"


@pytest.fixture
def two_hosts():
    """Command prefixes for two network namespaces, 10.0.0.1 and 10.0.0.2, that reach only each other."""
    names = [f"skiff-{os.getpid()}-{number}" for number in (1, 2)]

    def ip(words, check=True):
        return subprocess.run(["ip", *words.split()], capture_output=True, check=check).returncode == 0

    if not shutil.which("ip") or not ip(f"netns add {names[0]}", check=False):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/30 dev wire")
            ip(f"-n {name} link set wire up")
        for name in names:
            state = ["ip", "netns", "exec", name, "cat", "/sys/class/net/wire/operstate"]
            wait_until(lambda state=state: subprocess.check_output(state) == b"up\n")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.parametrize("loss", ["killed", "cut off"])
@pytest.mark.parametrize("transports", ["", "tcp"], ids=["gRPC", "UCX"])
@pytest.mark.unsanitized
def test_a_loss_between_hosts_is_named(scripted, two_hosts, start, loss, transports, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports) if transports else monkeypatch.setenv("SKIFF_UCX", "off")
    here, there = two_hosts
    worker = start("--host", "10.0.0.2", "--rpc-key", "sesame", prefix=there)
    flags = ["-no-cnv", "-p", "z", "--temp", 0, "-c", 65536, "-dev", "rpc", "--no-display-prompt"]
    run = command("run", "-m", scripted, *flags, "--rpc", worker.address, "--rpc-key", "sesame")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*here, *run], **pipes, text=True) as client:
        try:
            assert client.stdout.read(1) == "z"
            if loss == "killed":
                worker.kill()
            else:
                subprocess.run([*there, "ip", "address", "flush", "dev", "wire"], check=True)
            _, errors = client.communicate(timeout=10)
        finally:
            client.kill()
    assert client.returncode == 1 and f"error: the worker at {worker.address}: " in errors
    needs_ucx("".join(worker.log))
    assert ("through UCX" in "".join(worker.log)) == bool(transports)


def test_transports_are_loaded_only_for_workers(model):
    loaded = attempt("run", "-m", model, "-dev", "cpu", "-p", "a", "-n", 1, env={"LD_DEBUG": "files"}).stderr
    assert "libc.so" in loaded and "libgrpc" not in loaded and "libucp" not in loaded
