"""A source that changes under a mount gives its original bytes or an I/O error, and the log says why."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
import safetensors.numpy
from daemons import needs_root
from support import BINARY, wait_until

SHARDS, SHARD_BYTES = 24, 64 << 10
REASON = "changed after it was opened"
READ_BY_MAPPING = """
import mmap, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open(sys.argv[1], "rb") as file:
    sys.stdout.buffer.write(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)[:])
"""


def write_shards(folder, count=SHARDS):
    """Returns their paths, and the bytes with which the merged model ends."""
    weights = numpy.random.default_rng(0).integers(0, 256, (count, SHARD_BYTES), numpy.uint8)
    paths = [folder / f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    folder.mkdir()
    for i, path in enumerate(paths):
        safetensors.numpy.save_file({f"w{i:02}": weights[i]}, path)
        path.chmod(0o644)
    return paths, weights.tobytes()


def other_bytes(path):
    return path.read_bytes()[:-SHARD_BYTES] + bytes(SHARD_BYTES)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(other_bytes(path))


def replace(path):
    path.with_name("new").write_bytes(other_bytes(path))
    path.with_name("new").replace(path)


def recreate(path):
    """ext4 gives the new file the number of the old, unless that is open."""
    data = other_bytes(path)
    path.unlink()
    path.write_bytes(data)


def write_by_mapping(path):
    numpy.memmap(path, mode="r+")[-SHARD_BYTES:] = 0


def keeping_mtime(change, afterwards=lambda path: None):
    def run(path):
        before = path.stat()
        change(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        afterwards(path)

    return run


def make_private(path):
    path.chmod(0o600)


def rename(path):
    path.rename(path.with_name("moved"))


def link(path):
    os.link(path, path.with_name("linked"))


WRITES = {
    "overwritten": overwrite,
    "truncated": lambda path: os.truncate(path, 100),
    "overwritten, mtime kept": keeping_mtime(overwrite),
    "written by a mapping, mtime kept": keeping_mtime(write_by_mapping),
    "as by cp -p": keeping_mtime(lambda path: path.write_bytes(other_bytes(path)), make_private),
    "overwritten, mtime kept, deleted": keeping_mtime(overwrite, os.unlink),
    "overwritten, mtime kept, linked": keeping_mtime(overwrite, link),
}
REMOVALS = {
    "deleted": os.unlink,
    "renamed": rename,
    "replaced": replace,
    "replaced, mtime kept": keeping_mtime(replace),
    "made anew, mtime kept": keeping_mtime(recreate, make_private),
    "linked, and both deleted": lambda path: (link(path), path.unlink(), path.with_name("linked").unlink()),
}
RELABELLINGS = {
    "chmod": make_private,
    "chmod to the same mode": lambda path: path.chmod(0o644),
    "linked": link,
    "renamed and back": lambda path: (rename(path), path.with_name("moved").rename(path)),
}


@pytest.fixture
def serve(mount_point, tmp_path):
    """Mounts in the background with a log file. At the end, the daemon must still answer."""
    folder = mount_point()

    def run(source, descriptors=None):
        def limit():
            if descriptors:
                resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

        with open(tmp_path / "log", "w") as log:
            subprocess.run([BINARY, "mount", source, folder], stderr=log, check=True, preexec_fn=limit)
        return folder / "model.safetensors"

    yield run
    os.statvfs(folder)


def by_read(path):
    """None for an I/O error."""
    try:
        return path.read_bytes()
    except OSError as error:
        assert error.errno == errno.EIO
        return None


def by_mapping(path):
    result = subprocess.run([sys.executable, "-IS", "-c", READ_BY_MAPPING, path], stdout=subprocess.PIPE, timeout=60)
    assert result.returncode in (0, -signal.SIGBUS)
    return None if result.returncode else result.stdout


def outcome(got, answer):
    return "error" if got is None else "original" if got.endswith(answer) else "wrong bytes"


@pytest.mark.parametrize("read", [by_read, by_mapping])
@pytest.mark.parametrize("name", WRITES | REMOVALS | RELABELLINGS)
def test_a_source_that_is_held_open(serve, tmp_path, name, read):
    paths, answer = write_shards(tmp_path / "source", 3)
    served = serve(tmp_path / "source")
    (WRITES | REMOVALS | RELABELLINGS)[name](paths[1])
    assert outcome(read(served), answer) == ("error" if name in WRITES else "original")
    assert (f"{paths[1]}: {REASON}" in (tmp_path / "log").read_text()) == (name in WRITES)


@pytest.mark.parametrize("name", WRITES | REMOVALS | RELABELLINGS)
def test_a_source_past_the_descriptor_budget(serve, tmp_path, name):
    paths, answer = write_shards(tmp_path / "source")
    served = serve(tmp_path / "source", descriptors=SHARDS)
    (WRITES | REMOVALS | RELABELLINGS)[name](paths[-1])
    assert outcome(by_read(served), answer) == ("original" if name in RELABELLINGS else "error")
    assert (paths[-1].name in (tmp_path / "log").read_text()) == (name not in RELABELLINGS)


@pytest.mark.parametrize("name", ["chmod", "linked", "renamed", "as by cp -p"])
def test_an_open_file_of_a_run(serve, tmp_path, name):
    (tmp_path / "run").mkdir()
    paths, answer = write_shards(tmp_path / "run/checkpoint-1", 3)
    paths[0].with_name("trainer_state.json").write_text("{}")
    folder = serve(tmp_path / "run").parent
    with open(folder / "latest/model.safetensors", "rb") as file:
        (WRITES | REMOVALS | RELABELLINGS)[name](paths[1])
        os.listdir(folder)
        got = by_read(SimpleNamespace(read_bytes=file.read))
    assert outcome(got, answer) == ("error" if name in WRITES else "original")


def test_an_error_is_not_undone_by_restoring_the_mtime(serve, tmp_path):
    paths, _ = write_shards(tmp_path / "source", 3)
    served = serve(tmp_path / "source")
    keeping_mtime(lambda path: (write_by_mapping(path), by_read(served)), os.unlink)(paths[1])
    assert by_read(served) is None


def test_the_reason_reaches_standard_error_in_the_foreground(mount_point, tmp_path):
    paths, _ = write_shards(tmp_path / "source", 3)
    folder = mount_point()
    with subprocess.Popen([BINARY, "mount", "-f", tmp_path / "source", folder], stderr=subprocess.PIPE) as daemon:
        try:
            wait_until(folder.is_mount)
            overwrite(paths[0])
            assert all(by_read(folder / "model.safetensors") is None for _ in range(100))
        finally:
            daemon.terminate()
        assert 1 <= daemon.stderr.read().decode().count(f"{paths[0]}: {REASON}") < 100


@pytest.mark.parametrize("name", ["overwritten, mtime kept", "as by cp -p", "truncated", "chmod", "deleted"])
def test_readers_that_race_with_a_change_see_no_new_byte(serve, tmp_path, name):
    paths, answer = write_shards(tmp_path / "source")
    served = serve(tmp_path / "source")
    size, is_over, have_started = served.stat().st_size, threading.Event(), threading.Barrier(5)

    def keep_reading(_):
        outcomes = set()
        with open(os.open(served, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            have_started.wait()
            while not is_over.is_set() or not outcomes:
                for start in range(0, len(answer), SHARD_BYTES):
                    try:
                        got = os.pread(file.fileno(), SHARD_BYTES, size - len(answer) + start)
                    except OSError as error:
                        assert error.errno == errno.EIO
                        got = None
                    outcomes.add(outcome(got, answer[start : start + SHARD_BYTES]))
        return outcomes

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(keep_reading, range(4))
        try:
            have_started.wait()
            for path in paths:
                (WRITES | REMOVALS | RELABELLINGS)[name](path)
        finally:
            is_over.set()
        assert set().union(*results) <= ({"original", "error"} if name in WRITES else {"original"})


@needs_root
@pytest.mark.skipif(not os.path.exists("/dev/loop-control"), reason="this kernel has no loop devices")
def test_a_write_in_the_second_of_the_last_is_noticed(serve, tmp_path):
    """Small inodes have times in whole seconds, as Lustre's do."""
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-I", "128", image, "8M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    try:
        paths, _ = write_shards(disk / "source", 3)
        served = serve(disk / "source")
        assert paths[1].stat().st_ctime_ns % 10**9 == 0
        overwrite(paths[1])
        assert by_read(served) is None
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
