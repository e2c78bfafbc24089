"""Write the cases that vary where and how DeepSpeed keeps its masters. Run it as deepspeed_cases.py.

The offload cases compile DeepSpeed's CPU Adam, and the NVMe one also needs libaio's headers.
"""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from deepspeed_cases import (
    DTYPES,
    LEARNING_RATE,
    STEPS,
    Answer,
    BufferedModel,
    Case,
    engine_config,
    group_names,
    main,
    parameter_groups,
    read_answer,
    save,
    small_model,
    start_engine,
    take_steps,
)
from torch import Tensor


def train_offloaded(case: Case) -> Answer:
    import deepspeed

    model = case.model().to(DTYPES[case.dtype])
    groups = parameter_groups(case, model)
    names = group_names(model, groups)
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, lr=LEARNING_RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=engine_config(case))[0]
    take_steps(engine, STEPS)
    save(case, engine)
    return read_answer(engine, names)


def train_swapped(case: Case) -> Answer:
    """Lowers the size from which a tensor goes to NVMe, 1 MiB, so that the case stays small."""
    from deepspeed.runtime.swap_tensor import optimizer_utils

    optimizer_utils.MIN_AIO_BYTES = SWAP_BLOCK_BYTES
    return train_offloaded(case)


def train_swapped_unpinned(case: Case) -> Answer:
    """Before 0.18 the swapper knows its own buffers by their being pinned, which needs a GPU."""
    from deepspeed.accelerator import get_accelerator

    pinned: dict[int, Tensor] = {}

    def pin_memory(tensor: Tensor, align_bytes: int = 1) -> Tensor:
        pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    get_accelerator().pin_memory = pin_memory
    get_accelerator().is_pinned = lambda tensor: tensor.untyped_storage().data_ptr() in pinned
    return train_swapped(case)


def train_mics(case: Case) -> Answer:
    import deepspeed

    def gather_one_by_one(wholes: list[Tensor], pieces: list[Tensor], group: Any, async_op: bool) -> Any:
        for whole, piece in zip(wholes, pieces, strict=True):
            dist.all_gather_into_tensor(whole, piece, group)
        return SimpleNamespace(wait=lambda: None)

    # gloo cannot coalesce collectives.
    deepspeed.comm.all_gather_coalesced = gather_one_by_one
    deepspeed.comm.has_all_reduce_coalesced = lambda: False
    with deepspeed.zero.MiCS_Init(config_dict_or_path=engine_config(case), dtype=DTYPES[case.dtype]):
        model = case.model()
    groups = [
        {"params": [p for p in model.parameters() if len(p.ds_shape) > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if len(p.ds_shape) == 1], "weight_decay": 0.0},
    ]
    names = group_names(model, groups)
    engine = start_engine(case, model, groups)
    take_steps(engine, STEPS)
    save(case, engine)
    return read_answer(engine, names)


SMALL = small_model()
BUFFERED = small_model(BufferedModel, tied=True)
SWAP_BLOCK_BYTES = 1024
CPU = {"offload_optimizer": {"device": "cpu"}}
NVME = {"offload_optimizer": {"device": "nvme", "nvme_path": "swap"}, "sub_group_size": 600}
AIO = {"aio": {"block_size": SWAP_BLOCK_BYTES}}
BF16_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
FP16_MASTERS = {"enabled": True, "initial_scale_power": 4, "fp16_master_weights_and_grads": True}

# fmt: off
CASES = [
    Case("zero0-w2-fp16-unfused",
         "FP16_UnfusedOptimizer: whole masters with no names, which only their values match to the working copies.",
         0, 2, "fp16", BUFFERED, frozen=("blocks.0.up",)),
    Case("zero0-w2-bf16-unfused", "Stage 0 in bf16 with a torch optimizer uses FP16_UnfusedOptimizer.",
         0, 2, "bf16", SMALL),
    Case("zero0-w2-bf16-fused-adam", "Stage 0 in bf16 with FusedAdam uses FP16_Optimizer.",
         0, 2, "bf16", SMALL, fused_adam=True),
    Case("zero2-w3-bf16-16bit-masters", "bf16_master_weights_and_grads: the masters and the moments are bf16.",
         2, 3, "bf16", SMALL, config={"bf16": BF16_MASTERS}),
    Case("zero3-w2-bf16-16bit-masters", "Stage 3 whose masters and moments are bf16.",
         3, 2, "bf16", SMALL, config={"bf16": BF16_MASTERS}),
    Case("zero2-w2-fp16-16bit-masters", "fp16_master_weights_and_grads, offloaded: fp16 masters, fp32 moments.",
         2, 2, "fp16", SMALL, train_offloaded, zero=CPU, config={"fp16": FP16_MASTERS}),
    Case("zero2-w3-bf16-cpu-offload", "Stage 2 with the optimizer offloaded to DeepSpeedCPUAdam.",
         2, 3, "bf16", SMALL, train_offloaded, zero=CPU),
    Case("zero3-w2-bf16-cpu-offload", "Stage 3 with the optimizer and the parameters offloaded to the CPU.",
         3, 2, "bf16", SMALL, train_offloaded, zero=CPU | {"offload_param": {"device": "cpu"}}),
    Case("zero3-w2-bf16-nvme-offload",
         "Large sub-groups lie in offloaded_tensors/ and small ones in the pickle (the threshold is lowered).",
         3, 2, "bf16", SMALL, train_swapped, zero=NVME, config=AIO),
    Case("zero3-w1-bf16-nvme-offload-v0.17", "A single rank's swap files, directly in offloaded_tensors/.",
         3, 1, "bf16", SMALL, train_swapped_unpinned, zero=NVME, config=AIO, version="0.17.5"),
    Case("zero3-w4-bf16-mics-v0.17", "MiCS with shard groups of two: only the first group writes optimizer files.",
         3, 4, "bf16", SMALL, train_mics, zero={"mics_shard_size": 2}, version="0.17.5"),
    Case("zero3-w4-bf16-hpz", "ZeRO++'s secondary partitions of two ranks leave no trace in the layout.",
         3, 4, "bf16", SMALL, zero={"zero_hpz_partition_size": 2}),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
