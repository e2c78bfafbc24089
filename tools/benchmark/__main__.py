"""Time ckptfs beside the usual converters and the machine's ceilings, and print a Markdown table.

Unless a measure says otherwise, sources are cached and outputs go to tmpfs. Each time is the best of its
runs, since noise only adds time, and a ratio with an x is our speed over theirs. Exports, mounts and loads are
checked against digests from the live model. A second table sorts the missed targets, the widest gap first. The
exit status is 1 only if a row failed or its bytes were wrong.
"""

import argparse
import fnmatch
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .check_measures import measure_checks
from .commands import Failure
from .digests import count_parameters, digest_file
from .export_measures import measure_export, measure_export_to_disk
from .inputs import bring_into_cache, default_folder, make_checkpoint
from .layout_measures import measure_layouts
from .load_measures import measure_loads
from .mount_measures import measure_mount
from .peer_measures import PeerResult, measure_peer
from .report import HEADER, Line, progress
from .rows import ROWS, Row
from .run_measures import measure_runs
from .storage_measures import measure_bytes_read, measure_cold, measure_little_memory, measure_slow
from .subject import Subject

BUILT_CKPTFS = Path(__file__).parents[2] / "build" / "ckptfs"
HELPERS = "idle-fuse", "slow-fuse", "read-timer", "library-timer"
KINDS = "export", "mount", "loads", "checks", "runs", "disk", "slow", "bytes", "cold"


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
    add("--ckptfs", type=absolute, default=BUILT_CKPTFS, help="with the benchmark's programs beside it (build/ckptfs)")
    add("--inputs", type=absolute, default=default_folder(), help="where inputs are kept, 37 GB in all (%(default)s)")
    add("--tmpfs", type=absolute, default="/dev/shm", help="where outputs go, 4 GB at most (%(default)s)")
    add("--no-peers", action="store_true", help="run only ckptfs and the ceilings")
    add(
        "--only",
        action="append",
        choices=["inputs", *KINDS],
        help="only make the inputs, or take this kind of measure; may be repeated",
    )
    add("--repeats", type=positive, default=5, help="runs of ckptfs and of each ceiling (%(default)s)")
    add("--peer-repeats", type=positive, default=3, help="runs of each converter (%(default)s)")
    args = parser.parse_args()

    for pattern in args.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern}; the rows are {', '.join(names)}")
    args.rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in args.rows)]
    args.kinds = [kind for kind in KINDS if kind in (args.only or KINDS)]
    if args.kinds:
        for program in args.ckptfs, *map(args.ckptfs.with_name, HELPERS):
            if not os.access(program, os.X_OK):
                parser.error(f"{program} is missing; build it with: cmake -S . -B build && cmake --build build")
    return args


def measure_kind(kind: str, subject: Subject, peers: list[PeerResult], peer_repeats: int) -> Iterator[Line]:
    row = subject.row
    match kind:
        case "export":
            yield from measure_export(subject, peers)
        case "mount":
            for dtype in row.dtype, *row.other_mount_dtypes:
                yield from measure_mount(subject, dtype, peers)
            yield from measure_layouts(subject) if row.layouts else ()
        case "loads":
            yield from measure_loads(subject, peer_repeats)
        case "checks" if row.is_headline:
            yield from measure_checks(subject)
        case "runs" if row.times_runs:
            yield from measure_runs(subject)
        case "disk":
            yield from measure_export_to_disk(subject)
        case "slow":
            yield from measure_slow(subject)
        case "bytes":
            yield from measure_bytes_read(subject)
        case "cold":
            yield from measure_cold(subject)
            yield from measure_little_memory(subject) if row.is_headline else ()


def measure_row(row: Row, checkpoint: Path, args: argparse.Namespace) -> Iterator[Line]:
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=args.tmpfs) as scratch:
        subject = Subject(
            row, checkpoint, digest_file(checkpoint), args.inputs, Path(scratch), args.ckptfs, args.repeats
        )
        peer_repeats = 0 if args.no_peers else args.peer_repeats
        bring_into_cache(checkpoint)
        runs_peers = peer_repeats and "export" in args.kinds
        peers = [measure_peer(subject, peer, peer_repeats) for peer in row.peers if runs_peers]
        for kind in args.kinds:
            yield from measure_kind(kind, subject, peers, peer_repeats)


def main() -> int:
    args, failed, missed = parse_arguments(), False, []
    if args.kinds:
        print(HEADER, flush=True)
    for row in args.rows:
        try:
            checkpoint = make_checkpoint(args.inputs, row.name)
            title = f"{row.name}, {count_parameters(digest_file(checkpoint)) / 1e6:.0f}M"
            for line in measure_row(row, checkpoint, args) if args.kinds else ():
                print(line.markdown(title), flush=True)
                if line.reach is not None and line.reach < 1:
                    missed.append((line.reach, line.markdown(title)))
        except (Failure, OSError) as failure:
            progress(f"{row.name}: {failure}")
            print(Line("**failed**").markdown(row.name), flush=True)
            failed = True
    if missed:
        print("", HEADER, *(text for _, text in sorted(missed)), sep="\n")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
