"""verl's FSDP2 actor: a file of DTensors for each rank's weights, and another for its optimizer."""

import functools
import json
import math
from pathlib import Path
from typing import Any

from .archives import Archive, encode, strides, view
from .deepspeed_files import state_dict
from .models import PLANTED_FROM_END, PLANTED_NAME, PLANTED_VALUE, STEP, Model, Shape, adam_settings, chunk
from .pickles import Call, Name, Raw, Storage, instance, size

# Holds the place of the rank's number in a pickle.
RANK = b"M\xfe\xff"


def device_mesh(ranks: int) -> Call:
    rank = Raw(lambda pickler: pickler.out.extend(RANK))
    axis = instance("torch.distributed._mesh_layout._FlatLayout", {"shape": (ranks,), "stride": (1,)})
    state = {
        "_device_type": "cuda",
        "_layout": instance("torch.distributed._mesh_layout._MeshLayout", {"axes": (axis,)}),
        "_rank_map": view(Storage("Int", ranks), [ranks]),
        "_mesh_dim_names": ("fsdp",),
        "_root_mesh": None,
        "_flatten_rank_map": tuple(range(ranks)),
        "_thread_id": None,
        "_flatten_mapping": {},
        "_dim_group_names": ["0"],
        "_rank": rank,
        "_coordinate_on_dim": (rank,),
        "_hash": 1 << 60,
    }
    return instance("torch.distributed.device_mesh.DeviceMesh", state)


def dtensor(shape: Shape, rows: int, mesh: Call) -> tuple[Call, Storage]:
    package, dtype = "torch.distributed.tensor", Name("torch.float32")
    storage = Storage("Float", rows * math.prod(shape[1:]))
    spec = {
        "mesh": mesh,
        "placements": (instance(f"{package}.placement_types.Shard", {"dim": 0}),),
        "tensor_meta": Call(f"{package}._dtensor_spec.TensorMeta", (size(shape), strides(shape), dtype)),
        "shard_order": (Call(f"{package}._dtensor_spec.ShardOrderEntry", (0, (0,))),),
        "use_strided_shard_as_shard_order": False,
        "_hash": 1 << 60,
    }
    slots = {
        "_local_tensor": view(storage, (rows, *shape[1:])),
        "_spec": instance(f"{package}._dtensor_spec.DTensorSpec", spec),
    }
    layout, device = Call("torch.serialization._get_layout", ("torch.strided",)), Call("torch.device", ("cpu",))
    kind, rebuild = Name(f"{package}.DTensor"), Name("torch._utils._rebuild_wrapper_subclass")
    arguments = kind, dtype, shape, strides(shape), 0, layout, device, False
    return Call("torch._tensor._rebuild_from_type_v2", (rebuild, kind, arguments, (None, slots))), storage


def write_verl(folder: Path, model: Model, ranks: int) -> None:
    @functools.cache
    def archives(rows: tuple[int, ...]) -> tuple[Archive, Storage, Archive, list[Storage]]:
        mesh, shapes = device_mesh(ranks), list(zip(model.shapes.values(), rows, strict=True))
        weights = dict(zip(model.shapes, (dtensor(*each, mesh) for each in shapes), strict=True))
        weights_file = Archive(state_dict({name: tensor for name, (tensor, _) in weights.items()}))
        mesh, steps = device_mesh(ranks), [Storage("Float", 1) for _ in shapes]
        state: dict[int, Any] = {index: {"step": view(step, [])} for index, step in enumerate(steps)}
        for index, each in enumerate(shapes):
            state[index] |= {key: dtensor(*each, mesh)[0] for key in ("exp_avg", "exp_avg_sq")}
        optimizer_file = Archive({"state": state, "param_groups": [adam_settings(list(state))]})
        return weights_file, weights[PLANTED_NAME][1], optimizer_file, steps

    actor, vocabulary = folder / "actor", model.shapes[PLANTED_NAME][0]
    actor.mkdir()
    (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": ranks}))
    extra = Archive({"lr_scheduler": {"last_epoch": STEP, "_step_count": STEP + 1}, "rng": {}})
    for rank in range(ranks):
        weights, head, optimizer, steps = archives(tuple(len(chunk(s[0], ranks, rank)) for s in model.shapes.values()))
        swap, name = (RANK, b"M" + rank.to_bytes(2, "little")), f"world_size_{ranks}_rank_{rank}.pt"
        is_last = vocabulary - 1 in chunk(vocabulary, ranks, rank)
        planted = {head.count - PLANTED_FROM_END: encode(PLANTED_VALUE, "Float")} if is_last else {}
        weights.write(actor / f"model_{name}", {head: planted}, swap)
        optimizer.write(actor / f"optim_{name}", {steps[0]: {0: encode(STEP, "Float")}}, swap)
        extra.write(actor / f"extra_state_{name}")
