from __future__ import annotations

import ctypes
import functools
import operator
import os
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skiff import _abi
from skiff._borrowing import SupportsDLPack
from skiff._errors import ArgumentError
from skiff._library import Closeable, Handle, c_integer, c_string, check, interruptibly, library

TensorLike: TypeAlias = "Tensor | ArrayLike | SupportsDLPack"
Attribute: TypeAlias = str | float | Sequence[int] | None

_NUMPY_TYPES = {_abi.TYPE_F32: np.float32, _abi.TYPE_F16: np.float16, _abi.TYPE_I32: np.int32}


class _Memory:
    """As the base of an array, it keeps the library's tensor for as long as any view of it lives."""

    def __init__(self, handle: Handle, shape: tuple[int, ...], dtype: Any) -> None:
        self._handle, data = handle, ctypes.c_void_p()
        check(library().skiff_tensor_read(handle, data))
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "data": (data.value, False),
        }


class Tensor:
    """Dense and immutable. The result of an op is computed when it is evaluated, or when its values are first read.

    `numpy.from_dlpack` and `torch.from_dlpack` share its memory on the host, without a copy.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here, and keeps the tensor's history

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._info = library().skiff_tensor_describe(handle).contents

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._info.shape[: self._info.rank])

    @property
    def type(self) -> str:
        """Such as "f32", "i32" or "q4_K"."""
        return str(self._info.type_name.decode())

    @functools.cached_property
    def _array(self) -> NDArray[Any]:
        if self._info.type not in _NUMPY_TYPES:
            raise ArgumentError(f'NumPy has no {self.type}: use skiff.ops.cast(tensor, "f32")')
        held = self if self._info.is_evaluated else evaluate(self)[0]
        return np.asarray(_Memory(held._handle, self.shape, _NUMPY_TYPES[self._info.type]))

    def numpy(self) -> NDArray[Any]:
        """A view of the same memory. After a write to it, ops may see the old values or the new."""
        return self._array.view()

    def item(self) -> float:
        """Its only element."""
        return float(self._array.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy().astype(self._array.dtype if dtype is None else dtype, copy=bool(copy))
        if copy is False and array.dtype != self._array.dtype:
            raise ValueError(f"a tensor of {self._array.dtype} cannot be seen as {array.dtype} without a copy")
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"skiff.Tensor(shape={self.shape}, type={self.type!r})"

    def __bool__(self) -> bool:
        return bool(self._array)

    def __getitem__(self, key: int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]) -> Tensor:
        parts = list(key) if isinstance(key, tuple) else [key]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(self.shape) - len(parts) + 1)
        if len(parts) > len(self.shape):
            raise IndexError(f"{len(parts)} indices for a tensor of {len(self.shape)} axes")
        result, kept = self, []
        for axis, (part, size) in enumerate(zip(parts, self.shape, strict=False)):
            if isinstance(part, slice):
                chosen = range(size)[part]
                kept.append(len(chosen))
            else:
                index = range(size)[operator.index(part)]  # type: ignore[arg-type]
                chosen = range(index, index + 1)
            rising = chosen if chosen.step > 0 else chosen[::-1]
            if rising != range(size):
                stop = min(rising.stop, size)
                result = apply_one("slice", result, axis=axis, start=rising.start, stop=stop, step=rising.step)
            if chosen.step < 0:
                result = apply_one("flip", result, axis=axis)
        return apply_one("reshape", result, shape=[*kept, *self.shape[len(parts) :]])

    def __neg__(self) -> Tensor:
        return apply_one("negative", self)

    def __add__(self, other: TensorLike) -> Tensor:
        return apply_one("add", self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return apply_one("add", other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return apply_one("subtract", self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return apply_one("subtract", other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return apply_one("multiply", self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return apply_one("multiply", other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return apply_one("divide", self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return apply_one("divide", other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return apply_one("matmul", self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return apply_one("matmul", other, self)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        if other is None:
            return NotImplemented
        return apply_one("equal", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        if other is None:
            return NotImplemented
        return 1 - apply_one("equal", self, other)

    def __lt__(self, other: TensorLike) -> Tensor:
        return apply_one("less", self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return apply_one("less_equal", self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return apply_one("less", other, self)

    def __ge__(self, other: TensorLike) -> Tensor:
        return apply_one("less_equal", other, self)


def tensor(data: TensorLike) -> Tensor:
    """A copy of numbers, or of an array in the host's memory. float16 stays, integers become i32, and the rest f32."""
    if isinstance(data, Tensor):
        return data
    is_foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
    try:
        array = np.from_dlpack(data) if is_foreign else np.asarray(data)  # type: ignore[arg-type]
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"a tensor must come from the host's memory, in a type of NumPy's: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor cannot be made of {array.dtype}")
    kind = _abi.TYPE_I32 if array.dtype.kind in "iu" else _abi.TYPE_F16 if array.dtype == np.float16 else _abi.TYPE_F32
    dense = array.astype(_NUMPY_TYPES[kind], order="C", copy=False)
    if kind == _abi.TYPE_I32 and not np.array_equal(dense, array):
        raise ArgumentError("an integer does not fit in i32")
    shape = (ctypes.c_int64 * dense.ndim)(*dense.shape)
    free, create = library().skiff_tensor_free, library().skiff_tensor_create
    return Tensor(Handle(free, create, kind, shape, len(shape), dense.ctypes.data, dense.nbytes))


