"""skiff.h for ctypes. A test compares these structs with the compiler's."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

OK, ERROR_ARGUMENT, ERROR_UNSUPPORTED, ERROR_LOAD, ERROR_COMPUTE, ERROR_MEMORY, ERROR_STOPPED, ERROR_TIMEOUT = range(8)
LOG_NOTHING, LOG_WARNINGS, LOG_PROGRESS, LOG_DETAILS = range(4)
TYPE_F32, TYPE_F16, TYPE_I32, TYPE_BF16 = 0, 1, 26, 30
TOKENS_ADD_SPECIAL, TOKENS_CONTROL = 1, 2
TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED = range(3)
PIECE_CONTENT, PIECE_REASONING = range(2)
FINISH_COMPLETE, FINISH_STOP_STRING, FINISH_MAX_TOKENS, FINISH_CONTEXT_FULL, FINISH_CANCELLED = range(5)

StopCheck = ctypes.CFUNCTYPE(c_int, c_void_p)


class TensorInfo(ctypes.Structure):
    _fields_ = [
        ("type", c_int32),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("type_name", c_char_p),
        ("data_size", c_size_t),
        ("is_evaluated", c_int32),
    ]


class Attribute(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("text", c_char_p), ("numbers", POINTER(c_double)), ("count", c_size_t)]


class FileInfo(ctypes.Structure):
    _fields_ = [("path", c_char_p), ("names", POINTER(c_char_p)), ("count", c_size_t)]


class ModelOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("device", c_char_p),
        ("threads", c_int32),
        ("gpu_layers", c_int32),
        ("context_tokens", c_int64),
        ("sequences", c_int32),
        ("offline", c_int32),
        ("key_type", c_char_p),
        ("value_type", c_char_p),
        ("chat_template", c_char_p),
        ("pooling", c_char_p),
        ("should_stop", StopCheck),
        ("user_data", c_void_p),
    ]


class ModelInfo(ctypes.Structure):
    _fields_ = [
        ("family", c_char_p),
        ("device", c_char_p),
        ("parameters", c_int64),
        ("context_tokens", c_int64),
        ("vocabulary_size", c_int64),
        ("embedding_size", c_int64),
    ]


class EmbedOptions(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("should_stop", StopCheck), ("user_data", c_void_p)]


class GenerateOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("max_tokens", c_int64),
        ("seed", c_int64),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repeat_last_n", c_int32),
        ("repeat_penalty", c_float),
        ("frequency_penalty", c_float),
        ("presence_penalty", c_float),
        ("stop", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("json_schema", c_char_p),
        ("grammar", c_char_p),
        ("tools", c_char_p),
        ("tool_choice", c_int32),
        ("tool_name", c_char_p),
        ("template_variables", c_char_p),
    ]


class Piece(ctypes.Structure):
    _fields_ = [("kind", c_int32), ("text", c_void_p), ("text_size", c_size_t)]


class ToolCall(ctypes.Structure):
    _fields_ = [("id", c_char_p), ("name", c_char_p), ("arguments", c_char_p)]


class Reply(ctypes.Structure):
    _fields_ = [
        ("finish", c_int32),
        ("content", c_void_p),
        ("content_size", c_size_t),
        ("reasoning", c_void_p),
        ("reasoning_size", c_size_t),
        ("calls", POINTER(POINTER(ToolCall))),
        ("call_count", c_size_t),
        ("message", c_char_p),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("prompt_tokens", c_int64),
        ("cached_tokens", c_int64),
    ]


class KvCacheOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("heads", c_int32),
        ("key_value_heads", c_int32),
        ("key_size", c_int32),
        ("max_tokens", c_int32),
        ("value_size", c_int32),
        ("threads", c_int32),
        ("device", c_char_p),
        ("key_type", c_char_p),
        ("value_type", c_char_p),
        ("scale", c_float),
        ("soft_cap", c_float),
        ("window", c_int64),
    ]


_status, _handle, _new_handle = c_int32, c_void_p, POINTER(c_void_p)
_handles = POINTER(c_void_p)
_tokens, _sizes = POINTER(c_int32), POINTER(c_size_t)

# The result of each function, and then its arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "skiff_last_error": (c_char_p,),
    "skiff_version": (c_char_p,),
    "skiff_set_log_level": (_status, c_int32),
    "skiff_free": (None, c_void_p),
    "skiff_tensor_create": (_status, c_int32, POINTER(c_int64), c_size_t, c_void_p, c_size_t, _new_handle),
    "skiff_tensor_wrap": (_status, c_int32, POINTER(c_int64), c_size_t, c_void_p, _new_handle),
    "skiff_tensor_free": (None, _handle),
    "skiff_tensor_describe": (POINTER(TensorInfo), _handle),
    "skiff_tensor_read": (_status, _handle, POINTER(c_void_p)),
    "skiff_apply": (_status, c_char_p, _handles, c_size_t, POINTER(Attribute), c_size_t, _handles, c_size_t),
    "skiff_gradients": (_status, _handle, _handles, c_size_t, _handles),
    "skiff_device_open": (_status, c_char_p, c_int32, _new_handle),
    "skiff_device_free": (None, _handle),
    "skiff_evaluate": (_status, _handle, _handles, c_size_t, _handles),
    "skiff_file_open": (_status, c_char_p, _new_handle),
    "skiff_file_free": (None, _handle),
    "skiff_file_describe": (POINTER(FileInfo), _handle),
    "skiff_file_get": (_status, _handle, c_char_p, _new_handle),
    "skiff_file_save": (_status, c_char_p, POINTER(c_char_p), _handles, c_size_t),
    "skiff_model_options_init": (None, POINTER(ModelOptions), c_size_t),
    "skiff_model_load": (_status, c_char_p, POINTER(ModelOptions), _new_handle),
    "skiff_model_free": (None, _handle),
    "skiff_model_describe": (POINTER(ModelInfo), _handle),
    "skiff_tokenize": (_status, _handle, c_char_p, c_size_t, c_uint32, POINTER(_tokens), _sizes),
    "skiff_detokenize": (_status, _handle, _tokens, c_size_t, c_uint32, POINTER(c_void_p), _sizes),
    "skiff_embed_options_init": (None, POINTER(EmbedOptions), c_size_t),
    "skiff_embed": (_status, _handle, POINTER(c_char_p), _sizes, c_size_t, POINTER(EmbedOptions), _new_handle),
    "skiff_conversation_create": (_status, _new_handle),
    "skiff_conversation_free": (None, _handle),
    "skiff_conversation_add": (_status, _handle, c_char_p, c_char_p, c_size_t),
    "skiff_conversation_add_json": (_status, _handle, c_char_p),
    "skiff_generate_options_init": (None, POINTER(GenerateOptions), c_size_t),
    "skiff_generate": (_status, _handle, c_char_p, c_size_t, POINTER(GenerateOptions), _new_handle),
    "skiff_generate_from_tokens": (_status, _handle, _tokens, c_size_t, POINTER(GenerateOptions), _new_handle),
    "skiff_chat": (_status, _handle, _handle, POINTER(GenerateOptions), _new_handle),
    "skiff_stream_cancel": (None, _handle),
    "skiff_stream_free": (None, _handle),
    "skiff_stream_next": (_status, _handle, c_int32, POINTER(POINTER(Piece))),
    "skiff_stream_finish": (_status, _handle, POINTER(POINTER(Reply))),
    "skiff_kv_cache_options_init": (None, POINTER(KvCacheOptions), c_size_t),
    "skiff_kv_cache_create": (_status, POINTER(KvCacheOptions), _new_handle),
    "skiff_kv_cache_free": (None, _handle),
    "skiff_kv_cache_length": (c_int64, _handle),
    "skiff_kv_cache_truncate": (_status, _handle, c_int64),
    "skiff_kv_cache_append": (_status, _handle, _handle, _handle, _handle),
    "skiff_kv_cache_attend": (_status, _handle, _handle, _new_handle),
}
