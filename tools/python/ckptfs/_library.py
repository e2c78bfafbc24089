"""libckptfs, as ckptfs.h and ckptfs_tensors.h declare it. ctypes releases the GIL during each call."""

from __future__ import annotations

import ctypes
import json
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import error_for

FOLDER = Path(__file__).parent
PROGRAM = FOLDER / "ckptfs"

MAX_DIMENSIONS = 8
HOST = -1


class ckptfs_error(ctypes.Structure):
    _fields_ = [("status", c_uint), ("message", c_char * 1024), ("hint", c_char * 512)]


class ckptfs_options(ctypes.Structure):
    texts: list[bytes]  # those that the library has put in its fields
    _fields_ = [
        ("dtype", c_uint),
        ("names", c_uint),
        ("view", c_uint),
        ("base", c_char_p),
        ("config", c_char_p),
        ("tokenizer", c_char_p),
        ("tag", c_char_p),
        ("key", c_char_p),
        ("strip_prefix", c_char_p),
        ("adapter_config", c_char_p),
        ("average", c_char_p),
        ("lora_alpha", c_double),
        ("wait_seconds", c_double),
        ("also", POINTER(c_char_p)),
        ("also_count", c_size_t),
        ("max_shard_bytes", c_uint64),
        ("threads", c_uint),
        ("device", c_uint),
        ("cuda_index", c_uint),
        ("gpu_memory_bytes", c_uint64),
        ("on_progress", c_void_p),
        ("progress_context", c_void_p),
        ("hides_param_groups", c_bool),
        ("lists_checkpoints", c_bool),
        ("keeps_evidence", c_bool),
        ("hides_other_views", c_bool),
        ("is_served_lazily", c_bool),
    ]


class ckptfs_tensor(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("torch_dtype", c_char_p),
        ("tied_to", c_char_p),
        ("element_bytes", c_size_t),
        ("rank", c_uint),
        ("shape", c_uint64 * MAX_DIMENSIONS),
    ]


class ckptfs_range(ctypes.Structure):
    _fields_ = [("start", c_uint64), ("count", c_uint64), ("step", c_uint64)]


class ckptfs_slice(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("out", c_void_p),
        ("out_bytes", c_size_t),
        ("dtype", c_char_p),
        ("is_flat", c_bool),
        ("range_count", c_uint),
        ("ranges", ckptfs_range * MAX_DIMENSIONS),
    ]


_ERROR, _OPTIONS = POINTER(ckptfs_error), POINTER(ckptfs_options)
# The result, then the arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "ckptfs_version": [c_char_p],
    "ckptfs_set_option": [c_bool, _OPTIONS, c_char_p, c_char_p, _ERROR],
    "ckptfs_open": [c_void_p, c_char_p, _OPTIONS, _ERROR],
    "ckptfs_close": [None, c_void_p],
    "ckptfs_describe": [c_void_p, c_void_p, c_bool, _ERROR],
    "ckptfs_root": [c_void_p, c_void_p],
    "ckptfs_lookup": [c_void_p, c_void_p, c_char_p],
    "ckptfs_reader_open": [c_void_p, c_void_p, _ERROR],
    "ckptfs_reader_close": [None, c_void_p],
    "ckptfs_read": [c_bool, c_void_p, c_uint64, POINTER(c_size_t), c_void_p, _ERROR],
    "ckptfs_export": [c_bool, c_void_p, c_char_p, _ERROR],
    "ckptfs_export_share": [c_bool, c_void_p, c_char_p, POINTER(c_bool), _ERROR],
    "ckptfs_interrupt": [None, c_void_p],
    "ckptfs_verify": [c_void_p, c_char_p, _OPTIONS, _ERROR],
    "ckptfs_diff": [c_void_p, c_void_p, c_void_p, _ERROR],
    "ckptfs_list_tensors": [POINTER(ckptfs_tensor), c_void_p, POINTER(c_size_t), _ERROR],
    "ckptfs_read_slices": [c_bool, c_void_p, POINTER(ckptfs_slice), c_size_t, c_int, _ERROR],
}

library = ctypes.CDLL(str(FOLDER / "libckptfs.so"))
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _function = getattr(library, _name)
    _function.restype, _function.argtypes = _result, _arguments

# Looked up in the whole process, where LD_PRELOAD may have replaced the allocator.
libc = ctypes.CDLL(None)
libc.free.restype, libc.free.argtypes = None, [c_void_p]

VERSION: str = library.ckptfs_version().decode()


def call(function: Any, *arguments: object) -> Any:
    """Calls a function whose last argument is the error, and raises that."""
    error = ckptfs_error()
    result = function(*arguments, error)
    if not result:
        raise error_for(error.status, error.message.decode(errors="replace"), error.hint.decode(errors="replace"))
    return result


def call_for_json(function: Any, *arguments: object) -> dict[str, Any]:
    text = call(function, *arguments)
    try:
        return dict(json.loads(ctypes.string_at(text).decode(errors="surrogateescape")))
    finally:
        libc.free(text)
