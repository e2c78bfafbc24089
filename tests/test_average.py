"""--average gives the mean that torch gives, from the masters, rounded once."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import CASES, copy_folder

STEPS = (9, 10, 100, 200)


def state(step):
    generator = torch.Generator().manual_seed(step)
    return {
        "layer.weight": torch.randn(301, 257, generator=generator),
        "layer.bias": torch.randn(7, generator=generator).bfloat16(),
        "layer.batches": torch.tensor(step),
    }


def mean(steps, name):
    return sum(state(step)[name].float() for step in steps) / len(steps)


@pytest.fixture
def run(tmp_path):
    for step in STEPS:
        dcp.save({"model": state(step)}, checkpoint_id=tmp_path / f"run/step-{step}", no_dist=True)
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("spec", "steps"), [("last:3", STEPS[1:]), ("last:1", STEPS[3:]), ("step-9, 100", (9, 100)), ("200,9", (200, 9))]
)
def test_mean_is_rounded_once_and_counters_are_the_last(mount, run, spec, steps):
    served = load_file(mount(run, "--average", spec) / "model.safetensors")
    assert torch.equal(served["layer.weight"], mean(steps, "layer.weight"))
    assert torch.equal(served["layer.bias"], mean(steps, "layer.bias").bfloat16())
    assert served["layer.batches"] == steps[-1]


def test_masters_are_averaged_rather_than_working_copies(export, tmp_path):
    case = CASES / "zero3-w3-bf16-trainer-llama-tied"
    masters = load_file(case / "expected.safetensors")
    copy_folder(case / "checkpoint", tmp_path / "run/checkpoint-2")
    other = {name: tensor * 3 for name, tensor in masters.items()}
    dcp.save(other, checkpoint_id=tmp_path / "run/checkpoint-1", no_dist=True)

    served = load_file(export(tmp_path / "run", "--average", "1,2", "--base", case / "hub") / "model.safetensors")
    assert served.keys() == load_file(case / "hub/model.safetensors").keys()
    for name, tensor in served.items():
        assert torch.equal(tensor, ((other[name] + masters[name]) / 2).bfloat16())


def test_deepspeed_tags_are_ordered_by_number(ckptfs):
    source = CASES / "zero2-w2-bf16-two-tags/checkpoint"
    info = json.loads(ckptfs("info", source, "--average", "last:2", "--json").stdout)
    assert "The weights are the mean of global_step9, global_step10." in info["notes"]
    assert not info["views"]["optimizer"]["available"]


@pytest.mark.parametrize(
    ("spec", "status", "words"),
    [("last:5", 3, "has 4"), ("last:0", 2, "from 1"), ("9,,10", 2, "commas"), ("9,11", 1, "11")],
)
def test_bad_choice_is_refused(ckptfs, run, spec, status, words):
    assert words in ckptfs("info", run, "--average", spec, status=status).stderr


def test_other_shapes_are_refused(ckptfs, run):
    dcp.save({"model": state(1) | {"layer.bias": torch.ones(8)}}, checkpoint_id=run / "step-300", no_dist=True)
    assert "layer.bias" in ckptfs("info", run, "--average", "last:2", status=1).stderr
