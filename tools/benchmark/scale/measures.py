"""Makes a checkpoint, mounts it under a low limit of descriptors, and reads its last value."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..commands import Command, Failure
from ..mounts import daemon_peak_mib, mounted
from .archives import WIDTHS, encode
from .deepspeed_files import write_zero1, write_zero3
from .fsdp_files import write_fsdp2
from .megatron_files import write_megatron
from .models import PLANTED_FROM_END, PLANTED_NAME, PLANTED_VALUE, Model
from .verl_files import write_verl

FAMILIES: dict[str, Callable[[Path, Model, int], None]] = {
    "zero3": write_zero3,
    "zero1": write_zero1,
    "fsdp2": write_fsdp2,
    "verl": write_verl,
    "megatron": write_megatron,
}
DESCRIPTORS = 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float


def make(folder: Path, family: str, model: Model, ranks: int) -> Path:
    folder.mkdir(parents=True)
    FAMILIES[family](folder, model, ranks)
    if family != "megatron":
        (folder / "config.json").write_text(json.dumps(model.config))
    return folder


def check_planted_value(folder: Path) -> None:
    index = folder / "model.safetensors.index.json"
    name = json.loads(index.read_text())["weight_map"][PLANTED_NAME] if index.exists() else "model.safetensors"
    with (folder / name).open("rb", buffering=0) as file:
        header_size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(header_size))[PLANTED_NAME]
        dtype = "Float" if entry["dtype"] == "F32" else "BFloat16"
        wanted = encode(PLANTED_VALUE, dtype) + encode(0, dtype)
        file.seek(8 + header_size + entry["data_offsets"][1] - PLANTED_FROM_END * WIDTHS[dtype])
        if (got := file.read(len(wanted))) != wanted:
            raise Failure(f"{folder / name}: {PLANTED_NAME} has {got!r}, not {wanted!r}")


def measure_mount(ckptfs: Path, checkpoint: Path, folder: Path) -> Cost:
    limited: Command = ["prlimit", f"--nofile={DESCRIPTORS}", ckptfs, "mount", checkpoint, folder]
    with mounted(limited, [ckptfs, "unmount", folder]) as outcome:
        check_planted_value(folder)
        return Cost(outcome.seconds, daemon_peak_mib(folder))
