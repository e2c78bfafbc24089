"""A checkpoint in S3, behind `rclone mount`."""

import os
import re
import resource
import shutil
import time

import casecheck
import numpy
import pytest
import safetensors.numpy
from object_store import ObjectStore
from support import CASES, ROOT, SAMPLE, assert_weights, contents, wait_until

SOURCE = SAMPLE / "checkpoint"
DCP = CASES / "dcp-w2-zstd"
TAGS = CASES / "zero2-w2-bf16-two-tags"
MANY_RANKS = CASES / "zero3-w8-fp32-tiny-tensors"
FORGETFUL = ("--dir-cache-time", "0s", "--attr-timeout", "0s")


def recommended_flags():
    manual = (ROOT / "man/ckptfs-storage.7.md").read_text().replace("\\\n", "")
    return [flag for flag in re.search(r"rclone mount \S+ \S+ (.*)", manual)[1].split() if flag != "--daemon"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    bucket = tmp_path_factory.mktemp("bucket")
    for name, source in (("run/checkpoint-2", SAMPLE), ("dcp", DCP), ("tags", TAGS), ("ranks", MANY_RANKS)):
        shutil.copytree(source / "checkpoint", bucket / name)
    server = ObjectStore()
    server.rclone("copy", bucket, "store:bucket")
    yield server
    server.close()


@pytest.fixture
def bucket(store, mount_point, tmp_path):
    """Mounts the bucket with the given flags."""
    return lambda *flags: store.mounted("store:bucket", mount_point(), "--cache-dir", tmp_path / "cache", *flags)


@pytest.mark.parametrize("is_recommended", [pytest.param(False, marks=pytest.mark.slow), True])
def test_mount_and_export_give_the_right_bytes(bucket, mount, export, is_recommended):
    with bucket(*(recommended_flags() if is_recommended else ())) as remote:
        for name, case in (("run/checkpoint-2", SAMPLE), ("dcp", DCP)):
            exported = export(remote / name)
            assert_weights(exported, case / "hub/model.safetensors")
            assert contents(mount(remote / name, "--plain")) == contents(exported)


def test_a_run_shows_each_checkpoint_as_it_is_uploaded(store, bucket, mount):
    with bucket(*recommended_flags(), "--dir-cache-time", "1s") as remote:
        folder = mount(remote / "run")
        assert_weights(folder / "checkpoint-2")
        store.rclone("copy", DCP / "checkpoint", "store:bucket/run/checkpoint-3")
        wait_until(lambda: "checkpoint-3" in os.listdir(folder))
        assert_weights(folder / "checkpoint-3", DCP / "hub/model.safetensors")


@pytest.mark.slow
def test_a_load_outlasts_new_times_on_the_folders(bucket, mount):
    """rclone 1.60 dates a folder by when it was last listed."""
    with bucket(*FORGETFUL) as remote:
        folder = mount(remote / "tags", "--tag", "all", "--base", TAGS / "hub", "--max-shard-size", "4KB") / "latest"
        first, *rest = sorted(folder.glob("*.safetensors"))
        tensors = casecheck.load(first)
        for shard in rest:
            tensors |= casecheck.load(shard)
        assert rest and tensors == casecheck.load(TAGS / "hub/model.safetensors")


def test_a_checkpoint_with_no_mark_is_dated_by_its_files(store, bucket, mount, tmp_path):
    (tmp_path / "step-1").mkdir()
    shutil.copyfile(SAMPLE / "hub/model.safetensors", tmp_path / "step-1/model.safetensors")
    os.utime(tmp_path / "step-1/model.safetensors", (time.time() - 60,) * 2)
    store.rclone("copy", tmp_path / "step-1", "store:bucket/unmarked/step-1")
    with bucket(*FORGETFUL) as remote:
        assert_weights(mount(remote / "unmarked", "--tag", "all") / "step-1")


@pytest.mark.slow
def test_more_ranks_than_descriptors(ckptfs, bucket, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    with bucket(*recommended_flags()) as remote:
        ckptfs("export", remote / "ranks", tmp_path / "model", "--threads", "1", preexec_fn=limit)
    assert_weights(tmp_path / "model", MANY_RANKS / "expected.safetensors")


def upload_large(store, path, value):
    """Larger than what rclone fetches ahead of a reader, when it has no buffer."""
    safetensors.numpy.save_file({f"w{i}": numpy.full(1 << 20, value + i, numpy.uint8) for i in range(24)}, path)
    os.utime(path, (value * 1e8,) * 2)
    store.rclone("copy", path, "store:bucket")


@pytest.mark.slow
def test_the_recommended_flags_fetch_in_large_ranges(store, bucket, export, tmp_path):
    upload_large(store, tmp_path / "large.safetensors", 1)
    with bucket(*recommended_flags()) as remote:
        before = store.fetches
        assert_weights(export(remote / "large.safetensors"), tmp_path / "large.safetensors")
    assert 1 <= store.fetches - before <= 8


@pytest.mark.parametrize("command", ["export", pytest.param("cat", marks=pytest.mark.slow)])
def test_an_object_that_is_replaced_gives_no_mix(ckptfs, store, bucket, tmp_path, command):
    """An export must notice even if the kernel goes on trusting the old attributes."""
    path, operand = tmp_path / f"{command}.safetensors", {"export": tmp_path / "out", "cat": "model.safetensors"}
    upload_large(store, path, 1)
    trusting = ("--attr-timeout", "1h") if command == "export" else ()
    with bucket(*recommended_flags(), "--buffer-size", "0", *trusting) as remote:
        ckptfs("info", remote / path.name)  # leaves the start in rclone's cache
        time.sleep(1)  # S3 dates an object in whole seconds
        upload_large(store, path, 2)
        said = ckptfs(command, remote / path.name, operand[command], status=3).stderr
    assert "changed after it was opened" in said
    assert not (tmp_path / "out").exists()


def test_an_export_onto_it_is_refused_and_a_mount_can_be_uploaded(ckptfs, store, bucket, mount, export, tmp_path):
    with bucket("--vfs-cache-mode", "writes") as remote:
        before = os.listdir(remote)
        assert "rclone copy" in ckptfs("export", SOURCE, remote / "new/model", status=1).stderr
        assert os.listdir(remote) == before
    store.rclone("copy", mount(SOURCE, "--plain"), "store:bucket/model")
    store.rclone("copy", "store:bucket/model", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(export(SOURCE))
