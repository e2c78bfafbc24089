"""Fresh mounts of ckptfs and of the idle server, and what the kernel says about them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .commands import Command, Failure, Outcome, run


@contextlib.contextmanager
def mounted(mount: Command, unmount: Command) -> Iterator[Outcome]:
    outcome = run(mount)
    try:
        yield outcome
    finally:
        run(unmount)


def read_ahead_setting(folder: Path) -> Path:
    device = folder.stat().st_dev  # also waits for FUSE's handshake, which resets the setting
    return Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")


def read_ahead_kib(folder: Path) -> int | None:
    """None in a container that hides the setting."""
    with contextlib.suppress(OSError):
        return int(read_ahead_setting(folder).read_text())
    return None


def match_read_ahead(folder: Path, kib: int | None) -> None:
    """Only root may raise it, and only root's ckptfs will have."""
    if kib is not None and read_ahead_kib(folder) != kib:
        read_ahead_setting(folder).write_text(str(kib))


def daemon_peak_mib(folder: Path) -> float:
    """The peak resident memory of the process that was told to mount at `folder`."""
    peaks = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it ended meanwhile
            if bytes(folder) in (process / "cmdline").read_bytes().split(b"\0"):
                peaks += re.findall(r"VmHWM:\s*(\d+) kB", (process / "status").read_text())
    if not peaks:
        raise Failure(f"no process has {folder} among its arguments, so the daemon's memory is unknown")
    return max(map(int, peaks)) / 1024  # fusermount3 may be waiting beside it
