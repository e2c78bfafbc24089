"""Time `verify` and `diff`, in turns with only reading the files that they read."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .commands import Command, run
from .digests import CHUNK_BYTES
from .inputs import files_in
from .report import Line, speed_line
from .rows import CHECK_SHARE
from .subject import Subject


def read_share(paths: list[Path], share: int, shares: int) -> None:
    buffer = bytearray(CHUNK_BYTES)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            for offset in range(size * share // shares, size * (share + 1) // shares, CHUNK_BYTES):
                os.preadv(file.fileno(), [buffer], offset)


def time_reading(paths: list[Path]) -> float:
    """On every processor, as ckptfs works."""
    shares, start = len(os.sched_getaffinity(0)), time.perf_counter()
    with ThreadPoolExecutor(shares) as pool:
        list(pool.map(lambda share: read_share(paths, share, shares), range(shares)))
    return time.perf_counter() - start


def compare(subject: Subject, measure: str, command: Command, folders: Iterable[Path]) -> Line:
    paths = [path for folder in folders for path in files_in(folder)]
    turns = [(run(command).seconds, time_reading(paths)) for _ in range(subject.repeats)]
    against = "reading its input on every processor"
    return speed_line(measure, [ours for ours, _ in turns], against, [theirs for _, theirs in turns], CHECK_SHARE)


def measure_checks(subject: Subject) -> Iterator[Line]:
    checkpoint, exported = subject.checkpoint, subject.unused_path("export")
    yield compare(subject, "verify", [subject.ckptfs, "verify", checkpoint], [checkpoint])
    if subject.row.weights_folder:
        run(subject.command("export", exported, subject.row.dtype))
        command: Command = [subject.ckptfs, "diff", checkpoint, exported]
        yield compare(subject, "diff with its export", command, [checkpoint / subject.row.weights_folder, exported])
