"""The command's options as keyword arguments."""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

from ._errors import UsageError
from ._library import NEVER_SPLIT, ckptfs_options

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


# In the order of the header's enums.
CHOICES = {
    "dtype": ["auto", "master", "fp32", "bf16", "fp16"],
    "names": ["hub", "trained"],
    "view": ["model", "master", "optimizer", "resume/plain", "resume/fsdp", "resume/deepspeed", "adapter"],
    "device": ["auto", "cpu", "cuda"],
}
_TORCH_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SIZE_FIELDS = {"max_shard_size": "max_shard_bytes", "gpu_memory": "gpu_memory_bytes"}
_NUMBER_FIELDS = {"lora_alpha": "lora_alpha", "wait": "wait_seconds"}
_MAX_THREADS = 256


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
    return [(name, word) for name, value in options.items() if value is not None for word in _spell(name, value)]


def _parse_size(word: str) -> int:
    if word == "none":
        return NEVER_SPLIT
    match = re.fullmatch(r"(.+?) *(?:([KMGT])(IB|B)?|B)?", word.upper())
    if not match:
        raise ValueError
    size = float(match[1]) * (1024 if match[3] == "IB" else 1000) ** " KMGT".index(match[2] or " ")
    return int(_within(size, 1, 2**63))


def _within(number: float, least: float, most: float) -> Any:
    if not least <= number <= most:
        raise ValueError
    return number


def _apply(settings: ckptfs_options, name: str, word: str) -> None:
    if name == "device" and re.fullmatch("cuda:[0-9]{1,4}", word):
        settings.cuda_index, word = int(word.removeprefix("cuda:")), "cuda"
    if name in CHOICES:
        setattr(settings, name, CHOICES[name].index(word))
    elif name in _SIZE_FIELDS:
        setattr(settings, _SIZE_FIELDS[name], _parse_size(word))
    elif name in _NUMBER_FIELDS:
        setattr(settings, _NUMBER_FIELDS[name], _within(float(word), math.ulp(0), math.nextafter(math.inf, 0)))
    elif name == "threads":
        settings.threads = _within(int(word), 1, _MAX_THREADS)
    elif name == "plain":
        settings.hides_param_groups = True
    elif name == "also":
        folders = [*settings.also[: settings.also_count], encode_path(word)]
        settings.also, settings.also_count = (ctypes.c_char_p * len(folders))(*folders), len(folders)
    else:
        setattr(settings, name, encode_path(word))


def to_struct(options: Mapping[str, Any], **fields: bool) -> ckptfs_options:
    """The result owns the texts that it points to."""
    settings = ckptfs_options(**fields)
    for name, word in spell_out(options):
        try:
            _apply(settings, name, word)
        except ValueError:
            hint = f"It takes {', '.join(CHOICES[name])}." if name in CHOICES else "ckptfs(1) says what it takes."
            raise UsageError(f"{name} cannot be {word!r}", hint) from None
    return settings
