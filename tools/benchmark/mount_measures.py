"""Time reads through fresh mounts, in turns with the idle server and with plain files."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .commands import run
from .digests import check_bytes
from .mounts import daemon_peak_mib, match_read_ahead, mounted, read_ahead_kib
from .peer_measures import PeerResult
from .report import Line, memory_line, seconds, share_line, speed_line
from .rows import FIRST_READ_SHARE, MOUNT_SHARE, SECOND_READ_SHARE
from .subject import MODEL_FILE, Subject

METHODS = ("read", "mmap")


class MountTimer:
    def __init__(self, subject: Subject, dtype: str, plain_folders: dict[str, Path]) -> None:
        self.subject, self.dtype, self.plain_folders = subject, dtype, plain_folders
        self.folder = subject.empty_folder("mount")
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)  # by what was read, and how
        self.mount_seconds: list[float] = []
        self.peak_mib = 0.0
        self.read_ahead_kib: int | None = None

    def time_read(self, what: str, method: str, folder: Path) -> None:
        timer = self.subject.ckptfs.with_name("read-timer")
        self.samples[what, method].append(run([timer, method, folder / MODEL_FILE]).printed_seconds())

    def time_fresh_copy(self, method: str) -> None:
        """A page's second read moves it to the kernel's active list, which its later reads need not do."""
        fresh = self.subject.empty_folder("copy")
        shutil.copy(self.plain_folders["tmpfs"] / MODEL_FILE, fresh)
        self.time_read("fresh, first", method, fresh)
        self.time_read("fresh, second", method, fresh)
        self.subject.unused_path("copy")

    def take_turn(self, method: str, check: bool) -> None:
        subject, folder = self.subject, self.folder
        with mounted(subject.command("mount", folder, self.dtype), [subject.ckptfs, "unmount", folder]) as mount:
            self.mount_seconds.append(mount.seconds)
            self.time_read("first", method, folder)
            self.time_read("second", method, folder)
            self.peak_mib = max(self.peak_mib, daemon_peak_mib(folder))
            self.read_ahead_kib = read_ahead_kib(folder)
            size = (folder / MODEL_FILE).stat().st_size
            if check:  # now, so as to see the very pages that the timed read brought in
                check_bytes(folder / MODEL_FILE, subject.checkpoint, self.dtype)
        for place, plain_folder in self.plain_folders.items():
            self.time_read(place, method, plain_folder)
        self.time_fresh_copy(method)
        with mounted([subject.ckptfs.with_name("idle-fuse"), str(size), folder], ["fusermount3", "-u", folder]):
            match_read_ahead(folder, self.read_ahead_kib)
            self.time_read("idle", method, folder)

    def lines(self, converter: PeerResult | None) -> Iterator[Line]:
        label, samples = self.subject.label(self.dtype), self.samples
        idle = "idle FUSE server" + (f", {self.read_ahead_kib} KiB read-ahead" if self.read_ahead_kib else "")
        for method in METHODS:
            measure = f"first `{method}`, {label}"
            yield speed_line(measure, samples["first", method], idle, samples["idle", method], FIRST_READ_SHARE)
        for method in METHODS:
            measure, ours = f"second `{method}`, {label}", samples["second", method]
            fresh = samples["fresh, second", method]
            yield speed_line(measure, ours, "second of a file on tmpfs", fresh, SECOND_READ_SHARE)
            for place in self.plain_folders:
                yield speed_line(measure, ours, f"well-read file on {place}", samples[place, method], SECOND_READ_SHARE)
        measure = f"mount returns, {label}"
        if converter:
            yield share_line(measure, self.mount_seconds, converter.label(), converter.seconds, MOUNT_SHARE)
        else:
            yield Line(measure, seconds(self.mount_seconds))
        yield memory_line(f"daemon's peak memory, {label}", self.peak_mib, self.subject.row.memory_mib)


def measure_mount(subject: Subject, dtype: str, peers: list[PeerResult]) -> Iterator[Line]:
    exported = subject.unused_path("export")
    run(subject.command("export", exported, dtype))
    with tempfile.TemporaryDirectory(dir=subject.inputs) as on_disk:
        shutil.copy(exported / MODEL_FILE, on_disk)
        os.sync()
        timer = MountTimer(subject, dtype, {"tmpfs": exported, "disk": Path(on_disk)})
        for turn in range(subject.repeats):
            for method in METHODS:
                timer.take_turn(method, check=turn == 0)
    yield from timer.lines(next((result for result in peers if not result.peer.function_only), None))
