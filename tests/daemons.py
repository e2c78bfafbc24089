"""Finding a mount's processes, and mount namespaces in which a test may have its own /dev and /etc/fstab."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make device nodes and mount namespaces")


def mounts_at(folder, process="self"):
    """The options of each mount there. Unlike Path.is_mount, it sees a dead one."""
    rows = (line.split() for line in Path(f"/proc/{process}/mounts").read_text().splitlines())
    return [row[3].split(",") for row in rows if row[1] == str(folder)]


def daemons_of(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it ended meanwhile
            if bytes(folder) in (process / "cmdline").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def guard_of(daemon):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{daemon}\n" in (process / "status").read_text():
                return int(process.name)
    raise LookupError(daemon)


def has_ended(process):
    try:
        return "State:\tZ" in Path(f"/proc/{process}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


class Namespace:
    """A private mount namespace whose /dev has only null and, with a `fuse_mode`, a fuse of its own."""

    def __init__(self, fuse_mode):
        steps = ["mount -t tmpfs none /run", "mount -t tmpfs -o mode=755 none /dev", "mknod -m 666 /dev/null c 1 3"]
        steps += [f"mknod -m {fuse_mode} /dev/fuse c 10 229"] if fuse_mode else []
        script = " && ".join([*steps, "echo ready", "exec cat"])
        command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"ready\n"
        self.root = Path(f"/proc/{self.holder.pid}/root")
        # Its copies of others' FUSE mounts would keep their daemons alive.
        self.run("umount", "--all", "--lazy", "--types", "fuse.ckptfs,fuse.rclone", status=None)

    def run(self, *command, user=0, status=0):
        enter = ["nsenter", "--mount", f"--target={self.holder.pid}", f"--setuid={user}", f"--setgid={user}"]
        result = subprocess.run([*enter, *map(str, command)], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        result.stderr = result.stderr.decode()
        assert status in (None, result.returncode), result.stderr
        return result

    def mounts_at(self, folder):
        return mounts_at(folder, self.holder.pid)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.run("umount", "--all", "--lazy", "--types", "fuse.ckptfs", status=None)
        self.holder.communicate()
