"""Draw the README's chart from the benchmark's table: each export, beside the converter's whole command.

tools/bench --only export zero3 fsdp2 zero2 dcp-fsdp-tp moe-small verl lora-16 |
    python3 tools/benchmark/chart.py > man/benchmark.svg
"""

import sys
from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

WIDTH, LEFT, LONGEST_BAR, TOP, ROW_HEIGHT, BAR_HEIGHT = 760, 130, 380, 44, 46, 16
OURS, THEIRS, FONT = "#0969da", "#afb8c1", "font: 13px sans-serif"


class Comparison(NamedTuple):
    input_name: str
    ours: float
    converter: str
    theirs: float


def read_comparisons(table: Iterable[str]) -> Iterator[Comparison]:
    for line in iter(iter(table).__next__, "\n"):  # the second table repeats some lines
        input_name, measure, ours, against, theirs, _, target, _ = map(str.strip, line.strip().split("|")[1:-1])
        if measure.startswith("export,") and target.endswith("x") and "no imports" not in against:
            converter = against.rpartition(",")[0].partition(" `")[0]
            yield Comparison(input_name, float(ours.split()[0]), converter, float(theirs.split()[0]))


def bar(top: int, seconds: float, longest: float, colour: str, label: str) -> str:
    length, shown = LONGEST_BAR * seconds / longest, round(seconds, 1 if seconds >= 1 else 2)
    return (
        f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
        f'<text x="{LEFT + length + 6:.1f}" y="{top + BAR_HEIGHT - 3}">{shown} s, {escape(label)}</text>'
    )


def draw(comparisons: list[Comparison]) -> Iterator[str]:
    height, longest = TOP + ROW_HEIGHT * len(comparisons), max(each.theirs for each in comparisons)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" style="{FONT}">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield '<text x="12" y="24" font-weight="bold">Seconds to merge a checkpoint into one file, as whole commands</text>'
    for index, each in enumerate(comparisons):
        top = TOP + ROW_HEIGHT * index
        yield f'<text x="12" y="{top + BAR_HEIGHT + 5}">{escape(each.input_name)}</text>'
        yield bar(top, each.ours, longest, OURS, f"ckptfs export: {each.theirs / each.ours:.0f}x")
        yield bar(top + BAR_HEIGHT + 1, each.theirs, longest, THEIRS, each.converter)
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(list(read_comparisons(sys.stdin))), sep="\n")
