from __future__ import annotations

import ctypes
import threading

from skiff import _abi
from skiff._borrowing import SupportsDLPack, borrow
from skiff._errors import ArgumentError
from skiff._library import Closeable, Handle, c_integer, check, fill, library
from skiff._options import CacheType
from skiff._tensor import Tensor


class KVCache(Closeable):
    """The paged, quantized keys and values of one layer and one sequence, and causal attention over them.

    Tensors are [tokens, heads, size] in the host's memory, with any rotary embedding already applied. `heads` counts
    those of the queries. `scale` is by default 1 / sqrt(key_size), and `window` counts the query's own token.
    """

    def __init__(
        self,
        *,
        heads: int,
        key_value_heads: int,
        key_size: int,
        max_tokens: int,
        value_size: int | None = None,
        key_type: CacheType = "f16",
        value_type: CacheType = "f16",
        scale: float | None = None,
        soft_cap: float | None = None,
        window: int | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        if scale == 0:
            raise ArgumentError("scale is 0: leave it out for 1 / sqrt(key_size)")
        options = _abi.KvCacheOptions()
        fill(
            options,
            library().skiff_kv_cache_options_init,
            heads=heads,
            key_value_heads=key_value_heads,
            key_size=key_size,
            max_tokens=max_tokens,
            value_size=value_size,
            key_type=key_type,
            value_type=value_type,
            scale=scale,
            soft_cap=soft_cap,
            window=window,
            device=device,
            threads=threads,
        )
        super().__init__(Handle(library().skiff_kv_cache_free, library().skiff_kv_cache_create, options))
        self._turn = threading.Lock()

    @property
    def length(self) -> int:
        """In tokens."""
        with self._turn:
            return int(library().skiff_kv_cache_length(self._handle))

    def append(self, keys: SupportsDLPack, values: SupportsDLPack, queries: SupportsDLPack | None = None) -> None:
        """With the queries of the same tokens, keys of four or five bits are rounded to suit them."""
        guides = None if queries is None else borrow(queries, "queries")
        tensors = borrow(keys, "keys"), borrow(values, "values"), guides
        with self._turn:
            check(library().skiff_kv_cache_append(self._handle, *tensors))

    def attend(self, queries: SupportsDLPack) -> Tensor:
        """For the queries of the last tokens that were appended. Gives [tokens, heads, value_size]."""
        free, attend = library().skiff_tensor_free, library().skiff_kv_cache_attend
        with self._turn:
            return Tensor(Handle(free, attend, self._handle, borrow(queries, "queries")))

    def truncate(self, length: int) -> None:
        """Keeps only the first tokens."""
        with self._turn:
            check(library().skiff_kv_cache_truncate(self._handle, c_integer(length, ctypes.c_int64, "length")))
