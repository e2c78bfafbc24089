"""transformers renames and repacks some models' tensors as it loads them. This does the same, by its rules."""

from __future__ import annotations

import copy
import importlib
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ._adapter import PEFT_PREFIX
from ._live_model import instances


@dataclass
class Conversion:
    """Makes one or more of the model's tensors from one or more saved ones."""

    rule: Any
    model: Any
    first_name: str
    patterns: dict[str, str] = field(default_factory=dict)  # by which each saved name matched

    def run(self, saved: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(self.rule)
        for (name, pattern), tensor in zip(self.patterns.items(), saved):
            rule.add_tensor(self.first_name, name, pattern, tensor)
        made = rule.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def pretrained_within(model: torch.nn.Module, prefixes: dict[torch.nn.Module, list[str]]) -> Any:
    """The transformers model, if only training's and PEFT's wrappers are around it."""
    found = instances(model, "transformers.modeling_utils", "PreTrainedModel")
    return found[0] if found and prefixes[found[0]][0] in ("", PEFT_PREFIX) else None


def _unwrapped_twin(pretrained: Any) -> Any:
    """The rules are found by the names of classes and modules, which FSDP and PEFT change."""
    own = next((base for base in type(pretrained).__mro__ if base.__module__.startswith("transformers.models.")), None)
    if own is None or not importlib.util.find_spec("transformers.core_model_loading"):
        return None
    with torch.device("meta"):
        return own(copy.deepcopy(pretrained.config))


def plan_conversions(pretrained: Any, saved: Iterable[str], live: Iterable[str]) -> list[tuple[str, str] | Conversion]:
    """For each saved name, the pair of it and its live name, or else the conversion that takes it."""
    twin = _unwrapped_twin(pretrained)
    if twin is None:
        return []
    loading = importlib.import_module("transformers.core_model_loading")
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(twin)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known = dict.fromkeys(live, True)
    renamed: list[tuple[str, str] | Conversion] = []
    conversions: dict[str, Conversion] = {}
    for name in sorted(saved, key=loading.dot_natural_key):  # experts are stacked in this order
        new, pattern = loading.rename_source_key(name, renamings, converters, twin.base_model_prefix, known)
        if new not in known and name in known:
            new, pattern = name, None
        if pattern is None or new not in known:
            renamed.append((name, new))
        else:
            conversions.setdefault(new, Conversion(by_pattern[pattern], twin, new)).patterns[name] = pattern
    return [*renamed, *conversions.values()]
