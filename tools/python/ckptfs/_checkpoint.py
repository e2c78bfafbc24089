"""An open checkpoint of the library."""

from __future__ import annotations

import ctypes
import functools
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from ._errors import Error, UnknownTensorError, UsageError
from ._interrupt import interruptibly
from ._library import call, call_for_json, ckptfs_slice, ckptfs_tensor, libc, library
from ._options import StrPath, encode_path, to_struct

logger = logging.getLogger("ckptfs")


class TensorInfo(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    torch_dtype: str
    shape: tuple[int, ...]
    tied_to: str | None


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def _describe(tensor: ckptfs_tensor) -> TensorInfo:
    shape, tied_to = tuple(tensor.shape[: tensor.rank]), tensor.tied_to and _decode(tensor.tied_to)
    return TensorInfo(_decode(tensor.name), tensor.dtype.decode(), tensor.torch_dtype.decode(), shape, tied_to)


class Checkpoint:
    """Threads may share it. `close` waits for the calls in progress, and later ones raise."""

    def __init__(self, source: StrPath, options: Mapping[str, Any], **fields: bool) -> None:
        self.source = source
        self._users, self._is_open, self._idle = 0, True, threading.Condition()
        settings = to_struct(options, **{"hides_other_views": True, "hides_param_groups": True, **fields})

        def connect() -> None:
            self._handle = call(library.ckptfs_open, encode_path(source), settings)
            # It also keeps `settings`, whose texts the library borrows.
            self._free = weakref.finalize(self, lambda handle, _: library.ckptfs_close(handle), self._handle, settings)
            self._free.atexit = False  # a daemon thread may still be reading

        if settings.wait_seconds:
            interruptibly(connect)
        else:
            connect()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an open checkpoint cannot be copied or pickled; open it again where it is needed")

    def close(self) -> None:
        with self._idle:
            self._is_open = False
            self._idle.wait_for(lambda: not self._users)
        self._free()

    @contextmanager
    def handle(self) -> Iterator[int]:
        with self._idle:
            if not self._is_open:
                raise UsageError(f"{self.source}: is closed")
            self._users += 1
        try:
            yield self._handle
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def describe(self, lists_tensors: bool = False) -> dict[str, Any]:
        with self.handle() as handle:
            return call_for_json(library.ckptfs_describe, handle, lists_tensors)

    def log_notes(self) -> None:
        """What the command says on standard error."""
        info = self.describe()
        notes = info["notes"]
        if info["tensors_from_base"]:
            notes.insert(0, f"{info['tensors_from_base']} tensors come from the base model in {info['base']}")
        if info["run"]:
            notes.insert(0, f"{info['run']} is a run; using its checkpoint {info['checkpoint']}")
        for note in notes:
            logger.warning("ckptfs: %s", "".join(letter if letter.isprintable() else "?" for letter in note))

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        count = ctypes.c_size_t()
        with self.handle() as handle:
            listed = call(library.ckptfs_list_tensors, handle, count)
            try:
                return {tensor.name: tensor for tensor in (_describe(listed[index]) for index in range(count.value))}
            finally:
                libc.free(listed)

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise UnknownTensorError(f"{self.source}: has no tensor named {name!r}")
        return self.tensors[name]

    def owner(self, name: str) -> str:
        """The name that this one is tied to, or else itself."""
        tensor = self.tensors[name]
        owner = self.tensors.get(tensor.tied_to or name, tensor)
        return owner.name if (owner.dtype, owner.shape) == (tensor.dtype, tensor.shape) else name

    def read_slices(self, slices: Sequence[ckptfs_slice], place: int) -> None:
        with self.handle() as handle:
            call(library.ckptfs_read_slices, handle, (ckptfs_slice * len(slices))(*slices), len(slices), place)

    def can_fill(self, place: int) -> bool:
        try:
            self.read_slices([], place)
        except Error:
            return False
        return True

    def read_file(self, name: str, size: int) -> bytes:
        """`name` is one of the files that `describe` lists."""
        contents, count = ctypes.create_string_buffer(size), ctypes.c_size_t(size)
        with self.handle() as handle:
            node = library.ckptfs_lookup(library.ckptfs_root(handle), name.encode(errors="surrogateescape"))
            reader = call(library.ckptfs_reader_open, node)
            try:
                call(library.ckptfs_read, reader, 0, count, contents)
            finally:
                library.ckptfs_reader_close(reader)
        return contents.raw[: count.value]
