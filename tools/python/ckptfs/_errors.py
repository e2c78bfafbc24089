"""An exception for each of the command's exit statuses."""

from __future__ import annotations


class Error(Exception):
    """`message` names the file and the cause, and `hint` the next step. `status` is the command's exit status."""

    status = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.hint.splitlines()])


class UsageError(Error, ValueError):
    """An argument is wrong."""

    status = 2


class IncompleteError(Error):
    """Part of the checkpoint is missing, so a later try may work."""

    status = 3


class UnknownTensorError(UsageError, KeyError):
    pass


def error_for(status: int, message: str, hint: str) -> Error:
    return {kind.status: kind for kind in (UsageError, IncompleteError)}.get(status, Error)(message, hint)
