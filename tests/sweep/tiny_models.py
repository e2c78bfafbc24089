"""A tiny model of any of transformers' classes, and what transformers saves for it."""

import contextlib
import itertools
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from architecture_table.configs import DEPTH_SETTING, default_config, fill_unset, sub_configs  # noqa: E402

DEPTH = 4  # enough for most hybrids to have a layer of each kind
MOST_PARAMETERS = 25_000_000
# The most that a setting may be; the first pattern that matches decides. Unequal sizes show a transposition.
CAPS = [
    (r".*(pad|bos|eos|start)_token_id|padding_idx|pad_index|num_kv_shared_layers", 0),
    (r"first_k_dense_replace|num_dense_layers|n_group|topk_group|moe_layer_start_index", 1),
    (r".*(experts_per_tok|top_?k|moe_k)", 2),
    (r".*(n_groups|num_groups)", 2),
    (r"mamba_d_ssm", 64),
    (r".*experts", 4),
    (r".*(head_dim|head_size|d_kv|d_head|kv_channels)", 16),
    (r".*(moe|expert).*_(size|dim)", 24),
    (r".*(intermediate|ffn|_ff|inner|mlp|feedforward).*", 48),
    (r".*vocab.*|.*codebook_size", 72),
    (r".*(hidden|embed|embd|d_model|dim|width|channels|rank|feature_size|output_size|state_size).*", 32),
    (r".*(positions|position_embeddings)", 40),
    (r"depths|num_filters", 2),
]
# By model type, what must then change with them.
ADJUSTMENTS = {
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "inkling_vision": {"patch_size": 4, "n_layers": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "split_ngram_parts": 4,
        "eos_token_id": 0,
    },
    "timm_backbone": {"backbone": "test_resnet"},
    "gemma3n_vision": {"architecture": "test_resnet", "model_args": None},
}


def capped(key: str, value: Any, heads: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(capped(key, item, heads) for item in value)
    if type(value) is not int or DEPTH_SETTING.fullmatch(key):
        return value
    caps = [(r"(?!.*d_head).*heads?", heads), *CAPS]
    return min(value, next((cap for pattern, cap in caps if re.fullmatch(pattern, key)), value))


def make_narrow(config: Any, heads: int) -> None:
    for _, each in sub_configs(config):
        vars(each).update({key: capped(key, value, heads) for key, value in vars(each).items()})
        vars(each).update(ADJUSTMENTS.get(each.model_type, {}))


def make_short(config: Any) -> None:
    """Cuts the number of layers, and each list that has an entry for every layer."""
    for _, each in sub_configs(config):
        settings = vars(each)
        depths = {key: value for key, value in settings.items() if DEPTH_SETTING.fullmatch(key) and type(value) is int}
        for key, value in settings.items():
            if isinstance(value, list | tuple) and len(value) in depths.values():
                settings[key] = value[:DEPTH]
        settings.update({key: min(value, DEPTH) for key, value in depths.items()})


def shrunk_config(model_class: Any, heads: int, is_short: bool) -> Any:
    config = default_config(model_class)
    fill_unset(config)
    make_narrow(config, heads)
    if is_short:
        make_short(config)
    config.validate()
    with torch.device("meta"):
        if model_class(config).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("the model stays too large")
    return config


def build(model_class: Any, **settings: Any) -> Any:
    """With no two values alike. If no way of shrinking the config works, raises what the first raised."""
    failures = []
    for is_short, heads in itertools.product((True, False), (2, 4, 8)):
        try:
            config = shrunk_config(model_class, heads, is_short)
            config.update(settings)
            return randomized(model_class(config))
        except Exception as failure:
            failures.append(failure)
    raise failures[0]


def randomized(model: Any) -> Any:
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-1, 1)
    return model


def save_sharded(state: dict[str, torch.Tensor], folder: Path) -> Path:
    dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), no_dist=True)
    return folder


def save_case(model: Any, folder: Path) -> Path:
    """checkpoint/ has the live tensors and the config; hub/ is what save_pretrained writes."""
    model.save_pretrained(folder / "hub")
    shutil.copy(folder / "hub/config.json", save_sharded(model.state_dict(), folder / "checkpoint"))
    return folder


def save_again(model: Any, folder: Path) -> None:
    """again/ is what transformers saves after loading hub/. It is absent if that did not give the model back."""
    with contextlib.suppress(Exception):
        loaded = type(model).from_pretrained(folder / "hub")
        live, unsaved = model.state_dict(), model._keys_to_ignore_on_save
        if all(name in unsaved or torch.equal(live[name], tensor) for name, tensor in loaded.state_dict().items()):
            loaded.save_pretrained(folder / "again")
