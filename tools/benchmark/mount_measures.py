"""Time reads through fresh mounts, in turns with the idle server and with plain files."""

import array
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .commands import run
from .digests import check_bytes, read_header
from .mounts import daemon_peak_mib, match_read_ahead, mounted, read_ahead_kib
from .peer_measures import PeerResult
from .processor import KernelShare
from .report import Line, memory_line, seconds, share_line, speed_line
from .rows import FIRST_READ_SHARE, HEADLINE_READ_SHARE, MEMORY_MIB, MOUNT_SHARE, SECOND_READ_SHARE
from .subject import MODEL_FILE, Subject

END_TO_END = ("read", "mmap")
WAYS = {
    "read": "first `read`",
    "mmap": "first `mmap`",
    "cp": "`cp`",
    "slices": "8 readers of tensor-parallel slices",
    "random": "random 4 KiB reads",
}


def write_slicing_plan(model_file: Path, plan: Path) -> None:
    """For read-timer. As vLLM cuts them: the projections back to the model's width by column, the rest by row."""
    numbers = array.array("Q")
    with model_file.open("rb") as file:
        for name, entry in sorted(read_header(file).items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = entry["data_offsets"]
            rows = math.prod(entry["shape"][:-1]) if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            numbers.extend((file.tell() + begin, rows, (end - begin) // rows))
    plan.write_bytes(numbers)


class MountTimer:
    def __init__(self, subject: Subject, dtype: str, plain_folders: dict[str, Path]) -> None:
        self.subject, self.dtype, self.plain_folders = subject, dtype, plain_folders
        self.folder = subject.empty_folder("mount")
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)  # by what was read, and how
        self.mount_seconds: list[float] = []
        self.peak_mib = 0.0
        self.kernel = KernelShare()
        self.read_ahead_kib: int | None = None

    def time_read(self, what: str, way: str, folder: Path) -> None:
        self.samples[what, way].append(self.subject.time_read(way, folder))

    def time_plain_files(self, way: str) -> None:
        """A page's second read moves it to the kernel's active list, which its later reads need not do."""
        for place, plain_folder in self.plain_folders.items():
            self.time_read(place, way, plain_folder)
        fresh = self.subject.empty_folder("copy")
        shutil.copy(self.plain_folders["tmpfs"] / MODEL_FILE, fresh)
        self.time_read("fresh, first", way, fresh)
        self.time_read("fresh, second", way, fresh)
        self.subject.unused_path("copy")

    def take_turn(self, way: str, check: bool) -> None:
        subject, folder = self.subject, self.folder
        with mounted(subject.command("mount", folder, self.dtype), [subject.ckptfs, "unmount", folder]) as mount:
            self.mount_seconds.append(mount.seconds)
            with self.kernel.counting():
                self.time_read("first", way, folder)
            if self.plain_folders and way in END_TO_END:
                self.time_read("second", way, folder)
            self.peak_mib = max(self.peak_mib, daemon_peak_mib(folder))
            self.read_ahead_kib = read_ahead_kib(folder)
            size = (folder / MODEL_FILE).stat().st_size
            if check:  # now, so as to see the very pages that the timed read brought in
                check_bytes(folder / MODEL_FILE, subject.digests, self.dtype)
        with mounted([subject.ckptfs.with_name("idle-fuse"), str(size), folder], ["fusermount3", "-u", folder]):
            match_read_ahead(folder, self.read_ahead_kib)
            self.time_read("idle", way, folder)
        if self.plain_folders and way in END_TO_END:
            self.time_plain_files(way)

    def lines(self, converter: PeerResult | None) -> Iterator[Line]:
        label, samples, row = self.subject.label(self.dtype), self.samples, self.subject.row
        idle = "idle FUSE server" + (f", {self.read_ahead_kib} KiB read-ahead" if self.read_ahead_kib else "")
        for way, measure in WAYS.items():
            target = HEADLINE_READ_SHARE if row.is_headline and way in END_TO_END else FIRST_READ_SHARE
            yield speed_line(f"{measure}, {label}", samples["first", way], idle, samples["idle", way], target)
        yield self.kernel.line(f"first reads, {label}")
        for way in END_TO_END if self.plain_folders else ():
            measure, ours = f"second `{way}`, {label}", samples["second", way]
            fresh = samples["fresh, second", way]
            yield speed_line(measure, ours, "second of a file on tmpfs", fresh, SECOND_READ_SHARE)
            for place in self.plain_folders:
                yield speed_line(measure, ours, f"well-read file on {place}", samples[place, way], SECOND_READ_SHARE)
        measure = f"mount returns, {label}"
        if converter:
            limit = MOUNT_SHARE if row.is_headline else None
            yield share_line(measure, self.mount_seconds, converter.label(), converter.seconds(), limit)
        else:
            yield Line(measure, seconds(self.mount_seconds))
        yield memory_line(f"daemon's peak memory, {label}", self.peak_mib, MEMORY_MIB)


def measure_mount(subject: Subject, dtype: str, peers: list[PeerResult]) -> Iterator[Line]:
    """A second read never reaches ckptfs, so only the headline rows time one."""
    exported = subject.unused_path("export")
    run(subject.command("export", exported, dtype))
    write_slicing_plan(exported / MODEL_FILE, subject.scratch / "plan")
    with subject.folder_on_disk() as on_disk:
        plain_folders = {"tmpfs": exported, "disk": on_disk} if subject.row.is_headline else {}
        if plain_folders:
            shutil.copy(exported / MODEL_FILE, on_disk)
            os.sync()
        timer = MountTimer(subject, dtype, plain_folders)
        for turn in range(subject.repeats):
            for way in WAYS:
                timer.take_turn(way, check=turn == 0 and way in END_TO_END)
    yield from timer.lines(next((result for result in peers if result.peer.is_command), None))
