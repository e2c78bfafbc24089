"""Train a tiny model with transformers' Trainer on CPU ranks, from the start or from a checkpoint.

Each line of standard input is a Job as JSON, and is answered with true or false, so that the libraries are
imported once. The job's folder gets its log, and the live state in `started.pt` and `step-N.pt`.
"""

import json
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import finetune
import peft
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

STEPS = 4
SAVED_STEP = 2
GLOBAL_BATCH = 6
VOCABULARY = 31
MOMENTS = ("exp_avg", "exp_avg_sq")

State = dict[str, dict[str, Tensor]]


@dataclass
class Job:
    out: str
    trainer: str
    ranks: int
    model: str
    checkpoint: str | None


def zero(stage: int, **settings: Any) -> dict[str, Any]:
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage, **buckets}}
    return {"deepspeed": config | {"gradient_clipping": 0.0} | settings}


def fsdp(version: int, kind: str, **settings: Any) -> dict[str, Any]:
    config = {"version": version, "state_dict_type": f"{kind}_STATE_DICT", "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config | settings}


AUTO = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": AUTO | {"torch_adam": True}}}
OWN_SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}
TRAINERS = {
    "plain": {},
    "zero1": zero(1),
    "zero2": zero(2),
    "zero3": zero(3),
    "zero3-without-callback": zero(3),
    "zero2-own-adam": zero(2, **OWN_OPTIMIZER),
    "zero2-own-schedule": zero(2, **OWN_OPTIMIZER, **OWN_SCHEDULER),
    "fsdp2-sharded": fsdp(2, "SHARDED"),
    "fsdp2-full": fsdp(2, "FULL"),
    "fsdp1-sharded": fsdp(1, "SHARDED"),
    "fsdp1-full": fsdp(1, "FULL"),
    "fsdp1-local": fsdp(1, "LOCAL"),
    "fsdp1-local-flat": fsdp(1, "LOCAL", use_orig_params=False),
}


def build_model(job: Job) -> nn.Module:
    """Layers of one shape, so that only the values show a moment that went to the wrong parameter."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY, num_hidden_layers=2, tie_word_embeddings=job.model != "untied", **sizes
    )
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    if not job.checkpoint and dist.get_rank() == 0:
        model.save_pretrained(Path(job.out, "base"))
    if job.model == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "v_proj"]))
    if job.model == "frozen":
        model.model.layers[0].mlp.requires_grad_(False)
    if job.model == "buffer":
        model.register_buffer("counts", torch.zeros(3))
    if job.model == "unused":
        model.model.layers[0].unused = nn.Linear(8, 8)
    torch.manual_seed(2 if job.checkpoint else 1)  # a weight that is not restored must show
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.5)
    return model


def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def gather_zero(model: nn.Module, adam: torch.optim.Optimizer) -> State:
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    def weight(parameter: nn.Parameter) -> Tensor:
        """Below stage 3, a universal load leaves DeepSpeed's accessor pointing at a moment."""
        return safe_get_full_fp32_param(parameter) if hasattr(parameter, "ds_id") else parameter

    (step,) = {float(state["step"]) for state in adam.state.values()}
    return {
        name: {"weight": whole(weight(parameter)), "step": torch.tensor(step)}
        | {moment: whole(safe_get_full_optimizer_state(parameter, moment)) for moment in MOMENTS}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def gather_fsdp1(model: FSDP, adam: torch.optim.Optimizer) -> State:
    on_every_rank = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, *on_every_rank):
        weights, states = model.state_dict(), FSDP.optim_state_dict(model, adam)["state"]
    return {name: {"weight": weights[name]} | state for name, state in states.items()}


def gather_by_parameter(model: nn.Module, adam: torch.optim.Optimizer) -> State:
    used = {parameter: state for parameter, state in adam.state.items() if state and state["step"]}
    return {
        name: {key: whole(value) for key, value in ({"weight": parameter} | used.get(parameter, {})).items()}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


class Recorder(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer) -> None:
        self.trainer = trainer

    def record(self, name: str) -> None:
        trainer = self.trainer
        gather = gather_fsdp1 if isinstance(trainer.model, FSDP) else gather_by_parameter
        adam = innermost(trainer.optimizer)
        record = {
            "parameters": (gather_zero if trainer.is_deepspeed_enabled else gather)(trainer.model, adam),
            "rates": {group["lr"] for group in adam.param_groups},
            "step": trainer.state.global_step,
        }
        if dist.get_rank() == 0:
            torch.save(record, Path(trainer.args.output_dir, name))

    def on_train_begin(self, args, state, control, **_):
        if state.global_step:
            self.record("started.pt")

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == SAVED_STEP
        if state.global_step in (SAVED_STEP, STEPS):
            self.record(f"step-{state.global_step}.pt")


class OwnSteps(transformers.TrainerCallback):
    """What ckptfs-resume(7) asks of ZeRO-3 over torch's AdamW."""

    def on_train_begin(self, args, state, control, optimizer, **_):
        for adam_state in optimizer.optimizer.optimizer.state.values():
            adam_state["step"] = torch.tensor(float(adam_state["step"]))


def train(job: Job) -> None:
    log = os.open(Path(job.out, "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    settings = TRAINERS[job.trainer]
    if job.checkpoint and "deepspeed" in settings:
        settings["deepspeed"]["checkpoint"] = {"load_universal": True}
    arguments = transformers.TrainingArguments(
        output_dir=job.out,
        max_steps=STEPS,
        per_device_train_batch_size=GLOBAL_BATCH // job.ranks,
        learning_rate=0.01,
        warmup_steps=3,
        weight_decay=0.1,
        adam_epsilon=1e-4,  # the default would magnify the rounding of gradients that are nearly zero
        max_grad_norm=0,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **settings,
    )
    texts = torch.randint(VOCABULARY, (GLOBAL_BATCH * STEPS, 7), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": text, "labels": text} for text in texts]
    trainer = transformers.Trainer(build_model(job), arguments, train_dataset=rows)
    if job.checkpoint and job.trainer == "zero3":
        trainer.add_callback(OwnSteps())
    trainer.add_callback(Recorder(trainer))
    trainer.train(resume_from_checkpoint=job.checkpoint)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given a GPU's number
    finetune.pass_device_checks()
    finetune.import_deepspeed()
    for name in ("Trainer", "Qwen2ForCausalLM"):  # transformers imports on first use
        getattr(transformers, name)
    for line in sys.stdin:
        job = Job(**json.loads(line))
        print(json.dumps(finetune.run_ranks(partial(train, job), job.ranks)), file=answers, flush=True)


if __name__ == "__main__":
    main()
