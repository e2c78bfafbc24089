"""Writes the opcodes that Python's pickler would for torch's and DeepSpeed's classes, without importing them."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

BATCH = 1000  # Python adds this many items to a list or a dict at a time


@dataclass(frozen=True)
class Name:
    """A class, a function or a constant, by its dotted path."""

    path: str


@dataclass(eq=False)
class Call:
    function: str
    arguments: tuple[Any, ...] = ()
    items: dict[Any, Any] = field(default_factory=dict)
    state: Any = None
    opcode: bytes = b"R"


@dataclass(eq=False)
class Storage:
    dtype: str
    count: int
    key: str = ""


@dataclass(frozen=True)
class Raw:
    """A value that writes itself, for the millions of records that would otherwise take minutes."""

    write: Callable[["Pickler"], None]


def instance(class_path: str, state: Any) -> Call:
    return Call(class_path, state=state, opcode=b"\x81")


def ordered(items: dict[Any, Any] | None = None, state: Any = None) -> Call:
    return Call("collections.OrderedDict", items=items or {}, state=state)


def size(dimensions: Sequence[int]) -> Call:
    return Call("torch.Size", (tuple(dimensions),))


def integer(number: int) -> bytes:
    if 0 <= number < 1 << 16:
        return b"K%c" % number if number < 256 else struct.pack("<cH", b"M", number)
    if abs(number) < 1 << 31:
        return struct.pack("<ci", b"J", number)
    width = number.bit_length() // 8 + 1
    return b"\x8a%c" % width + number.to_bytes(width, "little", signed=True)


def tuple_opcodes(length: int) -> tuple[bytes, bytes]:
    """What comes before the items, and what after."""
    return (b"(", b"t") if length > 3 else (b"", b")\x85\x86\x87"[length : length + 1])


class Pickler:
    def __init__(self, protocol: int) -> None:
        self.protocol, self.out, self.memo_count = protocol, bytearray([0x80, protocol]), 0
        self.references: dict[Any, bytes] = {}
        self.storages: list[Storage] = []

    def dump(self, value: Any) -> bytes:
        self.save(value)
        return bytes(self.out + b".")

    def memoize(self, key: Any = None) -> None:
        index, self.memo_count = self.memo_count, self.memo_count + 1
        operand = bytes([index]) if index < 256 else struct.pack("<I", index)
        self.out += b"\x94" if self.protocol >= 4 else (b"q" if index < 256 else b"r") + operand
        if key is not None:
            self.references[key] = (b"h" if index < 256 else b"j") + operand

    def text(self, text: str) -> bytes:
        raw = text.encode()
        return (b"\x8c%c" % len(raw) if self.protocol >= 4 else struct.pack("<cI", b"X", len(raw))) + raw

    def save(self, value: Any) -> None:
        if isinstance(value, (str, Name, Call)) and value in self.references:
            self.out += self.references[value]
        elif value is None or isinstance(value, bool):
            self.out += {None: b"N", True: b"\x88", False: b"\x89"}[value]
        elif isinstance(value, int):
            self.out += integer(value)
        elif isinstance(value, float):
            self.out += struct.pack(">cd", b"G", value)
        elif isinstance(value, str):
            self.out += self.text(value)
            self.memoize(value)
        elif isinstance(value, tuple):
            self.save_tuple(value)
        elif isinstance(value, (list, dict)):
            self.out += b"]" if isinstance(value, list) else b"}"
            self.memoize()
            self.add(*((zip(value), b"e") if isinstance(value, list) else (value.items(), b"u")))
        elif isinstance(value, Name):
            self.save_name(value)
        elif isinstance(value, Call):
            self.save_call(value)
        elif isinstance(value, Storage):
            self.save_storage(value)
        else:
            value.write(self)

    def save_tuple(self, items: tuple[Any, ...]) -> None:
        start, end = tuple_opcodes(len(items))
        self.out += start
        for item in items:
            self.save(item)
        self.out += end
        if items:
            self.memoize()

    def add(self, groups: Iterable[tuple[Any, ...]], opcode: bytes) -> None:
        remaining = iter(groups)
        while batch := list(islice(remaining, BATCH)):
            self.out += b"("
            for group in batch:
                for item in group:
                    self.save(item)
            self.out += opcode

    def save_name(self, name: Name) -> None:
        module, _, last = name.path.rpartition(".")
        if self.protocol >= 4:
            self.save(module)
            self.save(last)
        self.out += b"\x93" if self.protocol >= 4 else f"c{module}\n{last}\n".encode()
        self.memoize(name)

    def save_call(self, call: Call) -> None:
        self.save(Name(call.function))
        self.save(call.arguments)
        self.out += call.opcode
        self.memoize(call)
        self.add(call.items.items(), b"u")
        if call.state is not None:
            self.save(call.state)
            self.out += b"b"

    def save_storage(self, storage: Storage) -> None:
        if not storage.key:
            storage.key = str(len(self.storages))
            self.storages.append(storage)
        self.save(("storage", Name(f"torch.{storage.dtype}Storage"), storage.key, "cpu", storage.count))
        self.out += b"Q"
