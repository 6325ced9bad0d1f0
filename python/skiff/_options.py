"""The keyword arguments of an answer."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from skiff import _abi
from skiff._errors import ArgumentError
from skiff._library import c_string, fill, library

CacheType = Literal["f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


class GenerateOptions(TypedDict, total=False):
    """The sampling settings have llama.cpp's meanings and defaults."""

    max_tokens: int | None
    seed: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_last_n: int
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str | None
    template_variables: Mapping[str, Any] | None


_TOOL_CHOICES = {"auto": _abi.TOOLS_AUTO, "none": _abi.TOOLS_NONE, "required": _abi.TOOLS_REQUIRED}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain).encode()


def to_struct(options: Mapping[str, Any], known: frozenset[str]) -> _abi.GenerateOptions:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"there is no option {unknown[0]!r}: choose from {', '.join(sorted(known))}")
    fields = {name: value for name, value in options.items() if value is not None}
    for name in fields.keys() & {"json_schema", "tools", "template_variables"}:
        fields[name] = to_json(fields[name])
    if "stop" in fields:
        stops = [fields["stop"]] if isinstance(fields["stop"], str) else list(fields["stop"])
        fields["stop"] = (ctypes.c_char_p * len(stops))(*(c_string(stop, "a stop string") for stop in stops))
        fields["stop_count"] = len(stops)
    choice = fields.get("tool_choice", "auto")
    if not isinstance(choice, str) or choice not in _TOOL_CHOICES:
        raise ArgumentError(f"tool_choice is {choice!r}, not auto, none or required; tool_name asks for one tool")
    struct = _abi.GenerateOptions()
    fill(struct, library().skiff_generate_options_init, **fields | {"tool_choice": _TOOL_CHOICES[choice]})
    return struct
