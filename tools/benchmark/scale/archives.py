"""Files of torch.save whose tensors are holes.

The pickle and the directory are whole. A storage of zeros is left out together with its local header, since each
header would take a block of the disk, and no mount reads it. Checksums of storages are not true.
"""

import math
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .pickles import Call, Pickler, Storage, ordered

WIDTHS = {"Float": 4, "BFloat16": 2, "Int": 4}
FULL = 0xFFFFFFFF

# What is in a storage: bytes by the element at which they start. Even if empty, it gets the storage its header.
Contents = dict[Storage, dict[int, bytes]]


def encode(value: float, dtype: str) -> bytes:
    return struct.pack("<f", value)[-WIDTHS[dtype] :]


def strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def view(storage: Storage, shape: Sequence[int], offset: int = 0) -> Call:
    return Call("torch._utils._rebuild_tensor_v2", (storage, offset, tuple(shape), strides(shape), False, ordered()))


def local_header(name: bytes, offset: int) -> bytes:
    padding = -(offset + 34 + len(name)) % 64
    fields = struct.pack("<4sHH18xHH", b"PK\3\4", 0, 0x808, len(name), padding + 4)
    return fields + name + struct.pack("<2sH", b"FB", padding) + b"Z" * padding


def directory_entry(name: bytes, crc: int, size: int, offset: int) -> bytes:
    wide = [field for field in (size, size, offset) if field >= FULL]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    fields = crc, min(size, FULL), min(size, FULL), len(name), len(extra), min(offset, FULL)
    return struct.pack("<4s4xH6xIIIHH10xI", b"PK\1\2", 0x808, *fields) + name + extra


def descriptor(crc: int, size: int, offset: int) -> bytes:
    return struct.pack("<4sIQQ" if max(size, offset) >= FULL else "<4sIII", b"PK\7\b", crc, size, size) * (size > 0)


def end_records(entries: int, size: int, offset: int) -> bytes:
    return (
        struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 0x31E, 45, entries, entries, size, offset)
        + struct.pack("<4s4xQI", b"PK\6\7", offset + size, 1)
        + struct.pack("<4s4xHHII2x", b"PK\5\6", min(entries, 0xFFFF), min(entries, 0xFFFF), size, min(offset, FULL))
    )


@dataclass
class Layout:
    """Where everything lies under a folder's name, and so under any other of the same length."""

    folder: bytes
    pieces: list[tuple[int, bytes]]
    headers: dict[Storage, tuple[int, bytes]]
    size: int = 0


class Archive:
    """One pickled value, which many files may hold."""

    def __init__(self, value: Any) -> None:
        pickler = Pickler(2)
        self.pickle, self.storages = pickler.dump(value), pickler.storages
        self.layouts: dict[int, Layout] = {}

    def layout(self, folder: str) -> Layout:
        if len(folder) in self.layouts:
            return self.layouts[len(folder)]
        members: list[tuple[str, bytes | Storage]] = [
            *{"data.pkl": self.pickle, ".format_version": b"1", ".storage_alignment": b"64"}.items(),
            ("byteorder", b"little"),
            *((f"data/{storage.key}", storage) for storage in self.storages),
            *{"version": b"3\n", ".data/serialization_id": b"1" * 40}.items(),
        ]
        layout, entries, offset = Layout(folder.encode(), [], {}), [], 0
        for member, content in members:
            name = f"{folder}/{member}".encode()
            header = local_header(name, offset)
            if isinstance(content, bytes):
                size, crc = len(content), zlib.crc32(content)
                layout.pieces.append((offset, header + content + descriptor(crc, size, offset)))
            else:
                size, crc = content.count * WIDTHS[content.dtype], int(content.count > 0)
                layout.headers[content] = offset, header
            entries.append(directory_entry(name, crc, size, offset))
            offset += len(header) + size + len(descriptor(crc, size, offset))
        directory = b"".join(entries)
        layout.pieces.append((offset, directory + end_records(len(entries), len(directory), offset)))
        layout.size = offset + len(layout.pieces[-1][1])
        return self.layouts.setdefault(len(folder), layout)

    def pieces(self, folder: str, contents: Contents) -> list[tuple[int, bytes]]:
        layout = self.layout(folder)
        named = layout.pieces + [layout.headers[storage] for storage in contents]
        pieces = [(offset, raw.replace(layout.folder + b"/", folder.encode() + b"/")) for offset, raw in named]
        for storage, runs in contents.items():
            offset, header = layout.headers[storage]
            pieces += [(offset + len(header) + first * WIDTHS[storage.dtype], raw) for first, raw in runs.items()]
        return pieces

    def write(self, path: Path, contents: Contents | None = None, swap: tuple[bytes, bytes] | None = None) -> None:
        """`swap` changes a few bytes of the pickle, such as those that name the rank."""
        pieces = self.pieces(path.stem, contents or {})
        if swap:
            directory_index = len(self.layout(path.stem).pieces) - 1
            old, new = (struct.pack("<I", zlib.crc32(raw)) for raw in (self.pickle, self.pickle.replace(*swap)))
            (_, start), (offset, directory) = pieces[0], pieces[directory_index]
            pieces[0] = 0, start[:-16].replace(*swap) + start[-16:].replace(old, new)
            pieces[directory_index] = offset, directory.replace(old, new, 1)
        write_sparse(path, pieces, self.layout(path.stem).size)


def write_sparse(path: Path, pieces: list[tuple[int, bytes]], size: int) -> None:
    with path.open("wb") as file:
        for offset, raw in pieces:
            os.pwrite(file.fileno(), raw, offset)
        file.truncate(size)
