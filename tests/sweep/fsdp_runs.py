"""One rank of an FSDP combination.

The generator of the FSDP cases needs a recent torch, so this file gathers the live model itself.
"""

import inspect
import json
import types
from dataclasses import replace

import accelerate
import architectures
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from combinations import Combination
from deepspeed_cases import CHECKPOINT, DTYPES, LEARNING_RATE, MOMENTS, STEPS, Answer, Tensors, batch
from deepspeed_compat import Idle
from outcome import Outcome
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

Optimizer = torch.optim.Optimizer
FSDP2_IS_PROTOTYPE = not hasattr(fsdp, "fully_shard")
CAN_SKIP_DCP = "use_dcp" in inspect.signature(save_fsdp_model).parameters
STATE_DICT_TYPES = {
    "dcp": "SHARDED_STATE_DICT",
    "sharded": "SHARDED_STATE_DICT",
    "local": "LOCAL_STATE_DICT",
    "full": "FULL_STATE_DICT",
}


def supported(combination: Combination) -> Combination:
    """Takes out what the installed releases cannot do, so that the case records what ran."""
    if FSDP2_IS_PROTOTYPE and combination.method.startswith("fsdp2"):  # with replicas, it misplaces its own shards
        combination = replace(combination, replicas=1)
    return combination if CAN_SKIP_DCP else replace(combination, use_dcp=True)


def allow_cpu() -> None:
    if FSDP2_IS_PROTOTYPE:  # in such a release, both FSDPs wait on CUDA whatever the device
        for name in ("Stream", "Event", "stream", "current_stream", "synchronize"):
            setattr(torch.cuda, name, Idle)


def device_mesh(combination: Combination) -> DeviceMesh:
    if combination.replicas == 1:
        return init_device_mesh("cpu", (combination.ranks,), mesh_dim_names=("fsdp",))
    shape = (combination.replicas, combination.ranks // combination.replicas)
    return init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp"))


def shard(combination: Combination, model: nn.Module) -> nn.Module:
    blocks = architectures.blocks(model).values()
    compute_dtype = DTYPES.get(combination.compute_dtype)
    if combination.method.startswith("fsdp2"):
        mesh = device_mesh(combination)
        # The prototype cannot train nested units on a CPU. Units leave no trace in the files.
        for module in (model,) if FSDP2_IS_PROTOTYPE else (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(compute_dtype))
        return model
    hybrid = combination.replicas > 1
    return FSDP(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(block) for block in blocks}),
        sharding_strategy=fsdp.ShardingStrategy["HYBRID_SHARD" if hybrid else "FULL_SHARD"],
        mixed_precision=fsdp.MixedPrecision(compute_dtype, compute_dtype) if compute_dtype else None,
        use_orig_params=combination.orig_params,
        device_id=torch.device("cpu"),
        device_mesh=device_mesh(combination) if hybrid or combination.method.endswith("verl") else None,
    )


def unwrapped(name: str) -> str:
    return name.replace("_fsdp_wrapped_module.", "")


def make_optimizer(combination: Combination, model: nn.Module, names: list[list[str]]) -> Optimizer:
    if combination.orig_params:
        parameters = {unwrapped(name): parameter for name, parameter in model.named_parameters()}
        groups = [[parameters[name] for name in group] for group in names]
    else:
        groups = [[flat for flat in model.parameters() if flat.requires_grad or combination.optimizer_holds_frozen]]
    return torch.optim.AdamW(architectures.with_settings(groups), lr=LEARNING_RATE, eps=1e-4)


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()


def gather(model: nn.Module, names: list[str]) -> Tensors:
    with FSDP.summon_full_params(model, writeback=False):  # does nothing under FSDP2
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        live = {unwrapped(name): tensor for name, tensor in named}
        return {name: whole(live[name]) for name in names}


