"""Write the cases that vary how torch records a sharded tensor, in DCP or rank by rank. See torch_only.py.

Old releases run FSDP only on a GPU, so a trained model is cut with the functions that FSDP's state dicts use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed_cases import CHECKPOINT, Tensors
from torch import Tensor, nn
from torch.distributed._tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch_only import Answer, Case, main, named_state, trained_model

Cut = Callable[[Tensor], Tensor]


def by_rows() -> Cut:
    mesh = DeviceMesh("cpu", torch.arange(dist.get_world_size()))
    return lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)])


def on_a_grid() -> Cut:
    """Matrices are cut in both dimensions; vectors are replicated over the mesh's first."""
    mesh = DeviceMesh("cpu", torch.arange(dist.get_world_size()).view(2, -1))
    return lambda tensor: distribute_tensor(tensor, mesh, [Shard(1) if tensor.dim() > 1 else Replicate(), Shard(0)])


def as_sharded_tensors() -> Cut:
    from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor as chunk

    return lambda tensor: chunk(tensor, dist.get_rank(), dist.get_world_size(), 1, dist.group.WORLD)


def in_column_order() -> Cut:
    """Each rank's rows of a matrix lie in memory column by column."""
    rows = by_rows()

    def cut(tensor: Tensor) -> Tensor:
        shard = rows(tensor)
        local = shard.to_local().t().contiguous().t()
        return DTensor.from_local(local, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride())

    return cut


def cut_all(value: Any, cut: Cut) -> Any:
    if isinstance(value, dict):
        return {key: cut_all(item, cut) for key, item in value.items()}
    return cut(value) if isinstance(value, Tensor) and value.dim() else value


def save_dcp(make_cut: Callable[[], Cut], with_optimizer: bool = False) -> Answer:
    model, optimizer = trained_model()
    answer = Answer(model.state_dict(), optimizer=named_state(model, optimizer) if with_optimizer else None)
    state = {"model": answer.weights} | ({"optimizer": answer.optimizer} if with_optimizer else {})
    save = getattr(dcp, "save", dcp.save_state_dict)
    save(cut_all(state, make_cut()), storage_writer=dcp.FileSystemWriter(CHECKPOINT))
    return answer


def save_unflattened() -> Answer:
    weights = trained_model()[0].state_dict()
    state = cut_all(weights, by_rows()) | {"progress": {"step": 2}}
    dcp.save(state, checkpoint_id=CHECKPOINT, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    return Answer(weights)


def save_own_file(state: Tensors) -> None:
    torch.save(state, CHECKPOINT / f"model_rank{dist.get_rank()}.pt")


def save_per_rank(make_cut: Callable[[], Cut]) -> Answer:
    weights = trained_model()[0].state_dict()
    save_own_file(cut_all(weights, make_cut()))
    return Answer(weights)


def save_partial() -> None:
    from torch.distributed.tensor import Partial

    rows = by_rows()(torch.randn(5, 3))
    addend = torch.randn(3) + dist.get_rank()
    save_own_file({"weight": rows, "total": DTensor.from_local(addend, rows.device_mesh, [Partial()])})


def strided_state() -> tuple[Tensors, Tensors]:
    """The whole and the sharded state of 7 rows under FSDP2 on 3 ranks over tensor parallelism on 2."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(3, 7))
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mesh = dist.init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    fully_shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"])
    return weights, model.state_dict()


def save_strided_dcp() -> None:
    dcp.save(strided_state()[1], checkpoint_id=CHECKPOINT)


def save_strided_per_rank() -> Answer:
    weights, sharded = strided_state()
    save_own_file(sharded)
    return Answer(weights)


def save_plain_slices() -> None:
    rows = by_rows()
    save_own_file({name: rows(t).to_local() for name, t in nn.Linear(3, 4).state_dict().items()})


GRID = partial(save_per_rank, on_a_grid)

# fmt: off
CASES = [
    Case("dcp-w2-v2.1", "ShardedTensors in DCP 2.1: param_groups is one item, and there is no storage_meta.",
         "dcp", partial(save_dcp, as_sharded_tensors, with_optimizer=True), 2, "2.1.2"),
    Case("dcp-w2-v2.3", "DTensors in DCP 2.3: param_groups is one item, and there is no storage_meta.",
         "dcp", partial(save_dcp, by_rows, with_optimizer=True), 2, "2.3.1"),
    Case("dcp-w2-unflattened", "flatten_state_dict=False: planner_data is None, and a nested dict is one item.",
         "dcp", save_unflattened, 2),
    Case("dcp-w2-column-order", "Chunks whose strides are not contiguous.",
         "dcp", partial(save_dcp, in_column_order), 2),
    Case("dcp-w6-wrong-boxes", "FSDP2 over tensor parallelism, 7 rows on 3 by 2 ranks.", "dcp", save_strided_dcp, 6,
         refused="The recorded boxes tile the tensor but are not the shapes of the stored chunks."),
    Case("torch-per-rank-w6-strided-uneven", "7 rows on 3 by 2 ranks, where torch's own offsets are not FSDP2's.",
         "torch", save_strided_per_rank, 6),
    Case("torch-per-rank-w4-dtensor-v2.1", "DTensors of torch 2.1 on a grid.", "torch", GRID, 4, "2.1.2"),
    Case("torch-per-rank-w4-dtensor-v2.3", "DTensors of torch 2.3, whose mesh is a tensor of ranks.",
         "torch", GRID, 4, "2.3.1"),
    Case("torch-per-rank-w4-dtensor-v2.6", "DTensors of torch 2.6, in their public module.", "torch", GRID, 4, "2.6.0"),
    Case("torch-per-rank-w4-dtensor-v2.10", "DTensors of torch 2.10, whose mesh has _layout.shape.",
         "torch", GRID, 4, "2.10.0"),
    Case("torch-per-rank-w3-sharded-tensor-v2.3", "ShardedTensors of torch 2.3.",
         "torch", partial(save_per_rank, as_sharded_tensors), 3, "2.3.1"),
    Case("torch-per-rank-w2-partial", "One DTensor has the placement Partial.", "torch", save_partial, 2,
         refused="The value is a sum over ranks, which no file holds."),
    Case("torch-per-rank-w2-plain-slices", "Each rank saved its local tensors, which differ.",
         "torch", save_plain_slices, 2, refused="The files do not say how their tensors fit together."),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
