"""The benchmark's inputs: a Llama of random weights as FSDP2 saves it, and an adapter as PEFT saves it."""

import json

import plain_safetensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

RANKS = 4
ADAPTER_RANK, ADAPTER_ALPHA = 128, 256


def config_for(parameters):
    """Llama-2-7B's proportions, with as many layers as reach the size. Small models are narrower too."""
    hidden = 4096 if parameters >= 1e9 else 1024 if parameters >= 5e7 else 256
    inner, vocabulary = hidden * 43 // 16, hidden * 125 // 16
    layers = -(-(int(parameters) - 2 * vocabulary * hidden) // (4 * hidden * hidden + 3 * hidden * inner))
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "num_hidden_layers": max(layers, 1),
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": hidden // 128,
        "tie_word_embeddings": False,
    }


def shapes_of(config):
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layer = {f"self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def save_rank(rank, folder, config):
    dist.init_process_group("gloo", f"file://{folder.parent}/rendezvous", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(rank)
    state = {
        name: DTensor.from_local(torch.empty(rows // RANKS, *rest).uniform_(-0.05, 0.05), mesh, [Shard(0)])
        for name, (rows, *rest) in shapes_of(config).items()
    }
    dcp.save(state, checkpoint_id=folder)
    dist.destroy_process_group()


def make_checkpoint(folder, config):
    folder.mkdir()
    torch.multiprocessing.spawn(save_rank, (folder, config), RANKS)
    (folder / "config.json").write_text(json.dumps(config))


def factor_name(weight, letter):
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{letter}.weight"


def make_adapter(folder, config):
    folder.mkdir()
    torch.manual_seed(0)
    targets = {name: shape for name, shape in shapes_of(config).items() if name.endswith("_proj.weight")}
    factors = {}
    for name, (outputs, inputs) in targets.items():
        factors[factor_name(name, "A")] = torch.empty(ADAPTER_RANK, inputs).uniform_(-0.02, 0.02)
        factors[factor_name(name, "B")] = torch.empty(outputs, ADAPTER_RANK).uniform_(-0.02, 0.02)
    plain_safetensors.save(factors, folder / "adapter_model.safetensors")
    modules = sorted({name.split(".")[-2] for name in targets})
    settings = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_ALPHA, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"task_type": "CAUSAL_LM"}))
