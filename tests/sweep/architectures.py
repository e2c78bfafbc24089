"""The sweep's tiny models: how each is built, frozen, split into groups and given a loss."""

import random
from typing import Any

import torch
import transformers
from combinations import Combination
from deepspeed_cases import DTYPES, VOCABULARY, token_loss
from torch import Tensor, nn

DEPTH = 3
HEADS = 3
CLASSES = {
    "llama": transformers.LlamaForCausalLM,
    "gpt2": transformers.GPT2LMHeadModel,
    "bert": transformers.BertForMaskedLM,
    "t5": transformers.T5ForConditionalGeneration,
}


class ConvBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(width, inner, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(inner)
        self.narrow = nn.Conv2d(inner, width, 1)

    def forward(self, image: Tensor) -> Tensor:
        return image + self.narrow(self.norm(self.widen(image)).relu())


class ConvNet(nn.Module):
    """Reads a row of tokens as a small image, and predicts each pixel's token."""

    def __init__(self, width: int, inner: int, tied: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(ConvBlock(width, inner) for _ in range(DEPTH))
        self.head = nn.Linear(width, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        image = self.embed(input_ids).transpose(1, 2).unflatten(2, (3, -1)).contiguous()
        for block in self.blocks:
            image = block(image)
        return {"logits": self.head(image.flatten(2).transpose(1, 2))}


def config_fields(combination: Combination) -> dict[str, Any]:
    width, inner = combination.width, combination.inner
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": DEPTH}
    shape |= {"num_attention_heads": HEADS, "max_position_embeddings": 19}
    t5_shape = {"d_model": width, "d_ff": inner, "d_kv": 5, "num_heads": HEADS, "num_layers": 1}
    return {
        "llama": shape | {"num_key_value_heads": 1},
        "gpt2": {"n_embd": width, "n_inner": inner, "n_layer": DEPTH, "n_head": HEADS, "n_positions": 19},
        "bert": shape,
        "t5": t5_shape | {"num_decoder_layers": DEPTH, "decoder_start_token_id": 0},
    }[combination.architecture]


def build(combination: Combination) -> nn.Module:
    """The model before training: the same on every rank, with no two values alike."""
    torch.manual_seed(combination.seed)
    if combination.architecture == "convnet":
        model = ConvNet(combination.width, combination.inner, combination.tied)
    else:
        model_class = CLASSES[combination.architecture]
        config = model_class.config_class(
            vocab_size=VOCABULARY,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            tie_word_embeddings=combination.tied,
            use_cache=False,
            architectures=[model_class.__name__],
            **config_fields(combination),
        )
        model = model_class(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape))
    return model.to(DTYPES[combination.dtype])


def logits(combination: Combination, model: nn.Module, tokens: Tensor) -> Tensor:
    decoder_inputs = {"decoder_input_ids": tokens} if combination.architecture == "t5" else {}
    return model(input_ids=tokens, **decoder_inputs)["logits"]


def loss(combination: Combination, model: nn.Module, tokens: Tensor) -> Tensor:
    return token_loss(logits(combination, model, tokens), tokens)


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated layers, by path. The last two are alike in every architecture."""
    kinds = ("DecoderLayer", "BertLayer", "Block")
    return {path: module for path, module in model.named_modules() if type(module).__name__.endswith(kinds)}


def freeze(combination: Combination, model: nn.Module) -> None:
    dice = random.Random(combination.seed)
    parameters = list(model.parameters())
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    chosen = {
        "none": [],
        "embedding": [embedding.weight],
        "first-block": next(iter(blocks(model).values())).parameters(),
        "vectors": [parameter for parameter in parameters if parameter.dim() < 2],
        "scattered": dice.sample(parameters, len(parameters) // 3),
    }
    for parameter in chosen[combination.frozen]:
        parameter.requires_grad = False


def split_names(combination: Combination, model: nn.Module) -> list[list[str]]:
    """The names in each of the optimizer's groups. A group may be empty."""
    *_, twin_a, twin_b = (f"{path}." for path in blocks(model))
    groups: dict[int, list[str]] = {}
    for position, (name, parameter) in enumerate(model.named_parameters()):
        is_vector = parameter.dim() < 2
        index = {
            "one": 0,
            "decay": int(is_vector),
            "three": 2 if position == 0 else int(is_vector),
            "equal": 0 if name.startswith(twin_a) else 2 if name.startswith(twin_b) else 1,
            "alternate": position % 4,
            "empty": 2 * is_vector,
        }[combination.split]
        if parameter.requires_grad or combination.optimizer_holds_frozen:
            groups.setdefault(index, []).append(name)
    return [groups.get(index, []) for index in range(max(groups) + 1)]


def with_settings(groups: list[list[nn.Parameter]]) -> list[dict[str, Any]]:
    return [{"params": group, "weight_decay": 0.1 / (1 + index)} for index, group in enumerate(groups)]


def tied_names(model: nn.Module) -> list[list[str]]:
    owners: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(parameter, []).append(name)
    return [names for names in owners.values() if len(names) > 1]
