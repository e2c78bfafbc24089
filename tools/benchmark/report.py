"""The Markdown table."""

import sys
from dataclasses import dataclass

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
    verdict: str = ""

    def markdown(self, input_name: str) -> str:
        return f"| {' | '.join([input_name, *vars(self).values()])} |"


def progress(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def seconds(samples: list[float]) -> str:
    return f"{min(samples):#.3g} s"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def speed_line(measure: str, ours: list[float], against: str, theirs: list[float], target: float | None = None) -> Line:
    """The ratio is our speed over theirs, so more is better."""
    ratio = min(theirs) / min(ours)
    judged = (f"≥ {target:g}x", verdict(ratio >= target)) if target else ()
    return Line(measure, seconds(ours), against, seconds(theirs), f"{ratio:.2f}x", *judged)


def share_line(measure: str, ours: list[float], against: str, theirs: list[float], limit: float) -> Line:
    """The ratio is our time as a share of theirs."""
    share = min(ours) / min(theirs)
    judged = f"< {limit:.0%}", verdict(share < limit)
    return Line(measure, seconds(ours), against, seconds(theirs), f"{share:.2%}", *judged)


def memory_line(measure: str, mib: float, limit_mib: int, against: str = "", theirs_mib: float = 0) -> Line:
    theirs = f"{theirs_mib:.0f} MiB" if against else ""
    return Line(measure, f"{mib:.0f} MiB", against, theirs, "", f"≤ {limit_mib} MiB", verdict(mib <= limit_mib))
