"""The cast kernels give torch's bits for every input, on every instruction set."""

import ctypes
import platform
import subprocess

import pytest
import torch
from support import ROOT

SOURCES = [*sorted(ROOT.glob("core/engine/cast*.c")), ROOT / "core/base/dtype.c", ROOT / "core/base/text.c"]
FLAGS = ["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-I", ROOT / "core"]
CHUNK = 1 << 17
IS_ARM = platform.machine() == "aarch64"


class Kernels(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("is_supported", ctypes.CFUNCTYPE(ctypes.c_bool))]


@pytest.fixture(scope="module")
def assert_casts_like_torch(tmp_path_factory):
    path = tmp_path_factory.mktemp("casts") / "casts.so"
    subprocess.run(["cc", *FLAGS, "-shared", "-fPIC", "-o", path, *SOURCES], check=True)
    library = ctypes.CDLL(path)
    table = ctypes.pointer(ctypes.POINTER(Kernels).in_dll(library, "cast_kernel_sets"))
    supported = []
    for kernels in table:
        if not kernels:
            break
        if kernels.contents.is_supported():
            supported.append(kernels)
    assert supported[-1].contents.name == b"portable"

    def dtype_and_address(tensor):
        spelling_torch = 2
        dtype = library.dtype_parse(str(tensor.dtype).removeprefix("torch.").encode(), spelling_torch)
        assert dtype
        return ctypes.c_void_p(tensor.data_ptr()), dtype

    def bits(tensor):
        # Which NaN comes out of torch depends on the architecture.
        return (tensor.masked_fill(tensor.isnan(), torch.nan) if IS_ARM else tensor).view(torch.int64)

    def check(source, dtype):
        expected = source.to(dtype)
        for kernels in supported:
            got = torch.ones_like(expected)
            count = ctypes.c_size_t(len(source))
            library.cast_elements(kernels, *dtype_and_address(got), *dtype_and_address(source), count)
            assert torch.equal(bits(got), bits(expected)), kernels.contents.name

    return check


@pytest.mark.parametrize("to", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.usefixtures("one_thread")
def test_every_fp32_pattern(assert_casts_like_torch, to):
    low = torch.arange(CHUNK, dtype=torch.int32)
    for high in range(-(1 << 31), 1 << 31, CHUNK):
        assert_casts_like_torch((low + high).view(torch.float32), to)


@pytest.mark.parametrize(
    ("source", "other"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)], ids=str
)
@pytest.mark.usefixtures("one_thread")
def test_every_16_bit_pattern(assert_casts_like_torch, source, other):
    patterns = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(source)
    assert_casts_like_torch(patterns, torch.float32)
    assert_casts_like_torch(patterns, other)


def test_neon_agrees_with_the_portable_kernels(tmp_path):
    program = tmp_path / "kernels"
    build = ["aarch64-linux-gnu-gcc", *FLAGS, "-static", "-o", program, ROOT / "tests/unit/test_kernels.c", *SOURCES]
    subprocess.run(build, check=True)
    result = subprocess.run([program] if IS_ARM else ["qemu-aarch64", program], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("neon\nportable\n", 0)
