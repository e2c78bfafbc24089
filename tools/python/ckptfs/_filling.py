"""Carries out a plan: writes this process's shares of a live model."""

from __future__ import annotations

import torch

from ._checkpoint import Checkpoint
from ._conversions import Conversion
from ._live_model import Share, Target, refusal
from ._matching import Plan
from ._memory import Read, TorchMemory, fill_tensors


def _store(target: Target, share: Share, values: torch.Tensor) -> None:
    """Rounds values that are at the highest precision saved."""
    if share.local.dtype == torch.float16 and (values.half().isinf() & values.isfinite()).any():
        raise refusal(target.names[0], "it has a value that is too large for fp16")
    share.local.copy_(values)
    if share.set_master:
        share.set_master(values)


def _fill_direct(plan: Plan) -> None:
    reads = []
    for target, names in plan.direct:
        tensor = plan.checkpoint.tensors[names[0]]
        for share in target.shares:
            if share.set_master:
                values = torch.empty(share.region.shape, dtype=torch.float32, device=share.local.device)
                fill_tensors(plan.checkpoint, [Read(tensor, share.region, values)])
                _store(target, share, values)
            else:
                reads.append(Read(tensor, share.region, share.local))
    fill_tensors(plan.checkpoint, reads)


def _needed_names(checkpoint: Checkpoint, conversion: Conversion, target: Target, name: str) -> list[str]:
    """Conversions only move elements, so one run on tensors full of their own numbers shows which a share takes."""
    names = list(conversion.patterns)
    if len(names) == 1 or sum(share.local.numel() for share in target.shares) == torch.Size(target.shape).numel():
        return names
    numbers = torch.arange(len(names), dtype=torch.int16 if len(names) < 2**15 else torch.int32, device="cpu")
    origins = conversion.run(number.expand(checkpoint.tensors[each].shape) for number, each in zip(numbers, names))
    counts = [share.region.take(origins[name]).flatten().bincount(minlength=len(names)) for share in target.shares]
    return [each for each, count in zip(names, torch.stack(counts).sum(0)) if count]


def _fill_converted(checkpoint: Checkpoint, target: Target, conversion: Conversion, name: str) -> None:
    has_master = any(share.set_master for share in target.shares)
    dtype = torch.float32 if has_master else target.tensor.dtype
    tensors = [checkpoint.tensors[each] for each in conversion.patterns]
    saved = {tensor.name: torch.empty(tensor.shape, dtype=dtype, device="cpu") for tensor in tensors}
    needed = [checkpoint.tensors[each] for each in _needed_names(checkpoint, conversion, target, name)]
    fill_tensors(checkpoint, [Read(tensor, None, saved[tensor.name]) for tensor in needed])
    whole = conversion.run(saved.values())[name]
    for share in target.shares:
        _store(target, share, share.region.take(whole))


def fill(plan: Plan) -> None:
    targets = [target for target, _ in plan.direct] + [target for target, _, _ in plan.converted]
    _fill_direct(plan)
    for target, conversion, name in plan.converted:
        if target.shares:
            _fill_converted(plan.checkpoint, target, conversion, name)
    for module, name in plan.extra_states:
        tensor = plan.checkpoint.tensors[name]
        module.set_extra_state(TorchMemory("cpu").read(plan.checkpoint, [(tensor, None)])[0])
    for target in targets:  # autograd has not seen the library's writes
        if not target.tensor.is_inference():
            torch.autograd.graph.increment_version(target.tensor)
