"""Other libraries' tensors, for calls that only read them."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from skiff import _abi
from skiff._errors import ArgumentError
from skiff._library import Handle, library


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


class _Borrowed(Handle):
    def __init__(self, array: NDArray[np.float32]) -> None:
        self._array = array
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        free, wrap = library().skiff_tensor_free, library().skiff_tensor_wrap
        super().__init__(free, wrap, _abi.TYPE_F32, shape, len(shape), array.ctypes.data)


def borrow(tensor: SupportsDLPack, name: str) -> Handle:
    """Another library's tensor, as Skiff's. It is copied only if it is not dense float32."""
    return _Borrowed(np.require(_view(tensor, name), np.float32, ["C", "A"]))


def _view(tensor: Any, name: str) -> NDArray[Any]:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"the {name} must be a tensor with __dlpack__, not {type(tensor).__name__}")
    try:
        array = tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"the {name} must be float32 or float16 in the host's memory: {error}") from None
    if array.dtype not in (np.float32, np.float16):
        raise ArgumentError(f"the {name} must be float32 or float16, not {array.dtype}")
    return array
