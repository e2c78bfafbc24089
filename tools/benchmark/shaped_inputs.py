"""Inputs of extreme shapes, and Megatron's. One process writes those that need many ranks or a GPU."""

import argparse
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

from .models import LLAMA_127M, Shape, Trainer, Weights, llama
from .pytorch_trainers import save_dcp, train_fsdp2

# Two tensors are 97% of it.
LLAMA_FEW_HUGE: Shape = LLAMA_127M | {"vocab_size": 100_003, "num_hidden_layers": 1}
MOE_20_000: Shape = {
    "vocab_size": 4099,
    "hidden_size": 136,
    "moe_intermediate_size": 44,
    "num_experts": 256,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MEGATRON_RANKS = 2


def split_experts(model: Any) -> Weights:
    """As save_pretrained names them, and as transformers 4 trained them."""
    for name, weight in model.state_dict().items():
        experts, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind)
        if not parts:
            yield name, weight
            continue
        for expert, matrix in enumerate(weight):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{experts}.{expert}.{part}.weight", rows


def save_shards(weights: dict[str, torch.Tensor], dimensions: dict[str, int], out: Path) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shards = {
        name: distribute_tensor(weight, mesh, [Shard(dimensions.get(name, 0))], src_data_rank=None)
        for name, weight in weights.items()
    }
    state_dict_saver.save(shards, checkpoint_id=out)


def save_moe(out: Path, is_packed: bool) -> Weights:
    config = AutoConfig.for_model("qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **MOE_20_000)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(config, dtype=torch.float32)
    save_shards(model.state_dict() if is_packed else dict(split_experts(model)), {}, out)
    if dist.get_rank() == 0:
        config.save_pretrained(out)
        yield from split_experts(model)


def save_like_zero3(out: Path, ranks: int) -> Weights:
    """With no moments, which would triple what zero_to_fp32.py unpickles."""
    model, tag = llama(LLAMA_127M, torch.float32, out), out / "global_step1"
    weights = dict(model.state_dict())
    padded = [torch.nn.functional.pad(each.flatten(), (0, -each.numel() % ranks)) for each in weights.values()]
    buffers = torch.cat([each.view(ranks, -1) for each in padded], dim=1)
    common = {"ds_version": "0.19.6", "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}}
    model_state = common | {
        "module": OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in weights),
        "param_shapes": [OrderedDict((name, weight.shape) for name, weight in weights.items())],
        "buffer_names": [],
        "shared_params": {},
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "global_steps": 1,
    }
    tag.mkdir()
    for rank, buffer in enumerate(buffers):
        inner = {"state": {}, "param_groups": [{"lr": 1e-4, "params": [0]}]}
        state = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": inner}
        torch.save(model_state, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save(
            common | {"optimizer_state_dict": state | {"fp32_flat_groups": [buffer.clone()]}},
            tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )
    (out / "latest").write_text(tag.name)
    yield from weights.items()


def save_like_megatron(out: Path) -> Weights:
    """torch_dist: the layers stacked, QKV interleaved by group, gate and up fused, cut for tensor parallelism."""
    iteration = out / "iter_0000001"
    model = llama(LLAMA_127M, torch.bfloat16, out)
    hub, config = model.state_dict(), model.config

    def stacked(module: str) -> torch.Tensor:
        return torch.stack([hub[f"model.layers.{layer}.{module}.weight"] for layer in range(config.num_hidden_layers)])

    groups = [torch.unflatten(stacked(f"self_attn.{each}_proj"), 1, (config.num_key_value_heads, -1)) for each in "qkv"]
    padding = -config.vocab_size % (MEGATRON_RANKS * 128)
    cut = {
        "embedding.word_embeddings.weight": (hub["model.embed_tokens.weight"], 0),
        "output_layer.weight": (hub["lm_head.weight"], 0),
        "decoder.final_layernorm.weight": (hub["model.norm.weight"], 0),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (stacked("input_layernorm"), 0),
        "decoder.layers.self_attention.linear_qkv.weight": (torch.cat(groups, 2).flatten(1, 2), 1),
        "decoder.layers.self_attention.linear_proj.weight": (stacked("self_attn.o_proj"), 2),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": (stacked("post_attention_layernorm"), 0),
        "decoder.layers.mlp.linear_fc1.weight": (torch.cat([stacked("mlp.gate_proj"), stacked("mlp.up_proj")], 1), 1),
        "decoder.layers.mlp.linear_fc2.weight": (stacked("mlp.down_proj"), 2),
    }
    weights = {name: weight for name, (weight, _) in cut.items()}
    for name in "embedding.word_embeddings.weight", "output_layer.weight":
        weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, padding))
    save_shards(weights, {name: dimension for name, (_, dimension) in cut.items()}, iteration)
    if dist.get_rank() != 0:
        return
    arguments = argparse.Namespace(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        group_query_attention=True,
        num_query_groups=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        make_vocab_size_divisible_by=128,
        tensor_model_parallel_size=MEGATRON_RANKS,
        max_position_embeddings=config.max_position_embeddings,
        position_embedding_type="rope",
        normalization="RMSNorm",
        norm_epsilon=config.rms_norm_eps,
        swiglu=True,
        add_bias_linear=False,
        untie_embeddings_and_output_weights=True,
    )
    torch.save({"args": arguments, "checkpoint_version": 3.0, "iteration": 1}, iteration / "common.pt")
    (iteration / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    (out / "latest_checkpointed_iteration.txt").write_text("1")
    yield from hub.items()


TRAINERS = {
    "few-huge": Trainer(2, partial(train_fsdp2, save=save_dcp, shape=LLAMA_FEW_HUGE)),
    "moe-small": Trainer(2, partial(save_moe, is_packed=False)),
    "moe-packed": Trainer(2, partial(save_moe, is_packed=True)),
    "zero3-512": Trainer(1, partial(save_like_zero3, ranks=512)),
    "megatron": Trainer(MEGATRON_RANKS, save_like_megatron),
}
