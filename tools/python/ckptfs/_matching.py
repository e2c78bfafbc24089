"""Pairs a live model's tensors with a checkpoint's, and finds all that does not fit before anything is changed."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ._adapter import find_adapter
from ._checkpoint import Checkpoint, TensorInfo
from ._conversions import Conversion, plan_conversions, pretrained_within
from ._errors import Error
from ._live_model import Target, module_prefixes, refusal
from ._memory import Region, TorchMemory, torch_dtype

# Buffers that older releases of transformers saved, and that it now passes over.
_OBSOLETE = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
_TIE_SAMPLES, _TIE_SAMPLE_ELEMENTS = 16, 256


@dataclass
class Plan:
    checkpoint: Checkpoint
    direct: list[tuple[Target, list[str]]] = field(default_factory=list)  # with the saved names of each
    converted: list[tuple[Target, Conversion, str]] = field(default_factory=list)  # with its name in the result
    extra_states: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    @property
    def misfits(self) -> tuple[int, int]:
        """How many of the model's tensors it cannot fill, and how many saved ones it leaves over."""
        misshapen = sum(self.checkpoint.tensors[names[0]].shape != target.shape for target, names in self.direct)
        return len(self.missing) + misshapen, len(self.unexpected)


def _stand_in(tensor: TensorInfo) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=torch_dtype(tensor), device="meta")


def _convert_shapes(checkpoint: Checkpoint, conversion: Conversion) -> dict[str, torch.Tensor]:
    try:
        return conversion.run([_stand_in(checkpoint.tensors[name]) for name in conversion.patterns])
    except (RuntimeError, ValueError, KeyError, IndexError) as failure:
        raise refusal(conversion.first_name, f"the tensors of {checkpoint.source} do not make it: {failure}") from None


class Matcher:
    def __init__(self, model: torch.nn.Module, targets: list[Target], is_for_adapter: bool) -> None:
        self.prefixes = module_prefixes(model)
        self.pretrained = pretrained_within(model, self.prefixes)
        self.adapter = find_adapter(model, is_for_adapter)
        self.targets = [
            (target, self.adapter.saved_names(target.names) if self.adapter else target.names) for target in targets
        ]

    def _is_needed(self, target: Target) -> bool:
        return self.adapter is None or self.adapter.needs(target.names)

    def _is_harmless(self, name: str) -> bool:
        """Whether the model can do without a saved tensor that it has no place for."""
        patterns = [*_OBSOLETE, *(getattr(self.pretrained, "_keys_to_ignore_on_load_unexpected", None) or ())]
        return self.pretrained is not None and any(re.search(pattern, name) for pattern in patterns)

    def _pair(self, checkpoint: Checkpoint, offers: list[tuple[str, str] | Conversion]) -> Plan:
        plan, used = Plan(checkpoint), set()
        saved = {offer[1]: offer[0] for offer in offers if isinstance(offer, tuple)}
        conversions = [offer for offer in offers if isinstance(offer, Conversion)]
        made = {name: conversion for conversion in conversions for name in _convert_shapes(checkpoint, conversion)}
        for target, names in self.targets:
            if found := [saved[name] for name in names if name in saved]:
                plan.direct.append((target, found))
                used.update(found)
            elif name := next((name for name in names if name in made), None):
                plan.converted.append((target, made[name], name))
                used.update(made[name].patterns)
            elif self._is_needed(target):
                plan.missing.append(target.names[0])
        for module, prefixes in self.prefixes.items():
            used.update(prefix + name for prefix in prefixes for name in module._non_persistent_buffers_set)
            if (name := f"{prefixes[0]}_extra_state") in checkpoint.tensors and _takes_extra_state(module):
                plan.extra_states.append((module, name))
                used.add(name)
        owners = {checkpoint.owner(name) for name in used & checkpoint.tensors.keys()}
        unused = [name for name in checkpoint.tensors if checkpoint.owner(name) not in owners]
        plan.unexpected = [name for name in unused if not self._is_harmless(name)]
        return plan

    def match(self, checkpoint: Checkpoint) -> Plan:
        plans = [self._pair(checkpoint, [(name, name) for name in checkpoint.tensors])]
        if plans[0].misfits[0] and self.pretrained is not None:
            live = [name for _, names in self.targets for name in names]
            plans.append(self._pair(checkpoint, plan_conversions(self.pretrained, checkpoint.tensors, live)))
        return min(plans, key=lambda plan: plan.misfits)


def _takes_extra_state(module: torch.nn.Module) -> bool:
    return type(module).set_extra_state is not torch.nn.Module.set_extra_state


def _is_convertible(saved: torch.dtype, live: torch.dtype) -> bool:
    """Quantized values mean nothing without their scales, and a float is no integer."""
    if saved.is_floating_point or live.is_floating_point:
        return saved == live or all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (saved, live))
    return saved.is_complex == live.is_complex


def _check_fit(source: object, target: Target, saved: Any) -> None:
    name = target.names[0]
    if tuple(saved.shape) != target.shape:
        raise refusal(name, f"it has the shape {list(target.shape)}, and {list(saved.shape)} in {source}")
    if not _is_convertible(saved.dtype, target.tensor.dtype):
        raise refusal(name, f"it is {target.tensor.dtype}, and {saved.dtype} in {source}")
    if any(share.local.is_meta for share in target.shares):
        raise refusal(name, "it is on the meta device", "Give the model memory first, with to_empty().")


def _check_tie(checkpoint: Checkpoint, target: Target, names: list[str]) -> None:
    """Every rank takes the same samples, and so decides the same."""
    owners = [checkpoint.tensors[name] for name in dict.fromkeys(map(checkpoint.owner, names))]
    if len(owners) == 1:
        return
    count = torch.Size(target.shape).numel()
    size = min(count, _TIE_SAMPLE_ELEMENTS)
    regions = [Region.flat((count - size) * step // (_TIE_SAMPLES - 1), size) for step in range(_TIE_SAMPLES)]
    samples = [
        torch.cat(TorchMemory("cpu").read(checkpoint, [(owner, region) for region in regions])).view(torch.uint8)
        for owner in owners
    ]
    for owner, sample in zip(owners, samples):
        if not torch.equal(sample, samples[0]):
            raise Error(
                f"{checkpoint.source}: {owners[0].name} and {owner.name} differ, but the model ties them",
                "Build the model with tie_word_embeddings=False.",
            )


def check_plan(plan: Plan, is_strict: bool) -> None:
    checkpoint = plan.checkpoint
    faults = [
        text.format(len(names), ", ".join(names[:3]))
        for text, names in [
            ("lacks {} of the model's tensors, such as {}", plan.missing),
            ("has {} tensors that the model lacks, such as {}", plan.unexpected),
        ]
        if names
    ]
    fits_nothing = plan.missing and not plan.direct and not plan.converted
    if fits_nothing or (faults and is_strict):
        hint = "Check that it is this model's. If its names have a wrapper, give strip_prefix=."
        more = "" if fits_nothing else "\nWith strict=False, the rest is loaded and these names are returned."
        raise Error(f"{checkpoint.source}: {'; and '.join(faults)}", hint + more)
    for target, names in plan.direct:
        for name in names:
            _check_fit(checkpoint.source, target, _stand_in(checkpoint.tensors[name]))
        _check_tie(checkpoint, target, names)
    for target, conversion, name in plan.converted:
        _check_fit(checkpoint.source, target, _convert_shapes(checkpoint, conversion)[name])
