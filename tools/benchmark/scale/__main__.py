"""Times mounts of sparse checkpoints of very large runs: PYTHONPATH=tools python3 -m benchmark.scale

Each is mounted with at most 1,024 descriptors, and again with an eighth of the ranks or of the layers. One is
on disk at a time, and the largest takes 4 GB there.
"""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..report import progress
from .measures import FAMILIES, Cost, make, measure_mount
from .models import Model, deepseek_671b, llama_70b

HEADER = """\
| family | model | ranks | mount | memory | target | | over an eighth of the ranks | over an eighth of the layers |
|---|---|--:|--:|--:|--:|---|--:|--:|"""
# The model, its layers, its ranks, and the most that a mount may cost.
RUNS: dict[str, tuple[Callable[[int], Model], int, int, Cost]] = {
    "70B": (llama_70b, 80, 1024, Cost(2, 1024)),
    "671B": (deepseek_671b, 61, 2048, Cost(10, 1024)),
}


def best_cost(options: argparse.Namespace, family: str, model: Model, ranks: int) -> Cost:
    progress(f"{family}: {len(model.shapes)} tensors over {ranks} ranks")
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch, ProcessPoolExecutor(1) as maker:
        checkpoint, folder = Path(scratch) / "checkpoint", Path(scratch) / "mount"
        maker.submit(make, checkpoint, family, model, ranks).result()
        folder.mkdir()
        costs = [measure_mount(options.ckptfs, checkpoint, folder) for _ in range(options.repeats)]
        return min(costs, key=lambda cost: cost.seconds)


def measure(options: argparse.Namespace, family: str, name: str) -> list[str]:
    model, layers, ranks, most = RUNS[name]
    cost = best_cost(options, family, model(layers), ranks)
    smaller = [] if options.no_growth else [(model(layers), ranks // 8), (model(layers // 8 + 1), ranks)]
    ratios = [f"{cost.seconds / best_cost(options, family, *each).seconds:.1f}x" for each in smaller] or ["", ""]
    is_met = cost.seconds <= most.seconds and cost.peak_mib <= most.peak_mib
    figures = f"{cost.seconds:.2f} s", f"{cost.peak_mib:.0f} MiB", f"≤ {most.seconds:g} s, {most.peak_mib:g} MiB"
    return [family, name, str(ranks), *figures, "met" if is_met else "**missed**", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ckptfs", type=Path, default=Path(__file__).resolve().parents[3] / "build/ckptfs")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="where the checkpoints are made")
    parser.add_argument("--no-growth", action="store_true", help="leave out the smaller checkpoints")
    options = parser.parse_args()
    print(HEADER)
    for name in options.models:
        for family in options.families:
            print(f"| {' | '.join(measure(options, family, name))} |", flush=True)


if __name__ == "__main__":
    main()
