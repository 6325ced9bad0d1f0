"""Opens libskiff, and makes its calls safe for Python. ctypes releases the GIL during each."""

from __future__ import annotations

import atexit
import ctypes
import functools
import operator
import os
import queue
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from skiff import _abi
from skiff._errors import ArgumentError, ComputeError, Error, LoadError, UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# How long a wait may last before Python gets to handle signals.
POLL_MILLISECONDS = 50

_ERRORS: dict[int, type[Exception]] = {
    _abi.ERROR_ARGUMENT: ArgumentError,
    _abi.ERROR_UNSUPPORTED: UnsupportedError,
    _abi.ERROR_LOAD: LoadError,
    _abi.ERROR_COMPUTE: ComputeError,
    _abi.ERROR_MEMORY: MemoryError,
}


@functools.cache
def library() -> ctypes.CDLL:
    path = os.environ.get("SKIFF_LIBRARY") or str(Path(__file__).with_name("libskiff.so"))
    try:
        opened = ctypes.CDLL(path)
        for name, (result, *arguments) in _abi.FUNCTIONS.items():
            function = getattr(opened, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise LoadError(f"cannot use Skiff's library, which SKIFF_LIBRARY may name: {error}") from None
    return opened


def check(status: int) -> None:
    if status != _abi.OK:
        raise _ERRORS.get(status, Error)(library().skiff_last_error().decode(errors="replace"))


def version() -> str:
    """That of the library in use."""
    return str(library().skiff_version().decode())


def set_log_level(level: Literal["nothing", "warnings", "progress", "details"]) -> None:
    """What is written to standard error. The default is "progress"."""
    levels = {
        "nothing": _abi.LOG_NOTHING,
        "warnings": _abi.LOG_WARNINGS,
        "progress": _abi.LOG_PROGRESS,
        "details": _abi.LOG_DETAILS,
    }
    if level not in levels:
        raise ArgumentError(f"the log level {level!r} is none of {', '.join(levels)}")
    check(library().skiff_set_log_level(levels[level]))


def utf8(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    return text.encode()


def c_string(text: str | bytes, name: str) -> bytes:
    encoded = text if isinstance(text, bytes) else utf8(text, name)
    if b"\0" in encoded:
        raise ArgumentError(f"{name} has a zero byte")
    return encoded


def c_integer(value: Any, kind: Any, name: str) -> int:
    """ctypes itself would drop the bits that do not fit."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
    if kind(number).value != number:
        raise ArgumentError(f"{name} is {number}, which is out of range")
    return number


def fill(options: ctypes.Structure, init: Any, /, **fields: Any) -> None:
    """Gives a struct its defaults, and then those of the fields that are not None."""
    init(options, ctypes.sizeof(options))
    kinds = {field[0]: field[1] for field in options._fields_}
    for name, value in fields.items():
        if value is None:
            continue
        if kinds[name] is ctypes.c_char_p:
            value = c_string(value, name)
        elif kinds[name] in (ctypes.c_int32, ctypes.c_int64):
            value = c_integer(value, kinds[name], name)
        try:
            setattr(options, name, value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None


class Handle:
    """Freed with its last reference. A call holds one, so no thread can free what another is using."""

    def __init__(self, free: Any, make: Any = None, *arguments: Any) -> None:
        """Without `make`, it is empty until it is given a pointer."""
        self._free, self._as_parameter_ = free, ctypes.c_void_p()
        if make:
            check(make(*arguments, self._as_parameter_))

    def __del__(self) -> None:
        self._free(self._as_parameter_)


class Closeable:
    def __init__(self, handle: Handle) -> None:
        self._open_handle: Handle | None = handle
        _open.add(self)

    @property
    def _handle(self) -> Handle:
        handle = self._open_handle
        if handle is None:
            raise ArgumentError(f"the {type(self).__name__} is closed")
        return handle

    def close(self) -> None:
        """Frees it now, or as soon as the calls that use it return."""
        self._open_handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_open: weakref.WeakSet[Closeable] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Ends the library's threads while their drivers are still there."""
    for closeable in list(_open):
        closeable.close()


def interruptibly(call: Callable[[Any], T]) -> T:
    """Runs `call(should_stop)` on another thread, so that Ctrl-C raises at once. The call then ends with its step."""
    abandoned = threading.Event()
    outcomes: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcomes.put(call(_abi.StopCheck(lambda _: abandoned.is_set())))
        except BaseException as error:
            outcomes.put(error)

    try:
        threading.Thread(target=work, name="skiff", daemon=False).start()
        while True:
            try:
                outcome = outcomes.get(timeout=POLL_MILLISECONDS / 1000)
                break
            except queue.Empty:
                continue
    finally:
        abandoned.set()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
