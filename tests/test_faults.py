"""When an allocation or a read fails, the outcome is the right bytes or an error that says so. See tests/faults."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import CASES, ROOT, facts

FAMILIES = [
    "hf-safetensors-shards",
    "torch-lightning-ckpt",
    "meta-consolidated-w2",
    "dcp-w3-hf-writer",
    "dcp-w2-column-order",
    "zero2-w2-bf16-exclude-frozen",
    "verl-w2-lora",
    "fsdp1-local-w2-needs-base",
    "fsdp1-full-w2-gpt2",
    "megatron-legacy-tp2-ep2-etp1-qwen3-moe",
    "megatron-dist-tp2-singleton-llama-bias",
]


@pytest.fixture(scope="module")
def fail_in_turn():
    built = subprocess.run([ROOT / "tests/fuzz/build", "ckptfs-faults"], stdout=subprocess.PIPE, text=True, check=True)
    program = Path(built.stdout.strip(), "ckptfs-faults")
    environment = {"ASAN_OPTIONS": "malloc_context_size=0:quarantine_size_mb=8"} | os.environ

    def run(which, names):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # where an export's flush costs nothing
            command = [program, which, scratch, *(CASES / name for name in names)]
            result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr[-8000:]
        counts = [int(count) for count in re.findall(r"failed (\d+) of", result.stdout)]
        assert len(counts) == 3 * len(names) and sum(counts) > 1000

    return run


def test_the_first_call_from_each_place(fail_in_turn):
    fail_in_turn("sites", FAMILIES)


@pytest.mark.slow
def test_the_first_call_from_each_place_in_every_case(fail_in_turn):
    cases = sorted(path.parent for path in CASES.glob("*/case.json"))
    fail_in_turn("sites", [case.name for case in cases if "refused" not in facts(case)])


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_call(fail_in_turn, name):
    fail_in_turn("every", [name])
