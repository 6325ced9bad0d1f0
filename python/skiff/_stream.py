from __future__ import annotations

import ctypes
import json
import threading
from dataclasses import dataclass
from typing import Any, Literal

from skiff import _abi
from skiff._library import POLL_MILLISECONDS, Closeable, Handle, check, library

Finish = Literal["complete", "stop_string", "max_tokens", "context_full", "cancelled"]

_FINISHES: dict[int, Finish] = {
    _abi.FINISH_COMPLETE: "complete",
    _abi.FINISH_STOP_STRING: "stop_string",
    _abi.FINISH_MAX_TOKENS: "max_tokens",
    _abi.FINISH_CONTEXT_FULL: "context_full",
    _abi.FINISH_CANCELLED: "cancelled",
}


@dataclass(frozen=True)
class Piece:
    """More of an answer. One of the two is empty."""

    content: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the answer was cut off within it."""


@dataclass(frozen=True)
class Reply:
    finish: Finish
    content: str
    reasoning: str
    calls: list[ToolCall]
    message: dict[str, Any]
    """The answer as a message, to be appended to the conversation."""
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt, which were not computed again."""


def _text(address: int, size: int) -> str:
    return ctypes.string_at(address, size).decode()


class Stream(Closeable):
    """An answer under way, and an iterator of its pieces. Closing or dropping it cancels the answer."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        self._reading = threading.Lock()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        handle, pointer = self._handle, ctypes.POINTER(_abi.Piece)()
        try:
            with self._reading:
                while True:
                    status = library().skiff_stream_next(handle, POLL_MILLISECONDS, pointer)
                    if status == _abi.ERROR_TIMEOUT:
                        continue
                    check(status)
                    if not pointer:
                        break
                    piece = pointer.contents
                    if piece.kind == _abi.PIECE_CONTENT:
                        return Piece(content=_text(piece.text, piece.text_size))
                    if piece.kind == _abi.PIECE_REASONING:
                        return Piece(reasoning=_text(piece.text, piece.text_size))
        except BaseException:
            self.cancel()  # a notebook keeps the traceback, and with it the stream
            raise
        raise StopIteration

    def cancel(self) -> None:
        """From any thread. The answer ends after the step under way, and what it has by then can still be read."""
        library().skiff_stream_cancel(self._open_handle)

    def close(self) -> None:
        self.cancel()
        super().close()

    def finish(self) -> Reply:
        """Reads to the end, and gives the whole answer."""
        handle, pointer = self._handle, ctypes.POINTER(_abi.Reply)()
        for _ in self:
            pass
        with self._reading:
            check(library().skiff_stream_finish(handle, pointer))
        reply = pointer.contents
        calls = [call.contents for call in reply.calls[: reply.call_count]]
        return Reply(
            finish=_FINISHES[reply.finish],
            content=_text(reply.content, reply.content_size),
            reasoning=_text(reply.reasoning, reply.reasoning_size),
            calls=[ToolCall(call.id.decode(), call.name.decode(), call.arguments.decode()) for call in calls],
            message=json.loads(reply.message),
            tokens=reply.tokens[: reply.token_count],
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
        )
