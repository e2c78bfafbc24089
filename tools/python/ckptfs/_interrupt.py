"""Python hears Ctrl-C only between calls of the library, so a long call runs on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")


def interruptibly(work: Callable[[], Result], stop: Callable[[], None] | None = None) -> Result:
    """If interrupted, calls `stop` and waits for the work to clean up. Work with no `stop` is left to end alone."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(work())
        except BaseException as failure:
            outcome.set_exception(failure)

    try:
        threading.Thread(target=run, name="ckptfs", daemon=True).start()
        while not outcome.done():
            wait([outcome], timeout=0.1)  # a signal that lands on another thread does not wake this one
        return outcome.result()
    finally:
        if stop and not outcome.cancel() and not outcome.done():
            stop()
            wait([outcome])
