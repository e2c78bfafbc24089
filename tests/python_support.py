"""What the tests of the Python package share."""

from pathlib import Path

import torch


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
