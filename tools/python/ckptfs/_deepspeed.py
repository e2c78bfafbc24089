"""The other copies of the weights that DeepSpeed keeps, which would undo a load."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ._live_model import Share, Target, refusal

# Outside stage 3: an optimizer's lists of working copies and of their masters, each with an item per group.
_MASTER_LISTS = [
    ("parallel_partitioned_bit16_groups", "single_partition_of_fp32_groups"),
    ("bf16_partitioned_groups", "fp32_groups_flat_partition"),
    ("fp16_groups_flat", "fp32_groups_flat"),
    ("fp16_groups", "fp32_groups"),
]


def find_optimizers(model: torch.nn.Module) -> list[Any]:
    """Those of the engines that hold any of the model's parameters. A model has no link to the engine around it."""
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if not engine_class:
        return []
    own = {id(parameter) for parameter in model.parameters()}
    engines: list[Any] = [
        each for each in (*model.modules(), *gc.get_objects()) if issubclass(type(each), engine_class)
    ]
    optimizers = [
        vars(engine).get("optimizer")
        for engine in engines
        if "module" in vars(engine) and not own.isdisjoint(map(id, engine.module.parameters()))
    ]
    optimizers += [getattr(parameter, "_z3_optimizer", None) for parameter in model.parameters()]
    return list({id(optimizer): optimizer for optimizer in optimizers if optimizer is not None}.values())


def drop_gathered_copies(optimizers: list[Any], targets: list[Target]) -> None:
    """ZeRO-3 keeps small and prefetched parameters whole, and ZeRO++ a second partition of each."""
    for optimizer in optimizers:
        if hasattr(optimizer, "empty_partition_cache"):
            optimizer.empty_partition_cache()
    for target in targets:
        if hasattr(target.tensor, "ds_tensor"):
            target.tensor.partition()
            target.tensor.ds_secondary_tensor = None


def _set_stage3_master(optimizer: Any, parameter: Any, values: torch.Tensor) -> None:
    padded = torch.nn.functional.pad(values, (0, parameter.ds_tensor.numel() - len(values)))
    was_trained = parameter.requires_grad
    try:
        # It passes over a parameter that was frozen after the optimizer took it, though a step does not.
        optimizer.set_local_hp_param(padded, parameter.requires_grad_())
    finally:
        parameter.requires_grad_(was_trained)


def _master_pairs(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each master on this rank, after the memory that a step copies it to."""
    lists = next((names for names in _MASTER_LISTS if hasattr(optimizer, names[1])), None)
    if not lists:
        if hasattr(optimizer, "refresh_fp32_params"):
            raise refusal("parameters", f"DeepSpeed's {type(optimizer).__name__} keeps masters in an unknown way")
        return
    for group, (working, masters) in enumerate(zip(*(getattr(optimizer, name) for name in lists))):
        if isinstance(masters, list):
            yield from zip(working, masters)
        elif isinstance(working, list):
            yield working[torch.distributed.get_rank(optimizer.real_dp_process_group[group])], masters
        else:
            yield working, masters


def _storage_of(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _link_by_address(share: Share, working: torch.Tensor, master: torch.Tensor) -> None:
    """DeepSpeed's own map from parameters to masters is wrong under round_robin_gradients."""
    local = share.local
    offset = local.storage_offset() - working.storage_offset()
    start, end = max(offset, 0), min(offset + local.numel(), working.numel())

    def set_master(values: torch.Tensor) -> None:
        laid_out = torch.empty_like(local, dtype=values.dtype).copy_(values).as_strided([local.numel()], [1])
        master.detach().as_strided([master.numel()], [1])[start:end].copy_(laid_out[start - offset : end - offset])

    if start < end:
        share.set_master = set_master


def link_masters(optimizers: list[Any], targets: list[Target]) -> None:
    shares = [(target.tensor, share) for target in targets for share in target.shares]
    for optimizer in optimizers:
        if hasattr(optimizer, "set_local_hp_param"):
            for parameter, share in shares:
                if hasattr(parameter, "ds_id") and optimizer.get_param_id(parameter) in optimizer.grad_position:
                    share.set_master = functools.partial(_set_stage3_master, optimizer, parameter)
        else:
            by_storage: dict[tuple[torch.device, int], list[Share]] = {}
            for _, share in shares:
                by_storage.setdefault(_storage_of(share.local), []).append(share)
            for working, master in _master_pairs(optimizer):
                for share in by_storage.get(_storage_of(working), ()):
                    _link_by_address(share, working, master)
