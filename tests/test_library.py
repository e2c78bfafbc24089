"""The C interface as other programs see it: the manual's example, and the package's copy of the headers."""

import ctypes
import re

import pytest
import torch
from ckptfs import UsageError, _checkpoint, _library
from ckptfs._library import HOST, ckptfs_range, ckptfs_slice
from python_support import bits
from safetensors.torch import load_file
from support import BINARY, ROOT, SAMPLE, output_of

HEADERS = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in ROOT.glob("include/*.h")), flags=re.DOTALL)
MANUAL = (ROOT / "man/libckptfs.3.md").read_text()
EMBEDDING = "model.embed_tokens.weight"


def compile_and_run(source, folder, *arguments):
    (folder / "main.c").write_text(source)
    options = "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-Wl,-rpath,{BINARY.parent}"
    output_of("cc", *options, folder / "main.c", f"-L{BINARY.parent}", "-lckptfs", "-o", folder / "main")
    return output_of(folder / "main", *arguments)


def declared_fields(name):
    body = re.search(rf"struct {name} {{(.*?)}};", HEADERS, re.DOTALL)[1]
    return re.findall(r"(\w+)[,;]", re.sub(r"\[.*?\]|\)\(.*?\)", "", body))


def test_package_lays_the_structures_out_as_the_headers_do(tmp_path):
    facts = {"CKPTFS_HOST": HOST, "CKPTFS_MAX_DIMENSIONS": _library.MAX_DIMENSIONS}
    for name in re.findall(r"struct (\w+) {", HEADERS):
        structure = getattr(_library, name)
        assert [field for field, _ in structure._fields_] == declared_fields(name)
        facts[f"sizeof(struct {name})"] = ctypes.sizeof(structure)
        for field, _ in structure._fields_:
            facts[f"offsetof(struct {name}, {field})"] = getattr(structure, field).offset
            facts[f"sizeof((struct {name} *)0)->{field}"] = getattr(structure, field).size
    checks = "".join(f'_Static_assert({fact} == {value}, "");\n' for fact, value in facts.items())
    compile_and_run(f"#include <ckptfs_tensors.h>\n{checks}int main(void) {{}}", tmp_path)
    for name, (_, *arguments) in _library._SIGNATURES.items():
        declared = re.search(rf"\b{name}\((.*?)\);", HEADERS, re.DOTALL)[1]
        assert len(arguments) == (0 if declared == "void" else declared.count(",") + 1), name


def test_manuals_example_prints_the_live_models_row(tmp_path):
    example = re.search(r"```c\n(.*?)```", MANUAL, re.DOTALL)[1]
    printed = compile_and_run(example, tmp_path, SAMPLE / "checkpoint", EMBEDDING)
    wanted = load_file(SAMPLE / "expected.safetensors")[EMBEDDING].flatten()[:4]
    assert torch.equal(torch.tensor([float(word) for word in printed.split()]), wanted)


def test_manual_names_every_function():
    functions = set(re.findall(r"\b(ckptfs_\w+)\(", HEADERS))
    assert functions and not functions - set(re.findall(r"\w+", MANUAL))


def request(memory, *ranges, name=EMBEDDING, dtype=None, is_flat=False, **changes):
    made = ckptfs_slice(name and name.encode(), memory.data_ptr(), memory.nbytes, dtype, is_flat, len(ranges))
    made.ranges[: len(ranges)] = [ckptfs_range(*each) for each in ranges]
    for field, value in changes.items():
        setattr(made, field, value)
    return made


@pytest.fixture(scope="module")
def checkpoint():
    with _checkpoint.Checkpoint(SAMPLE / "checkpoint", {"dtype": "master"}) as opened:
        yield opened


def test_many_slices_in_one_call(checkpoint):
    whole = load_file(SAMPLE / "expected.safetensors")[EMBEDDING]
    cases = [
        (whole, [], {}),
        (whole[2:5], [(2, 3, 0)], {}),
        (whole[3:4, 1:8:3].half(), [(3, 1, 2**64 - 1), (1, 3, 3)], {"dtype": b"F16"}),
        (whole.flatten()[5:42].bfloat16(), [(5, 37, 1)], {"is_flat": True, "dtype": b"BF16"}),
        (whole[:0], [(len(whole), 0, 0)], {}),
    ]
    outs = [torch.zeros(wanted.shape, dtype=wanted.dtype) for wanted, _, _ in cases]
    requests = [request(out, *ranges, **more) for out, (_, ranges, more) in zip(outs, cases, strict=True)]
    checkpoint.read_slices(requests, HOST)
    assert [bits(out) for out in outs] == [bits(wanted) for wanted, _, _ in cases]


@pytest.mark.parametrize(
    ("ranges", "changes", "message"),
    [
        ([(0, 1, 1), (10**6, 1, 1)], {}, "has no 1 indices from 1000000"),
        ([(0, 1, 1), (1, 3, 2**63)], {}, "in dimension 1"),
        ([(2**64 - 1, 2, 1)], {}, "in dimension 0"),
        ([(1, 2**64 - 1, 1)], {"is_flat": True}, "in dimension 0"),
        ([(10**6, 0, 1)], {}, "has no 0 indices"),
        ([(0, 1, 1)] * 2, {"is_flat": True}, "does not take 2 ranges"),
        ([], {"range_count": 1000}, "does not take 1000 ranges"),
        ([], {}, "but its memory has 4"),
        ([(0, 1, 1)], {"is_flat": True, "out": None}, "is NULL"),
        ([(0, 1, 1)], {"is_flat": True, "out": 1}, "not aligned"),
        ([], {"dtype": b"I32"}, "cannot be read as I32"),
        ([], {"dtype": b"other"}, "cannot be read as other"),
        ([], {"name": None}, "no tensor is named"),
        ([], {"name": "absent"}, "no tensor is named 'absent'"),
    ],
)
def test_wrong_slice_stops_the_call_before_anything_is_written(checkpoint, ranges, changes, message):
    out = torch.zeros(1)
    with pytest.raises(UsageError, match=message):
        checkpoint.read_slices([request(out, (0, 1, 1), is_flat=True), request(out, *ranges, **changes)], HOST)
    assert not out.any()


def test_lazily_served_run_has_no_tensors(sample):
    with _checkpoint.Checkpoint(sample.parent, {}, is_served_lazily=True) as run:
        for attempt in lambda: run.tensors, lambda: run.read_slices([], HOST):
            with pytest.raises(UsageError, match="served lazily"):
                attempt()
