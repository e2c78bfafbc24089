"""Train a model for one step on the CPU and save a real sharded checkpoint.

    python -m benchmark.large_checkpoint KIND OUT

OUT.sha256.json is written last, with the digests of every live weight. The 494M-parameter kinds
take about 6 GB on disk and 12 GB of memory while they run.
"""

import argparse
import hashlib
import json
import multiprocessing.connection
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from . import deepspeed_trainers, derived_inputs, pytorch_trainers, shaped_inputs
from .digests import digest_file
from .models import Trainer

TRAINERS = deepspeed_trainers.TRAINERS | pytorch_trainers.TRAINERS | derived_inputs.TRAINERS | shaped_inputs.TRAINERS


def describe(weight: torch.Tensor) -> dict[str, object]:
    def digest(dtype: torch.dtype) -> str:
        cast = weight.detach().to(dtype, copy=True)  # FSDP1 cannot free memory that numpy has seen
        return hashlib.sha256(cast.contiguous().view(torch.uint8).numpy().data).hexdigest()

    return {"shape": list(weight.shape), "BF16": digest(torch.bfloat16), "F32": digest(torch.float32)}


def run_rank(trainer: Trainer, out: Path, rank: int, store: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(trainer.ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(trainer.ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # never dialled
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=trainer.ranks)
    torch.manual_seed(0)
    held = {name: describe(weight) for name, weight in trainer.train(out)}
    by_rank = [held] * trainer.ranks
    dist.all_gather_object(by_rank, held)  # experts and pipeline stages live on some ranks only
    if rank == 0:
        digests = {name: digest for held in by_rank for name, digest in held.items()}
        digest_file(out).write_text(json.dumps(digests, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=TRAINERS)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    trainer = TRAINERS[args.kind]
    args.out.mkdir(parents=True)

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(trainer, args.out, rank, f"{folder}/store"))
            for rank in range(trainer.ranks)
        ]
        for process in ranks:
            process.start()
        while (running := [p for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            multiprocessing.connection.wait([p.sentinel for p in running])
        for process in ranks:  # after one rank fails, the others would wait for it
            process.kill()
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
