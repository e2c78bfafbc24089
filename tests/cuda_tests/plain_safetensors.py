"""The safetensors format with nothing but torch."""

import ctypes
import json

import torch

DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}


def save(tensors, path):
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def entries(path):
    """Each name with its type, its shape, and where its bytes start and end in the file."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {
        name: (entry["dtype"], entry["shape"], *(8 + size + offset for offset in entry["data_offsets"]))
        for name, entry in header.items()
    }


def load_file(path, device):
    """Maps the file and copies each tensor to the device, as the library does."""
    whole = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    dtypes = {spelling: dtype for dtype, spelling in DTYPES.items()}
    return {
        name: whole[start:end].view(dtypes[dtype]).view(shape).to(device)
        for name, (dtype, shape, start, end) in entries(path).items()
    }
