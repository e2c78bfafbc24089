"""Time the usual converters."""

import os
import sys
from dataclasses import dataclass

from .commands import Failure, Outcome, run
from .inputs import install_package
from .report import progress
from .rows import Peer
from .subject import Subject


@dataclass
class PeerResult:
    peer: Peer
    option: str
    outcomes: list[Outcome]

    @property
    def peak_mib(self) -> float:
        return self.outcomes[0].peak_mib

    def label(self, has_imports: bool = True) -> str:
        option = f" `{self.option}`" if self.option else ""
        return f"{self.peer.label}{option}{'' if has_imports else ', no imports'}, {self.peer.dtype}"

    def seconds(self, has_imports: bool = True) -> list[float]:
        return [outcome.seconds if has_imports else outcome.printed_seconds() for outcome in self.outcomes]


def run_peer(subject: Subject, peer: Peer, option: str) -> PeerResult:
    environment = {}
    if peer.package:
        folder = install_package(subject.inputs, peer.package)
        environment["PYTHONPATH"] = f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    out = subject.empty_folder("peer")
    words = [word.format(checkpoint=subject.checkpoint, out=out) for word in f"{peer.arguments} {option}".split()]
    outcome = run([sys.executable, *words], environment)
    if not any(out.iterdir()):
        raise Failure(f"{peer.label} wrote nothing")
    subject.unused_path("peer")
    return PeerResult(peer, option, [outcome])


def measure_peer(subject: Subject, peer: Peer, repeats: int) -> PeerResult:
    trials, failures = [], []
    for option in peer.options:
        try:
            trials.append(run_peer(subject, peer, option))
        except Failure as failure:  # zero_to_fp32.py cannot write tied weights as safetensors, for one
            progress(f"{peer.label} does not work with the options '{option}'")
            failures.append(failure)
    if not trials:
        raise failures[0]
    fastest = min(trials, key=PeerResult.seconds)
    for _ in range(repeats - 1):
        fastest.outcomes += run_peer(subject, peer, fastest.option).outcomes
    return fastest
