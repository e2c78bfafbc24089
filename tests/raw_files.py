"""Writes pickles and containers opcode by opcode, so that they can hold what no library would write."""

import io
import json
import struct
import zipfile

import zstandard


class Raw(bytes):
    """Opcodes that leave one value on the stack."""


def pickled(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, str):
        return pickled(value.encode())
    if isinstance(value, bytes):  # as text, whatever its encoding
        return b"X" + struct.pack("<I", len(value)) + value
    if isinstance(value, int):
        return b"\x8a\x08" + struct.pack("<q", value)
    if isinstance(value, dict):
        return b"}(" + b"".join(pickled(key) + pickled(item) for key, item in value.items()) + b"u"
    return b"N" if value is None else b"(" + b"".join(map(pickled, value)) + b"t"


def whole_pickle(value):
    return b"\x80\x02" + pickled(value) + b"."


def named(name):
    return Raw(b"c%s\n%s\n" % tuple(name.encode().rsplit(b".", 1)))


def call(name, *arguments):
    return Raw(named(name) + pickled(arguments) + b"R")


def instance(name, **attributes):
    return Raw(call(name) + pickled(attributes) + b"b")


def kept(slot, value):
    """Slots of the memo must be filled in order."""
    return Raw(pickled(value) + b"r" + struct.pack("<I", slot))


def again(slot):
    return Raw(b"j" + struct.pack("<I", slot))


def tensor(shape=(4,), strides=(1,), offset=0, stored=4, key="0"):
    storage = Raw(pickled(("storage", named("torch.FloatStorage"), key, "cpu", stored)) + b"Q")
    return call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, 0, {})


VALUES = struct.pack("<4f", 1, 2, 3, 4)


def torch_zip(value, storages=None, compression=zipfile.ZIP_STORED):
    members = {"data.pkl": whole_pickle(value)} | {f"data/{k}": v for k, v in (storages or {"0": VALUES}).items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"archive/{name}", content)
    return buffer.getvalue()


def safetensors(header, data=VALUES):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def dcp(shape, boxes, item=None, settings=(), is_compressed=False):
    """A folder's files. `boxes` are the corners and sizes of one tensor, which all lie in `item`. `settings`
    are the archives of an optimizer's settings; those that are one object lie in one place."""
    data, spans = b"", {}

    def place(archive):
        nonlocal data
        if id(archive) not in spans:
            packed = zstandard.compress(archive) if is_compressed else archive
            spans[id(archive)] = {"offset": len(data), "length": len(packed)}
            data += packed
        transforms = ["stream.zstd/1"] if is_compressed else None
        return instance("d._StorageInfo", relative_path="__0_0.distcp", transform_descriptors=transforms,
                        **spans[id(archive)])  # fmt: skip

    item = item or torch_zip(tensor())
    chunks = [instance("d.ChunkStorageMetadata", offsets=corner, sizes=sizes) for corner, sizes in boxes]
    properties = instance("d.TensorProperties", dtype=named("torch.float32"))
    entries = {"a.weight": instance("d.TensorStorageMetadata", properties=properties, size=shape, chunks=chunks)}
    places = {instance("d.MetadataIndex", fqn="a.weight", offset=corner): place(item) for corner, _ in boxes}
    paths = {}
    for number, archive in enumerate(settings):
        key = f"optimizer.param_groups.{number}.lr"
        entries[key], paths[key] = instance("d.BytesStorageMetadata"), key.split(".")
        places[instance("d.MetadataIndex", fqn=key)] = place(archive)
    metadata = instance("d.Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=places)
    return {".metadata": whole_pickle(metadata), "__0_0.distcp": data}
