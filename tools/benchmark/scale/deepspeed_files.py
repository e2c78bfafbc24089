"""DeepSpeed's ZeRO-1, with or without expert parallelism, and ZeRO-3."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .archives import Archive, Contents, encode, view
from .models import PLANTED_FROM_END, PLANTED_VALUE, STEP, Model, Shape, adam_settings, split_experts
from .pickles import Call, Storage, instance, ordered, size

EXPERTS = "deepspeed_moe.experts.deepspeed_experts"
MOST_EXPERT_RANKS = 64
MOST_GROUP_ELEMENTS = 178_956_971  # where DeepSpeed splits a group of experts


def state_dict(tensors: dict[str, Call]) -> Call:
    paths = {".".join(parts[:depth]) for name in tensors for parts in [name.split(".")] for depth in range(len(parts))}
    return ordered(tensors, {"_metadata": ordered({path: {"version": 1} for path in sorted(paths)})})


def common(stage: int) -> dict[str, Any]:
    return {"ds_config": {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}}, "ds_version": "0.19.6"}


def model_file(tensors: dict[str, Call], groups: list[dict[str, Shape]], stage: int, ranks: int) -> dict[str, Any]:
    shapes = [ordered({name: size(shape) for name, shape in group.items()}) for group in groups]
    return {
        "module": state_dict(tensors),
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": shapes,
        "frozen_param_shapes": ordered(),
        "shared_params": {},
        "frozen_param_fragments": ordered(),
        "skipped_steps": 0,
        "global_steps": STEP,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        **common(stage),
    }


def write_optimizers(tag: Path, stage: int, lengths: list[int], ranks: int, cuts: Any, planted: int) -> None:
    """`planted` is the planted element, counted through the first group's parts."""
    masters, steps = [Storage("Float", length) for length in lengths], [Storage("Float", 1) for _ in lengths]
    moments = [{key: view(Storage("Float", n), [n]) for key in ("exp_avg", "exp_avg_sq")} for n in lengths]
    inner = {
        "state": {group: {"step": view(step, [])} | moments[group] for group, step in enumerate(steps)},
        "param_groups": [adam_settings([group]) for group in range(len(lengths))],
    }
    state = {
        "zero_stage": Call("deepspeed.runtime.zero.config.ZeroStageEnum", (stage,)),
        "loss_scaler": instance("deepspeed.runtime.fp16.loss_scaler.LossScaler", {"cur_scale": 1.0}),
        "partition_count": cuts,
        "optimizer_state_dict" if stage == 3 else "base_optimizer_state": inner,
        "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups": [view(m, [m.count]) for m in masters],
    }
    archive = Archive({"optimizer_state_dict": state, **common(stage)})
    for rank in range(ranks):
        contents: Contents = {step: {0: encode(STEP, "Float")} for step in steps} | {each: {} for each in masters}
        if rank == planted // lengths[0]:
            contents[masters[0]] = {planted % lengths[0]: encode(PLANTED_VALUE, "Float")}
        archive.write(tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", contents)


def make_tag(folder: Path) -> Path:
    tag = folder / f"global_step{STEP}"
    tag.mkdir()
    (folder / "latest").write_text(tag.name)
    return tag


def write_zero3(folder: Path, model: Model, ranks: int) -> None:
    tag, counts = make_tag(folder), [math.prod(shape) for shape in model.shapes.values()]
    pieces = [-(-count // ranks) for count in counts]
    rank, index = divmod(counts[-1] - PLANTED_FROM_END, pieces[-1])
    write_optimizers(tag, 3, [sum(pieces)], ranks, ranks, rank * sum(pieces) + sum(pieces[:-1]) + index)
    placeholders = {name: view(Storage("BFloat16", 0), [0]) for name in model.shapes}
    archive = Archive(model_file(placeholders, [model.shapes], 3, ranks))
    for rank in range(ranks):
        archive.write(tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def partition_length(shapes: Iterable[Shape], partitions: int) -> int:
    return 2 * -(-sum(map(math.prod, shapes)) // (2 * partitions))


def write_experts(tag: Path, experts: dict[str, Shape]) -> list[int]:
    """Returns each layer's count of experts."""
    layers: dict[str, dict[str, dict[str, Shape]]] = {}
    for name, shape in experts.items():
        layer, _, rest = name.partition(f".{EXPERTS}.")
        layers.setdefault(layer, {}).setdefault(rest.split(".")[0], {})[name] = shape
    for number, members in enumerate(layers.values()):
        for expert, shapes in members.items():
            storages = {name: Storage("BFloat16", math.prod(shape)) for name, shape in shapes.items()}
            archive = Archive({name: view(storages[name], shape) for name, shape in shapes.items()})
            path = tag / f"layer_{number}_expert_{expert}_mp_rank_00_model_states.pt"
            archive.write(path, {storage: {} for storage in storages.values()})
    return [len(members) for members in layers.values()]


def write_zero1(folder: Path, model: Model, ranks: int) -> None:
    tag, shapes, expert_ranks = make_tag(folder), split_experts(model, EXPERTS).shapes, min(ranks, MOST_EXPERT_RANKS)
    dense = {name: shape for name, shape in shapes.items() if EXPERTS not in name}
    experts = {name: shape for name, shape in shapes.items() if EXPERTS in name}
    counts, groups, cuts = write_experts(tag, experts), [dense], [ranks]
    room = 0
    for name, shape in experts.items():
        if int(name.split(".")[-3]) < counts[0] // expert_ranks:
            if math.prod(shape) > room:
                groups.append({})
                cuts.append(ranks // expert_ranks)
                room = MOST_GROUP_ELEMENTS
            groups[-1][name], room = shape, room - math.prod(shape)
    lengths = [partition_length(group.values(), cut) for group, cut in zip(groups, cuts, strict=True)]
    flat, tensors, end = Storage("BFloat16", lengths[0] * ranks), {}, 0
    for name, shape in dense.items():
        tensors[name] = view(flat, shape, end)
        end += math.prod(shape)
    write_optimizers(tag, 1, lengths, ranks, cuts, end - PLANTED_FROM_END)
    archive = Archive(model_file(tensors, groups, 1, ranks) | ({"num_experts": counts} if counts else {}))
    archive.write(
        tag / "mp_rank_00_model_states.pt", {flat: {end - PLANTED_FROM_END: encode(PLANTED_VALUE, "BFloat16")}}
    )
