"""info, cat and unmount, and the exit status and message of each kind of failure."""

import json
import mmap
import os
import shutil
import subprocess
from functools import partial

import casecheck
import pytest
from support import BINARY, RANK_1, SAMPLE, assert_weights, facts

SOURCE = SAMPLE / "checkpoint"


def test_info_describes_the_checkpoint(ckptfs, mount):
    hub = casecheck.load(SAMPLE / "hub/model.safetensors")
    info = json.loads(ckptfs("info", SOURCE, "--json", "--tensors").stdout)
    assert (info["format"], info["ranks"], info["step"], info["dtype"]) == ("DeepSpeed ZeRO-3", 3, 2, "bf16")
    assert info["bytes"] == sum(len(tensor.data) for tensor in hub.values())
    assert {t["name"]: tuple(t["shape"]) for t in info["tensors"]} == {name: t.shape for name, t in hub.items()}
    assert [group["tensor_count"] for group in info["param_groups"]] == list(map(len, facts(SAMPLE)["param_groups"]))
    assert info["config"] == str(SOURCE / "config.json")

    text = ckptfs("info", SOURCE, "--tensors").stdout.decode()
    assert "DeepSpeed ZeRO-3, 3 ranks, step 2" in text and all(name in text for name in hub)

    folder = mount(SOURCE)
    assert ".ckptfs" not in os.listdir(folder)
    assert (folder / ".ckptfs/info.json").read_bytes() == ckptfs("info", SOURCE, "--json").stdout


def test_cat_streams_one_file(ckptfs, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(ckptfs("cat", SOURCE, "model.safetensors").stdout)
    assert_weights(tmp_path)
    assert ckptfs("cat", SOURCE, "./tokenizer.json").stdout == (SOURCE / "tokenizer.json").read_bytes()
    assert json.loads(ckptfs("cat", SOURCE, "param_groups/groups.json").stdout)


@pytest.mark.parametrize("name", ["training_args.bin", "param_groups", "../checkpoint/latest", "config.json/x"])
def test_cat_gives_only_the_model_folders_files(ckptfs, name):
    result = ckptfs("cat", SOURCE, name, status=1)
    assert name in result.stderr and not result.stdout


def test_cat_fails_when_its_output_does():
    with open("/dev/full", "wb") as full:
        result = subprocess.run([BINARY, "cat", SOURCE, "model.safetensors"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"No space left" in result.stderr


def test_mount_reports_in_one_line(ckptfs, mount_point):
    result = ckptfs("mount", SOURCE, mount_point())
    (line,) = result.stderr.splitlines()
    assert all(fact in line for fact in ("ZeRO-3", "3 ranks", "step 2", "bf16", "12.5 kB", "config"))
    assert not result.stdout


@pytest.mark.parametrize("name", ["plain", "new\nline"], ids=ascii)
def test_unmount_names_who_keeps_it_busy(ckptfs, mount_point, name):
    folder = mount_point(name)
    ckptfs("mount", SOURCE, folder)
    with subprocess.Popen(["cat"], cwd=folder, stdin=subprocess.PIPE) as visitor:
        assert f"cat (pid {visitor.pid})" in ckptfs("unmount", folder, status=1).stderr
    with open(folder / "model.safetensors", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY):
        assert f"(pid {os.getpid()})" in ckptfs("unmount", folder, status=1).stderr
    assert_weights(folder)
    ckptfs("unmount", folder)
    assert "is not a ckptfs mount" in ckptfs("unmount", folder, status=1).stderr


def test_mount_needs_a_folder_that_hides_no_source(ckptfs, mount_point):
    folder = mount_point()
    assert "make the folder first" in ckptfs("mount", SOURCE, folder / "absent", status=1).stderr
    ckptfs("export", SOURCE, folder)
    assert "would hide" in ckptfs("mount", folder, folder, status=1).stderr


DAMAGE = {
    "missing": (os.unlink, "rank 1 of 3 is missing"),
    "short": (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
    "empty": (lambda path: os.truncate(path, 0), "is empty"),
    "not downloaded": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
}


@pytest.mark.parametrize("command", ["mount", "export"])
@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_incomplete_checkpoint_exits_3_and_names_the_file(ckptfs, mount_point, sample, command, damage, cause):
    damage(sample / RANK_1)
    folder = mount_point()
    message = ckptfs(command, sample, folder, status=3).stderr
    assert cause in message and (sample / RANK_1).name in message
    assert not os.listdir(folder)


def test_unknown_folder_says_what_it_holds_and_what_was_wanted(ckptfs, tmp_path):
    (tmp_path / "notes.txt").touch()
    message = ckptfs("info", tmp_path, status=1).stderr
    assert "notes.txt" in message and ".metadata" in message
    assert "absent: No such file" in ckptfs("info", tmp_path / "absent", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a command"),
        (["merge", "a", "b"], "merge is not a command"),
        (["export", SOURCE], "usage: ckptfs export SRC DIR"),
        (["info", SOURCE, "--colour"], "--colour is not an option"),
        (["info", SOURCE, "--dtype"], "--dtype needs a value"),
        (["info", SOURCE, "--dtype", "int8"], "not 'int8'"),
        (["info", SOURCE, "--threads", "0"], "not '0'"),
        (["info", SOURCE, "--max-shard-size", "5 parsecs"], "not '5 parsecs'"),
        (["info", SOURCE, "-f"], "info has no option --foreground"),
        (["mount", SOURCE, ".", "-o", "colour"], "colour"),
    ],
)
def test_wrong_usage_exits_2(ckptfs, mount_point, arguments, cause):
    result = ckptfs(*arguments, status=2, cwd=mount_point())
    assert cause in result.stderr and not result.stdout


def test_help_and_version(ckptfs):
    assert b"ckptfs unmount DIR" in ckptfs("--help").stdout
    export_help = ckptfs("export", "--help").stdout
    assert b"--param-groups" in export_help and b"--foreground" not in export_help
    assert ckptfs("--version").stdout.startswith(b"ckptfs 0.")


def test_mount_works_with_its_standard_streams_closed(ckptfs, mount_point, tmp_path):
    source = shutil.copy(SAMPLE / "hub/model.safetensors", tmp_path)
    for last in range(3):
        folder = mount_point()
        ckptfs("mount", source, folder, preexec_fn=partial(os.closerange, 0, last + 1))
        assert_weights(folder)
