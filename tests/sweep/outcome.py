"""Writes what a trained model held as a case folder, in the working directory."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import architectures
import torch
from combinations import Combination
from deepspeed_cases import BASE, CHECKPOINT, Answer, batch, write_tensors


@dataclass
class Outcome:
    family: str
    answer: Answer
    records_groups: bool  # whether the files say which parameter is in which group


def write_hub(combination: Combination, answer: Answer) -> None:
    model = architectures.build(combination)
    config_folder = CHECKPOINT / "huggingface" if combination.method.endswith("verl") else CHECKPOINT
    if combination.base == "weights":
        model.save_pretrained(BASE)
    else:
        model.config.save_pretrained(BASE if combination.base else config_folder)
    model.load_state_dict(answer.working)
    model.save_pretrained("hub")
    tokens = batch(7)
    with torch.no_grad():
        logits = architectures.logits(combination, model.float().eval(), tokens)
    write_tensors({"input_ids": tokens, "logits": logits}, Path("logits.safetensors"))


def write(combination: Combination, outcome: Outcome) -> None:
    answer = outcome.answer
    write_tensors(answer.highest_precision(), Path("expected.safetensors"))
    libraries = ["deepspeed"] * combination.is_deepspeed + ["torch", "transformers"]
    facts = {
        "family": outcome.family,
        "producer": ", ".join(f"{name} {version(name)}" for name in libraries),
        "world_size": combination.ranks,
        "about": "A combination drawn by the training sweep.",
        "dtype": combination.dtype,
        "tied": answer.tied,
        "needs_base": bool(combination.base),
        "synthetic": outcome.family == "verl",  # verl's calls and names, without verl
        "combination": asdict(combination),
    }
    if outcome.records_groups:
        facts["param_groups"] = answer.groups
        write_tensors(answer.moments, Path("expected_optimizer.safetensors"))
    if combination.architecture in architectures.CLASSES:
        facts["hf_class"] = architectures.CLASSES[combination.architecture].__name__
        write_hub(combination, answer)
    Path("case.json").write_text(json.dumps(facts, indent=1) + "\n")
