"""Check a safetensors file against the digests that were taken from the live model."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, BinaryIO

from .commands import Failure

SAFETENSORS_DTYPES = {"bf16": "BF16", "fp32": "F32"}
CHUNK_BYTES = 1 << 20


def digest_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.sha256.json")


def live_weights(digests: Path) -> dict[str, Any]:
    """Each weight's shape, and its SHA-256 under each of the safetensors dtypes."""
    return dict(json.loads(digests.read_text()))


def count_parameters(digests: Path) -> int:
    return sum(math.prod(weight["shape"]) for weight in live_weights(digests).values())


def read_header(file: BinaryIO) -> dict[str, Any]:
    """The tensors' entries. Leaves the file at the start of the data."""
    try:
        header = dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))
    except (ValueError, OverflowError, MemoryError) as error:
        raise Failure(f"{file.name}: has no safetensors header") from error
    header.pop("__metadata__", None)
    return header


def check_bytes(path: Path, digests: Path, dtype: str) -> None:
    """Raises Failure unless the file holds the live model's weights in `dtype`, and nothing else."""
    expected, stored_as = live_weights(digests), SAFETENSORS_DTYPES[dtype]
    with path.open("rb") as file:
        header = read_header(file)
        if strays := sorted(header.keys() ^ expected.keys()):
            raise Failure(f"{path}: {len(strays)} tensors are missing or unexpected, such as {strays[0]}")
        data_start = file.tell()
        for name, entry in header.items():
            found, wanted = (entry["dtype"], entry["shape"]), (stored_as, expected[name]["shape"])
            if found != wanted:
                raise Failure(f"{path}: {name} is {found}, not {wanted}")
            begin, end = entry["data_offsets"]
            file.seek(data_start + begin)
            digest = hashlib.sha256()
            for offset in range(begin, end, CHUNK_BYTES):
                digest.update(file.read(min(CHUNK_BYTES, end - offset)))
            if digest.hexdigest() != expected[name][stored_as]:
                raise Failure(f"{path}: {name} differs from the live model's in {dtype}")
