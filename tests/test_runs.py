"""A run that changes while it is mounted, --wait, and `info` on a run."""

import contextlib
import json
import mmap
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import casecheck
import pytest
from support import BINARY, CASES, RANK_1, ROOT, SAMPLE, assert_weights, copy_folder, edit_json, wait_until

OTHER = CASES / "zero3-w2-bf16-trainer-placeholders"
STATE = "trainer_state.json"
TRACKER = "latest_checkpointed_iteration.txt"
SHARDED = ("--max-shard-size", "4KB")


def answer(case):
    return case / "hub/model.safetensors"


def save(run, step, case=SAMPLE, **state):
    """Leaves a whole checkpoint at once, in place of any that has its name."""
    staged, target = copy_folder(case / "checkpoint", run.parent / "staged"), run / f"checkpoint-{step}"
    edit_json(staged / STATE, **state)
    shutil.rmtree(target, ignore_errors=True)
    return staged.rename(target)


def await_listing(folder, *names):
    wait_until(lambda: sorted(os.listdir(folder)) == sorted(names))


def link_for_others(link):
    return subprocess.run(["readlink", link], capture_output=True, text=True, check=False).stdout.strip()


def tensors_of(data, scratch):
    (scratch / "read.safetensors").write_bytes(data)
    return casecheck.load(scratch / "read.safetensors")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def serve(mount_point):
    """Mounts in the foreground, so that a crash or a sanitizer's report shows in the exit status."""
    daemons = []

    def start(source, *options):
        folder = mount_point()
        daemons.append(subprocess.Popen([BINARY, "mount", "-f", source, folder, *options]))
        wait_until(folder.is_mount)
        return folder, daemons[-1]

    yield start
    for daemon in daemons:
        daemon.terminate()
        assert daemon.wait(timeout=30) == 0


def open_sources(daemon, run):
    paths = []
    for descriptor in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(descriptor.readlink())
    return {path.relative_to(run).parts[0] for path in paths if run in path.parents}


def test_each_checkpoint_loads_while_trainer_runs(serve, run, tmp_path):
    live = tmp_path / "live"
    live.mkdir()
    folder, _ = serve(run, "--tag", "all")
    trainer = subprocess.Popen([sys.executable, ROOT / "tests/train_in_steps.py", run, live])
    try:
        import torch  # here, while the trainer starts
        import transformers
        from safetensors.torch import load_file
        from train_in_steps import STEPS

        models = {}
        for step in range(1, STEPS + 1):
            name = f"checkpoint-{step}"
            wait_until(lambda name=name: name in os.listdir(folder) or trainer.poll(), seconds=240)
            models[step] = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
            (live / f"{step}.seen").touch()
        assert trainer.wait(timeout=120) == 0
    finally:
        trainer.kill()
    await_listing(folder, f"checkpoint-{STEPS - 1}", f"checkpoint-{STEPS}", "latest")
    for step, model in models.items():  # most are mapped from checkpoints that are gone by now
        torch.testing.assert_close(model.state_dict(), load_file(live / f"{step}.safetensors"), rtol=0, atol=0)
    assert not torch.equal(models[1].lm_head.weight, models[2].lm_head.weight)


