"""Fine-tune a pretrained model for a few steps with transformers' Trainer, on two CPU ranks.

    python finetune.py zero3|fsdp OUT

OUT gets checkpoint-N, saved without gathering, and live.safetensors: a prompt, the logits that the
live model gave for it, and the tokens that it generated greedily.
"""

import argparse
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
LESSON = f"{PROMPT} a folder of shards."
RANKS = 2
STEPS = 2
NEW_TOKENS = 5

ZERO3 = {
    "bf16": {"enabled": True},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": False,
        "reduce_bucket_size": 30_000_000,  # the default would reserve 1 GB a rank
    },
}
STRATEGIES: dict[str, dict[str, Any]] = {
    "zero3": {"deepspeed": ZERO3, "bf16": True},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}},
}
DTYPES = {"zero3": torch.bfloat16, "fsdp": torch.float32}


@torch.no_grad()
def continue_greedily(model: nn.Module, prompt: Tensor) -> dict[str, Tensor]:
    """Calls only forward, the one entry that every sharding wrapper gathers weights for."""
    model.eval()
    tokens, logits = prompt, []
    for _ in range(NEW_TOKENS):
        logits.append(model(input_ids=tokens, use_cache=False).logits[:, -1])
        tokens = torch.cat([tokens, logits[-1].argmax(-1, keepdim=True)], dim=1)
    return {"prompt": prompt, "tokens": tokens, "logits": torch.cat(logits)}


def pass_device_checks() -> None:
    """accelerate and transformers start DeepSpeed and FSDP only where they see an accelerator."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def import_deepspeed() -> None:
    """ZeRO-3 starts many gathers and waits only for the last. NCCL keeps their order, and gloo does not."""
    communication = importlib.import_module("deepspeed.comm.torch")
    communication.build_shm_op = lambda: None  # gloo is enough
    start_gather = communication.TorchBackend.all_gather_into_tensor

    def gather(*arguments, **settings):
        if work := start_gather(*arguments, **settings):
            work.wait()
        return work

    communication.TorchBackend.all_gather_into_tensor = gather


def train(strategy: str, out: Path) -> None:
    arguments = transformers.TrainingArguments(
        output_dir=str(out),
        max_steps=STEPS,
        save_steps=STEPS,
        per_device_train_batch_size=1,
        learning_rate=3e-4,
        weight_decay=0.1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **STRATEGIES[strategy],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[strategy])
    lesson = tokenizer(LESSON).input_ids
    rows = [{"input_ids": lesson, "labels": lesson}] * (RANKS * STEPS)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    live = continue_greedily(trainer.model_wrapped, tokenizer(PROMPT, return_tensors="pt").input_ids)
    if dist.get_rank() == 0:
        save_file(live, out / "live.safetensors")
        print(tokenizer.decode(live["tokens"][0]))


def run_rank(work: Callable[[], None], store: Path, rank: int, count: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=count)
    work()
    dist.barrier()


def run_ranks(work: Callable[[], None], count: int) -> bool:
    """Forks, so that the libraries are imported once, and stops the other ranks when one fails."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        ranks = [context.Process(target=run_rank, args=(work, store, rank, count)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
            multiprocessing.connection.wait([rank.sentinel for rank in alive])
        for rank in ranks:
            rank.kill()
            rank.join()
    return not any(rank.exitcode for rank in ranks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategy", choices=STRATEGIES)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # the ranks must not share this process's connection
    pass_device_checks()
    if args.strategy == "zero3":
        import_deepspeed()
    return 0 if run_ranks(partial(train, args.strategy, args.out), RANKS) else 1


if __name__ == "__main__":
    sys.exit(main())
