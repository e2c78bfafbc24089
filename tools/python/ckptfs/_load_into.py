"""Fills a live model in place. The modules that need torch are imported on the first call."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from ._checkpoint import Checkpoint
from ._errors import Error, IncompleteError, UsageError
from ._options import ReadOptions, StrPath

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from ._adapter import Adapter
    from ._matching import Matcher, Plan


class LoadResult(NamedTuple):
    """Both are empty unless strict=False was given."""

    missing_keys: list[str]  # the model's tensors that were left as they were
    unexpected_keys: list[str]  # the checkpoint's tensors that were not used


def _open(source: StrPath, options: dict[str, Any], adapter: Adapter | None) -> Checkpoint:
    """A PEFT model knows what its checkpoint may not record. Nothing is folded for it, so alpha changes no value."""
    if adapter is None:
        return Checkpoint(source, options)
    base = getattr(adapter.settings, "base_model_name_or_path", None)
    options = {"lora_alpha": getattr(adapter.settings, "lora_alpha", None) or None, **options}
    try:
        return Checkpoint(source, options)
    except Error as failure:
        if "--base" not in failure.hint or "base" in options or not base:
            raise
    return Checkpoint(source, {**options, "base": base})


def _best_plan(source: StrPath, options: dict[str, Any], matcher: Matcher, opened: ExitStack) -> Plan:
    """The trained names fit the model that was trained. The Hub's fit its transformers twin, or a folded adapter."""
    plans: list[Plan] = []
    failures: list[Error] = []
    for names in [options["names"]] if "names" in options else ["trained", "hub"]:
        try:
            checkpoint = opened.enter_context(_open(source, {**options, "names": names}, matcher.adapter))
        except (IncompleteError, UsageError):
            raise
        except Error as failure:
            failures.append(failure)
            continue
        if matcher.adapter and (checkpoint.describe()["adapter"] or {}).get("is_folded"):
            failures.append(UsageError(f"{source}: its adapter would count twice if it were folded for a PEFT model"))
            continue
        plans.append(matcher.match(checkpoint))
        if not plans[-1].misfits[0]:
            break
    best = min(plans, key=lambda plan: plan.misfits, default=None)
    if best is None or (failures and not best.direct):
        raise failures[0]
    return best


def load_into(
    model: torch.nn.Module, source: StrPath, *, strict: bool = True, **options: Unpack[ReadOptions]
) -> LoadResult:
    """Sets the model's parameters and buffers in place, each rounded once from the highest precision saved.

    The model may be plain, compiled, or under DDP, FSDP or DeepSpeed. Call this on every rank; each reads its own
    share. Names, shapes and types are checked before any value changes.
    """
    import torch

    from . import _deepspeed
    from ._filling import fill
    from ._live_model import find_targets
    from ._matching import Matcher, check_plan

    with torch.no_grad(), ExitStack() as opened:
        devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
        for device in devices:
            if device.type == "cuda":  # FSDP and DeepSpeed use the parameters on streams of their own
                torch.cuda.synchronize(device)
        targets = find_targets(model)
        optimizers = _deepspeed.find_optimizers(model)
        _deepspeed.link_masters(optimizers, targets)

        # fp32 holds every saved value exactly, and unlike "master" it is there where the masters were lost.
        defaults = {"dtype": "fp32", "device": "auto" if {device.type for device in devices} == {"cuda"} else "cpu"}
        given = {name: value for name, value in options.items() if value is not None}
        matcher = Matcher(model, targets, is_for_adapter=options.get("view") == "adapter")
        plan = _best_plan(source, {**defaults, **given}, matcher, opened)
        check_plan(plan, strict)
        plan.checkpoint.log_notes()

        _deepspeed.drop_gathered_copies(optimizers, targets)
        fill(plan)
    return LoadResult(plan.missing, plan.unexpected)
