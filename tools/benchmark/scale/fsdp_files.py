"""FSDP2's sharded state dict, with its optimizer, as accelerate and Trainer save it."""

import functools
from pathlib import Path
from typing import Any

from .dcp_files import Box, Entry, write_dcp
from .models import PLANTED_NAME, Model, Shape, adam_settings, chunk


def write_fsdp2(folder: Path, model: Model, ranks: int) -> None:
    @functools.cache
    def boxes(shape: Shape) -> list[Box]:
        rows = [chunk(shape[0], ranks, rank) for rank in range(ranks)]
        zeros, last = (0,) * (len(shape) - 1), sum(map(bool, rows))  # the planner keeps one of the empty ones
        return [Box(rank, (row.start, *zeros), (len(row), *shape[1:])) for rank, row in enumerate(rows[: last + 1])]

    def keyed(entries: list[Entry]) -> dict[str, Entry]:
        return {".".join(map(str, entry.path)): entry for entry in entries}

    weights, states = [], []
    for number, (name, shape) in enumerate(model.shapes.items()):
        weights.append(Entry(boxes(shape), shape, "Float", path=("model", name), is_planted=name == PLANTED_NAME))
        path: tuple[Any, ...] = "optimizer", "state", name
        states.append(Entry([Box(number % ranks, (), ())], (), "Float", path=(*path, "step")))
        states += [Entry(boxes(shape), shape, "Float", path=(*path, key)) for key in ("exp_avg", "exp_avg_sq")]
    for key, value in adam_settings(list(model.shapes)).items():
        states.append(Entry([Box(0, (), ())], value=value, path=("optimizer", "param_groups", 0, key)))
    write_dcp(folder / "pytorch_model_fsdp_0", keyed(weights), ranks)
    write_dcp(folder / "optimizer_0", keyed(states), ranks)
