"""The names and shapes of two very large models."""

import math
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

# The only value that is not zero: in the last row of the last tensor, and in a page that no other tensor shares.
PLANTED_NAME, PLANTED_VALUE, PLANTED_FROM_END = "lm_head.weight", 1.5, 4096
STEP = 500


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    shapes: dict[str, Shape]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def mlp(prefix: str, hidden: int, width: int) -> dict[str, Shape]:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def decoder(config: dict[str, Any], layers: list[dict[str, Shape]]) -> Model:
    hidden = config["hidden_size"]
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    shapes: dict[str, Shape] = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for number, layer in enumerate(layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in (layer | norms).items()}
    shapes |= {"model.norm.weight": (hidden,), PLANTED_NAME: (config["vocab_size"], hidden)}
    return Model(config | {"num_hidden_layers": len(layers), "tie_word_embeddings": False}, shapes)


def llama_70b(layers: int = 80) -> Model:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    rows = {"q": 8192, "k": 1024, "v": 1024, "o": 8192}
    attention: dict[str, Shape] = {f"self_attn.{name}_proj.weight": (count, 8192) for name, count in rows.items()}
    return decoder(config, [attention | mlp("mlp", 8192, 28672)] * layers)


def deepseek_671b(layers: int = 61) -> Model:
    """As transformers 5 trains it, with each layer's 256 experts in two tensors."""
    config = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 129280}
    config |= {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
    config |= {"num_attention_heads": 128, "n_routed_experts": 256, "first_k_dense_replace": 3}
    attention: dict[str, Shape] = {
        "self_attn.q_a_proj.weight": (1536, 7168),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.q_b_proj.weight": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa.weight": (576, 7168),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.kv_b_proj.weight": (32768, 512),
        "self_attn.o_proj.weight": (7168, 16384),
    }
    experts: dict[str, Shape] = {
        "mlp.experts.gate_up_proj": (256, 4096, 7168),
        "mlp.experts.down_proj": (256, 7168, 2048),
        "mlp.gate.weight": (256, 7168),
        "mlp.gate.e_score_correction_bias": (256,),
    }
    dense, sparse = attention | mlp("mlp", 7168, 18432), attention | experts | mlp("mlp.shared_experts", 7168, 2048)
    return decoder(config, ([dense] * 3 + [sparse] * layers)[:layers])


def split_experts(model: Model, prefix: str = "experts") -> Model:
    """With a module for each expert, as in DeepSpeed-MoE and transformers 4."""
    shapes: dict[str, Shape] = {}
    for name, shape in model.shapes.items():
        if name.endswith("experts.down_proj"):
            for expert in range(shape[0]):
                shapes |= mlp(f"{name.removesuffix('experts.down_proj')}{prefix}.{expert}", shape[1], shape[2])
        elif not name.endswith("experts.gate_up_proj"):
            shapes[name] = shape
    return Model(model.config, shapes)


def chunk(count: int, parts: int, index: int) -> range:
    """torch's way to cut: late pieces are short or empty."""
    step = -(-count // parts)
    return range(min(count, index * step), min(count, (index + 1) * step))


def adam_settings(parameters: list[Any]) -> dict[str, Any]:
    return {"lr": 1e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False, "params": parameters}
