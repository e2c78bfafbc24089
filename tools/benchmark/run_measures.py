"""Time what acts on a whole run: mounting many checkpoints, and averaging some."""

import filecmp
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .commands import Failure, run
from .inputs import bring_into_cache
from .mounts import mounted
from .report import Line, speed_line
from .rows import AVERAGE_SPEEDUP, LONG_RUN, SINGLE_MOUNTS
from .subject import MODEL_FILE, Subject


def make_run(subject: Subject, count: int, copy: Callable[[str, str], object]) -> Path:
    """The row's checkpoint `count` times over, as Trainer would leave them."""
    folder = subject.inputs / f"{subject.checkpoint.name}-run-{count}"
    for step in range(1, count + 1):
        checkpoint = folder / f"checkpoint-{step}"
        if not (checkpoint / "trainer_state.json").exists():
            shutil.rmtree(checkpoint, ignore_errors=True)
            shutil.copytree(subject.checkpoint, checkpoint, copy_function=copy)
            (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    os.sync()
    return folder


def time_mount_and_list(subject: Subject, source: Path) -> tuple[float, int]:
    folder = subject.empty_folder("mount")
    with mounted([subject.ckptfs, "mount", source, folder], [subject.ckptfs, "unmount", folder]) as mount:
        start = time.perf_counter()
        entries = len(os.listdir(folder))
        return mount.seconds + time.perf_counter() - start, entries


def measure_long_run(subject: Subject) -> Iterator[Line]:
    folder, whole, singles = make_run(subject, LONG_RUN, os.link), [], []
    for _ in range(subject.repeats):
        seconds, entries = time_mount_and_list(subject, folder)
        if entries < LONG_RUN:
            raise Failure(f"the mount of {folder} lists only {entries} entries")
        whole.append(seconds)
        singles.append(sum(time_mount_and_list(subject, subject.checkpoint)[0] for _ in range(SINGLE_MOUNTS)))
    yield speed_line(f"mount and list {LONG_RUN} checkpoints", whole, f"{SINGLE_MOUNTS} single mounts", singles, 1)


def measure_average(subject: Subject) -> Iterator[Line]:
    folder, ours, theirs = make_run(subject, 3, shutil.copyfile), [], []
    bring_into_cache(folder)
    for _ in range(subject.repeats):
        out, peer_out = subject.unused_path("export"), subject.empty_folder("peer")
        ours.append(run([subject.ckptfs, "export", folder, out, "--average", "last:3"]).seconds)
        theirs.append(run([sys.executable, "-m", "benchmark.peers", "zero_average", folder, peer_out]))
        if not filecmp.cmp(out / MODEL_FILE, peer_out / MODEL_FILE, shallow=False):
            raise Failure(f"{out / MODEL_FILE} is not the mean that torch gives")
    measure, peer = "export, `--average last:3`", "zero_to_fp32's function on each, then torch"
    yield speed_line(measure, ours, f"a script: {peer}", [each.seconds for each in theirs], AVERAGE_SPEEDUP)
    yield speed_line(measure, ours, "the same, no imports", [each.printed_seconds() for each in theirs])


def measure_runs(subject: Subject) -> Iterator[Line]:
    yield from measure_long_run(subject)
    yield from measure_average(subject)
