"""Finds which part of each of a live model's tensors this process holds, and where."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._errors import Error
from ._memory import Region

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}


@dataclass
class Share:
    region: Region
    local: torch.Tensor  # of the region's shape
    set_master: Callable[[torch.Tensor], None] | None = None  # where an optimizer keeps its own copy


@dataclass
class Target:
    """A parameter or a buffer."""

    names: list[str]  # several if it is tied
    shape: tuple[int, ...]
    tensor: Any  # the one that the model holds
    shares: list[Share] = field(default_factory=list)


def refusal(name: str, problem: str, hint: str = "") -> Error:
    return Error(f"cannot fill the model's {name}: {problem}", hint)


def instances(model: nn.Module, package: str, class_name: str) -> list[Any]:
    """The model's modules of a class whose package may not be imported, in which case there are none."""
    wanted = getattr(sys.modules.get(package), class_name, ())
    return [module for module in model.modules() if isinstance(module, wanted)]


def module_prefixes(model: nn.Module) -> dict[nn.Module, list[str]]:
    """What each module's tensors have before their names, less the wrappers that a checkpoint's names lose too."""
    paths = [
        (module, "".join(f"{part}." for part in path.split(".") if part and part not in _WRAPPERS))
        for path, module in model.named_modules(remove_duplicate=False)
    ]
    holders = {module for module, _ in paths if any(_own_tensors(module))}
    holders.update(info.module for handle in _fsdp1_handles(model) for info in handle.flat_param._param_infos)
    while {path.startswith("module.") for module, path in paths if module in holders} == {True}:
        paths = [(module, path.removeprefix("module.")) for module, path in paths]
    prefixes: dict[nn.Module, list[str]] = {}
    for module, path in paths:
        prefixes.setdefault(module, []).append(path)
    return prefixes


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is not None and name not in module._non_persistent_buffers_set and name != "_flat_param":
            yield name, tensor


def _fsdp1_handles(model: nn.Module) -> list[Any]:
    """Each has one flat parameter."""
    units = instances(model, "torch.distributed.fsdp", "FullyShardedDataParallel")
    inner = {module for unit in units for module in unit.modules()}
    for module in set(model.modules()) - inner:
        # Of a flattened parameter, a module keeps a view, under FSDP's mark or as a plain attribute.
        views = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
        tensors = [*module._parameters.values(), *(view._base for view in views)]
        if any(getattr(tensor, "_fsdp_flattened", False) for tensor in tensors):
            raise refusal("parameters", "an FSDP1 module around it holds them", "Give load_into that module.")
    return [unit._handle for unit in units if unit._handle]


def _drop_gathered_copies(model: nn.Module) -> None:
    """FSDP keeps some after a forward pass, and would go on using them."""
    for unit in instances(model, "torch.distributed.fsdp", "FSDPModule"):
        unit.reshard()
    for handle in _fsdp1_handles(model):
        if handle._training_state.name != "IDLE":
            raise refusal("parameters", "FSDP has them gathered", "Call load_into outside summon_full_params.")
        if hasattr(handle.flat_param, "_local_shard"):  # FSDP has started
            handle.reshard(False)
            handle._prefetched = False
        for name in "_full_param_padded", "_full_prec_full_param_padded":
            if hasattr(handle.flat_param, name):
                getattr(handle.flat_param, name).untyped_storage().resize_(0)


def _flat_targets(flat: Any, prefixes: dict[nn.Module, list[str]]) -> Iterator[Target]:
    """The parameters within one of FSDP1's flat ones."""
    for index, (name, module, _) in enumerate(flat._param_infos):
        ties = [tie for tie in flat._shared_param_infos if (tie.prim_module, tie.prim_param_name) == (module, name)]
        holders = [(module, name), *((tie.module, tie.param_name) for tie in ties)]
        names = [prefix + attribute for holder, attribute in holders for prefix in prefixes[holder]]
        if flat._param_extensions[index] is not None:
            raise refusal(names[0], "FSDP1 has flattened a tensor-parallel shard of it", "Use fully_shard.")
        if hasattr(flat, "_contiguities") and not flat._contiguities[index]:
            raise refusal(names[0], "FSDP1 has flattened it out of order", "Make it contiguous before wrapping it.")
        target, part = Target(names, tuple(flat._shapes[index]), flat), flat._shard_param_infos[index]
        if part.in_shard:
            local = flat.detach().narrow(0, part.offset_in_shard, part.numel_in_shard)
            target.shares.append(Share(Region.flat(part.intra_param_start_idx, part.numel_in_shard), local))
        yield target


