"""Train a tiny model with transformers' Trainer, which keeps two checkpoints.

    python train_in_steps.py RUN LIVE

Each step writes the live weights to LIVE/STEP.safetensors, saves, and waits for LIVE/STEP-1.seen. So a reader
always works beside the next step's save, but is never outrun by the rotation.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from support import wait_until

STEPS = 5


class Witness(transformers.TrainerCallback):
    def __init__(self, live: Path):
        self.live = live

    def on_step_end(self, args, state, control, model, **_):
        save_file(model.state_dict(), self.live / f"{state.global_step}.safetensors")

    def on_save(self, args, state, control, **_):
        if state.global_step > 1:
            wait_until((self.live / f"{state.global_step - 1}.seen").exists, seconds=120)


def main(run: Path, live: Path) -> None:
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(run),
        max_steps=STEPS,
        save_steps=1,
        save_total_limit=2,
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * STEPS
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Witness(live)]).train()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
