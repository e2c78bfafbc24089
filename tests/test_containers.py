"""A malformed container, or a file whose tensors only stand in for weights, is refused with the cause."""

import json
import struct

import pytest
from raw_files import VALUES, safetensors, tensor, torch_zip
from safetensors import deserialize

WHOLE = torch_zip({"a.weight": tensor()}, {"0": VALUES, "1": VALUES})
ENTRY, END = b"PK\1\2", b"PK\5\6"


def changed(signature, offset, new):
    """Overwrites a field of the first such record."""
    at = WHOLE.index(signature) + offset
    return "model.pt", WHOLE[:at] + new + WHOLE[at + len(new) :]


def with_zip64_locator(offset):
    at = WHOLE.index(END)
    return "model.pt", WHOLE[:at] + struct.pack("<4sIQI", b"PK\6\7", 0, offset, 1) + WHOLE[at:]


def header(metadata=None, data=VALUES, **changes):
    entries = {"a.weight": {"dtype": "F32", "shape": [4], "data_offsets": [0, len(data)]} | changes}
    return "model.safetensors", safetensors(entries | {"__metadata__": metadata or {}}, data)


def saved(state):
    return "pytorch_model.bin", torch_zip(state)


MALFORMED = [
    (changed(ENTRY, 0, b"XX"), "its directory is malformed"),
    (changed(ENTRY, 28, b"\xff\xff"), "its directory is malformed"),
    (changed(ENTRY, 16, b"\1\2\3\4"), "a checksum does not match"),
    (changed(ENTRY, 42, struct.pack("<I", 1 << 30)), "a member lies outside the file"),
    (changed(ENTRY, 42, struct.pack("<I", 1)), "a member is not where its directory says"),
    (changed(END, 10, b"\xff\0"), "its directory is malformed"),
    (changed(END, 12, struct.pack("<I", 1 << 31)), "its directory is too large"),
    (changed(END, 16, struct.pack("<I", 1 << 31)), "is cut short"),
    (with_zip64_locator(0), "its zip64 record is missing"),
    (with_zip64_locator(1 << 63), "is cut short"),
    (("model.pt", WHOLE.replace(b"data/1", b"data/0")), "two members have one name"),
    (("model.pt", WHOLE.replace(b"data.pkl", b"data.txt")), "some other zip"),
    (("model.safetensors", safetensors([])), "is not a safetensors file"),
    (header(shape=None), "has no shape"),
    (header(dtype="F33"), "has the type F33"),
    (header(dtype="F4", shape=[2, 3], data=b"abc"), "not whole bytes"),
    (header({"DCP_SHARDING_INFO": "{"}), "DCP_SHARDING_INFO: is not valid JSON"),
    (header({"DCP_SHARDING_INFO": json.dumps({"a.weight": {}})}), "DCP_SHARDING_INFO: a.weight"),
    (header({"DCP_SHARDING_INFO": json.dumps({"a.weight": {"saved_offsets": [4]}})}), "holds only a slice"),
    (saved({}), "holds no tensors"),
    (saved({"a._flat_param": tensor()}), "is a flattened FSDP unit"),
    (saved({"a.weight": tensor((0,))}), "is an empty placeholder"),
]


@pytest.mark.parametrize(("file", "cause"), MALFORMED, ids=[cause for _, cause in MALFORMED])
def test_refused(ckptfs, tmp_path, file, cause):
    name, content = file
    (tmp_path / name).write_bytes(content)
    message = ckptfs("info", tmp_path, status=3 if "cut short" in cause else 1).stderr
    assert cause in message and str(tmp_path) in message


@pytest.mark.parametrize(
    ("names", "served"),
    [
        (["module.module.a", "module.module.b"], ["a", "b"]),
        (["module.a", "b"], ["b", "module.a"]),
    ],
)
def test_ddps_prefix_goes_only_if_every_name_has_it(export, tmp_path, names, served):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/model.pt").write_bytes(torch_zip(dict.fromkeys(names, tensor())))
    folder = export(tmp_path / "source", "--names", "trained")
    tensors = deserialize((folder / "model.safetensors").read_bytes())
    assert {name: bytes(entry["data"]) for name, entry in tensors} == dict.fromkeys(served, VALUES)
