"""A pretrained model that the real Trainer fine-tuned behaves, through a mount, as it did live."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import finetune
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TIME_LIMIT_SECONDS = 600


@dataclass
class Run:
    strategy: str
    checkpoint: Path
    options: tuple[str, ...]
    live: dict[str, torch.Tensor]


# Trainer saves no config.json with FSDP's sharded state dict.
@pytest.fixture(scope="module", params=[("zero3", ()), ("fsdp", ("--base", finetune.MODEL))], ids=lambda run: run[0])
def run(request, tmp_path_factory):
    strategy, options = request.param
    folder = tmp_path_factory.mktemp(strategy)
    request.addfinalizer(lambda: shutil.rmtree(folder))  # 1.6 GB, which pytest would keep
    # timeout ends the ranks too, where subprocess's own limit would end only their parent.
    subprocess.run(
        ["timeout", str(TIME_LIMIT_SECONDS), sys.executable, finetune.__file__, strategy, folder], check=True
    )
    checkpoint = folder / f"checkpoint-{finetune.STEPS}"
    assert not list(checkpoint.glob("*.safetensors")), "the trainer gathered the model"
    return Run(strategy, checkpoint, options, load_file(folder / "live.safetensors"))


@pytest.mark.usefixtures("one_thread")
def test_mount_generates_what_the_live_model_did(run, mount):
    live, folder = run.live, mount(run.checkpoint, *run.options)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == finetune.DTYPES[run.strategy]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(finetune.PROMPT, return_tensors="pt").input_ids
    assert torch.equal(prompt, live["prompt"])

    model.to(model.dtype)  # DeepSpeed also casts the rotary frequencies, a buffer that is never saved
    served = finetune.continue_greedily(model, prompt)
    assert torch.equal(served["logits"], live["logits"])
    assert tokenizer.decode(served["tokens"][0]) == tokenizer.decode(live["tokens"][0])

    base = AutoModelForCausalLM.from_pretrained(finetune.MODEL, dtype=model.dtype).to(model.dtype)
    assert not torch.equal(finetune.continue_greedily(base, prompt)["tokens"], live["tokens"])


def test_tensor_parallel_ranks_read_their_slices(run, mount, export):
    """As vLLM's ranks do: all at once, each taking its rows or columns of every matrix."""
    ranks = 3
    whole = load_file(export(run.checkpoint, *run.options) / "model.safetensors")
    served = mount(run.checkpoint, *run.options) / "model.safetensors"

    def read_share(rank):
        with safe_open(served, "pt") as file:
            assert set(file.keys()) == whole.keys()
            for name, tensor in whole.items():
                dimension = int("o_proj" in name or "down_proj" in name)
                size = tensor.shape[dimension] // ranks
                share = (slice(None),) * dimension + (slice(rank * size, (rank + 1) * size),)
                assert torch.equal(file.get_slice(name)[share], tensor[share]), name

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(read_share, range(ranks)))
