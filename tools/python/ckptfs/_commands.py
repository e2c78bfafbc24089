"""The commands that work on whole checkpoints."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint
from ._errors import UsageError
from ._interrupt import interruptibly
from ._library import call, call_for_json, library
from ._options import Options, StrPath, encode_path, to_struct

if TYPE_CHECKING:
    from typing_extensions import Unpack


def export(
    source: StrPath,
    folder: StrPath,
    *,
    distributed: bool = False,
    param_groups: bool = False,
    **options: Unpack[Options],
) -> bool:
    """Writes the model folder to disk, whole or not at all, and returns whether it has appeared.

    With `distributed`, this task of srun, mpirun or torchrun writes its share and waits for no other, so only the
    last one to finish gets True.
    """
    target, is_complete = encode_path(folder), ctypes.c_bool(True)
    with Checkpoint(source, options, hides_param_groups=not param_groups) as checkpoint:

        def write() -> None:
            with checkpoint.handle() as handle:
                if distributed:
                    call(library.ckptfs_export_share, handle, target, is_complete)
                else:
                    call(library.ckptfs_export, handle, target)

        def stop() -> None:
            with checkpoint.handle() as handle:
                library.ckptfs_interrupt(handle)

        checkpoint.log_notes()
        interruptibly(write, stop)
    return is_complete.value


def info(source: StrPath, *, tensors: bool = False, **options: Unpack[Options]) -> dict[str, Any]:
    """What `ckptfs info --json` prints."""
    with Checkpoint(
        source, options, hides_other_views=False, hides_param_groups=False, lists_checkpoints=True
    ) as checkpoint:
        return checkpoint.describe(tensors)


def verify(source: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `ckptfs verify --json` prints. Damage raises nothing: it makes the item "ok" False."""
    if options.get("average"):
        raise UsageError("an average has no files to verify; verify each of its checkpoints")
    return interruptibly(lambda: call_for_json(library.ckptfs_verify, encode_path(source), to_struct(options)))


def diff(first: StrPath, second: StrPath, **options: Unpack[Options]) -> dict[str, Any]:
    """What `ckptfs diff --json` prints. The item "same" says whether the models are."""

    def compare() -> dict[str, Any]:
        with Checkpoint(first, options) as a, Checkpoint(second, options) as b, a.handle() as x, b.handle() as y:
            return call_for_json(library.ckptfs_diff, x, y)

    return interruptibly(compare)
