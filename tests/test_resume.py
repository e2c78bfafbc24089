"""The real Trainer continues from the resume views as the run that was never interrupted did."""

import functools
import json
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from support import CASES, ROOT, SAMPLE, assert_weights, contents, copy_folder

TIME_LIMIT_SECONDS = 900
SOURCE_RANKS = 3
KINDS = ("plain", "fsdp", "deepspeed")
ROUNDING = 2e-6  # each step moves a weight by about 1e-2

# The source's trainer, the model, and the trainer that resumes with its number of ranks.
PAIRS = [
    ("zero3", "tied", "plain", 1),
    ("zero3", "tied", "fsdp2-sharded", 2),
    ("zero3", "tied", "fsdp2-full", 1),
    ("zero3", "tied", "fsdp1-sharded", 2),
    ("zero3", "tied", "zero3", 2),
    ("fsdp2-sharded", "tied", "plain", 2),
    ("fsdp2-sharded", "tied", "fsdp2-full", 2),
    ("fsdp2-sharded", "tied", "zero3", 1),
    ("fsdp2-sharded", "tied", "zero2", 2),
    ("fsdp1-local", "tied", "plain", 1),
    ("fsdp1-local", "tied", "fsdp1-full", 2),
    ("fsdp1-local", "tied", "fsdp2-sharded", 1),
    ("fsdp1-local", "tied", "zero1", 2),
    ("fsdp1-local-flat", "untied", "plain", 1),
    ("fsdp1-local-flat", "untied", "fsdp2-sharded", 2),
    ("fsdp1-local-flat", "untied", "zero2", 1),
    ("zero2-own-adam", "frozen", "plain", 1),
    ("zero2-own-adam", "frozen", "fsdp2-sharded", 2),
    ("zero2-own-adam", "frozen", "zero2-own-adam", 2),
    ("zero2-own-schedule", "untied", "zero2-own-schedule", 2),
    ("zero3", "lora", "plain", 1),
    ("zero3", "lora", "fsdp2-sharded", 2),
    ("fsdp2-sharded", "lora", "zero2", 1),
    ("fsdp2-sharded", "unused", "plain", 1),
    ("fsdp2-sharded", "unused", "fsdp2-sharded", 2),
]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    command = ["timeout", str(TIME_LIMIT_SECONDS), sys.executable, ROOT / "tests/resume_runs.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runs:

        @functools.cache
        def run(trainer, model, ranks=SOURCE_RANKS, checkpoint=None, succeeds=True):
            out = tmp_path_factory.mktemp(trainer)
            job = {"out": out, "trainer": trainer, "model": model, "ranks": ranks, "checkpoint": checkpoint}
            print(json.dumps(job, default=str), file=runs.stdin, flush=True)
            assert json.loads(runs.stdout.readline()) == succeeds, (out / "log").read_text()
            return out

        yield run


def view_for(trainer):
    return "resume/deepspeed" if trainer.startswith("zero") else "resume/fsdp" if "fsdp" in trainer else "resume/plain"


def assert_same_state(path, expected_path, tolerance):
    state, expected = torch.load(path), torch.load(expected_path)
    assert (state["step"], state["rates"]) == (expected["step"], expected["rates"])
    torch.testing.assert_close(state["parameters"], expected["parameters"], rtol=0, atol=tolerance)


@pytest.mark.parametrize(("source", "model", "trainer", "ranks"), PAIRS)
def test_trainer_continues_as_if_never_stopped(train, mount, source, model, trainer, ranks):
    run = train(source, model)
    options = ("--base", run / "base") + (("--lora-alpha", 6) if model == "lora" else ())
    resumed = train(trainer, model, ranks, mount(run / "checkpoint-2", *options) / ".ckptfs" / view_for(trainer))
    assert_same_state(resumed / "started.pt", run / "step-2.pt", tolerance=0)
    assert_same_state(resumed / "step-4.pt", run / "step-4.pt", ROUNDING)


def test_zero3_stops_rather_than_miscount_steps(train, mount):
    view = mount(train("zero3", "tied") / "checkpoint-2") / ".ckptfs/resume/deepspeed"
    stopped = train("zero3-without-callback", "tied", 1, view, succeeds=False)
    assert "state_steps" in (stopped / "log").read_text()


@pytest.fixture
def assert_refused(ckptfs, mount):
    """The weights still mount, the view is absent, and both `info` and `--view` say why."""

    def check(source, kinds, reason, *options):
        hidden = mount(source, *options) / ".ckptfs"
        assert reason in (hidden / "info.json").read_text()
        for kind in KINDS:
            assert (hidden / "resume" / kind).exists() == (kind not in kinds)
        for kind in kinds:
            assert reason in ckptfs("info", source, "--view", f"resume/{kind}", *options, status=1).stderr

    return check


def test_deepspeeds_own_scheduler_stays_with_deepspeed(train, assert_refused):
    assert_refused(train("zero2-own-schedule", "untied") / "checkpoint-2", ["plain", "fsdp"], "DeepSpeed's own")


def test_deepspeed_is_refused_a_parameter_without_state(train, assert_refused):
    assert_refused(train("fsdp2-sharded", "unused") / "checkpoint-2", ["deepspeed"], "never had a gradient")


def test_deepspeed_is_refused_a_buffer(train, assert_refused):
    assert_refused(train("fsdp2-sharded", "buffer", 1) / "checkpoint-2", ["deepspeed"], "counts may be a buffer")


@pytest.mark.parametrize("name", ["scheduler.pt", "trainer_state.json"])
def test_view_needs_trainers_own_files(sample, assert_refused, name):
    (sample / name).unlink()
    assert_refused(sample, KINDS, name)


def test_link_to_an_unrelated_file_is_not_served(sample, assert_refused, tmp_path):
    (tmp_path / "private").write_text("secret")
    (sample / "scaler.pt").symlink_to(tmp_path / "private")
    assert_refused(sample, ["plain", "fsdp"], "unrelated file")


def test_changed_names_are_refused(sample, assert_refused):
    assert_refused(sample, KINDS, "--strip-prefix", "--strip-prefix", "model")


def test_steps_that_differ_stop_deepspeed(ckptfs, tmp_path):
    source = copy_folder(CASES / "fsdp1-full-w2-gpt2/checkpoint", tmp_path / "checkpoint-2")
    optimizer = torch.load(source / "optimizer.bin")
    state = next(iter(optimizer["state"].values()))
    state["step"] = state["step"] - 1
    torch.save(optimizer, source / "optimizer.bin")
    assert "one count" in ckptfs("export", source, tmp_path / "out", "--view", "resume/deepspeed", status=1).stderr


@pytest.mark.parametrize("kind", KINDS)
def test_export_at_the_top_is_the_hidden_view(mount, export, kind):
    source = SAMPLE / "checkpoint"
    exported = contents(export(source, "--view", f"resume/{kind}"))
    assert exported == contents(mount(source) / ".ckptfs/resume" / kind)
    assert not [name for name in exported if name.startswith("rng_state_")]


def test_archive_is_a_zip_that_torch_can_map(export):
    path = export(SAMPLE / "checkpoint", "--view", "resume/plain") / "optimizer.pt"
    with zipfile.ZipFile(path) as archive:
        assert {member.CRC for member in archive.infolist()} == {0}
    torch.testing.assert_close(torch.load(path, mmap=True)["state"], torch.load(path)["state"], rtol=0, atol=0)


def test_torch_reads_an_archive_past_4_gib(mount, tmp_path):
    """A stride of 0 keeps the source small."""
    source = tmp_path / "checkpoint-2"
    source.mkdir()
    for name in ("scheduler.pt", "trainer_state.json"):
        shutil.copyfile(SAMPLE / "checkpoint" / name, source / name)
    size = 2**30 + 1
    weights = {"large.weight": torch.ones(1).expand(size), "small.bias": torch.rand(3)}
    state = {"step": torch.tensor(2.0), "exp_avg": torch.rand(3), "exp_avg_sq": torch.rand(3)}
    settings = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    optimizer = {"state": {"small.bias": state}, "param_groups": [settings | {"params": list(weights)}]}
    torch.save(weights, source / "pytorch_model_fsdp.bin")
    torch.save(optimizer, source / "optimizer.bin")

    reader = torch._C.PyTorchFileReader(str(mount(source) / ".ckptfs/resume/fsdp/pytorch_model_fsdp.bin"))
    assert reader.get_record_size("data/0") == 4 * size
    assert reader.get_record("data/1") == weights["small.bias"].numpy().tobytes()


@pytest.mark.parametrize("name", ["pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"])
def test_fsdp_view_is_a_checkpoint_in_its_turn(export, name):
    view = export(SAMPLE / "checkpoint", "--view", "resume/fsdp")
    again = export(view / name, "--config", SAMPLE / "checkpoint/config.json", "--dtype", "bf16")
    assert_weights(again)


def test_master_view_is_the_model_at_full_precision(mount):
    master = mount(SAMPLE / "checkpoint") / ".ckptfs/master"
    expected = load_file(SAMPLE / "expected.safetensors")
    served = load_file(master / "model.safetensors")
    assert served.keys() == load_file(SAMPLE / "hub/model.safetensors").keys()
    torch.testing.assert_close(served, {name: expected[name] for name in served}, rtol=0, atol=0)
    assert json.loads((master / "config.json").read_text())["dtype"] == "float32"
