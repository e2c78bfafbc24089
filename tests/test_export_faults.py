"""An export that is killed, fills its disk or meets a failed call leaves nothing that looks whole."""

import os
import random
import shutil
import subprocess
import time

import pytest
from exporting import calls_below, save_flat, with_fault
from support import BINARY, SAMPLE, contents


class Trial:
    """A target beside files of the user's, which is put back as it was for each try."""

    def __init__(self, ckptfs, folder, source, *options):
        self.ckptfs, self.above, self.log = ckptfs, folder / "out", folder / "log"
        self.target = self.above / "new/model"
        self.arguments = ["export", source, self.target, *options]
        self.reset()
        ckptfs(*self.arguments)
        self.expected = contents(self.target)

    def reset(self):
        shutil.rmtree(self.above, ignore_errors=True)
        self.above.mkdir()
        (self.above / "notes").write_text("mine")

    def calls(self):
        self.reset()
        return calls_below(self.above, self.log, self.arguments)

    def visible(self):
        return sorted(path.name for path in self.target.parent.glob("[!.]*"))

    def assert_recovers(self):
        assert self.visible() in ([], ["model"])
        if not self.target.exists():
            self.ckptfs(*self.arguments)
        assert contents(self.target) == self.expected
        assert os.listdir(self.target.parent) == ["model"]
        assert (self.above / "notes").read_text() == "mine"


@pytest.fixture
def trial(ckptfs, tmp_path):
    return Trial(ckptfs, tmp_path, SAMPLE / "checkpoint", "--param-groups")


def test_everything_is_flushed_before_the_folder_appears_and_its_name_after(trial):
    calls = trial.calls()
    (rename,) = [index for index, (name, _, _) in enumerate(calls) if name.startswith("rename")]
    flushed = [line.partition("<")[2].partition(">")[0] for name, _, line in calls[:rename] if name == "fsync"]
    inside = {path.partition("ckptfs-partial-")[2][16:] for path in flushed if "ckptfs-partial-" in path}
    assert inside == {"", "/param_groups", *(f"/{name}" for name in trial.expected)}
    assert str(trial.above) in flushed
    assert any(name == "fsync" and f"<{trial.target.parent}>" in line for name, _, line in calls[rename:])


@pytest.mark.parametrize(("errno", "words"), [("EIO", "Input/output error"), ("ENOSPC", "Free some space")])
def test_each_write_fails_in_turn(trial, errno, words):
    def is_write(name, line):
        is_of_file = any(file in line for file in trial.expected)
        return is_of_file if name in ("openat", "close") else name not in ("unlinkat", "write")

    calls = [(name, number, line) for name, number, line in trial.calls() if is_write(name, line)]
    assert {"pwrite64", "fsync", "ftruncate", "mkdirat", "close"} <= {name for name, _, _ in calls}
    for call in calls if errno == "EIO" else calls[::4]:
        trial.reset()
        result = with_fault(trial.log, trial.arguments, call, f"error={errno}")
        assert result.returncode == 1 and words in result.stderr and "cannot write" in result.stderr, call
        assert not list(trial.target.parent.glob("*")), call
        trial.assert_recovers()


def test_empty_target_survives_a_failure_of_the_last_flush(trial):
    def prepare():
        trial.reset()
        trial.target.mkdir(mode=0o700, parents=True)

    prepare()
    last = [call for call in calls_below(trial.above, trial.log, trial.arguments) if call[0] == "fsync"][-1]
    assert trial.target.stat().st_mode & 0o777 == 0o700
    prepare()
    assert with_fault(trial.log, trial.arguments, last, "error=EIO").returncode == 1
    assert os.listdir(trial.target.parent) == ["model"] and not os.listdir(trial.target)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_killed_at_each_call(trial, stride):
    for call in trial.calls()[::-stride]:
        trial.reset()
        assert with_fault(trial.log, trial.arguments, call, "signal=KILL").returncode == -9, call
        trial.assert_recovers()


def test_killed_while_clearing_what_a_killed_one_left(trial):
    last_write = [call for call in trial.calls() if call[0] == "pwrite64"][-1]

    def prepare():
        trial.reset()
        with_fault(trial.log, trial.arguments, last_write, "signal=KILL")

    prepare()
    removals = [call for call in calls_below(trial.above, trial.log, trial.arguments) if call[0] == "unlinkat"]
    for call in removals[:-2:3]:
        prepare()
        assert with_fault(trial.log, trial.arguments, call, "signal=KILL").returncode == -9, call
        trial.assert_recovers()