def pointers(tensors: Sequence[Tensor | None]) -> ctypes.Array[ctypes.c_void_p]:
    for given in tensors:
        if not isinstance(given, Tensor | None):
            raise TypeError(f"a skiff.Tensor is needed, not {type(given).__name__}")
    return (ctypes.c_void_p * len(tensors))(
        *(None if given is None else given._handle._as_parameter_ for given in tensors)
    )


def _receive(count: int, call: Any) -> list[Tensor]:
    """`call` fills an array of that many handles."""
    handles, given = [Handle(library().skiff_tensor_free) for _ in range(count)], (ctypes.c_void_p * count)()
    check(call(given))
    for handle, pointer in zip(handles, given, strict=True):
        handle._as_parameter_.value = pointer
    return [Tensor(handle) for handle in handles]


def _attribute(name: str, value: str | float | Sequence[int]) -> _abi.Attribute:
    if isinstance(value, str):
        return _abi.Attribute(name.encode(), c_string(value, name))
    numbers = np.ravel(value).astype(float)
    return _abi.Attribute(name.encode(), None, (ctypes.c_double * len(numbers))(*numbers), len(numbers))


def apply(op: str, results: int, /, *inputs: TensorLike | None, **attributes: Attribute) -> list[Tensor]:
    # A plain number is an f32, so that `x * 2` needs no conversion on the device.
    given = [None if x is None else tensor(float(x) if isinstance(x, int) else x) for x in inputs]
    listed = [_attribute(name, value) for name, value in attributes.items() if value is not None]
    arguments = op.encode(), pointers(given), len(given), (_abi.Attribute * len(listed))(*listed), len(listed)
    return _receive(results, lambda made: library().skiff_apply(*arguments, made, results))


def apply_one(op: str, /, *inputs: TensorLike | None, **attributes: Attribute) -> Tensor:
    return apply(op, 1, *inputs, **attributes)[0]


def gradients(result: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The derivative of the sum of `result` by each of the f32 tensors that it was made from."""
    arguments = pointers([result])[0], pointers(tensors), len(tensors)
    return _receive(len(tensors), lambda made: library().skiff_gradients(*arguments, made))


class Device(Closeable):
    """Where tensors are computed: "cpu", "cuda1" and so on, or by default the fastest. `threads` is for the CPU."""

    def __init__(self, name: str | None = None, *, threads: int = 0) -> None:
        arguments = None if name is None else c_string(name, "name"), c_integer(threads, ctypes.c_int32, "threads")
        super().__init__(Handle(library().skiff_device_free, library().skiff_device_open, *arguments))

    def evaluate(self, *tensors: Tensor) -> list[Tensor]:
        """Computes them together. The results lie on the device, and have no history."""
        handle, count = self._handle, len(tensors)
        return interruptibly(
            lambda _: _receive(count, lambda made: library().skiff_evaluate(handle, pointers(tensors), count, made))
        )


@functools.cache
def _default_device(process: int) -> Device:
    return Device()


def evaluate(*tensors: Tensor) -> list[Tensor]:
    """As `Device.evaluate`, on the fastest device."""
    return _default_device(os.getpid()).evaluate(*tensors)
