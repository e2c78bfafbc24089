"""Time `ckptfs.load_state_dict`, in turns with safetensors reading the merged file."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .commands import run
from .report import Line, speed_line
from .rows import LOAD_SHARE, LOAD_SPEEDUP
from .subject import MODEL_FILE, Subject

LABELS = {
    "zero": "`get_fp32_state_dict_from_zero_checkpoint`",
    "dcp": "`dcp.load`",
    "safetensors_mmap": "safetensors on the merged file, mapped and copied",
    "safetensors_pread": "safetensors on the merged file, by `pread`",
}


def time_load(subject: Subject, loader: str, source: Path, dtype: str) -> float:
    search_path = f"{subject.ckptfs.parent / 'python'}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    command = [sys.executable, "-m", "benchmark.loaders", loader, str(source), dtype]
    return run(command, {"PYTHONPATH": search_path}).printed_seconds()


def measure_loads(subject: Subject, peer_repeats: int) -> Iterator[Line]:
    """In the default dtype, and in fp32, which is what the frameworks' loaders give."""
    row, checkpoint = subject.row, subject.checkpoint
    theirs = [time_load(subject, row.loader, checkpoint, "fp32") for _ in range(peer_repeats)]
    for dtype in dict.fromkeys([row.dtype, "fp32"]):
        merged = subject.unused_path("export")
        run(subject.command("export", merged, dtype))
        times: dict[str, list[float]] = {"ckptfs": [], "safetensors_mmap": [], "safetensors_pread": []}
        for _ in range(subject.repeats):
            for loader, seconds in times.items():
                source = checkpoint if loader == "ckptfs" else merged / MODEL_FILE
                seconds.append(time_load(subject, loader, source, dtype))
        subject.unused_path("export")

        measure, ours = f"`load_state_dict`, {subject.label(dtype)}", times.pop("ckptfs")
        if theirs:
            yield speed_line(measure, ours, f"{LABELS[row.loader]}, no imports, fp32", theirs, LOAD_SPEEDUP)
        fastest = min(times, key=lambda loader: min(times[loader]))
        yield speed_line(measure, ours, LABELS[fastest], times[fastest], LOAD_SHARE)
