"""The machinery of the cases that need only torch and safetensors, and so run under old releases too.

    python torch_file_cases.py OUT [NAME ...]

One run writes the cases that belong to the installed release of torch.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed_cases import CHECKPOINT, LEARNING_RATE, MOMENTS, STEPS, PlainModel, Tensors, batch, run_forked
from safetensors.torch import save_file
from torch import nn

CURRENT = "2.13.0"


@dataclass
class Answer:
    weights: Tensors
    tied: list[list[str]] | None = None
    optimizer: dict[str, Any] | None = None  # as named_state gives it


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    family: str
    write: Callable[[], Answer | None]  # runs on every rank; gives nothing if the case is refused
    ranks: int = 1
    version: str = CURRENT
    refused: str = ""
    synthetic: bool = False


def trained_model(tied: bool = False) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The same on every rank."""
    model = PlainModel(width=7, inner=5, tied=tied)
    del model.blocks[1]
    matrices, vectors = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], LEARNING_RATE)
    for step in range(STEPS):
        model(batch(step), batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def named_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's state under parameter names, as FSDP and get_optimizer_state_dict give it."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        "state": {names[parameter]: dict(state) for parameter, state in optimizer.state.items()},
        "param_groups": [group | {"params": [names[p] for p in group["params"]]} for group in optimizer.param_groups],
    }


def write_values(tensors: Tensors, path: Path) -> None:
    resolved = {name: tensor.detach().resolve_conj().resolve_neg() for name, tensor in tensors.items()}
    save_file({name: t.clone(memory_format=torch.contiguous_format) for name, t in resolved.items()}, path)


def write_answer(case: Case, answer: Answer | None) -> None:
    facts = {
        "family": case.family,
        "producer": f"torch {case.version}",
        "world_size": case.ranks,
        "about": case.about,
        "dtype": "fp32",
        "tied": (answer and answer.tied) or [],
        "needs_base": False,
        "synthetic": case.synthetic,
    }
    if answer is None:
        facts["refused"] = case.refused
    else:
        write_values(answer.weights, Path("expected.safetensors"))
    if answer and answer.optimizer:
        facts["param_groups"] = [group["params"] for group in answer.optimizer["param_groups"]]
        moments = {f"{name}.{m}": state[m] for name, state in answer.optimizer["state"].items() for m in MOMENTS}
        write_values(moments, Path("expected_optimizer.safetensors"))
    Path("case.json").write_text(json.dumps(facts, indent=2) + "\n")


def run_rank(case: Case, rank: int, store: str) -> None:
    if case.ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=case.ranks)
    torch.manual_seed(0)
    answer = case.write()
    assert (answer is None) == bool(case.refused)
    if rank == 0:
        write_answer(case, answer)
    if case.ranks > 1:
        dist.barrier()


def main(cases: list[Case]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    failed = []
    for case in cases:
        if case.version != torch.__version__.partition("+")[0] or (args.names and case.name not in args.names):
            continue
        folder = args.out / case.name
        shutil.rmtree(folder, ignore_errors=True)
        (folder / CHECKPOINT).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(folder):
            if not run_forked([partial(run_rank, case, rank, f"{scratch}/store") for rank in range(case.ranks)]):
                failed.append(case.name)
    raise SystemExit(f"failed: {' '.join(failed)}" if failed else 0)
