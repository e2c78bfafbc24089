"""Tensors by name, in the manner of safetensors."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint, TensorInfo
from ._errors import UsageError
from ._memory import NumpyMemory, Region, TorchMemory
from ._options import ReadOptions, StrPath

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


def _expand_ellipsis(items: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    unnamed = rank - sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if unnamed < 0:
        raise IndexError(f"too many indices for a tensor of {rank} dimensions")
    at = ellipses[0] if ellipses else len(items)
    return (*items[:at], *[slice(None)] * unnamed, *items[at + 1 :])


def _parse_index(index: Any, shape: tuple[int, ...]) -> tuple[list[range], list[int]]:
    """The indices that are taken in each dimension, and the shape of the result."""
    ranges: list[range] = []
    result = []
    for item in _expand_ellipsis(index if isinstance(index, tuple) else (index,), len(shape)):
        if item is None:
            result.append(1)
            continue
        size = shape[len(ranges)]
        if isinstance(item, slice):
            indices = range(size)[item]
            ranges.append(indices)
            result.append(len(indices))
            continue
        # Booleans and arrays of one element pass for integers, but mean something else as indices.
        is_mask = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
        if is_mask or getattr(item, "shape", None) or not hasattr(item, "__index__"):
            raise TypeError(f"a slice takes integers, slices, ... and None, not {item!r}")
        if not -size <= operator.index(item) < size:
            raise IndexError(f"index {item} is out of range for dimension {len(ranges)}, of size {size}")
        start = operator.index(item) % size
        ranges.append(range(start, start + 1))
    return ranges, result


class TensorSlice:
    """A tensor that is not read yet. Indexing it reads that part, into new memory."""

    def __init__(self, checkpoint: Checkpoint, memory: TorchMemory | NumpyMemory, tensor: TensorInfo) -> None:
        self._checkpoint, self._memory, self._tensor = checkpoint, memory, tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """As safetensors spells it: "BF16"."""
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        ranges, shape = _parse_index(index, self._tensor.shape)
        region = Region(tuple(indices if indices.step > 0 else indices[::-1] for indices in ranges))
        [values] = self._memory.read(self._checkpoint, [(self._tensor, region)])
        if falling := [dimension for dimension, indices in enumerate(ranges) if indices.step < 0]:
            values = self._memory.flip(values, falling)
        return values if tuple(shape) == region.shape else values.reshape(shape)


class TensorFile:
    """What `open` returns. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, memory: TorchMemory | NumpyMemory) -> None:
        self._checkpoint, self._memory = checkpoint, memory

    def __enter__(self) -> TensorFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the reads in progress. Tensors that were read stay valid."""
        self._checkpoint.close()

    def keys(self) -> list[str]:
        return sorted(self._checkpoint.tensors)

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def get_slice(self, name: str) -> TensorSlice:
        return TensorSlice(self._checkpoint, self._memory, self._checkpoint.tensor(name))

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        """All of them, in the model's order. Tied names share a tensor, as in a state_dict."""
        tensors = self._checkpoint.tensors
        owners = {name: self._checkpoint.owner(name) for name in tensors}
        wanted = dict.fromkeys(owners.values())
        values = dict(zip(wanted, self._memory.read(self._checkpoint, ((tensors[name], None) for name in wanted))))
        return {name: values[owner] for name, owner in owners.items()}


def open_for(source: StrPath, memory: TorchMemory | NumpyMemory, options: ReadOptions) -> Checkpoint:
    """Tensors that are wanted on the CPU take nothing from a GPU."""
    is_for_gpu = isinstance(memory, TorchMemory) and memory.device.type == "cuda"
    checkpoint = Checkpoint(source, {**options, "device": "auto" if is_for_gpu else "cpu"})
    checkpoint.log_notes()
    return checkpoint


def open(
    source: StrPath, framework: str = "pt", device: torch.device | str | int = "cpu", **options: Unpack[ReadOptions]
) -> TensorFile:
    """Opens a checkpoint as safetensors.safe_open would its merged file. `framework` is "pt" or "np"."""
    memory: TorchMemory | NumpyMemory
    if framework in ("pt", "torch", "pytorch"):
        memory = TorchMemory(device)
    elif framework not in ("np", "numpy"):
        raise UsageError(f"framework cannot be {framework!r}", 'It takes "pt" or "np".')
    elif str(device) != "cpu":
        raise UsageError(f"numpy has no arrays on the device {device}", 'Use framework="pt".')
    else:
        memory = NumpyMemory()
    return TensorFile(open_for(source, memory, options), memory)


def load_state_dict(
    source: StrPath, device: torch.device | str | int = "cpu", *, framework: str = "pt", **options: Unpack[ReadOptions]
) -> dict[str, Any]:
    """Every tensor of the merged model. With names="trained", it is the model's own state_dict."""
    with open(source, framework, device, **options) as file:
        return file.get_tensors()