def test_checkpoint_appears_once_its_state_parses(ckptfs, serve, run):
    save(run, 1, OTHER)
    state = (SAMPLE / "checkpoint" / STATE).read_bytes()
    filling = save(run, 2)
    for written in (None, b"", state[: len(state) // 2], b'{\n  "a": {\n  }\n'):
        (filling / STATE).unlink() if written is None else (filling / STATE).write_bytes(written)
        folder, _ = serve(run)
        assert sorted(os.listdir(folder)) == ["checkpoint-1", "latest"]
        assert not (folder / "checkpoint-2").exists()
        assert json.loads(ckptfs("info", "--json", run).stdout)["checkpoint"] == str(run / "checkpoint-1")
    (filling / STATE).write_bytes(state)
    wait_until((folder / "checkpoint-2").exists)
    assert_weights(folder / "latest")


@pytest.mark.parametrize(
    ("case", "inside", "names", "mark"),
    [
        ("dcp-w2-torchtitan", ".", ("step-9", "step-10"), "step-10/.metadata"),
        ("dcp-w2-lightning", ".", ("epoch=0-step=9.ckpt", "epoch=1-step=10.ckpt"), "epoch=1-step=10.ckpt/meta.pt"),
        ("verl-w2-run-actor-critic", "global_step_2", ("global_step_9", "global_step_10"), TRACKER),
        ("megatron-dist-tp2-pp2-llama", "iter_0000001", ("iter_0000009", "iter_0000010"), TRACKER),
    ],
)
def test_each_trainers_last_write_reveals_the_checkpoint(serve, run, tmp_path, case, inside, names, mark):
    case = CASES / case
    for name in names:
        copy_folder(case / "checkpoint" / inside, run / name)
    if mark == TRACKER:
        (run / mark).write_text("10")
    (run / mark).rename(tmp_path / "mark")
    if mark == TRACKER:
        (run / mark).write_text("9")
    folder, _ = serve(run, *(("--base", case / "base") if (case / "base").exists() else ()))
    assert sorted(os.listdir(folder)) == sorted([names[0], "latest"])
    (tmp_path / "mark").rename(run / mark)
    await_listing(folder, *names, "latest")
    assert os.readlink(folder / "latest") == names[1]
    assert_weights(folder / "latest", answer(case))


def test_lightning_file_appears_once_its_zip_ends(serve, run):
    case = CASES / "torch-lightning-ckpt"
    whole = (case / "checkpoint/last.ckpt").read_bytes()
    (run / "epoch=0-step=2.ckpt").write_bytes(whole)
    (run / "last.ckpt").write_bytes(whole[:-100])
    folder, _ = serve(run, "--base", case / "base")
    assert sorted(os.listdir(folder)) == ["epoch=0-step=2.ckpt", "latest"]
    (run / "last.ckpt").write_bytes(whole)
    wait_until(lambda: link_for_others(folder / "latest") == "last.ckpt")
    assert_weights(folder / "latest", answer(case))


def test_deepspeed_tags_show_under_tag_all_once_every_rank_is_there(serve, run, tmp_path):
    for tag in ("global_step1", "global_step2"):
        copy_folder(SAMPLE / "checkpoint/global_step2", run / tag)
    shutil.copy(SAMPLE / "checkpoint/config.json", run)
    (run / "latest").write_text("global_step2")  # rank 0 does not wait for the others
    (run / RANK_1).rename(tmp_path / "late")
    folder, _ = serve(run, "--tag", "all")
    assert sorted(os.listdir(folder)) == ["global_step1", "latest"]
    (tmp_path / "late").rename(run / RANK_1)
    wait_until(lambda: link_for_others(folder / "latest") == "global_step2")
    assert_weights(folder / "latest")
    assert_weights(serve(run)[0])


def test_run_with_only_logs_mounts_empty(ckptfs, serve, run):
    (run / "runs").mkdir()
    assert "no checkpoint yet" in ckptfs("info", run, status=3).stderr
    folder, _ = serve(run)
    assert os.listdir(folder) == []
    save(run, 1)
    await_listing(folder, "checkpoint-1", "latest")


def test_rotated_checkpoint_serves_its_readers_then_lets_go(serve, run, tmp_path):
    save(run, 1, OTHER)
    save(run, 2)
    folder, daemon = serve(run)
    with open(folder / "checkpoint-1/model.safetensors", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    shutil.rmtree(run / "checkpoint-1")
    await_listing(folder, "checkpoint-2", "latest")
    assert not (folder / "checkpoint-1/model.safetensors").exists()
    with mapped:
        assert tensors_of(mapped[:], tmp_path) == casecheck.load(answer(OTHER))
    wait_until(lambda: not open_sources(daemon, run))


def test_folder_replaced_under_its_name_never_changes_an_open_file(serve, run, tmp_path):
    save(run, 1, OTHER)
    folder, _ = serve(run)
    with open(folder / "checkpoint-1/model.safetensors", "rb", buffering=0) as old:
        start = old.read(100)
        save(run, 1)
        wait_until(lambda: casecheck.load(folder / "checkpoint-1/model.safetensors") == casecheck.load(answer(SAMPLE)))
        assert tensors_of(start + old.read(), tmp_path) == casecheck.load(answer(OTHER))


def test_shards_replaced_behind_an_unchanged_state_are_not_served_from_the_cache(serve, run):
    checkpoint = save(run, 1, OTHER)
    folder, _ = serve(run)
    assert_weights(folder / "checkpoint-1", answer(OTHER))
    shutil.rmtree(checkpoint / (checkpoint / "latest").read_text())
    shutil.copytree(SAMPLE / "checkpoint", checkpoint, dirs_exist_ok=True, ignore=shutil.ignore_patterns(STATE))
    assert_weights(folder / "checkpoint-1")


def test_checkpoint_being_written_over_waits_for_its_new_state(serve, run):
    checkpoint = save(run, 1)
    os.utime(checkpoint / STATE, (1e9, 1e9))
    folder, _ = serve(run)
    with pytest.raises(OSError, match="Input/output"):
        os.listdir(folder / "checkpoint-1")
    (checkpoint / STATE).touch()
    wait_until(lambda: os.access(folder / "checkpoint-1/config.json", os.F_OK))
    assert_weights(folder / "checkpoint-1")


def test_damaged_checkpoint_spoils_no_other(serve, run):
    save(run, 1, OTHER)
    (save(run, 2) / RANK_1).write_bytes(b"damage" * 1000)
    folder, _ = serve(run)
    with pytest.raises(OSError, match="Input/output"):
        os.listdir(folder / "checkpoint-2")
    assert_weights(folder / "checkpoint-1", answer(OTHER))


def test_idle_checkpoints_close_and_open_again(serve, run):
    names = [save(run, step).name for step in range(12)]
    folder, daemon = serve(run)
    assert not open_sources(daemon, run)
    for name in names:
        assert "model.safetensors" in os.listdir(folder / name)
    wait_until(lambda: len(open_sources(daemon, run)) <= 4)
    for name in names:
        assert_weights(folder / name)


@pytest.mark.parametrize("link", ["latest", "best"])
def test_link_holds_still_between_the_shards_of_one_load(serve, run, link):
    save(run, 1, best_model_checkpoint="out/checkpoint-1")
    folder, _ = serve(run, *SHARDED)
    first, *rest = sorted((folder / link).glob("model-*.safetensors"))
    tensors = casecheck.load(first)
    save(run, 2, OTHER, best_model_checkpoint="out/checkpoint-2")
    wait_until(lambda: link_for_others(folder / link) == "checkpoint-2")
    with ThreadPoolExecutor(2) as threads:
        for shard in threads.map(casecheck.load, rest):
            tensors |= shard
    assert rest
    assert tensors == casecheck.load(answer(SAMPLE))
    if link == "latest":
        wait_until(lambda: os.readlink(folder / link) == "checkpoint-2")


def test_load_fails_if_its_checkpoint_is_saved_again_between_shards(serve, run):
    save(run, 1)
    folder, _ = serve(run, *SHARDED)
    first, second, *_ = sorted((folder / "checkpoint-1").glob("model-*.safetensors"))
    first.read_bytes()
    save(run, 1)
    with pytest.raises(OSError, match="Input/output"):
        second.read_bytes()


def test_readers_get_right_bytes_or_errors_while_the_run_churns(serve, run, tmp_path):
    cases = (SAMPLE, OTHER)
    save(run, 0)
    save(run, 1, OTHER)
    folder, _ = serve(run, "--plain")
    right = [(folder / f"checkpoint-{step}/model.safetensors").read_bytes() for step in (0, 1)]
    assert [tensors_of(data, tmp_path) for data in right] == [casecheck.load(answer(case)) for case in cases]
    finished = threading.Event()

    def read():
        reads = 0
        while not finished.is_set():
            for name in os.listdir(folder):
                with contextlib.suppress(OSError):
                    data = (folder / name / "model.safetensors").read_bytes()
                    assert data in right if name == "latest" else data == right[int(name.split("-")[1]) % 2]
                    reads += 1
        return reads

    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(read) for _ in range(3)]
        try:
            for step in range(2, 30):
                save(run, step, cases[step % 2])
                save(run, step - 1, cases[(step - 1) % 2])
                (run / f"checkpoint-{step - 2}").rename(tmp_path / "old")
                shutil.rmtree(tmp_path / "old")
        finally:
            finished.set()
        assert sum(reader.result() for reader in readers)


def test_thousand_checkpoints_list_without_opening_any(serve, run):
    state = (SAMPLE / "checkpoint" / STATE).read_bytes()
    for step in range(1000):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}" / STATE).write_bytes(state)
    folder, daemon = serve(run)
    assert os.listdir(folder) == [f"checkpoint-{step}" for step in range(1000)] + ["latest"]
    assert not open_sources(daemon, run)


def test_info_lists_step_metric_size_and_state(ckptfs, run):
    log = [{"step": step, "eval_loss": 1.0, "eval_accuracy": step / 10} for step in (1, 2, 3)]
    (save(run, 1) / RANK_1).unlink()
    save(run, 2, OTHER)
    save(run, 3, log_history=log, best_metric=0.2, best_model_checkpoint="checkpoint-2")
    (save(run, 4) / STATE).unlink()
    info = json.loads(ckptfs("info", "--json", run).stdout)
    assert (info["checkpoint"], info["metric"]) == (str(run / "checkpoint-3"), "eval_accuracy")
    assert [(each["step"], each["metric"], each["state"], each["is_best"]) for each in info["checkpoints"]] == [
        (1, 0.1, "unreadable", False),
        (2, 0.2, "whole", True),
        (3, 0.3, "whole", False),
        (4, None, "unfinished", False),
    ]
    for each in info["checkpoints"]:
        assert each["bytes"] == sum(path.stat().st_size for path in (run / each["name"]).rglob("*") if path.is_file())
    text = ckptfs("info", run).stdout.decode()
    assert all(words in text for words in ("eval_accuracy", "whole, best", "whole, latest", "rank 1 of 3 is missing"))
    (run / "checkpoint-3" / RANK_1).unlink()
    assert "whole, best" in ckptfs("info", run, status=3).stdout.decode()


@pytest.mark.parametrize("late", [".", RANK_1, STATE])
def test_wait_outlasts_a_save(run, tmp_path, late):
    checkpoint = save(run, 2)
    (checkpoint / late).rename(tmp_path / "late")
    with subprocess.Popen([BINARY, "export", checkpoint, tmp_path / "model", "--wait", "60"]) as export:
        with pytest.raises(subprocess.TimeoutExpired):
            export.wait(timeout=0.3)
        (tmp_path / "late").rename(checkpoint / late)
    assert export.returncode == 0
    assert_weights(tmp_path / "model")


def test_wait_mounts_a_run_at_its_first_checkpoint(run, mount_point):
    folder = mount_point()
    with subprocess.Popen([BINARY, "mount", run, folder, "--wait", "60"]) as mounting:
        save(run, 1)
    assert mounting.returncode == 0
    assert_weights(folder / "latest")


def test_wait_gives_up_and_does_not_wait_for_damage(ckptfs, run):
    ckptfs("info", run, "--wait", "0.2", status=3)
    checkpoint = save(run, 1)
    (checkpoint / RANK_1).unlink()
    assert "rank 1 of 3 is missing" in ckptfs("info", checkpoint, "--wait", "0.2", status=3).stderr
    (checkpoint / "latest").write_text("global_step2", encoding="utf-16")
    ckptfs("info", checkpoint, "--wait", "1000", status=1)
