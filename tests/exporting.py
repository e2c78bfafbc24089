"""What the tests of export share: a source of several chunks, damage, and faults injected through strace."""

import collections
import os
import random
import re
import subprocess
import zipfile

from support import BINARY

WRITING_CALLS = "?mkdir,mkdirat,openat,ftruncate,write,pwrite64,fsync,close,renameat,renameat2,unlinkat"


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


def find_once(paths, wanted):
    ((path, offset),) = [(path, path.read_bytes().find(wanted)) for path in paths if wanted in path.read_bytes()]
    return path, offset


def storage_offsets(path):
    """Where each storage's data starts, in a zip of torch.save or in the items of a DCP file."""
    data = path.read_bytes()
    for header in re.finditer(rb"PK\x03\x04.{22}(..)(..)[^/]+/data/\d+", data, re.DOTALL):
        yield header.start() + 30 + sum(int.from_bytes(size, "little") for size in header.groups())


def save_flat(path, mib=6, seed=0):
    """Two tensors that are views of one storage, as ZeRO's are, with unused bytes before, between and after."""
    import torch  # here, since the tests of faults start faster without it

    data = bytearray(random.Random(seed).randbytes(mib << 20))
    flat = torch.frombuffer(data, dtype=torch.int32)
    half = len(flat) // 2
    torch.save({"a.weight": flat[100:half], "b.weight": flat[half + 100 : -100]}, path)
    assert zipfile.is_zipfile(path)
    return path


def traced(log, arguments, calls, *options, env=None):
    """No thread can start, so each run makes the same calls in the same order."""
    one_thread = ["-e", f"trace={calls},clone,clone3", "-e", "inject=clone,clone3:error=EAGAIN"]
    command = ["strace", "-qq", "-y", "-s", "0", "-o", log, *one_thread, *options, BINARY, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, env=env)


def calls_below(folder, log, arguments, env=None):
    """Runs the command, and gives each call that writes below the folder: its name, its number and its line."""
    assert traced(log, arguments, WRITING_CALLS, env=env).returncode == 0
    counts, calls = collections.Counter(), []
    for line in log.read_text().splitlines():
        name = line.partition("(")[0]
        counts[name] += 1
        if str(folder) in line:
            calls.append((name, counts[name], line))
    return calls


def with_fault(log, arguments, call, fault, env=None):
    name, number, _ = call
    return traced(log, arguments, name, "-e", f"inject={name}:{fault}:when={number}", env=env)


def bytes_read(*arguments, env=None):
    with subprocess.Popen([BINARY, *map(str, arguments)], env=env) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with open(f"/proc/{process.pid}/io") as counts:
            count = int(counts.readline().removeprefix("rchar:"))
    assert process.returncode == 0
    return count
