"""Export checks every checksum that covers what it writes, and reads little else."""

import io
import os
import random
import re
import shutil
import subprocess
import zipfile

import casecheck
import pytest
import torch
import torch.distributed.checkpoint as dcp
from exporting import bytes_read, find_once, flip_bit, save_flat, storage_offsets
from support import BINARY, CASES, RANK_1, SAMPLE, base_option, contents, copy_folder, facts

FAMILIES = [
    "dcp-w4-fsdp-tp",
    "ds-autotp-w4-tp2-bf16",
    "ds-moe-w4-ep2-bf16",
    "ds-pipeline-w4-pp2-bf16",
    "ds-universal-from-zero2",
    "fsdp1-local-w3-unaligned",
    "fsdp2-sharded-w3-lora",
    "hf-bin-shards",
    "megatron-dist-tp2-pp2-llama",
    "megatron-legacy-tp2-pp2-llama",
    "meta-consolidated-w2",
    "verl-w3-fsdp2-qwen3-tied",
    "zero2-w3-bf16-frozen-tied",
    "zero3-w3-bf16-lora",
]
SAVED_WITHOUT_CRCS = "torch-views"
HEALTHY = sorted(path.name for path in CASES.iterdir() if path.is_dir() and "refused" not in facts(path))


def count_refusals(case, places, out, *options):
    """Each flip is refused by name, or changes no byte of the output."""

    def attempt():
        shutil.rmtree(out, ignore_errors=True)
        command = [BINARY, "export", case / "checkpoint", out, "--dtype", "master", *options]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)

    assert attempt().returncode == 0
    expected, refusals = contents(out), 0
    for path, offset in places:
        flip_bit(path, offset)
        result = attempt()
        flip_bit(path, offset)
        if result.returncode == 0:
            assert contents(out) == expected, (path, offset)
        else:
            assert result.returncode in (1, 3) and not out.exists(), result.stderr
            refusals += "checksum" in result.stderr and str(path) in result.stderr
    return refusals


def flip_storages(name, tmp_path, most):
    case = copy_folder(CASES / name, tmp_path / name)
    files = sorted(path for path in (case / "checkpoint").rglob("*") if path.is_file())
    places = [(path, offset) for path in files for offset in storage_offsets(path)]
    places = random.Random(name).sample(places, min(most, len(places)))
    return count_refusals(case, places, tmp_path / "out", *base_option(case))


@pytest.mark.parametrize("name", FAMILIES)
def test_flipped_storage_never_reaches_the_output(name, tmp_path):
    assert flip_storages(name, tmp_path, 24)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in HEALTHY if name != SAVED_WITHOUT_CRCS])
def test_flipped_storage_never_reaches_the_output_of_any_case(name, tmp_path):
    flip_storages(name, tmp_path, 40)


@pytest.mark.parametrize("name", ["dcp-w2-zstd", "dcp-w2-column-order"])
def test_flip_anywhere_in_a_dcp_file_never_reaches_the_output(name, tmp_path):
    case = copy_folder(CASES / name, tmp_path / name)
    path = case / "checkpoint/__1_0.distcp"
    offsets = random.Random(0).sample(range(path.stat().st_size), 60)
    assert count_refusals(case, [(path, offset) for offset in offsets], tmp_path / "out")


def flip_values(folder, data):
    path, offset = find_once([path for path in folder.rglob("*") if path.is_file()], data)
    flip_bit(path, offset)
    return path


@pytest.mark.parametrize("case", [SAMPLE.name, "fsdp2-sharded-w3-llama-tied", "verl-w3-fsdp2-qwen3-tied"])
def test_error_names_file_member_tensor_and_next_step(ckptfs, tmp_path, case):
    source, name = copy_folder(CASES / case / "checkpoint", tmp_path / "source"), "model.layers.1.mlp.down_proj.weight"
    path = flip_values(source, casecheck.load(CASES / case / "expected.safetensors")[name].data[-16:])
    message = ckptfs("export", source, tmp_path / "out", status=1).stderr
    assert re.search(rf"{path}: the checksum of (\S+/data/\d+|the storage at byte \d+) does not match.*{name}", message)
    assert "Copy that file again" in message
    assert os.listdir(tmp_path) == ["source"]


def test_optimizer_state_is_checked_only_when_it_is_exported(ckptfs, export, sample, tmp_path):
    moments = casecheck.load(SAMPLE / "expected_optimizer.safetensors")
    name = max(moments, key=lambda each: ("down_proj" in each, each))
    flip_values(sample, moments[name].data[-16:])
    export(sample)
    assert "checksum" in ckptfs("export", sample, tmp_path / "out", "--view", "optimizer", status=1).stderr


def test_step_counts_and_copied_files_are_checked_for_resuming(ckptfs, sample, tmp_path):
    rank, scheduler = sample / RANK_1, sample / "scheduler.pt"
    archive = zipfile.ZipFile(rank)
    storages = [member for member in archive.infolist() if "/data/" in member.filename]
    steps = [offset for member, offset in zip(storages, storage_offsets(rank), strict=True) if member.file_size == 4]
    for path, offset in [(rank, steps[0]), (scheduler, scheduler.read_bytes().index(b"last_epoch"))]:
        flip_bit(path, offset)
        assert f"{path}: " in ckptfs("export", sample, tmp_path / "out", "--view", "resume/plain", status=1).stderr
        flip_bit(path, offset)


