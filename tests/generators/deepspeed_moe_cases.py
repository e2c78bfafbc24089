"""Write the cases of DeepSpeed's expert parallelism. Run it as deepspeed_cases.py."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed_cases import (
    DTYPES,
    LEARNING_RATE,
    STEPS,
    Answer,
    Block,
    Case,
    PlainModel,
    Tensors,
    all_ranks,
    engine_config,
    group_names,
    main,
    map_answer,
    read_answer,
    save,
    small_decoder,
    take_steps,
    train_experts,
    unite,
)
from torch import Tensor, nn

WIDTH = 5
EXPERT_RANKS = 2


class SmallExpertBlock(nn.Module):
    def __init__(self, experts: int, **options: Any) -> None:
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.moe = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), experts, min_capacity=8, **options)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.moe(hidden)[0]


def small_expert_model(experts: tuple[int, int], **options: Any) -> nn.Module:
    model = PlainModel(WIDTH, 3)
    first, second = (SmallExpertBlock(count, **options) for count in experts)
    model.blocks = nn.Sequential(first, Block(WIDTH, 3), second)
    with torch.random.fork_rng():  # experts start as copies of one another, which would hide a mix-up
        torch.manual_seed(100 + dist.get_rank())  # the engine then copies each expert to its replicas
        for name, parameter in model.named_parameters():
            if "deepspeed_experts" in name:
                nn.init.normal_(parameter, std=0.2)
    return model


def first_expert_model() -> nn.Module:
    """In 0.5 the script itself sets the expert ranks up, once for all layers."""
    import deepspeed

    deepspeed.utils.groups.initialize(ep_size=EXPERT_RANKS)
    return small_expert_model((4, 4))


def first_expert_groups(case: Case, model: nn.Module) -> list[dict[str, Any]]:
    from deepspeed.moe.utils import split_params_into_shared_and_expert_params

    shared, experts = split_params_into_shared_and_expert_params(model.parameters())
    return [{"params": shared, "name": "shared"}, {"params": experts, "name": "experts", "moe": True}]


def train_auto_experts(case: Case) -> Answer:
    import deepspeed
    from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer

    model = case.model().to(DTYPES[case.dtype])
    groups: list[list[str]] = []

    def make_optimizer(_: Any) -> torch.optim.Optimizer:
        """Called once AutoEP has replaced the layers."""
        from deepspeed.moe.utils import configure_moe_param_groups

        optimizer = torch.optim.AdamW(configure_moe_param_groups(list(model.parameters())), lr=LEARNING_RATE)
        groups.extend(group_names(model, optimizer.param_groups))
        return optimizer

    engine = deepspeed.initialize(model=model, optimizer=make_optimizer, config=engine_config(case))[0]
    take_steps(engine, STEPS)
    save(case, engine)
    layer = next(module for module in model.modules() if isinstance(module, AutoEPMoELayer))

    def stack_experts(name: str, tensor: Tensor) -> tuple[str, Tensor]:
        return name, torch.cat(all_ranks(tensor, layer.ep_group)) if ".experts." in name else tensor

    return unite(map_answer(read_answer(engine, groups), stack_experts))


def restore_mixtral(trained: Tensors) -> Tensors:
    """AutoEP splits gate_up_proj into w1 and w3, and keeps the router under two names."""
    weights = {}
    for name, tensor in trained.items():
        if name.endswith(".w1"):
            weights[name.replace(".w1", ".gate_up_proj")] = torch.cat([tensor, trained[name.replace(".w1", ".w3")]], 1)
        elif not name.endswith((".w3", ".gate.gate.weight")):
            weights[name.replace(".w2", ".down_proj").replace(".router.", ".")] = tensor
    return weights


EXPERTS = partial(small_expert_model, (4, 4), ep_size=EXPERT_RANKS, use_rts=False)
MIXTRAL = small_decoder("mixtral", intermediate_size=5, num_local_experts=4, num_experts_per_tok=2)
AUTO_EP = {
    "expert_parallel": {
        "enabled": True,
        "autoep_size": EXPERT_RANKS,
        "preset_model": "mixtral",
        "use_grouped_mm": False,
    }
}

# fmt: off
CASES = [
    Case("ds-moe-w4-ep2-data-first",
         "use_data_before_expert_parallelism: an expert's masters lie on neighbouring ranks.",
         2, 4, "bf16", EXPERTS, train_experts, config={"use_data_before_expert_parallelism": True}),
    Case("ds-moe-w2-ep2-zero0-fp32", "MoE with no ZeRO and no masters; expp_rank files hold nameless moments.",
         0, 2, "fp32", EXPERTS, train_experts, records_groups=False),
    Case("ds-moe-w2-ep2-zero0-fused-adam", "MoE with no ZeRO: each expert rank has flat masters in its own file.",
         0, 2, "fp16", EXPERTS, train_experts, fused_adam=True),
    Case("ds-moe-w4-ep2-v0.14", "MoE under stage 1, with expp_rank files that hold None.",
         1, 4, "fp16", EXPERTS, train_experts, version="0.14.0"),
    Case("ds-moe-w4-ep2-v0.5", "The first MoE layout: one file holds an expert of every layer.",
         2, 4, "fp16", first_expert_model, partial(train_experts, make_groups=first_expert_groups), version="0.5.3"),
    Case("ds-autoep-w4-ep2-zero2", "AutoEP under stage 2: Mixtral's experts are trained as stacked w1, w2 and w3.",
         2, 4, "bf16", MIXTRAL, train_auto_experts, config=AUTO_EP, restore_layers=restore_mixtral),
    Case("ds-autoep-w4-ep2-zero3", "AutoEP under stage 3: no expert files, and experts cut over fewer ranks.",
         3, 4, "bf16", MIXTRAL, train_auto_experts, config=AUTO_EP, restore_layers=restore_mixtral),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
