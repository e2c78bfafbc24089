"""The models that the inputs are trained from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

Weights = Iterator[tuple[str, torch.Tensor]]
Shape = dict[str, int]

LLAMA_494M: Shape = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
# Shares no size with the other, so that tuning for one shape shows.
LLAMA_127M: Shape = {
    "vocab_size": 32002,
    "hidden_size": 640,
    "intermediate_size": 1718,
    "num_hidden_layers": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Trainer:
    ranks: int
    # Runs on every rank: takes a step, saves to the folder, and yields the whole weights that the rank can see.
    train: Callable[[Path], Weights]


def llama(shape: Shape, dtype: torch.dtype, config_folder: Path) -> Any:
    """Builds the model, and saves its config."""
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], dtype=dtype, **shape)
    if dist.get_rank() == 0:
        config.save_pretrained(config_folder)
    factory: Any = AutoModelForCausalLM
    return factory.from_config(config, dtype=dtype)


def tokens(data_rank: int) -> torch.Tensor:
    return torch.arange(8)[None] + data_rank
