"""Run ckptfs.load_into on live models that are sharded over CPU ranks.

Each line of standard input names a scenario and a folder, and is answered with true or false, so that the
libraries are imported once. The folder gets the ranks' log.
"""

import importlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import ckptfs
import finetune
import peft
import pytest
import resume_runs
import torch
import torch.distributed as dist
import transformers
from python_support import assert_rounded, bytes_read
from safetensors.torch import load_file
from support import CASES, SAMPLE
from torch import nn
from torch.distributed import fsdp, tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import parallel
from torch.distributed.tensor.placement_types import _StridedShard

TOKENS = torch.arange(12).view(2, 6)
CPU = torch.device("cpu")


def build(seed, experts=0):
    """Of sizes that three ranks do not divide, with a tie and a buffer."""
    sizes = {"vocab_size": 1001, "hidden_size": 64, "intermediate_size": 202, "num_hidden_layers": 2}
    settings = sizes | {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(seed)
    if experts:
        config = transformers.MixtralConfig(num_local_experts=experts, experts_implementation="eager", **settings)
        model = transformers.MixtralForCausalLM(config)
    else:
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**settings))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    model.model.register_buffer("counts", torch.randint(1000, (5,)))
    return model


def publish(model, folder):
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: False)  # or it waits for the other ranks
            model.save_pretrained(folder / "hub")
    dist.barrier()
    return folder / "hub"


def load_counting(model, source, most_share):
    """No rank reads more than that share of the file."""
    size, before = (source / "model.safetensors").stat().st_size, bytes_read()
    assert ckptfs.load_into(model, source) == ([], [])
    assert bytes_read() - before < size * most_share + 50_000


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def gather_torch(model):
    with FSDP.summon_full_params(model, writeback=False):  # does nothing outside FSDP1
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        return {
            name.replace("_fsdp_wrapped_module.", "").replace("module.", "").replace("_orig_mod.", ""): (
                value.full_tensor() if isinstance(value, tensor.DTensor) else value
            ).clone()
            for name, value in named
            if "inv_freq" not in name
        }


def under_torch(wrap, most_share, folder, experts=0, tolerance=1e-5):
    saved, model = build(0, experts), wrap(build(1, experts))
    source = publish(saved, folder)
    model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    logits(model)  # FSDP now holds gathered copies
    load_counting(model, source, most_share)
    torch.testing.assert_close(logits(model).float(), logits(saved), rtol=0, atol=tolerance)
    model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert_rounded(gather_torch(model), saved.state_dict())


def fsdp1(model, strategy="FULL_SHARD", **settings):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FSDP(model, None, fsdp.ShardingStrategy[strategy], auto_wrap_policy=policy, device_id=CPU, **settings)


def fsdp2(model, mesh=None, **settings):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.model.layers, model:
        fsdp.fully_shard(module, mesh=mesh, **settings)
    return model


def hsdp(model):
    return fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))


def fsdp2_with_tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    columns, rows = parallel.ColwiseParallel(), parallel.RowwiseParallel()
    for layer in model.model.layers:
        parallel.parallelize_module(
            layer.mlp, mesh["tp"], {"gate_proj": columns, "up_proj": columns, "down_proj": rows}
        )
    return fsdp2(model, mesh["dp"])


def fsdp1_refusals(folder):
    source = publish(build(0), folder)
    for use_orig_params in False, True:
        model = fsdp1(build(1), use_orig_params=use_orig_params)
        with pytest.raises(ckptfs.Error, match="FSDP1 module around it"):
            ckptfs.load_into(model.module, source, strict=False)
        with FSDP.summon_full_params(model), pytest.raises(ckptfs.Error, match="has them gathered"):
            ckptfs.load_into(model, source)


def placements(folder):
    """Against torch's own distribute_tensor."""
    mesh, shard = init_device_mesh("cpu", (2, 2)), tensor.Shard
    layouts = [
        (shard(0), shard(0)),
        (shard(1), shard(0)),
        (tensor.Replicate(), shard(2)),
        (_StridedShard(1, split_factor=2), shard(1)),
        (_StridedShard(1, split_factor=3), _StridedShard(0, split_factor=2)),
        (tensor.Replicate(), _StridedShard(1, split_factor=2)),
    ]
    torch.manual_seed(0)
    wholes = [torch.randn(shape) for shape in [(7, 12, 3), (1, 24, 1)] for _ in layouts]
    if dist.get_rank() == 0:
        torch.save(nn.ParameterList(wholes).state_dict(), folder / "model.pt")
    dist.barrier()
    spread = partial(tensor.distribute_tensor, device_mesh=mesh, src_data_rank=None)
    model = nn.ParameterList(
        spread(whole * 0, placements=layout) for whole, layout in zip(wholes, layouts * 2, strict=True)
    )
    ckptfs.load_into(model, folder / "model.pt")
    for parameter, whole in zip(model, wholes, strict=True):
        assert torch.equal(parameter.to_local(), spread(whole, placements=parameter.placements).to_local())
    model[0] = nn.Parameter(tensor.DTensor.from_local(wholes[0], mesh, [tensor.Partial()] * 2))
    with pytest.raises(ckptfs.Error, match="placement Partial"):
        ckptfs.load_into(model, folder / "model.pt")


