"""Many readers at once get the right bytes, and the daemon's memory and descriptors stay flat."""

import mmap
import os
import random
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
from support import BINARY, wait_until

READERS, LEAST_ROUNDS = 64, 10
TENSORS, ELEMENTS = 16, 500_003


@pytest.fixture
def run(tmp_path):
    """A run of two checkpoints, and for each the bytes with which its model ends once it is cast to fp16."""
    generator, answers = numpy.random.default_rng(0), {}
    for name in ("checkpoint-1", "checkpoint-2"):
        weights = {f"w{i:02}": generator.standard_normal(ELEMENTS, numpy.float32) for i in range(TENSORS)}
        (tmp_path / "run" / name).mkdir(parents=True)
        safetensors.numpy.save_file(weights, tmp_path / "run" / name / "model.safetensors")
        (tmp_path / "run" / name / "trainer_state.json").write_text("{\n}\n")
        answers[name] = b"".join(weight.astype(numpy.float16).tobytes() for weight in weights.values())
    return tmp_path / "run", answers | {"latest": answers["checkpoint-2"]}


def read_once(generator, path, answer):
    """Opens the file, and reads a range of it in pieces, through the cache, past it or by a mapping."""
    way, size = generator.choice(["cached", "direct", "mapped"]), int(2 ** generator.uniform(0, 21.5))
    start = generator.randrange(len(answer) - size)
    with open(os.open(path, os.O_RDONLY | (os.O_DIRECT if way == "direct" else 0)), "rb", buffering=0) as file:
        offset = os.fstat(file.fileno()).st_size - len(answer) + start
        if way == "mapped":
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
                mapping.madvise(mmap.MADV_RANDOM if size < 1 << 16 else mmap.MADV_NORMAL)
                got = mapping[offset : offset + size]
        else:
            step = 1 << 17
            got = b"".join(os.pread(file.fileno(), min(step, size - at), offset + at) for at in range(0, size, step))
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    is_equal = got == answer[start : start + size]  # pytest would take minutes to explain
    assert is_equal, (path, way, start, size)


def usage(daemon):
    status = Path(f"/proc/{daemon}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024, len(os.listdir(f"/proc/{daemon}/fd"))


@pytest.mark.parametrize("seconds", [0, pytest.param(600, marks=pytest.mark.slow)])
def test_64_readers_leave_memory_flat(run, mount_point, seconds):
    """All read at once, in rounds. The long run rests between them, to leave the machine to others."""
    source, answers = run
    folder, samples, is_over = mount_point(), [], threading.Event()
    deadline = time.monotonic() + seconds

    def end_round():
        samples.append(usage(daemon.pid))
        if len(samples) >= LEAST_ROUNDS and time.monotonic() > deadline:
            is_over.set()
        time.sleep(0.5 if seconds else 0)

    def keep_reading(seed):
        generator = random.Random(seed)
        try:
            while not is_over.is_set():
                name = generator.choice(sorted(answers))
                read_once(generator, folder / name / "model.safetensors", answers[name])
                together.wait()
        except threading.BrokenBarrierError:
            pass  # the reader that failed says why
        except BaseException:
            together.abort()
            raise

    together = threading.Barrier(READERS, end_round)
    with subprocess.Popen([BINARY, "mount", "-f", source, folder, "--dtype", "fp16", "--threads", "8"]) as daemon:
        try:
            wait_until(folder.is_mount)
            with ThreadPoolExecutor(READERS) as pool:
                list(pool.map(keep_reading, range(READERS)))
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    mebibytes, descriptors = zip(*samples, strict=True)
    rounds = len(samples)
    print(rounds, "rounds; MiB at each tenth:", *(f"{size:.1f}" for size in mebibytes[:: rounds // 10]))
    assert max(descriptors) <= descriptors[0] + 8
    if b"__tsan_init" in BINARY.read_bytes():
        return  # whose own memory grows
    assert max(mebibytes) < 100
    if seconds:  # the buffers for reading ahead take a while to fill
        assert max(mebibytes[rounds // 2 :]) < max(mebibytes[: rounds // 2]) + 2
