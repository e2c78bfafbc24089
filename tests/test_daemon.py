"""The life of a mount: signals, a killed daemon, users who are not root, missing parts, and mount(8)."""

import mmap
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from daemons import Namespace, daemons_of, guard_of, has_ended, mounts_at, needs_root
from support import BINARY, RANK_1, SAMPLE, assert_weights, copy_folder, wait_until

SOURCE = SAMPLE / "checkpoint"
NOBODY = 65534
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL]


@pytest.fixture
def start(ckptfs, mount_point):
    """Mounts in the background, and gives the folder and its daemon."""

    def heed_signals():  # whoever ran pytest may ignore some
        for number in SIGNALS[:-1]:
            signal.signal(number, signal.SIG_DFL)

    def run(folder=None):
        folder = folder or mount_point()
        others = set(daemons_of(folder))
        ckptfs("mount", SOURCE, folder, preexec_fn=heed_signals)
        (daemon,) = set(daemons_of(folder)) - others
        return folder, daemon

    return run


@pytest.fixture
def public():
    """A folder that any user can enter, with the program, a checkpoint and an empty folder of nobody's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        shutil.copy(BINARY, folder / "ckptfs")
        copy_folder(SOURCE, folder / "source")
        (folder / "model").mkdir()
        os.chown(folder / "model", NOBODY, NOBODY)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_leaves_no_mount_and_no_process(start, number, is_busy):
    folder, daemon = start()
    guard = guard_of(daemon)
    file = os.open(folder / "model.safetensors" if is_busy else os.devnull, os.O_RDONLY)
    os.kill(daemon, number)
    wait_until(lambda: has_ended(daemon) and has_ended(guard))
    assert not mounts_at(folder) and os.listdir(folder) == []
    if is_busy:
        with pytest.raises(OSError, match="not connected"):
            os.read(file, 1)
    os.closerange(file, file + 1)  # which, unlike close, does not mind that the flush fails


def test_killing_the_process_group_leaves_no_mount(mount_point):
    folder = mount_point()
    with subprocess.Popen([BINARY, "mount", "-f", SOURCE, folder], start_new_session=True) as daemon:
        try:
            wait_until(folder.is_mount)
            guard = guard_of(daemon.pid)
            wait_until(lambda: b"ckptfs" not in Path(f"/proc/{guard}/cmdline").read_bytes())
            assert "ckptfs" not in Path(f"/proc/{guard}/comm").read_text()
        finally:
            os.killpg(daemon.pid, signal.SIGKILL)
    wait_until(lambda: not mounts_at(folder))


@pytest.mark.parametrize("command", [["unmount"], ["mount", SOURCE]], ids=["unmount", "mount"])
def test_a_mount_whose_guard_was_killed_too_is_cleared_by_either_command(ckptfs, start, command):
    folder, daemon = start()
    processes = [guard_of(daemon), daemon]
    for process in processes:
        os.kill(process, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, processes)))
    assert mounts_at(folder)
    ckptfs(*command, folder)
    assert len(mounts_at(folder)) == command.count("mount")
    assert ("model.safetensors" in os.listdir(folder)) == ("mount" in command)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_detached_daemon_serves_on_and_spares_the_next_mount(start, number):
    folder, old = start()
    old_guard = guard_of(old)
    with open(folder / "tokenizer.json", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    subprocess.run(["fusermount3", "-uz", folder], check=True)
    start(folder)
    assert mapping[:] == (SOURCE / "tokenizer.json").read_bytes()
    os.kill(old, number)
    wait_until(lambda: has_ended(old) and has_ended(old_guard))
    assert_weights(folder)


def test_a_folder_is_not_mounted_twice(ckptfs, mount):
    folder = mount(SOURCE)
    assert "is a ckptfs mount already" in ckptfs("mount", SOURCE, folder, status=1).stderr
    assert len(mounts_at(folder)) == 1


@needs_root
@pytest.mark.parametrize("ending", ["unmount", signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_user_who_is_not_root(public, tmp_path, ending):
    program, folder = public / "ckptfs", public / "model"
    with Namespace(666) as space:
        space.run(program, "mount", public / "source", folder, user=NOBODY)
        (tmp_path / "model.safetensors").write_bytes(space.run("cat", folder / "model.safetensors", user=NOBODY).stdout)
        assert_weights(tmp_path)
        assert "Permission denied" in space.run("ls", folder, user=NOBODY - 1, status=2).stderr
        (daemon,) = daemons_of(folder)
        guard = guard_of(daemon)
        if ending == "unmount":
            busy = space.run("env", f"--chdir={folder}", program, "unmount", folder, user=NOBODY, status=1)
            assert "is in use by" in busy.stderr
            space.run(program, "unmount", folder, user=NOBODY)
        else:
            os.kill(daemon, ending)
        wait_until(lambda: has_ended(daemon) and has_ended(guard))
        assert not space.mounts_at(folder)


def hide_helper(space):
    space.run("mount", "--bind", "/dev/null", os.path.realpath(shutil.which("fusermount3")))


@needs_root
@pytest.mark.parametrize(
    ("fuse_mode", "has_helper", "name", "advice"),
    [
        (None, True, "model", "--device /dev/fuse"),
        (600, True, "model", "chmod 666 /dev/fuse"),
        (666, False, "model", "Install the fuse3 package"),
        (666, True, "roots", "a folder of your own"),
    ],
)
def test_a_refused_mount_says_what_to_do(public, fuse_mode, has_helper, name, advice):
    (public / "roots").mkdir(0o755)
    with Namespace(fuse_mode) as space:
        if not has_helper:
            hide_helper(space)
        said = space.run(public / "ckptfs", "mount", public / "source", public / name, user=NOBODY, status=1).stderr
        assert advice in said and not space.mounts_at(public / name)


@needs_root
def test_root_needs_no_fusermount3(public):
    with Namespace(600) as space:
        hide_helper(space)
        space.run(BINARY, "mount", SOURCE, public / "model", "-o", "auto_unmount")
        os.kill(*daemons_of(public / "model"), signal.SIGKILL)
        wait_until(lambda: not space.mounts_at(public / "model"))


@needs_root
def test_the_reason_for_a_failed_read_reaches_syslog(sample, public):
    with Namespace(600) as space, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(space.root / "dev/log"))
        log.settimeout(30)
        space.run(BINARY, "mount", sample, public / "model")
        os.truncate(sample / RANK_1, 100)
        assert "Input/output error" in space.run("cat", public / "model/model.safetensors", status=1).stderr
        assert f"{RANK_1}: changed after it was opened".encode() in log.recv(4096)


FSTAB_OPTIONS = (
    "defaults,rw,auto,nofail,_netdev,nouser,suid,dev,exec,async,relatime,nodiratime,lazytime,comment=mine,"
    "x-systemd.automount,x-systemd.requires=network-online.target,X-mount.mkdir,allow_other,dtype=fp32"
)


def test_the_options_of_fstab_are_taken_and_the_mount_stays_read_only(ckptfs, mount, mount_point):
    folder = mount(SOURCE, "-o", FSTAB_OPTIONS.replace("allow_other", "noauto,user,users,owner,group"))
    assert {"ro", "nosuid", "nodev"} <= set(*mounts_at(folder))
    assert '"float32"' in (folder / "config.json").read_text()
    assert "dtipe" in ckptfs("mount", SOURCE, mount_point(), "-o", "dtipe=bf16", status=2).stderr


@needs_root
@pytest.mark.parametrize("kind", ["fuse.ckptfs", "ckptfs"])
@pytest.mark.parametrize("source", ["source", "source/", "link"])
def test_mount_a_mounts_once(public, kind, source):
    folder, helpers, table = public / "model", public / "sbin", public / "fstab"
    helpers.mkdir()
    (helpers / f"mount.{kind}").symlink_to(BINARY)
    (public / "link").symlink_to("source")
    table.write_text(f"{public}/{source} {folder} {kind} {FSTAB_OPTIONS} 0 0\n")
    with Namespace(600) as space:
        space.run("mount", "-t", "overlay", "-o", f"lowerdir={helpers}:/sbin/", "none", "/sbin/")
        for _ in range(2):
            space.run("mount", "--all", "--fstab", table)
        space.run("mount", "-o", "remount,rw", folder, status=None)
        (options,) = space.mounts_at(folder)
        assert "ro" in options
        assert b'"float32"' in space.run("cat", folder / "config.json", user=NOBODY).stdout
        space.run("mount", "--internal-only", "-o", "remount,rw", folder)
        assert "Read-only" in space.run("tee", folder / "config.json", status=1).stderr
        space.run("umount", folder)
        assert not space.mounts_at(folder)
