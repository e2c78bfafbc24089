"""Very many ranks and tensors, on sparse files. tools/benchmark/scale times the real sizes."""

import pickle
import resource
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import AS_TRAINED, BINARY, CASES, ROOT, assert_weights, copy_folder

sys.path.insert(0, str(ROOT / "tools"))

from benchmark.scale import dcp_files, measures, models, pickles, verl_files  # noqa: E402
from benchmark.scale.archives import Archive  # noqa: E402


def small_experts(layers):
    """DeepSeek-V3 with few experts, since DeepSpeed-MoE writes a file for each."""
    model = models.deepseek_671b(layers)
    shapes = {name: (8, *shape[1:]) if shape[0] == 256 else shape for name, shape in model.shapes.items()}
    return models.Model(model.config | {"n_routed_experts": 8}, shapes)


@pytest.mark.parametrize("family", measures.FAMILIES)
@pytest.mark.parametrize(("model", "ranks"), [(models.llama_70b(2), 200), (small_experts(4), 8)], ids=["dense", "moe"])
def test_the_far_end_is_read_with_few_descriptors(tmp_path, mount_point, monkeypatch, family, model, ranks):
    monkeypatch.setattr(measures, "DESCRIPTORS", 64)
    assert measures.measure_mount(BINARY, measures.make(tmp_path / "checkpoint", family, model, ranks), mount_point())


@pytest.mark.slow
@pytest.mark.parametrize("family", measures.FAMILIES)
@pytest.mark.parametrize(("model", "ranks"), [(models.llama_70b, 1024), (models.deepseek_671b, 2048)])
def test_the_largest_runs_mount_in_a_gigabyte(tmp_path, mount_point, family, model, ranks):
    checkpoint = measures.make(tmp_path / "checkpoint", family, model(), ranks)
    assert measures.measure_mount(BINARY, checkpoint, mount_point()).peak_mib < 1024


def instructions(checkpoint, scratch):
    command = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={scratch}/counts"]
    subprocess.run([*command, BINARY, "info", checkpoint], check=True, capture_output=True)
    return int((scratch / "counts").read_text().split("summary:")[1])


@pytest.mark.slow
@pytest.mark.parametrize("family", measures.FAMILIES)
@pytest.mark.parametrize(
    ("model", "small", "large"),
    [
        (models.llama_70b, (4, 128), (4, 1280)),
        (models.llama_70b, (20, 16), (200, 16)),
        (small_experts, (11, 8), (83, 8)),
    ],
    ids=["ranks", "layers", "layers of experts"],
)
def test_ten_times_the_size_costs_about_ten_times(tmp_path, family, model, small, large):
    before, after = (
        instructions(measures.make(tmp_path / f"{layers}-{ranks}", family, model(layers), ranks), tmp_path)
        for layers, ranks in (small, large)
    )
    print(f"{after / before:.1f}x")
    assert after < 16 * before


def test_torch_reads_what_the_generator_writes(tmp_path):
    model = models.Model({}, {"first.weight": (8, 2), models.PLANTED_NAME: (5, 4096)})
    checkpoint = measures.make(tmp_path / "checkpoint", "fsdp2", model, 3)
    head = torch.ones(5, 4096)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": {models.PLANTED_NAME: head}}, checkpoint_id=checkpoint / "pytorch_model_fsdp_0")
    assert head.nonzero().tolist() == [[4, 0]] and head[4, 0] == models.PLANTED_VALUE


def share_corners(metadata):
    corners = {
        chunk.offsets: chunk.offsets for entry in metadata.state_dict_metadata.values() for chunk in entry.chunks
    }
    for index in metadata.storage_data:
        object.__setattr__(index, "offset", corners[index.offset])


def keep_plans(metadata):
    metadata.all_local_plans = [list(entry.chunks) for entry in metadata.state_dict_metadata.values()]


def reverse(metadata):
    metadata.storage_data = dict(reversed(metadata.storage_data.items()))
    for entry in metadata.state_dict_metadata.values():
        entry.chunks.reverse()


def pad(metadata):
    """So that records straddle frames and reads."""
    first = next(iter(metadata.state_dict_metadata.values())).chunks[0]
    padding = [type(first)(torch.Size([n, 0]), torch.Size([0, n])) for n in range(20_000)]
    metadata.state_dict_metadata[next(iter(metadata.state_dict_metadata))].chunks[1:1] = padding
    vars(metadata).update({"text": "x" * 700_000} | {key: vars(metadata).pop(key) for key in list(vars(metadata))})


@pytest.mark.parametrize(
    ("change", "protocol"), [(share_corners, 4), (keep_plans, 5), (reverse, 4), (pad, 4), (pad, 2)]
)
def test_metadata_may_be_pickled_in_any_way(export, tmp_path, change, protocol):
    case = CASES / "dcp-w4-fsdp-tp"
    path = copy_folder(case / "checkpoint", tmp_path / "checkpoint") / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    change(metadata)
    path.write_bytes(pickle.dumps(metadata, protocol))
    assert_weights(export(path.parent, *AS_TRAINED), case / "expected.safetensors")


