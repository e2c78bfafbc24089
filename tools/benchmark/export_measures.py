"""Time `ckptfs export`, in turns with a `cp` of what it wrote."""

from collections.abc import Iterator

from .commands import run
from .digests import check_bytes
from .peer_measures import PeerResult
from .processor import KernelShare
from .report import Line, memory_line, speed_line
from .rows import COMMAND_SPEEDUP, DISK_SHARE, FUNCTION_SPEEDUP, HEADLINE_SPEEDUP, MEMORY_MIB
from .subject import MODEL_FILE, Subject


def against_peer(subject: Subject, dtype: str, exports: list[float], result: PeerResult) -> Iterator[Line]:
    """The target is for what a user types against a command, and like for like against a function."""
    row, peer, measure = subject.row, result.peer, f"export, {subject.label(dtype)}"
    if peer.is_command and dtype in (row.dtype, peer.dtype):
        target = None if dtype != row.dtype else HEADLINE_SPEEDUP if row.is_headline else COMMAND_SPEEDUP
        yield speed_line(measure, exports, result.label(), result.seconds(), target)
    if peer.times_itself and dtype == peer.dtype:
        label, seconds = result.label(has_imports=False), result.seconds(has_imports=False)
        yield speed_line(measure, exports, label, seconds, FUNCTION_SPEEDUP)


def measure_export(subject: Subject, peers: list[PeerResult]) -> Iterator[Line]:
    """To tmpfs, in the default dtype and in each that a peer writes."""
    row, peak_mib = subject.row, 0.0
    for dtype in dict.fromkeys([row.dtype, *(result.peer.dtype for result in peers)]):
        exports, copies, kernel = [], [], KernelShare()
        for turn in range(subject.repeats):
            out = subject.unused_path("export")
            with kernel.counting():
                outcome = run(subject.command("export", out, dtype))
            exports.append(outcome.seconds)
            peak_mib = max(peak_mib, outcome.peak_mib)
            copies.append(subject.time_read("cp", out))
            if turn == 0:
                check_bytes(out / MODEL_FILE, subject.digests, dtype)
        subject.unused_path("export")
        subject.unused_path("copy")
        for result in peers:
            yield from against_peer(subject, dtype, exports, result)
        yield speed_line(f"export, {subject.label(dtype)}", exports, "`cp` of the finished file", copies)
        yield kernel.line(f"export, {subject.label(dtype)}")
    beside = (peers[0].peer.label, peers[0].peak_mib) if peers else ("", 0)
    yield memory_line("export, peak memory", peak_mib, MEMORY_MIB, *beside)


def measure_export_to_disk(subject: Subject) -> Iterator[Line]:
    finished, exports, copies = subject.unused_path("export"), [], []
    run(subject.command("export", finished, subject.row.dtype))
    for _ in range(subject.repeats):
        with subject.folder_on_disk() as folder:
            exports.append(run(subject.command("export", folder / "model", subject.row.dtype)).seconds)
        with subject.folder_on_disk() as folder:
            copy = run(["cp", finished / MODEL_FILE, folder])
            copies.append(copy.seconds + run(["sync", folder / MODEL_FILE]).seconds)
    yield speed_line("export to the disk", exports, "`cp` of the finished file, flushed", copies, DISK_SHARE)
