"""Time `ckptfs export`, in turns with a `cp` of what it wrote."""

from collections.abc import Iterator

from .commands import run
from .digests import check_bytes
from .peer_measures import PeerResult
from .report import Line, memory_line, speed_line
from .subject import MODEL_FILE, Subject


def measure_export(subject: Subject, peers: list[PeerResult]) -> Iterator[Line]:
    """Exports in the default dtype, and in each that a peer writes."""
    row, peak_mib = subject.row, 0.0
    for dtype in dict.fromkeys([row.dtype, *(peer.dtype for peer in row.peers)]):
        exports, copies = [], []
        for turn in range(subject.repeats):
            out = subject.unused_path("export")
            outcome = run(subject.command("export", out, dtype))
            exports.append(outcome.seconds)
            peak_mib = max(peak_mib, outcome.peak_mib)
            copies.append(run(["cp", out / MODEL_FILE, subject.empty_folder("copy")]).seconds)
            if turn == 0:
                check_bytes(out / MODEL_FILE, subject.checkpoint, dtype)
        subject.unused_path("export")
        subject.unused_path("copy")

        measure = f"export, {subject.label(dtype)}"
        for result in peers:
            # The target is for what a user types against a command, and like for like against a function.
            judged_dtype = result.peer.dtype if result.peer.function_only else row.dtype
            if dtype in (judged_dtype, result.peer.dtype):
                target = result.peer.speedup if dtype == judged_dtype else None
                yield speed_line(measure, exports, result.label(), result.seconds, target)
        yield speed_line(measure, exports, "`cp` of the finished file", copies)
    beside = (peers[0].peer.label, peers[0].peak_mib) if peers else ("", 0)
    yield memory_line("export, peak memory", peak_mib, row.memory_mib, *beside)