def test_pickle_is_checked(ckptfs, sample, tmp_path):
    path = next(sample.glob("*/*rank_0_mp_rank_00_model_states.pt"))
    flip_bit(path, path.read_bytes().index(b"down_proj"))
    assert "checksum" in ckptfs("export", sample, tmp_path / "out", status=1).stderr


def test_base_model_is_checked(ckptfs, export, tmp_path):
    from safetensors.torch import load_file

    case = CASES / "zero3-w2-bf16-trainer-lora-no-frozen"
    base = copy_folder(case / "base", tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    torch.save({name: tensor.clone() for name, tensor in weights.items()}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    export(case / "checkpoint", "--base", base)
    name = "model.layers.0.self_attn.q_proj.weight"
    path = flip_values(base, weights[name].view(torch.uint8).numpy().tobytes())
    message = ckptfs("export", case / "checkpoint", tmp_path / "out", "--base", base, status=1).stderr
    assert f"{path}: the checksum" in message and name in message


def test_each_averaged_checkpoint_is_checked(ckptfs, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    for step in (1, 2):
        copy_folder(SAMPLE / "checkpoint", tmp_path / f"run/checkpoint-{step}")
    path = flip_values(tmp_path / "run/checkpoint-1", casecheck.load(SAMPLE / "expected.safetensors")[name].data[-16:])
    message = ckptfs("export", tmp_path / "run", tmp_path / "out", "--average", "last:2", status=1).stderr
    assert f"{path}: the checksum" in message and name in message


@pytest.mark.parametrize("threads", [1, 5])
def test_storage_read_strided_twice_and_in_part(ckptfs, export, tmp_path, threads):
    path, flat = tmp_path / "model.pt", torch.arange(3_000_000, dtype=torch.float32)
    state = {
        "transposed": flat[2_000_000:2_900_000].view(300, 3000).T,
        "columns": flat[:1_500_000].view(250, 6000)[:, 1000:1500],
        "whole": flat[1_500_000:1_900_000],
        "again": flat[1_700_000:1_950_000],
    }
    torch.save(state, path)
    served = casecheck.load(export(path, "--threads", threads) / "model.safetensors")
    assert {name: served[name].data for name in state} == {name: t.numpy().tobytes() for name, t in state.items()}
    (start,) = storage_offsets(path)
    for index, name in [(2_500_000, "transposed"), (7_200, "columns"), (1_920_000, "again"), (5, "4 tensors")]:
        flip_bit(path, start + 4 * index)
        assert name in ckptfs("export", path, tmp_path / "out", "--threads", threads, status=1).stderr
        flip_bit(path, start + 4 * index)


def test_checks_read_nothing_twice(tmp_path):
    path = save_flat(tmp_path / "model.pt")
    assert bytes_read("export", path, tmp_path / "out") < path.stat().st_size * 1.02


def test_optimizer_state_is_not_read(tmp_path):
    state = {"weight": torch.rand(1 << 18)}
    torch.save({"model": state, "optimizer": {"state": {0: {"exp_avg": torch.rand(1 << 20)}}}}, tmp_path / "model.pt")
    assert bytes_read("export", tmp_path / "model.pt", tmp_path / "out") < 1.1 * (1 << 20)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["zip", "dcp"])
def test_writer_that_recorded_no_checksums(export, tmp_path, kind):
    state, source = {"weight": torch.rand(5000)}, tmp_path / "model.pt"
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, source) if kind == "zip" else dcp.save(state, checkpoint_id=source, no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    assert casecheck.load(export(source) / "model.safetensors")["weight"].data == state["weight"].numpy().tobytes()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_hole_over_an_items_end_and_its_checksum(ckptfs, tmp_path):
    dcp.save({"weight": torch.rand(5000)}, checkpoint_id=tmp_path / "source", no_dist=True)
    path = tmp_path / "source/__0_0.distcp"
    (start,) = storage_offsets(path)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(200), start + 20_000 - 100)
    assert "missing or damaged" in ckptfs("export", tmp_path / "source", tmp_path / "out", status=1).stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_item_that_states_its_checksum_in_the_local_header(ckptfs, export, tmp_path, monkeypatch):
    def save_repacked(value, stream, save=torch.save):
        saved, repacked = io.BytesIO(), io.BytesIO()
        save(value, saved)
        with zipfile.ZipFile(saved) as source, zipfile.ZipFile(repacked, "w") as target:
            for name in source.namelist():
                target.writestr(name, source.read(name))
        stream.write(repacked.getvalue())

    monkeypatch.setattr(torch, "save", save_repacked)
    dcp.save({"weight": torch.rand(5000)}, checkpoint_id=tmp_path / "source", no_dist=True)
    path = tmp_path / "source/__0_0.distcp"
    assert b"PK\x07\x08" not in path.read_bytes()
    export(tmp_path / "source")
    flip_bit(path, next(storage_offsets(path)))
    assert "does not match" in ckptfs("export", tmp_path / "source", tmp_path / "out", status=1).stderr
