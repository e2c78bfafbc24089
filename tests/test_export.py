"""An export is all or nothing, and overwrites nothing."""

import json
import os
import re
import resource
import signal
import subprocess

import pytest
from support import BINARY, SAMPLE, assert_weights, contents, wait_until
from terminal import shown_on_terminal

SOURCE = SAMPLE / "checkpoint"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model"


@pytest.fixture
def unfinished_export(tmp_path, target):
    """Stopped part of the way through a gigabyte, whose source is a hole."""
    size, source = 1 << 30, tmp_path / "large.safetensors"
    header = json.dumps({"weight": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    source.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(source, 8 + len(header) + size)

    def restore_signals():  # a shell has background jobs ignore some
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen([BINARY, "export", source, target, "--threads", "1"], preexec_fn=restore_signals) as process:
        try:
            wait_until(lambda: any(target.parent.glob(".*/model.safetensors")))
            process.send_signal(signal.SIGSTOP)
            assert not target.exists()
            yield process
        finally:
            process.kill()


def test_export_makes_its_parents_or_fills_an_empty_folder(ckptfs, target):
    for folder in (target / "a/b", target.parent / "empty"):
        (target.parent / "empty").mkdir(exist_ok=True)
        ckptfs("export", SOURCE, f"{folder}/")
        assert_weights(folder)
    assert sorted(os.listdir(target.parent)) == ["empty", "model"]


@pytest.mark.parametrize("existing", ["model/.hidden", "model"])
def test_export_overwrites_nothing(ckptfs, target, existing):
    (target.parent / existing).parent.mkdir(exist_ok=True)
    (target.parent / existing).write_text("mine")
    assert str(target) in ckptfs("export", SOURCE, target, status=1).stderr
    assert contents(target.parent) == {existing: b"mine"}


def test_export_does_not_write_into_the_checkpoint(ckptfs, sample):
    assert "inside the checkpoint" in ckptfs("export", sample, sample / "merged/model", status=1).stderr
    assert sorted(os.listdir(sample)) == sorted(os.listdir(SOURCE))


def test_export_may_go_beside_a_lone_file(ckptfs, target):
    source = target.parent.parent / "weights.safetensors"
    source.write_bytes((SAMPLE / "hub/model.safetensors").read_bytes())
    ckptfs("export", source, target)
    assert_weights(target)


def test_failed_write_leaves_nothing(ckptfs, target):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    message = ckptfs("export", SOURCE, target, status=1, preexec_fn=limit_file_size).stderr
    assert "model.safetensors: File too large" in message
    assert not os.listdir(target.parent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_export_leaves_nothing(unfinished_export, target, number):
    unfinished_export.send_signal(number)
    unfinished_export.send_signal(signal.SIGCONT)
    assert unfinished_export.wait(30) == -number
    assert not os.listdir(target.parent)


def test_second_export_waits_its_turn_and_clears_a_killed_one(ckptfs, unfinished_export, target):
    assert "another export" in ckptfs("export", SOURCE, target, status=1).stderr
    unfinished_export.kill()
    unfinished_export.wait()
    ckptfs("export", SOURCE, target)
    assert_weights(target)
    assert os.listdir(target.parent) == [target.name]


def test_progress_shows_only_on_a_terminal(ckptfs, tmp_path):
    assert "\r" not in ckptfs("export", SAMPLE / "checkpoint", tmp_path / "piped").stderr
    assert re.search(r"\r\w+ \[", shown_on_terminal("export", SAMPLE / "checkpoint", tmp_path / "watched"))
