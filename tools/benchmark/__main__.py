"""Time ckptfs beside the usual converters and the machine's ceilings, and print a Markdown table.

Sources are cached and outputs go to tmpfs. Each time is the best of its runs, since noise only adds
time, and a ratio with an x is our speed over theirs. Every export and mount is checked against digests
from the live model. The exit status is 1 if a row failed or its bytes were wrong; a missed target only
shows in the table. An export's peak memory never reads lower than this program's own, about 20 MiB.
"""

import argparse
import fnmatch
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .check_measures import measure_checks
from .commands import Failure
from .digests import count_parameters
from .export_measures import measure_export
from .inputs import bring_into_cache, default_folder, make_checkpoint
from .layout_measures import measure_layouts
from .load_measures import measure_loads
from .mount_measures import measure_mount
from .peer_measures import measure_peer
from .report import HEADER, Line, progress
from .rows import ROWS, Row
from .run_measures import measure_runs
from .subject import Subject

BUILT_CKPTFS = Path(__file__).parents[2] / "build" / "ckptfs"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def absolute(text: str) -> Path:
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser("tools/bench", description=__doc__, epilog=f"Rows: {', '.join(names)}.")
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], metavar="ROW", help="names or globs (default: all)")
    add("--ckptfs", type=absolute, default=BUILT_CKPTFS, help="with idle-fuse and read-timer beside it (build/ckptfs)")
    add("--inputs", type=absolute, default=default_folder(), help="where inputs are kept, 34 GB in all (%(default)s)")
    add("--tmpfs", type=absolute, default="/dev/shm", help="where outputs go, 4 GB at most (%(default)s)")
    add("--no-peers", action="store_true", help="run only ckptfs and the ceilings")
    add(
        "--only",
        choices=["inputs", "export", "mount", "runs", "checks", "loads"],
        help="only make the inputs, or take one kind of measure",
    )
    add("--repeats", type=positive, default=5, help="runs of ckptfs and of each ceiling (%(default)s)")
    add("--peer-repeats", type=positive, default=3, help="runs of each converter (%(default)s)")
    args = parser.parse_args()

    for pattern in args.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern}; the rows are {', '.join(names)}")
    args.rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in args.rows)]
    wanted = {
        "mount": ("mount_dtypes", "layouts"),
        "runs": ("times_runs",),
        "checks": ("times_checks",),
        "loads": ("loader",),
    }
    args.rows = [row for row in args.rows if any(getattr(row, field) for field in wanted.get(args.only, ["name"]))]
    if args.only != "inputs":
        for program in args.ckptfs, args.ckptfs.with_name("idle-fuse"), args.ckptfs.with_name("read-timer"):
            if not os.access(program, os.X_OK):
                parser.error(f"{program} is missing; build it with: cmake -S . -B build && cmake --build build")
    return args


def measure_row(row: Row, checkpoint: Path, args: argparse.Namespace) -> Iterator[Line]:
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=args.tmpfs) as scratch:
        subject = Subject(row, checkpoint, args.inputs, Path(scratch), args.ckptfs, args.repeats)
        bring_into_cache(checkpoint)
        skips_peers = args.no_peers or args.only in ("runs", "checks", "loads")
        peers = [] if skips_peers else [measure_peer(subject, peer, args.peer_repeats) for peer in row.peers]
        if args.only in (None, "export"):
            yield from measure_export(subject, peers)
        if args.only in (None, "mount"):
            for dtype in row.mount_dtypes:
                yield from measure_mount(subject, dtype, peers)
            if row.layouts:
                yield from measure_layouts(subject)
        if row.times_checks and args.only in (None, "checks"):
            yield from measure_checks(subject)
        if row.loader and args.only in (None, "loads"):
            yield from measure_loads(subject, 0 if args.no_peers else args.peer_repeats)
        if row.times_runs and args.only in (None, "runs"):
            yield from measure_runs(subject)


def main() -> int:
    args, failed = parse_arguments(), False
    if args.only != "inputs":
        print(HEADER, flush=True)
    for row in args.rows:
        try:
            checkpoint = make_checkpoint(args.inputs, row.trainer or row.name)
            if args.only == "inputs":
                continue
            title = f"{row.name}, {count_parameters(checkpoint) / 1e6:.0f}M"
            for line in measure_row(row, checkpoint, args):
                print(line.markdown(title), flush=True)
        except (Failure, OSError) as failure:
            progress(f"{row.name}: {failure}")
            print(Line("", verdict="**failed**").markdown(row.name), flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
