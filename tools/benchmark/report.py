"""The Markdown table."""

import sys
from dataclasses import dataclass, replace

HEADER = """\
| input | measure | ckptfs | against | theirs | ratio | target | |
|---|---|--:|---|--:|--:|--:|---|"""


@dataclass(frozen=True)
class Line:
    measure: str
    ours: str = ""
    against: str = ""
    theirs: str = ""
    ratio: str = ""
    target: str = ""
    reach: float | None = None  # how far it got towards its target, which is 1

    def markdown(self, input_name: str) -> str:
        verdict = "" if self.reach is None else "met" if self.reach >= 1 else "**missed**"
        cells = input_name, self.measure, self.ours, self.against, self.theirs, self.ratio, self.target, verdict
        return f"| {' | '.join(cells)} |"


def progress(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def seconds(samples: list[float]) -> str:
    return f"{min(samples):#.3g} s"


def speed_line(measure: str, ours: list[float], against: str, theirs: list[float], target: float | None = None) -> Line:
    """The ratio is our speed over theirs, so more is better."""
    ratio = min(theirs) / min(ours)
    line = Line(measure, seconds(ours), against, seconds(theirs), f"{ratio:.2f}x")
    return replace(line, target=f"≥ {target:.3g}x", reach=ratio / target) if target else line


def excess_line(measure: str, read_bytes: int, needed_bytes: int, limit: float) -> Line:
    excess, sizes = read_bytes / needed_bytes, [f"{size / 1e6:.4g} MB" for size in (read_bytes, needed_bytes)]
    return Line(measure, sizes[0], "those needed", sizes[1], f"{excess:.2f}", f"≤ {limit}", limit / max(excess, 1))


def share_line(measure: str, ours: list[float], against: str, theirs: list[float], limit: float | None) -> Line:
    """The ratio is our time as a share of theirs."""
    share = min(ours) / min(theirs)
    line = Line(measure, seconds(ours), against, seconds(theirs), f"{share:.2%}")
    return replace(line, target=f"< {limit:.0%}", reach=limit / share) if limit else line


def memory_line(measure: str, mib: float, limit_mib: int, against: str = "", theirs_mib: float = 0) -> Line:
    theirs = f"{theirs_mib:.0f} MiB" if against else ""
    return Line(measure, f"{mib:.0f} MiB", against, theirs, "", f"≤ {limit_mib} MiB", limit_mib / mib)
