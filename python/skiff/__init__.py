"""Runs language models, and programs of tensors, on the CPU or a GPU.

>>> model = skiff.load("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> print(model.chat([{"role": "user", "content": "Why is the sky blue?"}]).content)
"""

from skiff import ops
from skiff._attention import KVCache
from skiff._errors import ArgumentError, ComputeError, Error, LoadError, UnsupportedError
from skiff._files import TensorFile, save
from skiff._library import set_log_level, version
from skiff._model import Model, ModelInfo, load
from skiff._options import CacheType, ChatOptions, GenerateOptions
from skiff._stream import Piece, Reply, Stream, ToolCall
from skiff._tensor import Device, Tensor, evaluate, gradients, tensor

__all__ = [
    "ArgumentError",
    "CacheType",
    "ChatOptions",
    "ComputeError",
    "Device",
    "Error",
    "GenerateOptions",
    "KVCache",
    "LoadError",
    "Model",
    "ModelInfo",
    "Piece",
    "Reply",
    "Stream",
    "Tensor",
    "TensorFile",
    "ToolCall",
    "UnsupportedError",
    "evaluate",
    "gradients",
    "load",
    "ops",
    "save",
    "set_log_level",
    "tensor",
    "version",
]
