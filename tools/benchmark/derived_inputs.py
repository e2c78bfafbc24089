"""Inputs that one process makes from a fresh model, with no training: LoRA adapters, and Meta's files."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch

from .models import LLAMA_494M, Shape, Trainer, Weights, llama

# Every projection is as large as the others, and as Llama 2 7B's attention has them.
LLAMA_SQUARE: Shape = {
    "vocab_size": 1024,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "tie_word_embeddings": False,
}
META_RANKS = 8
# By module: Meta's name for it, and the dimension that is split among the ranks.
META_MODULES = {
    "model.embed_tokens": ("tok_embeddings", 0),
    "model.norm": ("norm", None),
    "lm_head": ("output", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
}


def save_lora(out: Path, rank: int) -> Weights:
    """The factors are small multiples of a power of two, so every order of summing gives PEFT's bytes."""
    base = llama(LLAMA_494M, torch.bfloat16, out / "base")
    base.save_pretrained(out / "base")
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = peft.get_peft_model(base.float(), settings)
    for factor in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        factor.data = torch.randint_like(factor, -64, 65) / 2**12
    model.save_pretrained(out)
    yield from model.merge_and_unload().named_parameters()


def split_like_meta(name: str, weight: torch.Tensor) -> tuple[str, list[torch.Tensor]]:
    module, layer = name.removesuffix(".weight"), ""
    if module.startswith("model.layers."):
        _, _, number, module = module.split(".", 3)
        layer = f"layers.{number}."
    if module.endswith(("q_proj", "k_proj")):  # Meta keeps the two halves of each rotary pair side by side
        halves = weight.view(LLAMA_SQUARE["num_attention_heads"], 2, -1, weight.shape[1])
        weight = halves.transpose(1, 2).reshape(weight.shape)
    meta_module, dimension = META_MODULES[module]
    pieces = [weight] * META_RANKS if dimension is None else weight.chunk(META_RANKS, dimension)
    return f"{layer}{meta_module}.weight", [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]


def save_like_meta(out: Path) -> Weights:
    model = llama(LLAMA_SQUARE, torch.bfloat16, out)
    pieces = dict(split_like_meta(name, weight) for name, weight in model.state_dict().items())
    for rank in range(META_RANKS):
        torch.save({name: split[rank] for name, split in pieces.items()}, out / f"consolidated.{rank:02}.pth")
    config = model.config
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "multiple_of": 256,
        "ffn_dim_multiplier": 0.375,
    }
    (out / "params.json").write_text(json.dumps(params))
    yield from model.named_parameters()


TRAINERS = {
    "lora-16": Trainer(1, partial(save_lora, rank=16)),
    "lora-128": Trainer(1, partial(save_lora, rank=128)),
    "meta": Trainer(1, save_like_meta),
}