def test_a_gap_in_a_later_tensor_is_refused(ckptfs, tmp_path):
    path = copy_folder(CASES / "dcp-w4-fsdp-tp/checkpoint", tmp_path / "checkpoint") / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    key = next(key for key in metadata.state_dict_metadata if "layers.1.mlp.down_proj" in key)
    metadata.state_dict_metadata[key].chunks.pop()
    path.write_bytes(pickle.dumps(metadata))
    assert "down_proj.weight: no piece holds" in ckptfs("info", path.parent, status=3).stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"", b"", None),
        (b"M\x11\x00", b"M\x12\x00", "was saved by rank 18"),
        (b"first.weight", b"other.weight", "no piece holds"),
        (b"dimq", b"mudq", "placement does not fit"),
    ],
)
def test_a_late_rank_is_held_to_the_same_checks(tmp_path, old, new, cause):
    model = models.Model({}, {"first.weight": (40, 2), models.PLANTED_NAME: (40, 4096)})
    mesh = verl_files.device_mesh(20)
    archive = Archive(
        pickles.ordered({name: verl_files.dtensor(shape, 2, mesh)[0] for name, shape in model.shapes.items()})
    )
    for rank in range(20):
        pickled = archive.pickle.replace(verl_files.RANK, b"M%c\0" % rank)
        swap = archive.pickle, pickled.replace(old, new) if rank == 17 else pickled
        archive.write(tmp_path / f"model_world_size_20_rank_{rank}.pt", dict.fromkeys(archive.storages, {}), swap)
    result = subprocess.run([BINARY, "info", tmp_path], capture_output=True, text=True, check=False)
    assert cause in result.stderr if cause else result.returncode == 0


def many_deepspeed_ranks(folder):
    Archive({"module": {}, "dp_world_size": 65537}).write(folder / "mp_rank_00_model_states.pt")


def many_stacked_tensors(folder):
    shape = 3000, 3000, 1, 1
    entry = dcp_files.Entry([dcp_files.Box(0, (0, 0, 0, 0), shape)], shape, "Float")
    dcp_files.write_dcp(folder / "iter_0000001", {"decoder.layers.mlp.experts.experts.linear_fc2.weight": entry}, 1)
    Archive({}).write(folder / "iter_0000001/common.pt")
    return folder / "iter_0000001"


def many_chunks(folder):
    entry = {"size": (1,), "chunks": [{"offsets": (0,), "sizes": (1,)}] * 9000}
    metadata = {"state_dict_metadata": dict.fromkeys(map(str, range(9000)), entry), "storage_data": {}}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def one_run_of_chunks_repeated(folder):
    """In the parsed metadata, a number stands for the chunks that were skimmed off."""
    boxes = [dcp_files.Box(0, (n,), (1,)) for n in range(1000)]
    chunks = pickles.Raw(lambda pickler: dcp_files.Records(pickler).save_chunks(boxes))
    entries = {"a": {"size": (1000,), "chunks": chunks}, "b": {"size": (1000,), "chunks": [0] * 60_000}}
    (folder / ".metadata").write_bytes(pickles.Pickler(4).dump({"state_dict_metadata": entries, "storage_data": {}}))


def many_pieces_in_rank_files(folder):
    mesh = verl_files.device_mesh(8000)
    archive = Archive({f"{number}.weight": verl_files.dtensor((8000,), 1, mesh)[0] for number in range(8001)})
    archive.write(folder / "model_world_size_8000_rank_0.pt", swap=(verl_files.RANK, b"M\0\0"))
    for rank in range(1, 8000):
        (folder / f"model_world_size_8000_rank_{rank}.pt").touch()


def touch(name):
    return lambda folder: (folder / name).touch()


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (many_deepspeed_ranks, "more than the limit of 65536"),
        (touch("model_world_size_65537_rank_0.pt"), "more than the limit of 65536"),
        (touch("__65536.metadata"), "more than the limit of 65536"),
        (touch("consolidated.65536.pth"), "more than the limit of 65536"),
        (touch("shard-65537-model-00001-of-00001.safetensors"), "more than the limit of 65536"),
        (many_stacked_tensors, "limit of 4000000 tensors"),
        (many_chunks, "limit of 64000000 pieces|repeats its values"),
        (one_run_of_chunks_repeated, "more pieces than it has bytes"),
        (many_pieces_in_rank_files, "limit of 64000000 pieces"),
    ],
)
def test_a_limit_is_refused_at_once(ckptfs, tmp_path, make, limit):
    def little_time():
        resource.setrlimit(resource.RLIMIT_CPU, (2, 2))

    message = ckptfs("info", make(tmp_path) or tmp_path, status=1, preexec_fn=little_time).stderr
    assert any(words in message for words in limit.split("|")), message
