"""Runs the binary as a person at a terminal would."""

import contextlib
import os
import pty
import subprocess

from support import BINARY


def shown_on_terminal(*arguments):
    """What standard error shows when it is a terminal."""
    screen, line = pty.openpty()
    command, shown = [BINARY, *map(str, arguments)], b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=line, env=os.environ | {"TERM": "xterm"}):
        os.close(line)
        with contextlib.suppress(OSError):  # Linux reports the other end's closing as an error
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    return shown.decode()
