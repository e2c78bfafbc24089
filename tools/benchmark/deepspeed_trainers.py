"""One training step and a save, for each of DeepSpeed's layouts."""

import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.module_inject.layers import TensorParallel_Layer
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule
from torch import nn

from .models import LLAMA_127M, LLAMA_494M, Shape, Trainer, Weights, llama, tokens

VOCABULARY, WIDTH = 30522, 704


def connect() -> None:
    deepspeed.comm.torch.build_shm_op = lambda: None  # gloo is enough; compile nothing
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"name": "decay", "params": matrices}, {"name": "no_decay", "params": vectors, "weight_decay": 0.0}]


def start_engine(model: nn.Module, stage: int, groups: Any = None, **config: Any) -> Any:
    return deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        # Made late, because AutoTP replaces the parameters.
        optimizer=lambda _: torch.optim.AdamW(groups or parameter_groups(model), lr=1e-4, fused=True),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 20_000_000},
            **config,
        },
    )[0]


def step_and_save(engine: Any, loss: torch.Tensor, out: Path) -> None:
    engine.backward(loss)
    engine.step()
    engine.save_checkpoint(str(out))


def masters(model: nn.Module) -> Weights:
    for name, parameter in model.named_parameters():
        yield name, deepspeed.utils.safe_get_full_fp32_param(parameter)


class FeedForward(nn.Sequential):
    def __init__(self, inner: int) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, inner), nn.ReLU(), nn.Linear(inner, WIDTH))


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def train_zero(out: Path, stage: int, shape: Shape) -> Weights:
    connect()
    model = llama(shape, torch.bfloat16, out)
    engine, batch = start_engine(model, stage), tokens(dist.get_rank())
    step_and_save(engine, engine(input_ids=batch, labels=batch).loss, out)
    yield from masters(model)


def train_universal(out: Path) -> Weights:
    yield from train_zero(out, 2, LLAMA_127M)
    if dist.get_rank() != 0:
        return
    tag = out / (out / "latest").read_text()
    sys.argv[1:] = [f"--input_folder={tag}", f"--output_folder={tag}_universal", "--inject_missing_state"]
    sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    shutil.rmtree(tag)
    (out / "latest").unlink()


class ExpertModel(nn.Module):
    def __init__(self, experts: int, expert_ranks: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            MoE(WIDTH, FeedForward(1250), experts, ep_size=expert_ranks, use_rts=False) for _ in range(6)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(batch)
        for block in self.blocks:
            hidden = hidden + block(hidden)[0]
        return token_loss(self.head(hidden), batch)


def train_experts(out: Path, experts: int = 8, expert_ranks: int = 2) -> Weights:
    connect()
    model = ExpertModel(experts, expert_ranks)
    first_expert = dist.get_rank() % expert_ranks * (experts // expert_ranks)
    torch.manual_seed(1 + first_expert)  # experts start as copies of one another, which would hide a mix-up
    for name, parameter in model.named_parameters():
        if "deepspeed_experts" in name:
            nn.init.normal_(parameter, std=0.02)
    engine = start_engine(model, 2, split_params_into_different_moe_groups_for_optimizer(parameter_groups(model)))
    step_and_save(engine, engine(tokens(dist.get_rank())), out)
    for name, master in masters(model):
        yield re.sub(r"(?<=deepspeed_experts\.)\d+", lambda local: str(first_expert + int(local[0])), name), master


def train_pipeline(out: Path) -> Weights:
    connect()
    layers = [
        LayerSpec(nn.Embedding, VOCABULARY, WIDTH),
        *[LayerSpec(FeedForward, 2810) for _ in range(22)],
        LayerSpec(nn.Linear, WIDTH, VOCABULARY),
    ]
    model = PipelineModule(layers, num_stages=2, loss_fn=token_loss, partition_method="uniform")
    engine = start_engine(model, 1)
    batch = tokens(engine.grid.get_data_parallel_rank())
    engine.train_batch(iter([(batch, batch)]))
    engine.save_checkpoint(str(out))
    yield from masters(model)


def train_tensor_parallel(out: Path) -> Weights:
    connect()
    model = llama(LLAMA_127M, torch.bfloat16, out)
    engine = start_engine(model, 2, tensor_parallel={"autotp_size": 2})
    batch = tokens(deepspeed.utils.groups.get_data_parallel_rank())
    step_and_save(engine, engine(input_ids=batch, labels=batch).loss, out)
    for name, master in list(masters(model)):
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, TensorParallel_Layer):  # the layer knows how its slices join
            layer.weight.data = master
            layer.gather_params([layer.weight])
            master = layer.weight
        yield name, master


TRAINERS = {
    "zero3": Trainer(4, partial(train_zero, stage=3, shape=LLAMA_494M)),
    "zero2": Trainer(3, partial(train_zero, stage=2, shape=LLAMA_127M)),
    "ds-moe": Trainer(4, train_experts),
    "ds-pipeline": Trainer(4, train_pipeline),
    "ds-autotp": Trainer(4, train_tensor_parallel),
    "ds-universal": Trainer(2, train_universal),
}
