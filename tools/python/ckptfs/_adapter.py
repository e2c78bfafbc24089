"""A live model's PEFT adapter, and the other names that its tensors may be saved under."""

from __future__ import annotations

import re
from typing import Any

import torch

from ._live_model import instances, refusal

PEFT_PREFIX = "base_model.model."


class Adapter:
    def __init__(self, name: str, settings: Any, is_filled_alone: bool) -> None:
        self.settings, self._is_filled_alone = settings, is_filled_alone
        self._own_part = re.compile(rf"(\.modules_to_save)?\.{re.escape(name)}(?=\.|$)")

    def needs(self, names: list[str]) -> bool:
        return not self._is_filled_alone or any(map(self._own_part.search, names))

    def saved_names(self, names: list[str]) -> list[str]:
        """In a trainer's checkpoint, and in the base model; or else in the adapter's own file."""
        inner = [name.removeprefix(PEFT_PREFIX) for name in names]
        names = [*names, *(PEFT_PREFIX + name for name in inner)]  # an adapter that was injected has no PeftModel
        if self._is_filled_alone:
            names = [re.sub(r"(?<=\.lora_magnitude_vector)\.weight$", "", self._own_part.sub("", n)) for n in names]
        else:
            names += [re.sub(r"(?<=\.)(base_layer|original_module)\.", "", name) for name in inner]
        return list(dict.fromkeys(names))


def find_adapter(model: torch.nn.Module, is_filled_alone: bool) -> Adapter | None:
    """The active one."""
    layers = instances(model, "peft.tuners.tuners_utils", "BaseTunerLayer")
    if any(layer.merged for layer in layers):
        raise refusal("weights", "its adapter is merged into them", "Call unmerge_adapter first.")
    holders = instances(model, "peft", "PeftModel")
    active = [name for holder in holders or layers for name in holder.active_adapters]
    settings: Any = next((module.peft_config for module in model.modules() if hasattr(module, "peft_config")), {})
    return Adapter(active[0], settings.get(active[0]), is_filled_alone) if active else None
