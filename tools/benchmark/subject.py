"""One row, ready to be measured: its input, its scratch folder and the commands that act on them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from .commands import Command
from .rows import Row

MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Subject:
    row: Row
    checkpoint: Path
    inputs: Path
    scratch: Path  # on tmpfs
    ckptfs: Path
    repeats: int

    def command(self, verb: str, folder: Path, dtype: str) -> Command:
        options = [word.format(checkpoint=self.checkpoint) for word in self.row.options.split()]
        cast = [] if dtype == self.row.dtype else ["--dtype", dtype]
        return [self.ckptfs, verb, self.checkpoint, folder, *options, *cast]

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
