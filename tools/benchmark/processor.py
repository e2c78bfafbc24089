"""Where processor time goes during a measure. It counts the whole machine, since a mount has several processes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .report import Line


def read_ticks() -> tuple[int, int]:
    """In programs, and in the kernel."""
    user, nice, system, _, _, interrupts, soft_interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return user + nice, system + interrupts + soft_interrupts


class KernelShare:
    """Adds up its runs, since a tick is 10 ms."""

    def __init__(self) -> None:
        self.own = self.kernel = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        before = read_ticks()
        yield
        after = read_ticks()
        self.own += after[0] - before[0]
        self.kernel += after[1] - before[1]

    def line(self, measure: str) -> Line:
        share = self.kernel / max(self.own + self.kernel, 1)
        return Line(f"{measure}, the kernel's share of the processors", f"{share:.0%}")
