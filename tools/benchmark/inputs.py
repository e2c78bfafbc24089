"""The folder of inputs: each is made on first use and kept."""

import os
import shutil
import sys
from pathlib import Path

from .commands import run
from .digests import digest_file
from .report import progress


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ckptfs", "bench")


def make_checkpoint(inputs: Path, kind: str) -> Path:
    checkpoint = inputs / kind
    if not digest_file(checkpoint).exists():
        progress(f"making {checkpoint}")
        shutil.rmtree(checkpoint, ignore_errors=True)
        run([sys.executable, "-m", "benchmark.large_checkpoint", kind, checkpoint], {"OMP_NUM_THREADS": "1"})
        os.sync()  # or the write-back would run during the first measures
    return checkpoint


def install_package(inputs: Path, requirement: str) -> Path:
    """Returns the folder to put on Python's path. The test environment is left as it is."""
    folder = inputs / "packages" / requirement
    if not folder.exists():
        progress(f"installing {requirement} in {folder}")
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, requirement])
    return folder


def files_in(source: Path) -> list[Path]:
    return sorted(filter(Path.is_file, source.rglob("*")))


def bring_into_cache(source: Path) -> None:
    """Afresh, since the size of the kernel's cached pages, and so their speed, depends on who last read them."""
    buffer = bytearray(1 << 20)
    for path in files_in(source):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.readinto(buffer):
                pass
