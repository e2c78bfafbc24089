"""Reads regions of tensors into torch's and numpy's memory."""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from ._checkpoint import Checkpoint, TensorInfo
from ._errors import UsageError
from ._library import HOST, ckptfs_range, ckptfs_slice

if TYPE_CHECKING:
    import torch

# Python hears Ctrl-C between two calls of the library.
_BATCH_BYTES = 2 << 30
# The types that the library converts between.
_CASTABLE = {"torch.float32": "F32", "torch.bfloat16": "BF16", "torch.float16": "F16"}


class Region(NamedTuple):
    """Rising indices for each dimension, or if `is_flat`, for the elements in row-major order."""

    ranges: tuple[range, ...]
    is_flat: bool = False

    @staticmethod
    def whole(shape: Iterable[int]) -> Region:
        return Region(tuple(map(range, shape)))

    @staticmethod
    def flat(start: int, count: int) -> Region:
        return Region((range(start, start + count),), is_flat=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        index = tuple(slice(each.start, each.stop, each.step) for each in self.ranges)
        return (whole.reshape(-1) if self.is_flat else whole)[index]


class Read(NamedTuple):
    tensor: TensorInfo
    region: Region | None  # None is the whole, and the cheapest to ask for
    out: Any  # of the region's shape


Part = tuple[TensorInfo, Optional[Region]]


def _shape_of(tensor: TensorInfo, region: Region | None) -> tuple[int, ...]:
    return tensor.shape if region is None else region.shape


def _request(tensor: TensorInfo, region: Region | None, address: int, size: int, dtype: str) -> ckptfs_slice:
    request = ckptfs_slice(tensor.name.encode(errors="surrogateescape"), address, size, dtype.encode())
    if region is not None:
        request.is_flat, request.range_count = region.is_flat, len(region.ranges)
        for dimension, indices in enumerate(region.ranges):
            request.ranges[dimension] = ckptfs_range(indices.start if indices else 0, len(indices), indices.step)
    return request


def _in_batches(requests: list[ckptfs_slice]) -> Iterator[list[ckptfs_slice]]:
    first = size = 0
    for end, request in enumerate(requests, 1):
        size += request.out_bytes
        if size >= _BATCH_BYTES or end == len(requests):
            yield requests[first:end]
            first, size = end, 0


def torch_dtype(tensor: TensorInfo) -> torch.dtype:
    import torch

    dtype = getattr(torch, tensor.torch_dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{tensor.name}: is {tensor.torch_dtype}, which torch {torch.__version__} does not have")
    return dtype


def _readable_dtype(tensor: TensorInfo, wanted: torch.dtype) -> tuple[torch.dtype, str]:
    """The type in which the library gives the tensor, for torch and for the library."""
    if str(wanted) in _CASTABLE and tensor.dtype in _CASTABLE.values():
        return wanted, _CASTABLE[str(wanted)]
    return torch_dtype(tensor), tensor.dtype


def _place_of(checkpoint: Checkpoint, device: torch.device) -> int | None:
    """None for memory that the library cannot write to. ROCm's devices are also named cuda."""
    import torch

    if device.type == "cuda" and torch.version.cuda and checkpoint.can_fill(device.index):
        return device.index
    return HOST if device.type == "cpu" else None


def _request_into(out: torch.Tensor, read: Read, dtype: str) -> ckptfs_slice:
    return _request(read.tensor, read.region, out.data_ptr(), out.numel() * out.element_size(), dtype)


def _send(checkpoint: Checkpoint, requests: list[ckptfs_slice], place: int) -> None:
    if place != HOST:
        import torch

        # torch hands out memory that work queued on this stream may still be using.
        torch.cuda.current_stream(place).synchronize()
    for batch in _in_batches(requests):
        checkpoint.read_slices(batch, place)


def fill_tensors(checkpoint: Checkpoint, reads: Sequence[Read]) -> None:
    """Where the library cannot write to a tensor, torch copies to it from a plain one."""
    import torch

    # A model may have tens of thousands of tensors, but has few devices and types.
    place_of = functools.cache(functools.partial(_place_of, checkpoint))
    readable: dict[tuple[str, torch.dtype], tuple[torch.dtype, str]] = {}
    direct: dict[int, list[ckptfs_slice]] = defaultdict(list)
    for read in reads:
        out = read.out
        if (types := (read.tensor.dtype, out.dtype)) not in readable:
            readable[types] = _readable_dtype(read.tensor, out.dtype)
        place, (dtype, spelling) = place_of(out.device), readable[types]
        is_plain = type(out) is torch.Tensor and out.is_contiguous() and not out.is_conj() and not out.is_neg()
        if place is not None and is_plain and dtype == out.dtype:
            direct[place].append(_request_into(out, read, spelling))
        else:
            shape = _shape_of(read.tensor, read.region)
            staged = torch.empty(shape, dtype=dtype, device="cpu" if place is None else out.device)
            _send(checkpoint, [_request_into(staged, read, spelling)], HOST if place is None else place)
            out.copy_(staged)
    for place, requests in direct.items():
        _send(checkpoint, requests, place)


class TorchMemory:
    def __init__(self, device: torch.device | str | int) -> None:
        import torch

        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)

    def read(self, checkpoint: Checkpoint, parts: Iterable[Part]) -> list[Any]:
        import torch

        reads = [
            Read(tensor, region, torch.empty(_shape_of(tensor, region), dtype=torch_dtype(tensor), device=self.device))
            for tensor, region in parts
        ]
        fill_tensors(checkpoint, reads)
        return [read.out for read in reads]

    def flip(self, tensor: Any, dimensions: list[int]) -> Any:
        import torch

        # flip lacks some types, but has an integer of each size.
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        return tensor.view(bits).flip(dimensions).view(tensor.dtype)


class NumpyMemory:
    def __init__(self) -> None:
        self.numpy = importlib.import_module("numpy")

    def _dtype(self, tensor: TensorInfo) -> Any:
        try:
            if tensor.dtype.startswith(("BF", "F8", "F4")):
                return getattr(importlib.import_module("ml_dtypes"), tensor.torch_dtype)
            return self.numpy.dtype(tensor.torch_dtype)
        except (ImportError, AttributeError):
            raise UsageError(
                f"{tensor.name}: is {tensor.torch_dtype}, which numpy does not have",
                'Install ml_dtypes, or use framework="pt". For bfloat16, dtype="fp32" also works.',
            ) from None

    def read(self, checkpoint: Checkpoint, parts: Iterable[Part]) -> list[Any]:
        arrays, requests = [], []
        for tensor, region in parts:
            arrays.append(out := self.numpy.empty(_shape_of(tensor, region), self._dtype(tensor)))
            requests.append(_request(tensor, region, out.ctypes.data, out.nbytes, tensor.dtype))
        _send(checkpoint, requests, HOST)
        return arrays

    def flip(self, array: Any, dimensions: list[int]) -> Any:
        return self.numpy.flip(array, dimensions).copy()
