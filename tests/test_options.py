"""Each option does what the manual says."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from support import BINARY, CASES, RANK_1, SAMPLE, assert_weights, contents, copy_folder, edit_json, wait_until

TWO_TAGS = CASES / "zero2-w2-bf16-two-tags"
NO_CONFIG = CASES / "zero3-w2-bf16-trainer-noconfig"
NO_FROZEN = CASES / "zero2-w2-bf16-exclude-frozen"
EMA = CASES / "dcp-w2-app-state-ema"


def weights(folder):
    return load_file(folder / "model.safetensors")


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("auto", "bfloat16"), ("master", "float32"), ("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")],
)
def test_dtype_rounds_the_masters_once(mount, name, dtype):
    folder = mount(SAMPLE / "checkpoint", "--dtype", name, "--names", "trained")
    masters = load_file(SAMPLE / "expected.safetensors")
    wanted = {name: master.to(getattr(torch, dtype)) for name, master in masters.items()}
    torch.testing.assert_close(weights(folder), wanted, rtol=0, atol=0)
    assert config(folder)["dtype"] == dtype


@pytest.mark.parametrize("command", ["mount", "export"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fp16_overflow_is_refused(ckptfs, mount_point, tmp_path, command, dtype):
    values = torch.zeros(1 << 20, dtype=dtype)
    values[-3] = -65520
    torch.save({"fine.weight": torch.ones(3), "large.weight": values}, tmp_path / "model.pt")
    folder = mount_point()
    message = ckptfs(command, tmp_path / "model.pt", folder, "--dtype", "fp16", status=1).stderr
    assert "large.weight" in message and "--dtype bf16" in message
    assert not os.listdir(folder)


def test_fp16_keeps_what_is_no_overflow(mount, tmp_path):
    saved = {"edge": torch.tensor([65519.0, torch.inf, -torch.inf, torch.nan]), "count": torch.tensor([1 << 40])}
    torch.save(saved, tmp_path / "model.pt")
    served = weights(mount(tmp_path / "model.pt", "--dtype", "fp16"))
    torch.testing.assert_close(served, saved | {"edge": saved["edge"].half()}, rtol=0, atol=0, equal_nan=True)


def test_only_trained_names_keep_a_tied_copy(mount):
    hub, trained = (weights(mount(SAMPLE / "checkpoint", "--names", names)) for names in ("hub", "trained"))
    assert trained.keys() - hub.keys() == {"lm_head.weight"}


def test_tag_beats_the_latest_file(ckptfs, mount, tmp_path):
    source = copy_folder(TWO_TAGS / "checkpoint", tmp_path / "source")
    (source / "latest").write_text("global_step9")
    assert json.loads(ckptfs("info", "--json", source).stdout)["shards"].endswith("global_step9")
    assert_weights(mount(source, "--tag", "global_step10"), TWO_TAGS / "hub/model.safetensors")
    assert "global_step10" in ckptfs("info", source, "--tag", "global_step11", status=1).stderr


def test_key_picks_a_nested_model(ckptfs, mount):
    served = weights(mount(EMA / "checkpoint", "--key", "app.ema", "--names", "trained"))
    torch.testing.assert_close(served, load_file(EMA / "expected_ema.safetensors"), rtol=0, atol=0)
    assert "app.ema" in ckptfs("info", EMA / "checkpoint", "--key", "absent", status=1).stderr


@pytest.mark.parametrize("named", [".", "checkpoint-2", "checkpoint-2/global_step2"])
def test_also_finds_ranks_on_other_disks(mount, sample, tmp_path, named):
    options = []
    for rank in (1, 2):
        other = tmp_path / f"node-{rank}/checkpoint-2/global_step2"
        other.mkdir(parents=True)
        for path in list(sample.glob(f"global_step2/*_rank_{rank}_*")):
            path.rename(other / path.name)
        options += ["--also", tmp_path / f"node-{rank}" / named]
    assert_weights(mount(sample, *options))


def test_also_refuses_a_rank_of_another_checkpoint(ckptfs, sample):
    (sample / RANK_1).unlink()
    other = CASES / "zero3-w2-bf16-trainer-placeholders/checkpoint"
    assert "rank_" in ckptfs("info", sample, "--also", other, status=1).stderr


def test_frozen_weights_come_from_the_base_and_are_counted(ckptfs):
    assert "--base" in ckptfs("info", NO_FROZEN / "checkpoint", status=1).stderr
    info = json.loads(ckptfs("info", "--json", NO_FROZEN / "checkpoint", "--base", NO_FROZEN / "base").stdout)
    assert info["base"] == str(NO_FROZEN / "base") and info["tensors_from_base"] > 0


def test_base_may_be_a_name_in_the_cache(mount, tmp_path, monkeypatch):
    repository, commit = tmp_path / "home/hub/models--org--tiny", "0123456789" * 4
    copy_folder(NO_FROZEN / "base", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    assert_weights(mount(NO_FROZEN / "checkpoint", "--base", "org/tiny"), NO_FROZEN / "hub/model.safetensors")


def test_weights_mount_without_a_config(ckptfs, mount_point):
    folder = mount_point()
    assert "--config" in ckptfs("mount", NO_CONFIG / "checkpoint", folder).stderr
    assert sorted(os.listdir(folder)) == ["model.safetensors", "param_groups"]


def test_config_and_tokenizer_beat_what_is_found(mount, tmp_path):
    own = copy_folder(SAMPLE / "checkpoint", tmp_path / "own")
    edit_json(own / "config.json", note="mine", transformers_weights="old.safetensors")
    edit_json(own / "tokenizer_config.json", note="mine")
    folder = mount(SAMPLE / "checkpoint", "--config", own / "config.json", "--tokenizer", own)
    assert config(folder)["note"] == "mine" and "transformers_weights" not in config(folder)
    assert (folder / "tokenizer_config.json").read_bytes() == (own / "tokenizer_config.json").read_bytes()


def test_config_that_contradicts_the_shapes_is_not_served(mount, sample):
    edit_json(sample / "config.json", hidden_size=4096)
    assert not (mount(sample) / "config.json").exists()


def test_param_groups_show_in_a_mount_and_not_in_an_export(mount, export):
    source = SAMPLE / "checkpoint"
    whole, plain = contents(mount(source)), contents(mount(source, "--plain"))
    assert whole.keys() - plain.keys() == {
        f"param_groups/{name}" for name in ("groups.json", "group_0.safetensors", "group_1.safetensors")
    }
    assert contents(export(source)) == plain
    assert contents(export(source, "--param-groups")) == whole


def test_fstab_form_takes_every_option_through_o(ckptfs, mount_point):
    folder = mount_point()
    ckptfs(SAMPLE / "checkpoint", folder, "-o", "rw,dtype=master,names=trained,plain,max_shard_size=none,noexec")
    assert_weights(folder, SAMPLE / "expected.safetensors")
    assert not (folder / "param_groups").exists()
    assert os.statvfs(folder).f_flag & os.ST_RDONLY and os.statvfs(folder).f_flag & os.ST_NOEXEC


@pytest.mark.parametrize("ending", ["unmount", "signal"])
def test_foreground_mount_lasts_until_it_is_ended(ckptfs, mount_point, ending):
    folder = mount_point()
    with subprocess.Popen([BINARY, "mount", "-f", SAMPLE / "checkpoint", folder]) as daemon:
        try:
            wait_until(folder.is_mount)
            assert_weights(folder)
            assert daemon.poll() is None
            ckptfs("unmount", folder) if ending == "unmount" else daemon.terminate()
            assert daemon.wait(30) == 0
        finally:
            daemon.kill()
    assert os.listdir(folder) == []
