"""Starts `skiff serve` and talks to it, for the soak, the load script and the tests."""

import http.client
import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

PATIENCE = 600


class Client:
    def __init__(self, address: str) -> None:
        self.address = address
        self.url = f"http://{address}"

    def send(self, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        return connection

    def lines(self, path: str, body: object = None) -> Iterator[bytes]:
        """Closing the iterator leaves the server."""
        with closing(self.send(path, body)) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"{path} gave {response.status}: {response.read().decode()}")
            yield from response

    def json(self, path: str, body: object = None) -> Any:
        return json.loads(b"".join(self.lines(path, body)))

    def events(self, path: str, body: Mapping[str, object]) -> Iterator[Any]:
        for line in self.lines(path, {**body, "stream": True}):
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))

    def metrics(self) -> dict[str, float]:
        """By their names after the colon."""
        samples = (line.decode().split() for line in self.lines("/metrics") if not line.startswith(b"#"))
        return {name.split(":")[-1]: float(value) for name, value in samples}


class Server(Client):
    """On a free port of the loopback interface. Leaving the block drains it, and checks that it ended well."""

    def __init__(self, program: str, flags: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        command = [program, "serve", *map(str, flags), "--port", "0"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={**os.environ, **(env or {})})
        assert self.process.stderr
        self.log: list[str] = []
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.fullmatch(r"serving .* at http://(\S+)\n", line):
                super().__init__(found[1])
                self.reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
                self.reader.start()
                return
        raise RuntimeError(f"the server ended with {self.process.wait()}: {''.join(self.log)}")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        ended_by_caller = self.process.returncode is not None
        try:
            self.process.terminate()
            self.process.wait(0 if failure else PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.reader.join()
        if self.process.wait() != 0 and not ended_by_caller:
            raise RuntimeError(f"the server ended with {self.process.returncode}: {''.join(self.log)}")
