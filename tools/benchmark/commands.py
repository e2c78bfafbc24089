"""Run a command, and note how long it took and how much memory it held."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

ON_CPU_OFFLINE = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Failure(Exception):
    """Spoils one row; the others still run."""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    peak_mib: float  # Linux starts a child's count at its parent's, so this process must stay small
    output: str

    def printed_seconds(self) -> float:
        """The figure that a program which times itself prints last."""
        return float(self.output.split()[-1])


def run(command: Command, environment: Mapping[str, str] | None = None) -> Outcome:
    variables = {**os.environ, **ON_CPU_OFFLINE, **(environment or {})}
    # Files, not pipes: a daemon may keep them open.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            words = shlex.join(map(str, command))
            raise Failure(f"{words} ended with status {process.returncode}:\n{errors.read()[-2000:].rstrip()}")
        return Outcome(seconds, usage.ru_maxrss / 1024, output.read())