def zero3_checkpoint_into_fsdp2(folder):
    """The model never has values of its own."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(SAMPLE / "hub")).float()
    fsdp2(model)
    with pytest.raises(ckptfs.Error, match="to_empty"):
        ckptfs.load_into(model, SAMPLE / "checkpoint")
    ckptfs.load_into(model.to_empty(device=CPU), SAMPLE / "checkpoint")
    assert_rounded(gather_torch(model), load_file(SAMPLE / "expected.safetensors"))


def gather_zero(model):
    zero = importlib.import_module("deepspeed").zero
    with zero.GatheredParameters(list(model.parameters())):
        return {name: value.clone() for name, value in model.state_dict().items()}


def under_deepspeed(stage, most_share, folder, experts=0, gives_engine=False, config=(), **zero):
    deepspeed = importlib.import_module("deepspeed")
    saved, model = build(0, experts), build(1, experts)
    source = publish(saved, folder)
    model.model.layers[0].input_layernorm.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    settings = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW([{"params": trained[:5]}, {"params": trained[5:]}], lr=0),
        config=settings | {"zero_optimization": {"stage": stage, **buckets, **zero}, **dict(config)},
    )

    def step():
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
        engine.step()

    step()
    logits(engine)
    load_counting(engine if gives_engine else model, source, most_share)
    if stage == 3:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(parameter), saved.get_parameter(name))
    wanted = {name: value.clone() for name, value in saved.state_dict().items()}
    saved.bfloat16().model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq  # never saved
    assert torch.equal(logits(engine), logits(saved))
    step()  # of size 0, which copies the masters to the weights
    assert_rounded(gather_zero(model), wanted)


def dealt_out_experts_are_refused(folder):
    layer = importlib.import_module("deepspeed.moe.layer").MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    with pytest.raises(ckptfs.Error, match="expert parallelism"):
        ckptfs.load_into(layer, CASES / "ds-moe-w4-ep2-bf16/checkpoint", strict=False)


def trainer_loads_its_best(settings, folder, adapter=False):
    """Training lowers the loss, and the highest counts as the best, so that the best is not the last."""
    model = build(0)
    if adapter:
        model.name_or_path = str(publish(model, folder))
        lora = peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "output"),
        max_steps=3,
        save_steps=1,
        eval_steps=1,
        eval_strategy="steps",
        metric_for_best_model="loss",
        greater_is_better=True,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **settings,
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < trainer.state.best_metric
    assert not list(folder.glob("output/*/model.safetensors")), "the trainer gathered the model"

    trainer.accelerator.wait_for_everyone()
    ckptfs.load_into(trainer.model, arguments.output_dir, tag="best")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


HALF = fsdp.MixedPrecision(torch.bfloat16)
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
# The number of ranks, and the work.
SCENARIOS = {
    "ddp": (2, partial(under_torch, nn.parallel.DistributedDataParallel, 1)),
    "fsdp1-flat": (3, partial(under_torch, fsdp1, 1 / 3)),
    "fsdp1-original-parameters": (3, partial(under_torch, partial(fsdp1, use_orig_params=True), 1 / 3)),
    "fsdp1-mixed-precision": (
        2,
        partial(under_torch, partial(fsdp1, strategy="SHARD_GRAD_OP", mixed_precision=HALF), 1 / 2, tolerance=0.01),
    ),
    "fsdp1-no-shard": (2, partial(under_torch, partial(fsdp1, strategy="NO_SHARD", use_orig_params=True), 1)),
    "fsdp1-refusals": (2, fsdp1_refusals),
    "fsdp2-uneven": (3, partial(under_torch, fsdp2, 1 / 3)),
    "fsdp2-hub-experts": (2, partial(under_torch, fsdp2, 0.52, experts=12)),
    "fsdp2-from-zero3": (2, zero3_checkpoint_into_fsdp2),
    "hsdp": (4, partial(under_torch, hsdp, 1 / 2)),
    # Columns that lie closer than a page are read through.
    "fsdp2-tensor-parallel": (4, partial(under_torch, fsdp2_with_tensor_parallel, 1 / 2)),
    "placements": (4, placements),
    "zero0": (2, partial(under_deepspeed, 0, 1)),
    "zero1-fp32-sums": (2, partial(under_deepspeed, 1, 1, config=FP32_SUMS)),
    "zero2-round-robin": (3, partial(under_deepspeed, 2, 1, gives_engine=True, round_robin_gradients=True)),
    "zero3": (3, partial(under_deepspeed, 3, 1 / 3, sub_group_size=10_000, stage3_param_persistence_threshold=100)),
    "zero3-hub-experts": (2, partial(under_deepspeed, 3, 0.52, experts=2, gives_engine=True)),
    "zero3-hpz": (4, partial(under_deepspeed, 3, 1 / 4, zero_hpz_partition_size=2)),
    "deepspeed-experts": (1, dealt_out_experts_are_refused),
    "trainer-zero3": (2, partial(trainer_loads_its_best, finetune.STRATEGIES["zero3"])),
    "trainer-fsdp1": (2, partial(trainer_loads_its_best, resume_runs.TRAINERS["fsdp1-sharded"])),
    "trainer-fsdp2": (2, partial(trainer_loads_its_best, finetune.STRATEGIES["fsdp"])),
    "trainer-fsdp2-lora": (2, partial(trainer_loads_its_best, finetune.STRATEGIES["fsdp"], adapter=True)),
}


def run_logged(work, folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    work(folder)


def main():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    finetune.pass_device_checks()
    finetune.import_deepspeed()
    for name in "Trainer", "Qwen2ForCausalLM", "MixtralForCausalLM", "LlamaForCausalLM":  # imported on first use
        getattr(transformers, name)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # what this imports would otherwise count as bytes read
        build(0, experts=2).save_pretrained(folder)
        ckptfs.load_into(build(1, experts=2), folder)
    for line in sys.stdin:
        name, folder = json.loads(line)
        ranks, work = SCENARIOS[name]
        print(json.dumps(finetune.run_ranks(partial(run_logged, work, Path(folder)), ranks)), file=answers, flush=True)


if __name__ == "__main__":
    main()
