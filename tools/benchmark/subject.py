"""One row, ready to be measured: its input, its scratch folder and the commands that act on them."""

import contextlib
import dataclasses
import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import Command, run
from .digests import live_weights
from .inputs import files_in
from .mounts import mounted
from .rows import Row

MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Subject:
    row: Row
    checkpoint: Path
    digests: Path
    inputs: Path
    scratch: Path  # on tmpfs
    ckptfs: Path
    repeats: int

    def moved_to(self, checkpoint: Path) -> "Subject":
        return dataclasses.replace(self, checkpoint=checkpoint)

    def base(self) -> str:
        return str(self.checkpoint / "base") if self.row.needs_base else ""

    def command(self, verb: str, folder: Path, dtype: str) -> Command:
        base = ["--base", self.base()] if self.base() else []
        cast = [] if dtype == self.row.dtype else ["--dtype", dtype]
        return [self.ckptfs, verb, self.checkpoint, folder, *base, *cast]

    def library_command(self, part: str = "") -> Command:
        return [self.ckptfs.with_name("library-timer"), self.checkpoint, self.base(), part]

    @contextlib.contextmanager
    def mounted(self) -> Iterator[Path]:
        folder = self.empty_folder("mount")
        with mounted(self.command("mount", folder, self.row.dtype), [self.ckptfs, "unmount", folder]):
            yield folder

    def time_read(self, way: str, folder: Path) -> float:
        """`way` is `cp`, or one of read-timer's."""
        if way == "cp":
            return run(["cp", folder / MODEL_FILE, self.empty_folder("copy")]).seconds
        plan = [self.scratch / "plan"] if way == "slices" else []
        return run([self.ckptfs.with_name("read-timer"), way, folder / MODEL_FILE, *plan]).printed_seconds()

    def needed_bytes(self, part: str = "") -> int:
        """Of the source, for the tensors whose names contain `part`."""
        if not self.row.source_width:
            return sum(path.stat().st_size for path in files_in(self.checkpoint))
        shapes = (weight["shape"] for name, weight in live_weights(self.digests).items() if part in name)
        return self.row.source_width * sum(map(math.prod, shapes))

    @contextlib.contextmanager
    def folder_on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.inputs) as folder:
            yield Path(folder)

    def label(self, dtype: str) -> str:
        return dtype if dtype == self.row.dtype else f"`--dtype {dtype}`"

    def unused_path(self, name: str) -> Path:
        """Clears the last output away, outside the time that is measured."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return self.scratch / name

    def empty_folder(self, name: str) -> Path:
        folder = self.unused_path(name)
        folder.mkdir()
        return folder