@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_killed_at_random_times(ckptfs, tmp_path, kills):
    source = save_flat(tmp_path / "model.pt", mib=12)
    trial, chance = Trial(ckptfs, tmp_path, source, "--threads", "4"), random.Random(kills)
    before, patience, killed = source.read_bytes(), 0.02, 0
    while killed < kills:
        trial.reset()
        with subprocess.Popen([BINARY, *trial.arguments], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not trial.target.parent.exists():
                time.sleep(0.0002)
            time.sleep(chance.uniform(0, patience))
            process.kill()
        killed += process.returncode == -9
        patience *= 1.05 if process.returncode else 0.7  # so that the kills span the export on any machine
        trial.assert_recovers()
    assert source.read_bytes() == before


def in_namespace(script, *arguments):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, BINARY, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_full_disk(export, tmp_path):
    """From no room at all, past room for the bytes but not for their pages, to just enough."""
    disk, whole = tmp_path / "disk", export(SAMPLE / "checkpoint")
    disk.mkdir()
    pages = sum(-(-len(data) // os.sysconf("SC_PAGESIZE")) for data in contents(whole).values())
    script = """mount -t tmpfs -o nr_blocks=$4 tmpfs "$2" && echo mine > "$2/notes" || exit
        "$0" export "$1" "$2/model"; echo $? $(ls -A "$2") $(cat "$2/notes")
        mount -o remount,size=9m "$2" && { [ -d "$2/model" ] || "$0" export "$1" "$2/model"; }
        diff -r "$2/model" "$3"
    """
    messages = ""
    for free in (0, pages // 2, pages - 2, pages - 1, pages):
        result = in_namespace(script, SAMPLE / "checkpoint", disk, whole, str(free + 1))
        assert result.returncode == 0, result.stderr
        assert result.stdout == ("0 model notes mine\n" if free == pages else "1 notes mine\n")
        assert ("Free some space" in result.stderr) == (free < pages)
        messages += result.stderr
    assert "but its disk has" in messages and "No space left on device" in messages


LEFTOVER = ".model.ckptfs-partial-0123456789abcdef"


@pytest.fixture
def precious(tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").write_text("mine")
    yield tmp_path / "precious"
    assert contents(tmp_path / "precious") == {"file": b"mine"}


def test_clearing_follows_no_link(ckptfs, tmp_path, precious):
    (tmp_path / LEFTOVER).mkdir()
    (tmp_path / LEFTOVER / "output").symlink_to(precious)
    (tmp_path / f"{LEFTOVER}0").symlink_to(precious)
    ckptfs("export", SAMPLE / "checkpoint", tmp_path / "model")
    assert sorted(os.listdir(tmp_path)) == [f"{LEFTOVER}0", "model", "precious"]


def test_clearing_enters_no_mount(tmp_path, precious):
    (tmp_path / LEFTOVER / "inner").mkdir(parents=True)
    script = 'mount --bind "$1" "$2" && "$0" export "$3" "$4"'
    result = in_namespace(script, precious, tmp_path / LEFTOVER / "inner", SAMPLE / "checkpoint", tmp_path / "model")
    assert result.returncode == 0, result.stderr


def test_clearing_spares_other_names_and_the_source(ckptfs, tmp_path):
    kept = [".model.ckptfs-notes", ".model.ckptfs-partial-mine", ".other.ckptfs-partial-0123456789abcdef", LEFTOVER]
    for name in kept:
        (tmp_path / name).mkdir()
        shutil.copy(SAMPLE / "expected.safetensors", tmp_path / name)
    ckptfs("export", tmp_path / LEFTOVER / "expected.safetensors", tmp_path / "model")
    assert all(os.listdir(tmp_path / name) == ["expected.safetensors"] for name in kept)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's folder")
def test_clearing_spares_another_users_folder(ckptfs, tmp_path):
    (tmp_path / LEFTOVER).mkdir()
    os.chown(tmp_path / LEFTOVER, 12345, 12345)
    ckptfs("export", SAMPLE / "checkpoint", tmp_path / "model")
    assert sorted(os.listdir(tmp_path)) == [LEFTOVER, "model"]
