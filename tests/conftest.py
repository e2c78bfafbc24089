"""Fixtures that drive the real binary: build/ckptfs, or the one that $CKPTFS names."""

import itertools
import subprocess

import pytest

pytest.register_assert_rewrite("support")

from support import BINARY, SAMPLE, copy_folder  # noqa: E402


@pytest.fixture(scope="session")
def ckptfs():
    """Runs a command, checks its exit status, and returns it. Standard error is text; standard output is bytes."""

    def run(*arguments, status=0, **settings):
        result = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, timeout=120, **settings)
        result.stderr = result.stderr.decode(errors="replace")
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def mount_point(tmp_path):
    """Makes empty folders, and at teardown detaches whatever is mounted on them, even while it is mapped."""
    made = []

    def make(name=None):
        made.append(tmp_path / (name or f"mount-{len(made)}"))
        made[-1].mkdir()
        return made[-1]

    yield make
    for folder in made:
        subprocess.run(["fusermount3", "-u", "-z", "-q", folder], check=False)
        assert not folder.is_mount()


@pytest.fixture
def mount(ckptfs, mount_point):
    def run(source, *options):
        folder = mount_point()
        ckptfs("mount", source, folder, *options)
        return folder

    return run


@pytest.fixture
def export(ckptfs, tmp_path):
    folders = (tmp_path / f"export-{number}" for number in itertools.count())

    def run(source, *options):
        folder = next(folders)
        ckptfs("export", source, folder, *options)
        return folder

    return run


@pytest.fixture
def sample(tmp_path):
    """A copy of a ZeRO-3 checkpoint of three ranks, for a test to change."""
    return copy_folder(SAMPLE / "checkpoint", tmp_path / "source/checkpoint-2")


@pytest.fixture
def one_thread():
    """torch then sums in the order that a training rank does, and cuts no tensor into odd lengths."""
    import torch  # here, since most tests start faster without it

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
