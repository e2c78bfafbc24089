"""One rank of a DeepSpeed combination."""

from dataclasses import replace
from typing import Any

import architectures
import deepspeed
import deepspeed_cases
import torch
import torch.distributed as dist
from combinations import Combination
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed_cases import CHECKPOINT, DTYPES, LEARNING_RATE, MOMENTS, STEPS, Answer, batch
from deepspeed_compat import count_steps_in_integers, release
from outcome import Outcome
from torch import nn

IS_OLD = release(deepspeed.__version__) < (0, 16)


def supported(combination: Combination) -> Combination:
    """Takes out what the installed release cannot do, so that the case records what ran."""
    can_align = "parameter_alignment" in DeepSpeedZeroConfig.model_fields
    return combination if can_align else replace(combination, aligned=False)


def allow_cpu() -> None:
    deepspeed.comm.torch.build_shm_op = lambda: None  # gloo is enough
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.get_accelerator().supported_dtypes = lambda: list(DTYPES.values())
    if IS_OLD:  # gloo copies in a thread of its own, where autograd is on
        gather = dist.all_gather_into_tensor
        dist.all_gather_into_tensor = lambda output_tensor, input_tensor, **options: gather(
            output_tensor.detach(), input_tensor.detach(), **options
        )


def compile_fused_adam() -> None:
    """Builds the extension ahead of the forks, which would each wait on its lock."""
    FusedAdam([nn.Parameter(torch.zeros(1))])


def engine_config(combination: Combination) -> dict[str, Any]:
    config: dict[str, Any] = {"zero_force_ds_cpu_optimizer": False}
    if combination.fp32_accumulation:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    case = deepspeed_cases.Case(
        name=combination.name,
        about="",
        stage=combination.stage,
        ranks=combination.ranks,
        dtype=combination.dtype,
        model=nn.Module,
        zero=combination.zero | ({"parameter_alignment": True} if combination.aligned else {}),
        config=config,
    )
    return deepspeed_cases.engine_config(case)


def stage3_groups(engine: Any) -> list[list[str]]:
    """Asks the live optimizer, since some releases move sub-groups into a group with nothing to train."""
    optimizer = engine.optimizer
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    groups: list[list[str]] = [[] for _ in optimizer.optimizer.param_groups]
    for index, members in enumerate(optimizer.fp16_groups):
        groups[optimizer.sub_group_to_group_id[index]] += [names[parameter] for parameter in members]
    return groups


def read_unfused_answer(engine: Any, groups: list[list[str]]) -> Answer:
    """FP16_UnfusedOptimizer keeps one whole master for each parameter, in the groups' order."""
    optimizer, state = engine.optimizer, engine.module.state_dict()
    masters = dict(zip(sum(groups, []), sum(optimizer.fp32_groups, []), strict=True))
    for name, master in masters.items():
        assert torch.equal(master.to(state[name].dtype), state[name]), f"{name}: the master is not the weight in use"
    return Answer(
        working=dict(state),
        masters={name: master.detach() for name, master in masters.items()},
        moments={
            f"{name}.{m}": optimizer.optimizer.state[master][m] for name, master in masters.items() for m in MOMENTS
        },
        groups=groups,
        tied=architectures.tied_names(engine.module),
    )


def train(combination: Combination) -> Outcome:
    allow_cpu()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = architectures.build(combination)
    architectures.freeze(combination, model)
    names = architectures.split_names(combination, model)
    groups = architectures.with_settings([[model.get_parameter(name) for name in group] for group in names])
    optimizer = (FusedAdam if combination.fused_adam else torch.optim.AdamW)(groups, lr=LEARNING_RATE)
    if IS_OLD and combination.zero.get("elastic_checkpoint"):  # it cannot save a step that is a tensor
        count_steps_in_integers(optimizer)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=engine_config(combination))[0]
    for step in range(STEPS):
        engine.backward(architectures.loss(combination, engine, batch(100 * step + dist.get_rank())))
        engine.step()
    engine.save_checkpoint(str(CHECKPOINT))

    # DeepSpeed removes a group that has no parameters at all.
    names = stage3_groups(engine) if combination.stage == 3 else [group for group in names if group]
    if type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer":
        return Outcome("deepspeed", read_unfused_answer(engine, names), records_groups=False)
    return Outcome("deepspeed", deepspeed_cases.read_answer(engine, names), engine.optimizer is not optimizer)
