"""Trains each combination on forked gloo ranks, so that the libraries are imported once."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import ModuleType

import fsdp_runs
import outcome
import torch.distributed as dist
import zero_runs
from combinations import Combination
from deepspeed_cases import CHECKPOINT, run_forked

LOG = "training.log"


def runner(combination: Combination) -> ModuleType:
    return zero_runs if combination.is_deepspeed else fsdp_runs


def run_rank(combination: Combination, folder: Path, store: Path, rank: int) -> None:
    os.chdir(folder)
    with open(LOG, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ranks = str(combination.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # required, but never dialled
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=combination.ranks)
    trained = runner(combination).train(combination)
    dist.barrier()
    if rank == 0:
        outcome.write(combination, trained)


def generate_one(combination: Combination, folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / CHECKPOINT).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        rank_job = partial(run_rank, combination, folder, Path(scratch, "store"))
        return run_forked([partial(rank_job, rank) for rank in range(combination.ranks)])


def generate(combinations: Iterable[Combination], out: Path) -> bool:
    """Writes the cases that `out` lacks. A case is whole once it has its case.json."""
    pending = [runner(one).supported(one) for one in combinations if not (out / one.name / "case.json").exists()]
    if any(combination.fused_adam for combination in pending):
        zero_runs.compile_fused_adam()
    failures = 0
    for combination in pending:
        folder = out / combination.name
        written = generate_one(combination, folder)
        print(f"wrote {combination.name}" if written else f"FAILED to train: see {folder / LOG}", flush=True)
        failures += not written
    return failures == 0
