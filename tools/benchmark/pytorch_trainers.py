"""One training step and a save, for each layout of FSDP, DCP, verl and Hugging Face."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import huggingface_hub
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .models import LLAMA_127M, LLAMA_494M, Shape, Trainer, Weights, llama, tokens

Saver = Callable[[Any, torch.optim.Optimizer, Path], None]

COLUMN_PARALLEL = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROW_PARALLEL = ("self_attn.o_proj", "mlp.down_proj")


def take_step(model: Any, data_rank: int) -> torch.optim.Optimizer:
    optimizer, batch = torch.optim.AdamW(model.parameters(), lr=1e-4), tokens(data_rank)
    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    return optimizer


def train_fsdp2(
    out: Path,
    save: Saver,
    shape: Shape = LLAMA_127M,
    dtype: torch.dtype = torch.float32,
    tensor_ranks: int = 1,
    config_folder: str = ".",
) -> Weights:
    sizes = (dist.get_world_size() // tensor_ranks, tensor_ranks)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("fsdp", "tp"))
    model = llama(shape, dtype, out / config_folder)
    if tensor_ranks > 1:
        for layer in model.model.layers:
            parallelize_module(layer, mesh["tp"], {name: ColwiseParallel() for name in COLUMN_PARALLEL})
            parallelize_module(layer, mesh["tp"], {name: RowwiseParallel() for name in ROW_PARALLEL})
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh["fsdp"])
    save(model, take_step(model, dist.get_rank() // tensor_ranks), out)
    for name, parameter in model.named_parameters():
        yield name, parameter.full_tensor()


def save_sharded(model: Any, optimizer: torch.optim.Optimizer, out: Path) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state_dict_saver.save({"model": weights}, checkpoint_id=out / "pytorch_model_fsdp_0")
    state_dict_saver.save({"optimizer": moments}, checkpoint_id=out / "optimizer_0")


def save_dcp(model: Any, _: torch.optim.Optimizer, out: Path, **options: Any) -> None:
    """Leaves the optimizer out: the converter would spend two thirds of its time on it."""
    state_dict_saver.save({"model": get_model_state_dict(model)}, storage_writer=FileSystemWriter(out, **options))


def save_hf_writer(model: Any, _: torch.optim.Optimizer, out: Path) -> None:
    writer = HuggingFaceStorageWriter(str(out), save_distributed=True)
    state_dict_saver.save(get_model_state_dict(model), storage_writer=writer)


def save_like_verl(model: Any, _: torch.optim.Optimizer, out: Path) -> None:
    ranks = dist.get_world_size()
    torch.save(model.state_dict(), out / f"model_world_size_{ranks}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        (out / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": ranks}))


def train_fsdp1(out: Path, kind: str) -> Weights:
    inner = llama(LLAMA_127M, torch.float32, out)
    policy = ModuleWrapPolicy({type(inner.model.layers[0])})
    model = FullyShardedDataParallel(
        inner, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
    )
    optimizer = take_step(model, dist.get_rank())
    accelerate.PartialState(cpu=True)  # its logger wants one
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1, state_dict_type=kind)
    # With more processes accelerate offloads to the CPU, which crashes FSDP1 when it is already there.
    state = SimpleNamespace(process_index=dist.get_rank(), num_processes=1)
    accelerate.utils.save_fsdp_model(plugin, state, model, str(out))
    if kind == "LOCAL_STATE_DICT":  # only the optimizer's files hold the shapes
        accelerate.utils.save_fsdp_optimizer(plugin, state, optimizer, model, str(out))
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        yield from model.named_parameters()


def train_unsharded(out: Path, safetensors: bool) -> Weights:
    model = llama(LLAMA_127M, torch.bfloat16, out)
    take_step(model, 0)
    huggingface_hub.save_torch_state_dict(
        model.state_dict(), out, max_shard_size="60MB", safe_serialization=safetensors
    )
    yield from model.named_parameters()


TRAINERS = {
    "fsdp2": Trainer(4, partial(train_fsdp2, save=save_sharded, shape=LLAMA_494M)),
    "fsdp1-local": Trainer(3, partial(train_fsdp1, kind="LOCAL_STATE_DICT")),
    "fsdp1-full": Trainer(2, partial(train_fsdp1, kind="FULL_STATE_DICT")),
    "dcp-fsdp-tp": Trainer(4, partial(train_fsdp2, save=save_dcp, tensor_ranks=2)),
    "dcp-zstd": Trainer(3, partial(train_fsdp2, save=partial(save_dcp, _extensions=[ZStandard()]))),
    "dcp-hf-writer": Trainer(3, partial(train_fsdp2, save=save_hf_writer, dtype=torch.bfloat16)),
    "verl": Trainer(3, partial(train_fsdp2, save=save_like_verl, config_folder="huggingface")),
    "hf-bin": Trainer(1, partial(train_unsharded, safetensors=False)),
    "hf-safetensors": Trainer(1, partial(train_unsharded, safetensors=True)),
}
