"""Any range, read in any order by any number of threads, gives the same bytes."""

import io
import itertools
import json
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Odd sizes, so that rows straddle the engine's 128 KiB blocks and 1 MiB chunks.
ROWS, COLUMNS = 701, 1103
BOUNDARIES = (4096, 128 << 10, 1 << 20)
READERS = 8
CUTS = {
    "by_rows": ([0, 234, 468, ROWS], [0, COLUMNS]),
    "by_columns": ([0, ROWS], [0, 1, 400, 1100, COLUMNS]),
    "grid": ([0, 350, ROWS], [0, 551, COLUMNS]),
    "transposed": ([0, ROWS], [0, 600, COLUMNS]),
}


class CuttingPlanner(dcp.DefaultSavePlanner):
    """Writes from one process the pieces that several ranks would."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.index.fqn not in CUTS]
        for name, cuts in CUTS.items():
            whole = self.state_dict[name]
            for (top, bottom), (left, right) in itertools.product(*map(itertools.pairwise, cuts)):
                chunk = ChunkStorageMetadata(torch.Size([top, left]), torch.Size([bottom - top, right - left]))
                data = TensorWriteData(chunk, TensorProperties.create_from_tensor(whole), whole.size())
                items.append(WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        plan.items[:] = items
        return plan

    def resolve_data(self, write_item):
        chunk = write_item.tensor_data.chunk
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[write_item.index.fqn][box].clone()


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return {
        "by_rows": torch.randn(ROWS, COLUMNS),
        "by_columns": torch.randn(ROWS, COLUMNS),
        "grid": torch.randn(ROWS, COLUMNS).half(),
        "transposed": torch.randn(COLUMNS, ROWS).T,
        "permuted": torch.randn(61, 67, 71).permute(2, 0, 1),
        "stepped": torch.randn(ROWS, COLUMNS)[5:, 3::2],
        "repeated": torch.randn(ROWS, 1).expand(ROWS, 401),
        "counts": torch.randint(1 << 62, (301, 303)).T,
        "mask": torch.randn(70001) > 0,
    }


@pytest.fixture(scope="module", params=["torch.save", "dcp", "dcp-zstd"])
def source(request, weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reads")
    if request.param == "torch.save":
        torch.save(weights, folder / "model.pt")
        return folder / "model.pt"
    writer = dcp.FileSystemWriter(folder, _extensions=[ZStandard()] if request.param == "dcp-zstd" else None)
    dcp.save(weights, storage_writer=writer, planner=CuttingPlanner(), no_dist=True)
    return folder


def random_range(generator, size):
    start = generator.randrange(size)
    if generator.random() < 0.5:
        start = max(0, start - start % generator.choice(BOUNDARIES) - generator.randrange(9))
    return start, int(2 ** generator.uniform(0, 21.5))


@pytest.mark.parametrize("dtype", ["master", "bf16"])
def test_random_ranges_give_the_bytes_of_the_export(source, weights, mount, export, dtype):
    exported = export(source, "--dtype", dtype) / "model.safetensors"
    wanted = {name: w.bfloat16() if dtype == "bf16" and w.is_floating_point() else w for name, w in weights.items()}
    torch.testing.assert_close(load_file(exported), wanted, rtol=0, atol=0)
    expected = exported.read_bytes()
    served = mount(source, "--dtype", dtype) / "model.safetensors"

    def read_ranges(seed):
        generator = random.Random(seed)
        # Only O_DIRECT passes odd offsets on to the daemon.
        with (
            open(served, "rb", buffering=0) as cached,
            open(os.open(served, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as direct,
        ):
            for _ in range(60):
                start, size = random_range(generator, len(expected))
                if file := generator.choice([cached, direct, None]):
                    got = os.pread(file.fileno(), size, start)
                else:
                    with mmap.mmap(cached.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
                        got = mapping[start : start + size]
                is_equal = got == expected[start : start + size]  # pytest would take minutes to explain
                assert is_equal, (seed, start, size, file)
                if generator.random() < 0.1:
                    os.posix_fadvise(cached.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read_ranges, range(READERS)))


def test_bytes_do_not_depend_on_the_thread_count(source, mount, export):
    folders = [serve(source, "--dtype", "fp16", "--threads", n) for serve in (export, mount) for n in (1, 2, 16)]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1


class SparseFile(io.FileIO):
    """Leaves a hole for all but the end of a large write."""

    def write(self, data):
        self.seek(max(0, len(data) - 4096), os.SEEK_CUR)
        super().write(data[-4096:])
        return len(data)


def test_a_member_past_4_gib_is_read(tmp_path, mount):
    source = tmp_path / "model.pt"
    ends = {"large": b"the last bytes of a large member", "small": b"a member that starts past 4 GiB"}
    # numpy's zeros take no memory until they are written to.
    tensors = {"large": numpy.zeros((1 << 32) + 4096, numpy.uint8), "small": numpy.zeros(64, numpy.uint8)}
    for name, end in ends.items():
        tensors[name][-len(end) :] = list(end)
    with SparseFile(source, "w") as file:
        torch.save({name: torch.from_numpy(array) for name, array in tensors.items()}, file)
    with open(mount(source) / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
        for name, end in ends.items():
            assert header[name]["shape"] == [len(tensors[name])]
            assert os.pread(file.fileno(), len(end), data + header[name]["data_offsets"][1] - len(end)) == end
