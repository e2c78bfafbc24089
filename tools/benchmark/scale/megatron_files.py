"""Megatron's torch_dist, with its default form of optimizer state: dense layers are cut, experts whole."""

import itertools
import json
from pathlib import Path
from typing import Any

from .dcp_files import CHUNK, INDEX, PACKAGE, Box, Entry, write_dcp
from .models import STEP, Model, Shape
from .pickles import Call, instance, size

TENSOR_RANKS, BUCKETS_PER_RANK = 8, 16


def arguments_of(config: dict[str, Any]) -> dict[str, Any]:
    heads = config["num_attention_heads"]
    return {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "kv_channels": 128,
        "num_attention_heads": heads,
        "num_query_groups": config.get("num_key_value_heads", heads),
        "ffn_hidden_size": config.get("moe_intermediate_size", config["intermediate_size"]),
        "num_experts": config.get("n_routed_experts"),
        "group_query_attention": True,
        "swiglu": True,
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "max_position_embeddings": 8192,
        "untie_embeddings_and_output_weights": True,
    }


def layer_tensors(arguments: dict[str, Any]) -> dict[str, tuple[Shape, Shape]]:
    """Each one's shape, and the number of pieces along each dimension. A gated weight has twice the pieces."""
    hidden, width, experts = arguments["hidden_size"], arguments["ffn_hidden_size"], arguments["num_experts"]
    queries, keys = (128 * arguments[key] for key in ("num_attention_heads", "num_query_groups"))
    tensors: dict[str, tuple[Shape, Shape]] = {
        "self_attention.linear_qkv.layer_norm_weight": ((hidden,), (1,)),
        "self_attention.linear_qkv.weight": ((queries + 2 * keys, hidden), (TENSOR_RANKS, 1)),
        "self_attention.linear_proj.weight": ((hidden, queries), (1, TENSOR_RANKS)),
        "mlp.linear_fc1.layer_norm_weight": ((hidden,), (1,)),
    }
    if experts:
        tensors["mlp.router.weight"] = (experts, hidden), (1, 1)
        tensors["mlp.experts.experts.linear_fc1.weight"] = (experts, 2 * width, hidden), (experts, 2, 1)
        tensors["mlp.experts.experts.linear_fc2.weight"] = (experts, hidden, width), (experts, 1, 1)
    else:
        tensors["mlp.linear_fc1.weight"] = (2 * width, hidden), (2 * TENSOR_RANKS, 1)
        tensors["mlp.linear_fc2.weight"] = (hidden, width), (1, TENSOR_RANKS)
    return tensors


def local_plans(entries: dict[str, Entry]) -> list[Call]:
    """Megatron keeps every rank's plan in the metadata, which more than doubles it."""
    items: dict[int, list[Call]] = {}
    for key, entry in entries.items():
        for box in entry.boxes:
            chunk = instance(CHUNK.path, {"offsets": size(box.corner), "sizes": size(box.sizes)})
            data = instance(f"{PACKAGE}.planner.TensorWriteData", {"chunk": chunk, "size": size(entry.shape)})
            index = instance(INDEX.path, {"fqn": key, "index": None, "offset": size(box.corner)})
            state = {"index": index, "tensor_data": data if entry.dtype else None}
            items.setdefault(box.rank, []).append(instance(f"{PACKAGE}.planner.WriteItem", state))
    return [instance(f"{PACKAGE}.planner.SavePlan", {"items": plan}) for plan in items.values()]


def write_megatron(folder: Path, model: Model, ranks: int) -> None:
    arguments, writers = arguments_of(model.config), itertools.cycle(range(ranks))
    layers, hidden = arguments["num_layers"], arguments["hidden_size"]

    def tensor(shape: Shape, grid: Shape, dtype: str = "BFloat16", is_planted: bool = False) -> Entry:
        sizes = tuple(whole // parts for whole, parts in zip(shape, grid, strict=True))
        corners = itertools.product(*(range(0, whole, step) for whole, step in zip(shape, sizes, strict=True)))
        return Entry([Box(next(writers), corner, sizes) for corner in corners], shape, dtype, is_planted=is_planted)

    table = (model.config["vocab_size"], hidden), (TENSOR_RANKS, 1)
    common = [{"args": instance("argparse.Namespace", arguments), "iteration": STEP, "checkpoint_version": 3.0}]
    entries = {"common_state/shard_0_1": Entry([Box(0, (), ())], value=common)}
    entries["embedding.word_embeddings.weight"] = tensor(*table)
    for name, (shape, grid) in layer_tensors(arguments).items():
        entries[f"decoder.layers.{name}"] = tensor((layers, *shape), (layers, *grid))
        for number in range(layers * (grid[0] if "experts" in name else 1) * name.endswith(".weight")):
            key = f"decoder.layers.{name.removesuffix('weight')}_extra_state/shard_{number}"
            entries[key] = Entry([Box(next(writers), (), ())])
    entries["decoder.final_layernorm.weight"] = tensor((hidden,), (1,))
    entries["output_layer.weight"] = tensor(*table, is_planted=True)
    length = model.elements // (BUCKETS_PER_RANK * ranks) * ranks
    for bucket, state in itertools.product(range(BUCKETS_PER_RANK), ("param", "exp_avg", "exp_avg_sq")):
        entries[f"optimizer.distributed.dp_group_idx_0.bucket_idx_{bucket}.{state}"] = tensor(
            (length,), (ranks,), "Float"
        )
    iteration = folder / f"iter_{STEP:07}"
    write_dcp(iteration, entries, ranks, all_local_plans=local_plans(entries))
    (iteration / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (folder / "latest_checkpointed_iteration.txt").write_text(str(STEP))
