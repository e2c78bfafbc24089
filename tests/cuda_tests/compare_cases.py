"""Holds a GPU to the CPU's results on the checkpoints of tests/cases.

python compare_cases.py CKPTFS TEST_SLICES
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CASES = Path(__file__).resolve().parent.parent / "cases"
SERVED = sorted(path.parent.name for path in CASES.glob("*/case.json") if "refused" not in json.loads(path.read_text()))
ON_GPU = ("--device", "cuda", "--gpu-memory", "256KiB")


def run(*command, **settings):
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=300, **settings)
    return result.returncode, result.stdout, result.stderr.decode(errors="replace")


def export(ckptfs, *arguments, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        status, _, messages = run(ckptfs, "export", arguments[0], folder, *arguments[1:], **settings)
        assert status == 0, messages
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compare(ckptfs, test_slices, name):
    """The command may fall back to the CPU unseen, but test_slices cannot."""
    source, base = CASES / name / "checkpoint", CASES / name / "base"
    bases = [base] if json.loads((CASES / name / "case.json").read_text()).get("needs_base") else []
    options = [word for base in bases for word in ("--base", base)]
    status, _, messages = run(test_slices, source, *bases)
    assert status == 0, f"{name}: {messages}"
    for variant in (), ("--dtype", "fp32", "--param-groups"):
        arguments = source, *options, *variant
        assert export(ckptfs, *arguments, *ON_GPU) == export(ckptfs, *arguments, "--device", "cpu"), name
    command = ckptfs, "verify", source, "--json"
    assert run(*command, *ON_GPU) == run(*command, "--device", "cpu"), name


if __name__ == "__main__":
    with ThreadPoolExecutor(8) as pool:  # most of the time goes to starting CUDA
        list(pool.map(lambda name: compare(*sys.argv[1:], name), SERVED))
    print(f"{len(SERVED)} cases give the CPU's bytes")
