"""Time tensors that are cut or ordered otherwise in the files than in the model, against those that are not."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .commands import Failure
from .digests import CHUNK_BYTES, read_header
from .report import Line, speed_line
from .rows import LAYOUT_SHARE, Layout
from .subject import MODEL_FILE, Subject


def time_tensors(path: Path, layout: Layout) -> tuple[float, int]:
    """The seconds that one thread takes to read them, and their bytes."""
    buffer, total = memoryview(bytearray(CHUNK_BYTES)), 0
    with path.open("rb") as file:
        header, data_start = read_header(file), file.tell()
        ranges = sorted(entry["data_offsets"] for name, entry in header.items() if name.endswith(layout.endings))
        start = time.perf_counter()
        for begin, end in ranges:
            for offset in range(begin, end, CHUNK_BYTES):
                total += os.preadv(file.fileno(), [buffer[: end - offset]], data_start + offset)
        return time.perf_counter() - start, total


def measure_layouts(subject: Subject) -> Iterator[Line]:
    """Each sample is from a fresh mount. The row's first layout is the one to keep up with."""
    sizes = set()
    samples: dict[Layout, list[float]] = defaultdict(list)
    for _ in range(subject.repeats):
        for layout in subject.row.layouts:
            with subject.mounted() as folder:
                seconds, size = time_tensors(folder / MODEL_FILE, layout)
            samples[layout].append(seconds)
            sizes.add(size)
    if len(sizes) > 1:
        raise Failure("the layouts differ in size, so their times cannot be compared")
    plain, *others = subject.row.layouts
    for layout in others:
        yield speed_line(f"first `read`, {layout.label}", samples[layout], plain.label, samples[plain], LAYOUT_SHARE)
