"""Time loading into memory, by the C library, by the Python package and by transformers through a mount."""

import functools
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .commands import ON_CPU_OFFLINE, Failure, run
from .report import Line, speed_line
from .rows import LOAD_SHARE, LOAD_SPEEDUP
from .subject import MODEL_FILE, Subject

FRAMEWORK_LOADERS = {"zero": "`get_fp32_state_dict_from_zero_checkpoint`", "dcp": "`dcp.load`"}
MERGED_LOADERS = {
    "safetensors_mmap": "safetensors on the merged file, mapped and copied",
    "safetensors_pread": "safetensors on the merged file, by `pread`",
}


@functools.cache
def start_loaders(package_folder: Path) -> subprocess.Popen[str]:
    """One process serves every row, since its imports take longer than any load. It ends with its input."""
    search_path = f"{package_folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    environment = os.environ | ON_CPU_OFFLINE | {"PYTHONPATH": search_path, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "benchmark.loaders"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def time_load(subject: Subject, loader: str, source: Path, dtype: str, is_checked: bool = False) -> float:
    loaders = start_loaders(subject.ckptfs.parent / "python")
    assert loaders.stdout
    request = loader, str(source), dtype, subject.base(), str(subject.digests) if is_checked else ""
    print(json.dumps(request), file=loaders.stdin, flush=True)
    if answer := loaders.stdout.readline().strip():
        return float(answer)
    raise Failure(f"the loader {loader} failed on {source}")


def measure_state_dict(subject: Subject, merged: Path, dtype: str, theirs: list[float]) -> Iterator[Line]:
    ours, times = [], defaultdict(list)
    for turn in range(subject.repeats):
        ours.append(time_load(subject, "ckptfs", subject.checkpoint, dtype, is_checked=turn == 0))
        for loader in MERGED_LOADERS:
            times[loader].append(time_load(subject, loader, merged / MODEL_FILE, dtype))
    measure, fastest = f"`load_state_dict`, {subject.label(dtype)}", min(times, key=lambda loader: min(times[loader]))
    if theirs:
        against = f"{FRAMEWORK_LOADERS[subject.row.loader]}, no imports, fp32"
        yield speed_line(measure, ours, against, theirs, LOAD_SPEEDUP)
    yield speed_line(measure, ours, MERGED_LOADERS[fastest], times[fastest], LOAD_SHARE)


def measure_library(subject: Subject, merged: Path) -> Line:
    ours, plain = [], []
    for _ in range(subject.repeats):
        ours.append(run(subject.library_command()).printed_seconds())
        plain.append(subject.time_read("load", merged))
    return speed_line("the C library", ours, "reading the merged file on every processor", plain)


def measure_pretrained(subject: Subject, merged: Path) -> Line:
    ours, plain = [], []
    for _ in range(subject.repeats):
        with subject.mounted() as folder:
            ours.append(time_load(subject, "pretrained", folder, subject.row.dtype))
        plain.append(time_load(subject, "pretrained", merged, subject.row.dtype))
    return speed_line("`from_pretrained` through a mount", ours, "the same of the merged folder, cached", plain)


def measure_loads(subject: Subject, peer_repeats: int) -> Iterator[Line]:
    """Where the framework has a loader, also in fp32, which is what that gives."""
    row = subject.row
    theirs = [
        time_load(subject, row.loader, subject.checkpoint, "fp32") for _ in range(peer_repeats if row.loader else 0)
    ]
    for dtype in dict.fromkeys([row.dtype, "fp32"] if row.loader else [row.dtype]):
        merged = subject.unused_path("export")
        run(subject.command("export", merged, dtype))
        yield from measure_state_dict(subject, merged, dtype, theirs)
        if dtype == row.dtype:
            yield measure_library(subject, merged)
        if dtype == row.dtype and (merged / "config.json").exists():
            yield measure_pretrained(subject, merged)
