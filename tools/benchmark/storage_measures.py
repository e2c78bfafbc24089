"""Time a source that is not cached: on the disk, behind a round trip per operation, and in too little memory."""

import contextlib
import mmap
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .commands import Command, run
from .digests import CHUNK_BYTES, check_bytes
from .inputs import files_in
from .mounts import mounted
from .processor import KernelShare
from .report import Line, excess_line, progress, speed_line
from .rows import COLD_SHARE, LATENCY_MICROSECONDS, READ_EXCESS, SLOW_MOUNT_SPEEDUP, SLOW_READ_SPEEDUP
from .subject import MODEL_FILE, Subject

PARALLEL_READS, LARGE_READ_BYTES = 16, 4 << 20
ALLOWED_BYTES = 200 << 20


def evict(source: Path) -> None:
    for path in files_in(source):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_reads(source: Path, total_bytes: int, read_bytes: int, at_once: int) -> float:
    """Reads so many bytes of the largest files. One at a time, it goes past the cache, which would read ahead."""
    reads: list[tuple[Path, int]] = []
    for path in sorted(files_in(source), key=lambda path: -path.stat().st_size):
        size = min(total_bytes, path.stat().st_size)
        reads += [(path, offset) for offset in range(0, size, read_bytes)]
        total_bytes -= size

    def read_share(share: int) -> None:
        buffer, opened = mmap.mmap(-1, read_bytes), {}
        for path, offset in reads[len(reads) * share // at_once : len(reads) * (share + 1) // at_once]:
            if path not in opened:
                opened[path] = os.open(path, os.O_RDONLY | (os.O_DIRECT if at_once == 1 else 0))
            os.preadv(opened[path], [buffer], offset)
        for descriptor in opened.values():
            os.close(descriptor)

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(read_share, range(at_once)))
    return time.perf_counter() - start


def time_serial_opening(source: Path) -> float:
    """Reads each file's table of contents in turn: a zip's directory and pickle, or any other file's start."""
    start = time.perf_counter()
    for path in files_in(source):
        with path.open("rb") as file:
            if path.suffix in (".pt", ".pth", ".bin") and zipfile.is_zipfile(file):
                archive = zipfile.ZipFile(file)
                archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
            else:
                file.read(8)
    return time.perf_counter() - start


def time_export(subject: Subject) -> float:
    return run(subject.command("export", subject.unused_path("export"), subject.row.dtype)).seconds


def time_mounted_read(subject: Subject) -> float:
    with subject.mounted() as folder:
        return subject.time_read("read", folder)


def time_library(subject: Subject, part: str = "") -> float:
    return run(subject.library_command(part)).printed_seconds()


WHOLE_READS: dict[str, Callable[[Subject], float]] = {
    "export": time_export,
    "`read` through a mount": time_mounted_read,
    "the C library": time_library,
}


def measure_cold(subject: Subject) -> Iterator[Line]:
    """Where the disk is as fast as memory, the work on a cached source is the nearer limit, so that is shown too."""
    source, kernel = subject.checkpoint, KernelShare()
    for label, timer in WHOLE_READS.items():
        cold, warm, plain = [], [], []
        for _ in range(subject.repeats):
            evict(source)
            plain.append(time_plain_reads(source, subject.needed_bytes(), LARGE_READ_BYTES, PARALLEL_READS))
            evict(source)
            with kernel.counting():
                cold.append(timer(subject))
            warm.append(timer(subject))
        yield speed_line(f"cold, {label}", cold, "large parallel reads", plain, COLD_SHARE)
        yield speed_line(f"cold, {label}", cold, "the same, cached", warm)
    yield kernel.line("cold")


@contextlib.contextmanager
def remote(subject: Subject, microseconds: int) -> Iterator[Subject]:
    """The same subject, on a network filesystem that has cached nothing."""
    folder = subject.empty_folder("remote")
    command: Command = [subject.ckptfs.with_name("slow-fuse"), str(microseconds), subject.checkpoint, folder]
    with mounted(command, ["fusermount3", "-uz", folder]):
        yield subject.moved_to(folder)


