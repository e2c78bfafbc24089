"""What the tests of the Python package share."""

import os
from pathlib import Path

import ckptfs
import torch
from support import CASES, facts

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(ckptfs.__file__).parent.parent)}
WITH_CLASS = sorted(path.parent for path in CASES.glob("*/logits.safetensors"))


def base_of(case):
    return case / "base" if facts(case).get("needs_base") else None


def bytes_read():
    """By all the threads of this process, so far."""
    return int(Path("/proc/self/io").read_text().split()[1])


def bits(tensor):
    """Equal only for the same type, shape and bytes, NaN and the types that torch cannot compare included."""
    return tensor.dtype, tensor.shape, tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    assert [name for name in got if bits(got[name]) != bits(wanted[name])] == []


def assert_rounded(got, wanted):
    assert_same(got, {name: value.to(got.get(name, value).dtype) for name, value in wanted.items()})
