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
    peak_mib: float
    output: str

    def printed_seconds(self) -> float:
        """The figure that a program which times itself prints last."""
        return float(self.output.split()[-1])


def run(command: Command, environment: Mapping[str, str] | None = None) -> Outcome:
    variables = {**os.environ, **ON_CPU_OFFLINE, **(environment or {})}
    # Files, not pipes: a daemon may keep them open.
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
        tempfile.NamedTemporaryFile("w+") as peak_kib,
    ):
        # Linux starts a child's peak at its parent's, and GNU time is a small parent.
        timed: Command = ["time", "--format=%M", f"--output={peak_kib.name}", *command]
        start = time.perf_counter()
        status = subprocess.call(timed, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=variables)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            words = shlex.join(map(str, command))
            raise Failure(f"{words} ended with status {status}:\n{errors.read()[-2000:].rstrip()}")
        return Outcome(seconds, int(peak_kib.read()) / 1024, output.read())
