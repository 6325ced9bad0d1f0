from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from skiff import _abi
from skiff._library import Closeable, Handle, c_integer, c_string, check, fill, interruptibly, library, utf8
from skiff._options import CacheType, ChatOptions, GenerateOptions, to_json, to_struct
from skiff._stream import Reply, Stream
from skiff._tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ModelInfo:
    family: str
    device: str
    """A description, for people."""
    parameters: int
    context_tokens: int
    vocabulary_size: int
    embedding_size: int | None
    """None for a model that generates."""


def _token_array(tokens: Iterable[int]) -> ctypes.Array[ctypes.c_int32]:
    if isinstance(tokens, bytes | bytearray):
        raise TypeError("bytes are neither text nor tokens: decode them first")
    ids = [c_integer(token, ctypes.c_int32, "a token") for token in tokens]
    return (ctypes.c_int32 * len(ids))(*ids)


class Model(Closeable):
    """What `load` gives. Any number of threads may use it at once, and its answers then share steps."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        info = library().skiff_model_describe(handle).contents
        self.info = ModelInfo(
            family=info.family.decode(),
            device=info.device.decode(errors="replace"),
            parameters=info.parameters,
            context_tokens=info.context_tokens,
            vocabulary_size=info.vocabulary_size,
            embedding_size=info.embedding_size or None,
        )

    def tokenize(self, text: str, *, add_special: bool = True, control: bool = False) -> list[int]:
        """With `control`, control tokens that the text spells become those tokens."""
        flags = (_abi.TOKENS_ADD_SPECIAL if add_special else 0) | (_abi.TOKENS_CONTROL if control else 0)
        data, tokens, count = utf8(text, "the text"), ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
        try:
            check(library().skiff_tokenize(self._handle, data, len(data), flags, tokens, count))
            return tokens[: count.value]
        finally:
            library().skiff_free(tokens)

    def detokenize(self, tokens: Iterable[int], *, control: bool = False) -> str:
        """With `control`, control tokens are spelled. A part of a character becomes U+FFFD."""
        flags = _abi.TOKENS_CONTROL if control else 0
        ids, text, size = _token_array(tokens), ctypes.c_void_p(), ctypes.c_size_t()
        try:
            check(library().skiff_detokenize(self._handle, ids, len(ids), flags, text, size))
            return ctypes.string_at(text, size.value).decode(errors="replace")
        finally:
            library().skiff_free(text)

    def stream(self, prompt: str | Iterable[int], **options: Unpack[GenerateOptions]) -> Stream:
        """Starts to continue a text, in which control tokens may be spelled, or a list of tokens."""
        struct = to_struct(options, GenerateOptions.__optional_keys__)
        if isinstance(prompt, str):
            text = prompt.encode()
            return self._start(library().skiff_generate, text, len(text), struct)
        tokens = _token_array(prompt)
        return self._start(library().skiff_generate_from_tokens, tokens, len(tokens), struct)

    def stream_chat(self, messages: Iterable[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> Stream:
        """Starts to answer messages as in OpenAI's chat completions. What is cached of them is not computed again."""
        if isinstance(messages, str | Mapping):
            raise TypeError('the messages must be a list, such as [{"role": "user", "content": "Hello"}]')
        struct = to_struct(options, ChatOptions.__optional_keys__)
        conversation = Handle(library().skiff_conversation_free, library().skiff_conversation_create)
        for message in messages:
            check(library().skiff_conversation_add_json(conversation, to_json(message)))
        return self._start(library().skiff_chat, conversation, struct)

    def generate(self, prompt: str | Iterable[int], **options: Unpack[GenerateOptions]) -> Reply:
        """All of `stream`."""
        with self.stream(prompt, **options) as stream:
            return stream.finish()

    def chat(self, messages: Iterable[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> Reply:
        """All of `stream_chat`."""
        with self.stream_chat(messages, **options) as stream:
            return stream.finish()

    def embed(self, texts: Iterable[str]) -> Tensor:
        """A row for each text, normalized if the model is meant to be. One longer than the context is refused."""
        if isinstance(texts, str):
            raise TypeError("the texts must be a list, even of one")
        handle, encoded = self._handle, [utf8(text, "a text") for text in texts]
        starts = (ctypes.c_char_p * len(encoded))(*encoded)
        sizes = (ctypes.c_size_t * len(encoded))(*map(len, encoded))

        def call(should_stop: Any) -> Handle:
            options = _abi.EmbedOptions()
            fill(options, library().skiff_embed_options_init, should_stop=should_stop)
            free, embed = library().skiff_tensor_free, library().skiff_embed
            return Handle(free, embed, handle, starts, sizes, len(encoded), options)

        return Tensor(interruptibly(call))

    def _start(self, function: Any, *arguments: Any) -> Stream:
        return Stream(Handle(library().skiff_stream_free, function, self._handle, *arguments))


def load(
    source: str | os.PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
    context_tokens: int | None = None,
    sequences: int | None = None,
    key_type: CacheType = "f16",
    value_type: CacheType = "f16",
    chat_template: str | None = None,
    pooling: Literal["mean", "cls", "last"] | None = None,
    offline: bool = False,
) -> Model:
    """Loads a GGUF file, a Hugging Face folder or, if a str names neither, OWNER/NAME[:QUANT] from Hugging Face.

    `device` is a name such as "cpu" or "cuda1", and by default the fastest. `sequences` is how many answers or texts
    share a step. A model with a pooling, its own or the one given, embeds texts and generates none.
    """
    name = c_string(os.fsencode(source if isinstance(source, str) else Path(source).absolute()), "the source")

    def call(should_stop: Any) -> Handle:
        options = _abi.ModelOptions()
        fill(
            options,
            library().skiff_model_options_init,
            device=device,
            threads=threads,
            gpu_layers=gpu_layers,
            context_tokens=context_tokens,
            sequences=sequences,
            key_type=key_type,
            value_type=value_type,
            chat_template=chat_template,
            pooling=pooling,
            offline=bool(offline),
            should_stop=should_stop,
        )
        return Handle(library().skiff_model_free, library().skiff_model_load, name, options)

    return Model(interruptibly(call))