def _chunk(indices: torch.Tensor, count: int, position: int) -> torch.Tensor:
    size = -(-len(indices) // count)
    return indices[position * size : (position + 1) * size]


def _local_indices(tensor: Any, dimension: int) -> torch.Tensor:
    """The indices of a DTensor's dimension that this rank holds, in its order."""
    cuts: list[tuple[int, int, int]] = []  # in the order that they are made: groups, ranks, this rank
    mesh = tensor.device_mesh
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate() or placement.dim % tensor.ndim != dimension:
            continue
        # FSDP2 marks a cut as strided to say that it came after those of the later axes.
        groups = getattr(placement, "split_factor", 1)
        earlier = [math.prod(ranks for _, ranks, _ in cuts[:count]) for count in range(len(cuts) + 1)]
        position, groups = (earlier.index(groups), 1) if groups in earlier else (0, groups)
        cuts.insert(position, (groups, mesh.size(axis), mesh.get_coordinate()[axis]))
    indices = torch.arange(tensor.shape[dimension], device="cpu")
    for groups, ranks, rank in cuts:
        indices = torch.cat([_chunk(_chunk(indices, groups, group), ranks, rank) for group in range(groups)])
    return indices


def _runs(indices: torch.Tensor) -> list[tuple[range, slice]]:
    """Each run of consecutive indices, and where it lies among them."""
    starts = [0, *(indices.diff().ne(1).nonzero().flatten() + 1).tolist()] if len(indices) else []
    bounds = zip(starts, [*starts[1:], len(indices)])
    return [(range(int(indices[start]), int(indices[end - 1]) + 1), slice(start, end)) for start, end in bounds]


def _dtensor_shares(name: str, tensor: Any) -> list[Share]:
    for placement in tensor.placements:
        if type(placement).__name__ not in ("Replicate", "Shard", "_StridedShard"):
            raise refusal(name, f"it has the placement {placement!r}")
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = tensor.to_local().detach()
    indices = [_local_indices(tensor, dimension) for dimension in range(tensor.ndim)]
    shape = [len(each) for each in indices]
    if shape != list(local.shape) and (all(shape) or local.numel()):
        raise refusal(name, f"its placements give this rank {shape}, but it holds {list(local.shape)}")
    return [
        Share(Region(tuple(run for run, _ in box)), local[tuple(place for _, place in box)])
        for box in itertools.product(*map(_runs, indices))
    ]


def _zero3_shares(name: str, parameter: Any) -> list[Share]:
    partition, group = parameter.ds_tensor, parameter.ds_process_group
    size = -(-parameter.ds_numel // torch.distributed.get_world_size(group))
    if partition.final_location == "nvme":
        raise refusal(name, "DeepSpeed has offloaded it to NVMe", "Set offload_param to cpu, or leave it out.")
    if partition.numel() != size or hasattr(partition, "ds_quant_scale"):
        raise refusal(name, "DeepSpeed has quantized it, or has not cut it evenly among its process group")
    start = size * torch.distributed.get_rank(group)
    count = min(size, parameter.ds_numel - start)
    return [Share(Region.flat(start, count), partition.detach()[:count])] if count > 0 else []


def _target(names: list[str], tensor: Any) -> Target:
    if nn.parameter.is_lazy(tensor):
        raise refusal(names[0], "it has no shape yet", "Run the model once first.")
    # Each rank numbers its own experts from 0, so their names would fetch other experts.
    if not getattr(tensor, "allreduce", True) and getattr(tensor, "group_name", None) != "ep_size_1":
        raise refusal(names[0], "it is one of the experts that expert parallelism has dealt out")
    if hasattr(tensor, "ds_tensor"):
        return Target(names, tuple(tensor.ds_shape), tensor, _zero3_shares(names[0], tensor))
    if hasattr(tensor, "placements"):
        return Target(names, tuple(tensor.shape), tensor, _dtensor_shares(names[0], tensor))
    return Target(names, tuple(tensor.shape), tensor, [Share(Region.whole(tensor.shape), tensor.detach())])


def find_targets(model: nn.Module) -> list[Target]:
    """What `state_dict` would list for the unsharded model. Call under no_grad."""
    _drop_gathered_copies(model)
    prefixes = module_prefixes(model)
    targets = [target for handle in _fsdp1_handles(model) for target in _flat_targets(handle.flat_param, prefixes)]
    flattened = {name for target in targets for name in target.names}
    others: dict[int, tuple[list[str], torch.Tensor]] = {}
    for module, own_prefixes in prefixes.items():
        for prefix, (name, tensor) in itertools.product(own_prefixes, _own_tensors(module)):
            if prefix + name not in flattened:
                others.setdefault(id(tensor), ([], tensor))[0].append(prefix + name)
    return targets + [_target(names, tensor) for names, tensor in others.values()]
