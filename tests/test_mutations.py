"""Checkpoints with bytes changed at random never crash or hang a build with sanitizers.

For a longer search: CKPTFS_MUTATIONS=1000 CKPTFS_SEED=2 tests/run tests/test_mutations.py
"""

import os
import pickletools
import random
import re
import shutil
import subprocess
import zipfile

import pytest
from support import CASES, ROOT, base_option, copy_folder

MUTATIONS = int(os.environ.get("CKPTFS_MUTATIONS", "12"))
SEED = os.environ.get("CKPTFS_SEED", "1")
SANITIZER_STATUS = "exitcode=99"
UNREAD = re.compile(r"rng_state|scheduler|training_args|tokenizer|generation_config|extra_state")
NUMBERS = [0, 1, 2, 3, 9, 127, 255, 65535, 1 << 31, (1 << 32) - 1, 1 << 46, (1 << 63) - 1, -1]


@pytest.fixture(scope="module")
def sanitized():
    build = ROOT / "build/sanitized"
    options = ["-DCKPTFS_SANITIZE=address,undefined", "-DCMAKE_BUILD_TYPE=Debug"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build, "--target", "ckptfs", "--parallel", str(os.cpu_count())], check=True)
    return build / "ckptfs"


def mutate_bytes(data, generator):
    at = generator.randrange(len(data))
    at = generator.choice([at, at % 512, len(data) - 1 - at % 512])  # headers and directories lie at the ends
    number = generator.choice(NUMBERS).to_bytes(8, "little", signed=True)[: generator.choice([1, 2, 4, 8])]
    new = generator.choice([number, bytes([data[at] ^ 1 << generator.randrange(8)])])
    return data[:at] + new + data[at + len(new) :]


def mutate_json(data, generator):
    start, end = generator.choice([m.span() for m in re.finditer(rb'\d+|"[^"]*"|$', data)])
    return data[:start] + str(generator.choice([*NUMBERS, "null", "[]", "{}", '""'])).encode() + data[end:]


def mutate_pickle(data, generator):
    """Changes a value and keeps the pickle valid, so that the readers above the parser meet it."""
    operations = list(pickletools.genops(data))
    spans = [
        (start, following[2])
        for (opcode, _, start), following in zip(operations, operations[1:], strict=False)
        if re.match("BININT|.*UNICODE|.*BINGET|NONE|NEWTRUE|NEWFALSE|EMPTY_", opcode.name)
    ]
    (start, end), (other_start, other_end) = generator.choice(spans), generator.choice(spans)
    number = b"\x8a\x08" + generator.choice(NUMBERS).to_bytes(8, "little", signed=True)
    new = generator.choice([number, number, data[other_start:other_end], generator.choice([b"N", b"]", b"}"])])
    return data[:start] + new + data[end:]


def mutate_zipped_pickle(path, generator):
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            del member.CRC  # torch can save without checksums
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, mutate_pickle(data, generator) if name.endswith("/data.pkl") else data)


def mutate(path, generator):
    data, keeps_structure = path.read_bytes(), generator.random() < 0.8
    if keeps_structure and path.suffix != ".distcp" and zipfile.is_zipfile(path):
        mutate_zipped_pickle(path, generator)
    elif keeps_structure and path.suffix == ".json":
        path.write_bytes(mutate_json(data, generator))
    elif keeps_structure and path.name.endswith(".metadata"):
        path.write_bytes(mutate_pickle(data, generator))
    else:
        path.write_bytes(mutate_bytes(data, generator))


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/case.json")))
def test_mutated_case_is_served_or_refused(sanitized, tmp_path, name):
    source = copy_folder(CASES / name / "checkpoint", tmp_path / "source")
    files = sorted(p for p in source.rglob("*") if p.is_file() and p.stat().st_size and not UNREAD.match(p.name))
    command = [sanitized, "export", source, tmp_path / "model", "--param-groups", *base_option(CASES / name)]
    environment = os.environ | {"ASAN_OPTIONS": SANITIZER_STATUS, "UBSAN_OPTIONS": SANITIZER_STATUS}
    for number in range(MUTATIONS):
        generator = random.Random(f"{SEED} {name} {number}")
        path = generator.choice(files)
        original = path.read_bytes()
        mutate(path, generator)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, timeout=30)
        assert result.returncode in (0, 1, 3), f"mutation {number} of {path}:\n{result.stderr}"
        assert result.stderr.startswith("ckptfs: ")
        assert (tmp_path / "model").exists() == (result.returncode == 0)
        path.write_bytes(original)
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
