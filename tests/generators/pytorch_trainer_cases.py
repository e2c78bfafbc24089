"""Write further cases of Lightning and verl. Run it as pytorch_cases.py."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from pytorch_cases import (
    CHECKPOINT,
    STEPS,
    VERL,
    Case,
    LanguageModule,
    Peer,
    Run,
    Weights,
    batch,
    dcp_case,
    gather,
    import_verl,
    is_first,
    load_lightning,
    main,
    model_config,
    parallelize,
    scramble,
    shard_fsdp1,
    tied_names,
    torch_load,
    verl_case,
    write_answers,
    write_json,
)
from pytorch_fsdp_cases import TINY, TINY_TIED
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForTokenClassification


class WholeModule(LanguageModule):
    def configure_model(self) -> None:
        """Sharding is left to the strategy."""


class FSDPStrategyOnCpu(FSDPStrategy):
    def _setup_model(self, model: WholeModule) -> nn.Module:
        return shard_fsdp1(model.case, model, None)


def drive_lightning_trainer(case: Case, path: Path) -> None:
    module = WholeModule(case)
    tied = tied_names(module)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = FSDPStrategyOnCpu(state_dict_type="sharded") if case.fsdp_version else "auto"
    trainer = lightning.Trainer(accelerator="cpu", devices=case.ranks, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(module, iter([batch(case, step) for step in range(STEPS)]))
    write_answers(Run(case, trainer.strategy.model, trainer.optimizers[0]), tied, prefix="model.")
    trainer.save_checkpoint(path)


def save_verl_role(run: Run, folder: Path) -> None:
    manager = import_verl("verl.utils.checkpoint.fsdp_checkpoint_manager").FSDPCheckpointManager
    saver = manager(run.model, run.optimizer, run.scheduler, checkpoint_config={"save_contents": ["model"]})
    saver.save_checkpoint(str(folder), global_step=STEPS)


def train_critic(case: Case) -> Run:
    config = model_config(case)
    config.num_labels, config.architectures = 1, ["LlamaForTokenClassification"]
    model = parallelize(case, scramble(AutoModelForTokenClassification.from_config(config)))
    run = Run(case, model, torch.optim.AdamW(model.parameters()))
    model(batch(case, 0)).logits.square().mean().backward()
    run.optimizer.step()
    return run


def save_verl_run(actor: Run) -> None:
    """Lays the folder out as RayPPOTrainer does; the trainer itself needs Ray and an inference engine."""
    step = CHECKPOINT / f"global_step_{STEPS}"
    critic = train_critic(actor.case)
    save_verl_role(actor, step / "actor")
    save_verl_role(critic, step / "critic")
    weights = gather(critic.model)
    if is_first():
        torch.save({"_num_yielded": STEPS}, step / "data.pt")
        (CHECKPOINT / "latest_checkpointed_iteration.txt").write_text(str(STEPS))
        save_file(weights, "expected_critic.safetensors")
        facts = json.loads(Path("case.json").read_text())
        write_json(Path("case.json"), facts | {"keys": {"critic": "expected_critic.safetensors"}})


def load_actor(scratch: Path) -> Weights:
    return VERL.load(scratch, CHECKPOINT / f"global_step_{STEPS}" / "actor")


verl_case = partial(verl_case, libraries=["verl 0.9.1"])
lightning_case = partial(
    dcp_case, config=TINY, optimizer_saved=True, two_groups=True, base="config", save=None, libraries=["lightning"]
)

CASES = [
    lightning_case(
        name="torch-lightning-ckpt",
        about="Lightning's single .ckpt: the optimizer counts its parameters through two groups and names none.",
        family="torch", ranks=1, fsdp_version=0, config=TINY_TIED, optimizer_saved=False,
        driver=partial(drive_lightning_trainer, path=CHECKPOINT / "last.ckpt"),
        peer=torch_load("last.ckpt", "state_dict"),
    ),
    lightning_case(
        name="dcp-w2-lightning-fsdp",
        about="FSDPStrategy's sharded folder: the weights are under model, not state_dict.",
        ranks=2, fsdp_version=1, driver=partial(drive_lightning_trainer, path=CHECKPOINT),
        peer=Peer("lightning consolidate_checkpoint", load_lightning),
    ),
    verl_case(
        name="verl-w3-fsdp1-optimizer",
        about="FSDP1's optimizer files: one padded 1-D shard for each flat parameter, the root's first.",
        ranks=3, config=TINY_TIED | {"num_hidden_layers": 2, "hidden_size": 9, "vocab_size": 31}, fsdp_version=1,
        orig_params=False, mesh={"fsdp": 3}, optimizer_saved=True,
    ),
    verl_case(
        name="verl-w2-fsdp1-optimizer-orig",
        about="FSDP1's optimizer files with use_orig_params: each rank has the 1-D slices of its own parameters.",
        ranks=2, config=TINY, fsdp_version=1, mesh={"fsdp": 2}, optimizer_saved=True,
    ),
    verl_case(
        name="verl-w2-run-actor-critic",
        about="A run's folder, with actor/ and critic/ under global_step_2; the folders around them are imitated.",
        ranks=2, config=TINY, mesh={"fsdp": 2}, save=save_verl_run, peer=replace(VERL, load=load_actor),
    ),
    verl_case(
        name="verl-w2-lora",
        about="LoRA with the frozen base in the shards and the adapter's settings in lora_train_meta.json.",
        ranks=2, config=TINY, mesh={"fsdp": 2}, libraries=["verl 0.9.1", "peft"],
        lora={"r": 2, "lora_alpha": 6, "target_modules": r".*\.(q|down)_proj"},
    ),
]  # fmt: skip

if __name__ == "__main__":
    main(CASES)
