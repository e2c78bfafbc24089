"""A DCP folder with whole metadata. Of its items, only those that a mount opens are written; the others are holes."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .archives import Archive, encode, view, write_sparse
from .models import PLANTED_FROM_END, PLANTED_VALUE, STEP, Shape
from .pickles import BATCH, Call, Name, Pickler, Raw, Storage, instance, integer, size, tuple_opcodes

PACKAGE = "torch.distributed.checkpoint"
CHUNK, INDEX = Name(f"{PACKAGE}.metadata.ChunkStorageMetadata"), Name(f"{PACKAGE}.metadata.MetadataIndex")
INFO, SIZE = Name(f"{PACKAGE}.filesystem._StorageInfo"), Name("torch.Size")
KEYS = "index", "offset", "length"
TORCH_DTYPES = {"Float": "float32", "BFloat16": "bfloat16"}


class Box(NamedTuple):
    rank: int
    corner: Shape
    sizes: Shape


@dataclass
class Entry:
    """A tensor; or, without a `dtype`, a pickled value, which its one box gives a rank."""

    boxes: list[Box]
    shape: Shape = ()
    dtype: str = ""
    value: Any = None
    path: tuple[Any, ...] = ()
    is_planted: bool = False


@functools.cache
def tensor_item(dtype: str, sizes: Shape) -> Archive:
    return Archive(view(Storage(dtype, math.prod(sizes)), sizes))


@functools.cache
def value_item(value: Any) -> Archive:
    return Archive(value)


def item_of(entry: Entry, box: Box) -> Archive:
    if entry.dtype:
        return tensor_item(entry.dtype, box.sizes)
    return value_item(None) if entry.value is None else Archive(entry.value)


@dataclass
class DataFile:
    items: list[tuple[str, int, Box, int, int]] = field(default_factory=list)  # key, index, box, offset, length
    pieces: list[tuple[int, bytes]] = field(default_factory=list)
    size: int = 0

    def write_item(self, entry: Entry, box: Box, offset: int) -> None:
        archive, runs = item_of(entry, box), {}
        if entry.is_planted and box.corner[0] + box.sizes[0] == entry.shape[0] and all(box.sizes):
            runs = {math.prod(box.sizes) - PLANTED_FROM_END: encode(PLANTED_VALUE, entry.dtype)}
        elif entry.dtype and not entry.shape:
            runs = {0: encode(STEP, entry.dtype)}
        pieces = archive.pieces("archive", dict.fromkeys(archive.storages, runs))
        self.pieces += [(offset + start, raw) for start, raw in pieces]


def lay_out(entries: dict[str, Entry], ranks: int) -> list[DataFile]:
    files, cuts = [DataFile() for _ in range(ranks)], set()
    for key, entry in entries.items():
        is_uneven = len({box.sizes for box in entry.boxes if all(box.sizes)}) > 1
        is_opened = entry.is_planted or (is_uneven and (entry.shape, entry.dtype) not in cuts)
        is_opened |= not entry.shape and bool(entry.dtype or entry.value is not None)
        cuts.add((entry.shape, entry.dtype))
        examples = {box.sizes: box for box in entry.boxes}
        lengths = {sizes: item_of(entry, box).layout("archive").size for sizes, box in examples.items()}
        for index, box in enumerate(entry.boxes):
            file = files[box.rank]
            if is_opened:
                file.write_item(entry, box, file.size)
            file.items.append((key, index, box, file.size, lengths[box.sizes]))
            file.size += lengths[box.sizes]
    for file in files:
        filled = [item for item in file.items if entries[item[0]].shape and all(item[2].sizes)]
        weights = [item for item in filled if "optimizer." not in item[0]]
        for key, _, box, offset, _ in filled[-1:] + weights[-1:]:
            file.write_item(entries[key], box, offset)
    return files


class Records:
    """Writes chunks and their places. The first of each kind goes through the pickler, which so learns the names."""

    def __init__(self, pickler: Pickler) -> None:
        self.pickler, self.known = pickler, pickler.references
        self.size = functools.cache(self.size_opcodes)
        self.chunk = functools.cache(self.chunk_opcodes)

    def size_opcodes(self, shape: Shape) -> bytes:
        start, end = tuple_opcodes(len(shape))
        numbers = start + b"".join(map(integer, shape)) + end
        return self.known[SIZE] + numbers + b"\x94" * bool(shape) + b"\x85\x94R\x94"

    def start(self, name: Name, first_key: str) -> bytes:
        return self.known[name] + b")\x81\x94}\x94(" + self.known[first_key]

    def chunk_opcodes(self, box: Box) -> bytes:
        return self.start(CHUNK, "offsets") + self.size(box.corner) + self.known["sizes"] + self.size(box.sizes) + b"ub"

    def add(self, records: Iterable[tuple[bytes, int]], opcode: bytes) -> None:
        """Each record comes with the number of values that it memoizes."""
        remaining = iter(records)
        while batch := list(islice(remaining, BATCH)):
            self.pickler.out += b"(" + b"".join(raw for raw, _ in batch) + opcode
            self.pickler.memo_count += sum(count for _, count in batch)

    def save_chunks(self, boxes: list[Box]) -> None:
        slow = boxes[: CHUNK not in self.known]
        self.pickler.save([instance(CHUNK.path, {"offsets": size(b.corner), "sizes": size(b.sizes)}) for b in slow])
        self.add(((self.chunk(box), 8 if box.sizes else 6) for box in boxes[len(slow) :]), b"e")

    def save_places(self, entries: dict[str, Entry], files: list[DataFile]) -> None:
        self.pickler.save({})
        texts = {key: self.pickler.text(key) + b"\x94" for key in entries}
        for rank, file in enumerate(files):
            if not file.items:
                continue
            (key, index, box, offset, length), name = file.items[0], f"__{rank}_0.distcp"
            state = {"fqn": key, "index": index} | ({"offset": size(box.corner)} if entries[key].dtype else {})
            place = instance(INFO.path, {"relative_path": name, "offset": offset, "length": length})
            self.pickler.add([(instance(INDEX.path, state), place)], b"u")
            start, index_key, offset_key, length_key = self.start(INDEX, "fqn"), *(self.known[key] for key in KEYS)
            middle = b"ub" + self.start(INFO, "relative_path") + self.known[name]
            places = []
            for key, index, box, offset, length in file.items[1:]:
                corner = b"%b%b" % (offset_key, self.size(box.corner)) if entries[key].dtype else b""
                parts = start, texts[key], index_key, integer(index), corner, middle, offset_key, integer(offset)
                raw = b"%b%b%b%b%b%b%b%b%b%bub" % (*parts, length_key, integer(length))
                places.append((raw, 5 + bool(corner) * (3 if box.corner else 2)))
            self.add(places, b"u")


def write_dcp(folder: Path, entries: dict[str, Entry], ranks: int, **more_fields: Any) -> None:
    folder.mkdir()
    files, pickler = lay_out(entries, ranks), Pickler(4)
    for rank, file in enumerate(files):
        write_sparse(folder / f"__{rank}_0.distcp", file.pieces, file.size)
    records, layout = Records(pickler), Call("torch.serialization._get_layout", ("torch.strided",))
    memory_format = Call(f"{PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,))

    def describe(entry: Entry) -> Call:
        if not entry.dtype:
            return instance(f"{PACKAGE}.metadata.BytesStorageMetadata", None)
        properties = Name(f"torch.{TORCH_DTYPES[entry.dtype]}"), layout, False, memory_format, False
        state = {
            "properties": instance(f"{PACKAGE}.metadata.TensorProperties", properties),
            "size": size(entry.shape),
            "chunks": Raw(lambda _: records.save_chunks(entry.boxes)),
        }
        return instance(f"{PACKAGE}.metadata.TensorStorageMetadata", state)

    fields = {
        "state_dict_metadata": {key: describe(entry) for key, entry in entries.items()},
        "planner_data": {key: entry.path for key, entry in entries.items() if entry.path} or None,
        "storage_data": Raw(lambda _: records.save_places(entries, files)),
        "storage_meta": None,
        "version": "1.0.0",
        **more_fields,
    }
    (folder / ".metadata").write_bytes(pickler.dump(instance(f"{PACKAGE}.metadata.Metadata", fields)))
