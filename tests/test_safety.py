"""A checkpoint is never run, changed or made more readable."""

import os
import pickle
import resource
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import AS_TRAINED, CASES, RANK_1, SAMPLE, assert_weights, contents, copy_folder


class Command:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch '{self.marker}'",)


@pytest.fixture
def public_source():
    """pytest's own folders are private, which would hide the modes under test."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        source = copy_folder(SAMPLE / "checkpoint", Path(folder, "checkpoint"))
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        yield source


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_calls_os_system_is_inert(export, tmp_path, is_zip):
    marker, weights = tmp_path / "marker", {"weight": torch.arange(6.0)}
    state = {"state_dict": weights, "args": Command(marker)}
    torch.save(state, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(load_file(export(tmp_path / "model.pt") / "model.safetensors"), weights)
    assert not marker.exists()
    pickle.loads(pickle.dumps(Command(marker)))
    assert marker.exists(), "the pickle would have been harmless anyway"


@pytest.mark.parametrize(
    ("restricted", "mode", "readable"),
    [
        (RANK_1, 0o644, 0o444),
        (RANK_1, 0o640, 0o440),
        (RANK_1, 0o600, 0o400),
        ("tokenizer.json", 0o600, 0o400),
        ("global_step2", 0o750, 0o440),
        ("..", 0o700, 0o400),
    ],
)
def test_nothing_is_more_readable_than_its_source(ckptfs, mount, public_source, tmp_path, restricted, mode, readable):
    (public_source / restricted).chmod(mode)
    enterable = readable | readable >> 2
    assert modes(mount(public_source)) == {readable, enterable}
    ckptfs("export", public_source, tmp_path / "model", "--param-groups", umask=0)
    assert modes(tmp_path / "model") == {readable | 0o200, enterable | 0o200}


def test_export_obeys_the_umask(ckptfs, public_source, tmp_path):
    ckptfs("export", public_source, tmp_path / "model", umask=0o077)
    assert modes(tmp_path / "model") == {0o600, 0o700}


def test_mount_is_read_only_and_has_true_attributes(mount, sample):
    for path in sample.rglob("*"):
        os.utime(path, (1e9, 1e9))
    served = mount(sample) / "model.safetensors"
    status = served.stat()
    assert (status.st_mtime, status.st_uid) == (1e9, os.geteuid())
    assert status.st_blocks == -(-len(served.read_bytes()) // 512)
    for change in (served.unlink, served.with_name("new").touch, lambda: served.write_bytes(b"")):
        with pytest.raises(OSError, match="Read-only"):
            change()
    assert contents(sample) == contents(SAMPLE / "checkpoint")


@pytest.mark.parametrize(
    "name", [SAMPLE.name, "dcp-w2-zstd", "dcp-w2-safetensors", "verl-w3-fsdp2-qwen3-tied", "hf-bin-shards"]
)
def test_a_deleted_source_still_reads(mount, tmp_path, name):
    source = copy_folder(CASES / name / "checkpoint", tmp_path / "source")
    folder = mount(source)
    shutil.rmtree(source)
    assert_weights(folder, CASES / name / "hub/model.safetensors")


def test_more_ranks_than_descriptors(ckptfs, tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))

    case = CASES / "zero3-w8-fp32-tiny-tensors"
    ckptfs(
        "export", case / "checkpoint", tmp_path / "model", *AS_TRAINED, "--threads", "1", preexec_fn=limit_descriptors
    )
    assert_weights(tmp_path / "model", case / "expected.safetensors")