@torch.no_grad()
def gather_moment(model: nn.Module, optimizer: Optimizer, moment: str, names: list[str]) -> Tensors:
    """Overwrites the weights with the moment, so that the model's own gather lays it out."""
    for parameter in (each for group in optimizer.param_groups for each in group["params"] if each.numel()):
        state = optimizer.state.get(parameter)
        parameter.copy_(state[moment]) if state else parameter.fill_(torch.nan)  # it never had a gradient
    return {f"{name}.{moment}": tensor for name, tensor in gather(model, names).items() if not tensor.isnan().all()}


def save_like_trainer(combination: Combination, model: nn.Module, optimizer: Optimizer, kind: str) -> None:
    state = accelerate.PartialState(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=int(combination.method[4]), state_dict_type=kind)
    if kind == "FULL_STATE_DICT":
        # With more processes accelerate offloads to the CPU, which breaks FSDP1 when it is already there.
        state = types.SimpleNamespace(process_index=state.process_index, num_processes=1)
        plugin.optim_state_dict_config.offload_to_cpu = False
    options = {} if combination.use_dcp else {"use_dcp": False}
    save_fsdp_model(plugin, state, model, str(CHECKPOINT), **options)
    if combination.optimizer_saved:
        save_fsdp_optimizer(plugin, state, optimizer, model, str(CHECKPOINT), **options)


def save_like_script(combination: Combination, model: nn.Module, optimizer: Optimizer) -> None:
    state = {"model": get_model_state_dict(model)}
    if combination.optimizer_saved:
        state["optimizer"] = get_optimizer_state_dict(model, optimizer)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(CHECKPOINT))


def save_per_rank(model: nn.Module, file: str) -> None:
    if isinstance(model, FSDP):
        FSDP.set_state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    torch.save(model.state_dict(), CHECKPOINT / file)


def save_like_verl(combination: Combination, model: nn.Module, optimizer: Optimizer) -> None:
    suffix = f"world_size_{combination.ranks}_rank_{dist.get_rank()}.pt"
    save_per_rank(model, f"model_{suffix}")
    if combination.optimizer_saved:
        torch.save(optimizer.state_dict(), CHECKPOINT / f"optim_{suffix}")
    if dist.get_rank() == 0:
        settings = {"FSDP_version": int(combination.method[4]), "world_size": combination.ranks}
        (CHECKPOINT / "fsdp_config.json").write_text(json.dumps(settings))


def save(combination: Combination, model: nn.Module, optimizer: Optimizer) -> tuple[str, bool]:
    """Returns the case's family, and whether its files determine the groups."""
    saver = combination.method.partition("-")[2]
    if saver == "ranks":
        save_per_rank(model, f"model_rank{dist.get_rank()}.pt")
        return "torch", False
    if saver == "verl":
        save_like_verl(combination, model, optimizer)
        return "verl", combination.optimizer_saved and combination.frozen == "none" and not isinstance(model, FSDP)
    for buffer in model.buffers():  # DCP takes a buffer from any rank, so only agreed ones have an answer
        dist.broadcast(buffer, 0)
    if saver == "dcp" and FSDP2_IS_PROTOTYPE:  # accelerate refuses it
        save_like_script(combination, model, optimizer)
        return "dcp", combination.optimizer_saved
    save_like_trainer(combination, model, optimizer, STATE_DICT_TYPES[saver])
    return "fsdp", combination.optimizer_saved


def train(combination: Combination) -> Outcome:
    allow_cpu()
    model = architectures.build(combination)
    architectures.freeze(combination, model)
    names, tied = list(model.state_dict()), architectures.tied_names(model)
    groups = architectures.split_names(combination, model)
    model = shard(combination, model)
    optimizer = make_optimizer(combination, model, groups)
    for step in range(STEPS):
        architectures.loss(combination, model, batch(100 * step + dist.get_rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = gather(model, names)
    family, records_groups = save(combination, model, optimizer)
    moments: Tensors = {}
    for moment in MOMENTS if records_groups else ():
        moments |= gather_moment(model, optimizer, moment, sum(groups, []))
    return Outcome(family, Answer(weights, {}, moments, groups, tied), records_groups)
