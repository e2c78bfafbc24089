"""A pretrained model that the real Trainer fine-tuned behaves, through a mount, as it did live."""

import shutil
import subprocess
import sys

import finetune
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TIME_LIMIT_SECONDS = 600


@pytest.fixture
def run_folder(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)  # 1.6 GB, which pytest would keep


# Trainer saves no config.json with FSDP's sharded state dict.
@pytest.mark.parametrize(("strategy", "options"), [("zero3", ()), ("fsdp", ("--base", finetune.MODEL))])
@pytest.mark.usefixtures("one_thread")
def test_mount_generates_what_the_live_model_did(run_folder, mount, strategy, options):
    # timeout ends the ranks too, where subprocess's own limit would end only their parent.
    command = ["timeout", str(TIME_LIMIT_SECONDS), sys.executable, finetune.__file__, strategy, run_folder]
    subprocess.run(command, check=True)
    live = load_file(run_folder / "live.safetensors")
    checkpoint = run_folder / f"checkpoint-{finetune.STEPS}"
    assert not list(checkpoint.glob("*.safetensors")), "the trainer gathered the model"

    folder = mount(checkpoint, *options)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == finetune.DTYPES[strategy]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(finetune.PROMPT, return_tensors="pt").input_ids
    assert torch.equal(prompt, live["prompt"])

    model.to(model.dtype)  # DeepSpeed also casts the rotary frequencies, a buffer that is never saved
    served = finetune.continue_greedily(model, prompt)
    assert torch.equal(served["logits"], live["logits"])
    assert tokenizer.decode(served["tokens"][0]) == tokenizer.decode(live["tokens"][0])

    base = AutoModelForCausalLM.from_pretrained(finetune.MODEL, dtype=model.dtype).to(model.dtype)
    assert not torch.equal(finetune.continue_greedily(base, prompt)["tokens"], live["tokens"])
