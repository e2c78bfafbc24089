"""Where things are, and the small helpers that the tests share."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import casecheck

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("CKPTFS", ROOT / "build/ckptfs")).resolve()
CASES = ROOT / "tests/cases"
SAMPLE = CASES / "zero3-w3-bf16-trainer-llama-tied"
RANK_1 = "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"  # in SAMPLE's checkpoint
AS_TRAINED = ("--dtype", "master", "--names", "trained")


def facts(case):
    return json.loads((case / "case.json").read_text())


def base_option(case):
    return ("--base", case / "base") if facts(case).get("needs_base") else ()


def copy_folder(source, target):
    """A writable copy, with the modes of new files."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(target):
        os.chmod(folder, 0o755)
    return target


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_weights(folder, answer=SAMPLE / "hub/model.safetensors"):
    assert casecheck.load(folder / "model.safetensors") == casecheck.load(answer)


def output_of(*command, timeout=120, **settings):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
