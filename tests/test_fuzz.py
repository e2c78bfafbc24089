"""A short seeded run of each fuzz target, and the inputs that once found a fault. tests/fuzz/run searches."""

import os
import re
import subprocess

import pytest
from support import ROOT

FUZZ = ROOT / "tests/fuzz"
CONTAINERS = ["zip", "pickle", "safetensors", "yaml"]
FORMAT_TABLE = (ROOT / "core/format/format.c").read_text()
FORMATS = re.findall(r"&(\w+)_format\b", FORMAT_TABLE)


def run(*arguments, **environment):
    result = subprocess.run(
        [FUZZ / "run", *arguments], capture_output=True, text=True, errors="replace", env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr[-8000:]
    return result


def test_each_reader_has_a_target():
    assert FORMATS and run().stdout.split() == CONTAINERS + FORMATS


@pytest.mark.parametrize("target", CONTAINERS + FORMATS)
def test_short_run(tmp_path, target):
    runs = 5000 if target in CONTAINERS else 500 if target == "deepspeed" else 200
    log = run(target, "600", f"-runs={runs}", "-seed=1", FUZZ_CORPUS=str(tmp_path)).stderr
    seeded, reached = (int(re.search(rf"{stage} +cov: (\d+)", log)[1]) for stage in ("INITED", "DONE"))
    assert reached > seeded > 100


@pytest.mark.parametrize("target", sorted(path.name for path in FUZZ.glob("findings/*")))
def test_old_findings(target):
    inputs = sorted((FUZZ / "findings" / target).iterdir())
    assert run(target, *inputs).stderr.count("Executed ") == len(inputs)
