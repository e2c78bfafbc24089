"""The command's options as keyword arguments."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

from ._errors import UsageError
from ._library import call, ckptfs_options, library

if TYPE_CHECKING:
    import torch

StrPath = Union[str, "os.PathLike[str]"]


class ReadOptions(TypedDict, total=False):
    """ckptfs(1) describes each. None is the same as leaving one out."""

    dtype: Literal["auto", "master", "fp32", "bf16", "fp16"] | torch.dtype | None
    names: Literal["hub", "trained"] | None
    view: Literal["model", "master", "optimizer", "resume/plain", "resume/fsdp", "resume/deepspeed", "adapter"] | None
    base: StrPath | None
    config: StrPath | None
    tokenizer: StrPath | None
    adapter_config: StrPath | None
    lora_alpha: float | None
    strip_prefix: str | None
    tag: str | int | None
    key: str | None
    also: StrPath | Sequence[StrPath] | None
    max_shard_size: int | str | None
    average: str | None
    wait: float | None
    plain: bool | None
    threads: int | None
    gpu_memory: int | str | None


class Options(ReadOptions, total=False):
    device: str | None


_TORCH_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def encode_path(path: StrPath) -> bytes:
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise UsageError(f"{path!r} is empty or holds a NUL")
    return encoded


def _spell(name: str, value: Any) -> list[str]:
    if name == "also":
        return [os.fspath(path) for path in ([value] if isinstance(value, (str, os.PathLike)) else value)]
    if name == "dtype":
        return [_TORCH_DTYPES.get(str(value).removeprefix("torch."), str(value))]
    if name == "plain":
        return [""] if value else []
    if name == "wait" and value == 0:
        return []
    return [os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)]


def spell_out(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each option with its value, as it would be typed."""
    for name in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    given = ((name, value) for name, value in options.items() if value is not None)
    return [(name.replace("_", "-"), word) for name, value in given for word in _spell(name, value)]


def to_struct(options: Mapping[str, Any], **fields: bool) -> ckptfs_options:
    """The result owns the texts that it points to."""
    settings, also = ckptfs_options(**fields), []
    settings.texts = []
    for name, word in spell_out(options):
        if name == "plain":
            settings.hides_param_groups = True
        elif name == "also":
            also.append(encode_path(word))
        else:
            settings.texts.append(text := encode_path(word) if word else b"")
            call(library.ckptfs_set_option, settings, name.encode(), text)
    settings.also, settings.also_count = (ctypes.c_char_p * len(also))(*also), len(also)
    return settings
