"""A transformers model straight from a checkpoint."""

from __future__ import annotations

import importlib
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ._checkpoint import Checkpoint
from ._errors import Error, UsageError
from ._memory import TorchMemory
from ._options import ReadOptions, StrPath
from ._tensors import TensorFile, open_for

if TYPE_CHECKING:
    import torch


def _write_settings(checkpoint: Checkpoint, folder: Path) -> None:
    """transformers takes these only from a folder."""
    for name, size in checkpoint.describe()["files"].items():
        if name in ("config.json", "generation_config.json") or name.endswith(".py"):
            (folder / name).write_bytes(checkpoint.read_file(name, size))


def _stated_class(transformers: Any, config: Any, trusts_code: bool) -> Any:
    """The class that the config names, or the Auto class that leads to its code."""
    name = (config.architectures or [""])[0]
    autos = [auto for auto, path in (getattr(config, "auto_map", None) or {}).items() if str(path).endswith(f".{name}")]
    choices = [*autos, name] if trusts_code else [name, *autos]
    if found := next((choice for choice in choices if hasattr(transformers, choice)), None):
        return getattr(transformers, found)
    raise UsageError(
        f"transformers {transformers.__version__} has no class {name}" if name else "the config names no class",
        "Give model_class=, such as transformers.AutoModelForCausalLM.",
    )


def _concrete_class(transformers: Any, wanted: Any, config: Any, trusts_code: bool) -> Any:
    """An Auto class loads only from a folder of weights, but shows its choice by building a model with no storage."""
    import torch

    if wanted and issubclass(wanted, transformers.PreTrainedModel):
        return wanted
    if isinstance(config, str):
        config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=trusts_code)
    if not wanted:
        return _concrete_class(transformers, _stated_class(transformers, config, trusts_code), config, trusts_code)
    with torch.device("meta"):
        return type(wanted.from_config(config, trust_remote_code=trusts_code))


def _generation_config(transformers: Any, folder: Path) -> Any:
    if (folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)


def _weights(transformers: Any, file: TensorFile) -> dict[str, Any]:
    """Since version 5, transformers reads slices as it places them, except under ZeRO-3."""
    if transformers.__version__.startswith("4.") or transformers.integrations.is_deepspeed_zero3_enabled():
        return file.get_tensors()
    names = file.keys()
    return {name: file.get_slice(name) for name in names}


def _refuse_random_weights(source: StrPath, model: Any, missing: list[str]) -> None:
    if missing:
        name = type(model).__name__
        raise Error(
            f"{source}: lacks {len(missing)} of the tensors of {name}, such as {min(missing)}",
            f"Give model_class=: the class that was trained, or {name} to accept random values for them.",
        )


def from_pretrained(
    source: StrPath, model_class: Any = None, *, device: torch.device | str | int | None = None, **arguments: Any
) -> Any:
    """What transformers' from_pretrained gives for an export of the checkpoint, with no FUSE and no export.

    `model_class` is a model's class or an Auto class; by default, the one that the config names. ckptfs's own options
    apply as they would to the export, and the other arguments go to transformers.
    """
    transformers = importlib.import_module("transformers")
    own_config = arguments.pop("config") if isinstance(arguments.get("config"), transformers.PretrainedConfig) else None
    if "torch_dtype" in arguments:
        arguments.setdefault("dtype", arguments.pop("torch_dtype"))
    options = cast(ReadOptions, {name: arguments.pop(name) for name in ReadOptions.__optional_keys__ & {*arguments}})
    trusts_code = bool(arguments.setdefault("trust_remote_code", False))
    wants_report = arguments.pop("output_loading_info", False)
    memory = TorchMemory("cpu" if device is None else device)
    if device is not None and arguments.setdefault("device_map", memory.device) is not memory.device:
        raise UsageError("give device or device_map, not both")
    if transformers.__version__.startswith("4."):  # its default is fp32, whatever the config says
        arguments["torch_dtype"] = "auto"

    with open_for(source, memory, options) as checkpoint, tempfile.TemporaryDirectory(prefix="ckptfs-") as scratch:
        _write_settings(checkpoint, Path(scratch))
        if Path(scratch, "config.json").exists():
            arguments.setdefault("generation_config", _generation_config(transformers, Path(scratch)))
        elif own_config is None:
            raise Error(
                f"{source}: no config.json was found for it",
                "Give base=, the model that training started from, or config=.",
            )
        chosen = _concrete_class(transformers, model_class, own_config or scratch, trusts_code)
        model, report = chosen.from_pretrained(
            None,
            config=own_config or scratch,
            state_dict=_weights(transformers, TensorFile(checkpoint, memory)),
            output_loading_info=True,
            **arguments,
        )
    if model_class is None:
        _refuse_random_weights(source, model, report["missing_keys"])
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return (model, report) if wants_report else model
