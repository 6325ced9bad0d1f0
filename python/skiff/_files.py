from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from skiff._library import Handle, c_string, check, interruptibly, library
from skiff._tensor import Tensor, TensorLike, evaluate, pointers, tensor


class TensorFile(Mapping[str, Tensor]):
    """The tensors of a GGUF or safetensors file, of a Hugging Face folder or of OWNER/NAME, read as they are needed.

    A `Path` is never downloaded. `path` says where the file or the folder lies.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        name = c_string(os.fsencode(source if isinstance(source, str) else Path(source).absolute()), "source")
        self._handle = interruptibly(lambda _: Handle(library().skiff_file_free, library().skiff_file_open, name))
        info = library().skiff_file_describe(self._handle).contents
        self.path = os.fsdecode(info.path)
        self._names = {name.decode(errors="surrogateescape"): name for name in info.names[: info.count]}

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(Handle(library().skiff_tensor_free, library().skiff_file_get, self._handle, self._names[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def save(path: str | os.PathLike[str], tensors: Mapping[str, TensorLike]) -> None:
    """Writes tensors of up to four axes as GGUF, first evaluating those that need it."""
    names = (ctypes.c_char_p * len(tensors))(*(c_string(name, "a name") for name in tensors))
    held = evaluate(*map(tensor, tensors.values()))
    check(library().skiff_file_save(c_string(os.fsencode(path), "path"), names, pointers(held), len(held)))