def measure_slow(subject: Subject) -> Iterator[Line]:
    def sample(timer: Callable[[Subject], float], kernel: KernelShare | None = None) -> list[float]:
        seconds = []
        for _ in range(subject.repeats):
            with (
                remote(subject, LATENCY_MICROSECONDS) as far,
                kernel.counting() if kernel else contextlib.nullcontext(),
            ):
                seconds.append(timer(far))
        return seconds

    def time_mount(far: Subject) -> float:
        start = time.perf_counter()
        with far.mounted():
            return time.perf_counter() - start

    against = "one request at a time"
    with remote(subject, LATENCY_MICROSECONDS) as far:
        opening = [time_serial_opening(far.checkpoint)]
    yield speed_line("slow, mount returns", sample(time_mount), against, opening, SLOW_MOUNT_SPEEDUP)
    with remote(subject, LATENCY_MICROSECONDS) as far:
        serial = [time_plain_reads(far.checkpoint, subject.needed_bytes(), CHUNK_BYTES, 1)]
    parallel = sample(
        lambda far: time_plain_reads(far.checkpoint, subject.needed_bytes(), LARGE_READ_BYTES, PARALLEL_READS)
    )
    kernel = KernelShare()
    for label, timer in WHOLE_READS.items():
        seconds = sample(timer, kernel)
        yield speed_line(f"slow, {label}", seconds, f"{against}, of 1 MiB", serial, SLOW_READ_SPEEDUP)
        yield speed_line(f"slow, {label}", seconds, "large parallel reads", parallel)
    yield kernel.line("slow")


def measure_bytes_read(subject: Subject) -> Iterator[Line]:
    """Counted at the storage, so with the kernel's read-ahead, and beyond what opening reads."""

    def count(timer: Callable[[Subject], object]) -> int:
        with remote(subject, 0) as far:
            timer(far)
            return int(os.getxattr(far.checkpoint, "user.served"))

    def only_mount(far: Subject) -> None:
        with far.mounted():
            pass

    # A mount opens more than the others do, for the sake of its other views.
    opening, layer = count(lambda far: run(far.library_command()[:-1])), subject.row.layer
    for label, timer in WHOLE_READS.items():
        served = count(timer) - (count(only_mount) if timer is time_mounted_read else opening)
        yield excess_line(f"bytes read, {label}", served, subject.needed_bytes(), READ_EXCESS)
    if subject.row.source_width:
        served = count(lambda far: time_library(far, layer)) - opening
        yield excess_line("bytes read, one layer by the C library", served, subject.needed_bytes(layer), READ_EXCESS)


@contextlib.contextmanager
def memory_limit() -> Iterator[Command]:
    """Gives the words that start a command in a control group, below our own, whose limit counts cached pages."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, own, limit = ("memory", groups["memory"], "limit_in_bytes") if "memory" in groups else ("", groups[""], "max")
    group = Path(f"/sys/fs/cgroup/{root}{own}/ckptfs-bench-{os.getpid()}")
    group.mkdir()
    try:
        (group / f"memory.{limit}").write_text(str(ALLOWED_BYTES))
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    finally:
        group.rmdir()


def measure_little_memory(subject: Subject) -> Iterator[Line]:
    """From the disk to the disk, since tmpfs would count as memory."""
    try:
        with memory_limit() as limited:
            samples: dict[bool, list[float]] = {True: [], False: []}
            for is_limited in [True, False] * subject.repeats:
                with subject.folder_on_disk() as folder:
                    evict(subject.checkpoint)
                    export = subject.command("export", folder / "model", subject.row.dtype)
                    samples[is_limited].append(run([*(limited if is_limited else []), *export]).seconds)
                    if len(samples[True]) == 1 and is_limited:
                        check_bytes(folder / "model" / MODEL_FILE, subject.digests, subject.row.dtype)
    except PermissionError as error:
        progress(f"no memory limit can be set here: {error}")
        return
    yield speed_line(f"export to the disk in {ALLOWED_BYTES >> 20} MiB", samples[True], "no limit", samples[False])
