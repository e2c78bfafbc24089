"""A mount for the length of a `with` block."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ._checkpoint import logger
from ._errors import error_for
from ._library import PROGRAM
from ._options import Options, StrPath, encode_path, spell_out

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Waits for a line or for its input to close, so it also cleans up after a process that was killed. The unmount is
# lazy, since a model that was loaded from the folder keeps its file mapped; the daemon ends with the last such user.
_JANITOR = """
trap '' HUP INT TERM
read -r _
fusermount3 -u -z "$1" || umount -l "$1"
rmdir "$1"
"""


def _run_mount(source: StrPath, folder: str, words: list[str]) -> None:
    command: list[StrPath | bytes] = [PROGRAM, "mount", *words, "--", encode_path(source), folder]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    lines = result.stderr.splitlines()
    if result.returncode:
        causes = [line.removeprefix("ckptfs: ") for line in lines if line.startswith("ckptfs: ")]
        hints = [line.strip() for line in lines if not line.startswith("ckptfs: ")]  # libfuse's lines too
        message = "\n".join(causes) or f"{PROGRAM} ended with status {result.returncode}"
        raise error_for(result.returncode, message, "\n".join(hints))
    for line in lines:
        if not line.startswith(f"ckptfs: {folder}: "):
            logger.warning("%s", line)


@contextmanager
def mount(source: StrPath, *, fuse_options: Sequence[str] = (), **options: Unpack[Options]) -> Iterator[Path]:
    """Gives a temporary folder that shows the model. What was opened or loaded from it stays usable afterwards."""
    words = [f"--{name}{'' if name == 'plain' else '='}{word}" for name, word in spell_out(options)]
    words += [f"--options={option}" for option in ([fuse_options] if isinstance(fuse_options, str) else fuse_options)]
    folder = tempfile.mkdtemp(prefix="ckptfs-")
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "ckptfs-janitor", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        _run_mount(source, folder, words)
        yield Path(folder)
    finally:
        janitor.communicate(b"\n")
