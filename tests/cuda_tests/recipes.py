"""Lists where the benchmark's tensors lie, for loader_engine.c."""

import math
import struct

import inputs
import plain_safetensors
import torch.distributed.checkpoint as dcp


def stored(path, offset, dtype, shape):
    return f"stored {path} {offset} {dtype} {shape[0]} {math.prod(shape[1:])}\n"


def storage_offset(path, offset):
    """A DCP item is a zip, and torch starts each member's data after a header that names it."""
    with open(path, "rb") as file:
        file.seek(offset)
        start = file.read(8192)
    header = start.rindex(b"PK\3\4", 0, start.index(b"/data/0"))
    return offset + header + 30 + sum(struct.unpack_from("<HH", start, header + 26))


def write_for_checkpoint(folder, names):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    with open(folder / "recipes", "w") as file:
        for name in names:
            chunks = sorted(metadata.state_dict_metadata[name].chunks, key=lambda chunk: chunk.offsets)
            for chunk in chunks:
                place = places[name, chunk.offsets]
                offset = storage_offset(folder / place.relative_path, place.offset)
                file.write(stored(place.relative_path, offset, "F32", chunk.sizes))
            file.write(f"concat {len(chunks)}\n")


def write_for_adapter(folder, base, names):
    lines = {
        name: stored(path, start, dtype, shape)
        for path in (f"../{base.name}/model.safetensors", "adapter_model.safetensors")
        for name, (dtype, shape, start, _) in plain_safetensors.entries(folder / path).items()
    }
    with open(folder / "recipes", "w") as file:
        for name in names:
            file.write(lines[name])
            if inputs.factor_name(name, "A") in lines:
                file.writelines(lines[inputs.factor_name(name, letter)] for letter in "AB")
                file.write(f"fold {inputs.ADAPTER_ALPHA / inputs.ADAPTER_RANK}\n")
