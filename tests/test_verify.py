"""verify passes every healthy checkpoint, and names the file and the tensor of each kind of damage."""

import io
import json
import math
import struct
import zipfile

import casecheck
import pytest
import torch
import torch.distributed.checkpoint as dcp
from exporting import find_once, flip_bit
from safetensors.torch import load_file, save_file
from support import CASES, RANK_1, SAMPLE, copy_folder, edit_json, facts
from terminal import shown_on_terminal

HEALTHY = sorted(path.name for path in CASES.iterdir() if path.is_dir() and "refused" not in facts(path))
NAN = struct.pack("<f", math.nan)


@pytest.fixture
def verify(ckptfs):
    def run(source, *options, status=1):
        report = json.loads(ckptfs("verify", source, "--json", *options, status=status).stdout)
        assert report["ok"] == (status == 0) == (not report["findings"])
        return report

    return run


@pytest.fixture
def copy_case(tmp_path):
    return lambda name: copy_folder(CASES / name / "checkpoint", tmp_path / "checkpoint")


def summary(entries):
    return [(entry["kind"], entry["file"], entry["tensor"]) for entry in entries]


def bytes_of(case, name, file="expected.safetensors"):
    return casecheck.load(CASES / case / file)[name].data


def replace_in_zip(path, old, new, every=False):
    """As if torch had saved other values: the checksums stay right."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        holders = [name for name, data in members.items() if old in data and "/data/" in name]
        assert holders and (every or len(holders) == 1)
        for name, data in members.items():
            target.writestr(name, data.replace(old, new) if name in holders else data)


def other_than(data):
    return bytes([data[0] ^ 1]) + data[1:]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_case_is_clean_without_its_base(verify, name):
    report = verify(CASES / name / "checkpoint", status=0)
    assert report["checked"]["tensors"]
    assert report["checked"]["checksums"] or report["unchecked"]


@pytest.mark.parametrize(
    "name",
    [
        "ds-autotp-w4-tp2-bf16",
        "ds-pipeline-w4-pp2-bf16",
        "megatron-legacy-tp2-pp2-llama",
        "meta-consolidated-w2",
        "torch-per-rank-w4-hsdp-sharded-tensor",
        "verl-w4-fsdp1-hsdp",
    ],
)
def test_replicas_are_compared(verify, name):
    assert verify(CASES / name / "checkpoint", status=0)["checked"]["replicas"]


def test_every_member_of_every_zip_is_checked(verify):
    paths = [path for path in (SAMPLE / "checkpoint").rglob("*") if path.is_file() and zipfile.is_zipfile(path)]
    sizes = [member.file_size for path in paths for member in zipfile.ZipFile(path).infolist() if member.file_size]
    checked = verify(SAMPLE / "checkpoint", status=0)["checked"]
    assert (checked["checksums"], checked["checksummed_bytes"]) == (len(sizes), sum(sizes))


@pytest.mark.parametrize("case", [SAMPLE.name, "fsdp2-sharded-w3-llama-tied", "verl-w3-fsdp2-qwen3-tied"])
def test_flipped_bit_is_traced_to_its_tensor(verify, copy_case, case):
    checkpoint, name = copy_case(case), "model.layers.1.mlp.down_proj.weight"
    path, offset = find_once([path for path in checkpoint.rglob("*") if path.is_file()], bytes_of(case, name)[-16:])
    flip_bit(path, offset)
    assert summary(verify(checkpoint)["findings"]) == [("checksum", str(path), name)]


def test_missing_gpu_is_no_finding(ckptfs):
    result = ckptfs("verify", SAMPLE / "checkpoint", "--device", "cuda", status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stderr and not result.stdout


def test_flipped_bit_in_a_file_that_no_reader_opens(verify, sample):
    path = sample / "rng_state_1.pth"
    flip_bit(path, path.stat().st_size // 2)
    assert summary(verify(sample)["findings"]) == [("checksum", str(path), None)]


def test_wrong_checksum_in_a_compressed_item(verify, copy_case):
    checkpoint = copy_case("dcp-w2-zstd")
    path = checkpoint / "__1_0.distcp"
    for offset in range(5000, 9000, 500):
        flip_bit(path, offset)
        findings = verify(checkpoint)["findings"]
        assert all(path.name in finding["message"] for finding in findings)
        if any(finding["kind"] == "checksum" and finding["tensor"] for finding in findings):
            return
        flip_bit(path, offset)
    pytest.fail("no flip changed a tensor's values")


@pytest.mark.parametrize("threads", [1, 5])
def test_checksum_of_a_large_storage_is_pieced_together(verify, tmp_path, threads):
    path, flat = tmp_path / "model.pt", torch.randn(9_000_000)
    state = {"c.weight": flat[5_000_100:8_000_100].view(3000, 1000).T, "a.weight": flat[100:5_000_000]}
    torch.save(state | {"overlap.weight": flat[4_000_000:4_500_000]}, path)
    verify(path, "--threads", threads, status=0)
    start = path.read_bytes().index(flat[:4].numpy().tobytes())
    for index, name in [(7, None), (3_000_000, "a.weight"), (6_000_000, "c.weight"), (8_999_999, None)]:
        flip_bit(path, start + 4 * index)
        assert summary(verify(path, "--threads", threads)["findings"]) == [("checksum", str(path), name)]
        flip_bit(path, start + 4 * index)


def test_zero_rank_from_another_step(verify, copy_case):
    checkpoint = copy_case("zero2-w2-bf16-two-tags")
    older, newer = sorted(checkpoint.glob("*/*rank_1_mp_rank_00_optim_states.pt"))
    newer.write_bytes(older.read_bytes())
    (finding,) = verify(checkpoint, "--tag", newer.parent.name)["findings"]
    assert str(newer) in finding["message"] and "step" in finding["message"]


def test_optimizer_rank_from_another_step(verify, copy_case):
    checkpoint = copy_case("verl-w3-fsdp2-qwen3-tied")
    (path,) = checkpoint.rglob("optim_*_rank_1.pt")
    with zipfile.ZipFile(path) as archive:
        step = next(archive.read(member) for member in archive.infolist() if "/data/" in member.filename)
    assert len(step) == 4
    replace_in_zip(path, step, struct.pack("<f", 7), every=True)
    (finding,) = verify(checkpoint)["findings"]
    assert finding["kind"] == "optimizer"
    assert all(word in finding["message"] for word in (path.name, "step 7", "embed_tokens.weight"))


def test_dcp_file_from_another_step(verify, tmp_path):
    model = {f"{layer}.weight": torch.randn(4, 4) for layer in range(6)}
    for step in (1, 2):
        state = {name: {"step": torch.tensor(float(step)), "exp_avg": torch.randn(4, 4)} for name in model}
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(model)}]}
        writer = dcp.FileSystemWriter(tmp_path / str(step), thread_count=2)
        with pytest.warns(UserWarning, match="single process"):
            dcp.save({"model": model, "optimizer": optimizer}, storage_writer=writer)
    verify(tmp_path / "2", status=0)
    path = tmp_path / "2/__0_1.distcp"
    path.write_bytes((tmp_path / "1" / path.name).read_bytes())
    ((kind, file, tensor),) = summary(verify(tmp_path / "2")["findings"])
    assert (kind, file) == ("step", str(path)) and tensor in model


@pytest.mark.parametrize(("model_step", "status", "key"), [(1, 1, "findings"), (9, 0, "warnings")])
def test_optimizer_and_model_from_different_steps(verify, copy_case, model_step, status, key):
    checkpoint = copy_case("fsdp2-sharded-w3-llama-tied")
    edit_json(checkpoint / "trainer_state.json", global_step=model_step)
    assert [entry["kind"] for entry in verify(checkpoint, status=status)[key]] == ["step"]


def test_masters_that_disagree_with_the_working_copies(verify, copy_case):
    case, name = "zero2-w3-bf16-frozen-tied", "model.layers.1.mlp.down_proj.weight"
    checkpoint, old = copy_case(case), bytes_of(case, name)[-16:]
    path, _ = find_once(checkpoint.rglob("*.pt"), old)
    replace_in_zip(path, old, struct.pack("<4f", 1, 2, 3, 4))
    (finding,) = verify(checkpoint)["findings"]
    assert (finding["kind"], finding["tensor"]) == ("working-copy", name)
    assert str(path) in finding["message"] and "differs in 4 of" in finding["message"]


def test_hsdp_replicas_that_disagree(verify, copy_case):
    case = "verl-w4-fsdp1-hsdp"
    checkpoint, name = copy_case(case), "model.layers.1.mlp.down_proj.weight"
    path, old = checkpoint / "model_world_size_4_rank_3.pt", bytes_of(case, name)[-16:]
    replace_in_zip(path, old, other_than(old))
    assert summary(verify(checkpoint)["findings"]) == [("replica", str(path), name)]


def test_dcp_replicas_that_disagree(verify, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    for rank in (0, 1):
        state = {"a.weight": torch.ones(9), "b.weight": torch.ones(9) + rank, "b.running_mean": torch.ones(9) + rank}
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(state, checkpoint_id=tmp_path / str(rank), use_collectives=False)
        name = f"__{rank}_0.distcp"
        (tmp_path / f"{rank}/__0_0.distcp").rename(checkpoint / name)
        metadata = (tmp_path / f"{rank}/__0.metadata").read_bytes()
        (checkpoint / f"__{rank}.metadata").write_bytes(metadata.replace(b"__0_0.distcp", name.encode()))
    report = verify(checkpoint)
    assert summary(report["findings"]) == [("replica", str(checkpoint / name), "b.weight")]
    assert summary(report["warnings"]) == [("replica", str(checkpoint / name), "b.running_mean")]


def test_autotp_replicas_that_disagree(verify, copy_case):
    checkpoint = copy_case("ds-autotp-w2-zero0-fp32")
    (path,) = checkpoint.rglob("mp_rank_01_model_states.pt")
    name = next(name for name in load_file(CASES / "ds-autotp-w2-zero0-fp32/expected.safetensors") if "norm" in name)
    old = bytes_of("ds-autotp-w2-zero0-fp32", name)
    replace_in_zip(path, old, other_than(old))
    assert summary(verify(checkpoint)["findings"]) == [("replica", str(path), name)]


def test_tie_that_differs_outside_the_sample(verify, tmp_path):
    path, table = tmp_path / "model.safetensors", torch.randn(2048, 1024)
    tensors = {"embed.weight": table, "head.weight": table.clone()}
    save_file(tensors, path)
    assert verify(path, status=0)["checked"]["ties"] == 1
    tensors["head.weight"][10, 0] += 1
    save_file(tensors, path)
    assert summary(verify(path)["findings"]) == [("tie", str(path), "head.weight")]


@pytest.mark.parametrize("moment", ["", "exp_avg_sq"])
def test_nan_in_a_zero_shard(verify, sample, moment):
    name = "model.layers.0.mlp.up_proj.weight"
    answers = load_file(SAMPLE / ("expected_optimizer.safetensors" if moment else "expected.safetensors"))
    (values,) = [tensor for key, tensor in answers.items() if name in key and moment in key]
    middle = values.numel() // 2
    old = values.flatten()[middle : middle + 4].numpy().tobytes()
    replace_in_zip(sample / RANK_1, old, NAN + old[4:])
    (finding,) = verify(sample)["findings"]
    assert summary([finding]) == [("nan", str(sample / RANK_1), name)]
    assert moment in finding["message"] and str(list(divmod(middle, values.shape[1]))) in finding["message"]


def test_nan_outside_every_tensor_is_ignored(verify, tmp_path):
    flat = torch.tensor([1.0, 2.0, math.nan])
    torch.save({"a.weight": flat[:2]}, tmp_path / "model.pt")
    verify(tmp_path / "model.pt", status=0)


@pytest.mark.parametrize(
    "dtype",
    ["float64", "float32", "bfloat16", "float16", "complex64"]
    + ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"],
)
def test_nan_is_counted_in_every_type(verify, tmp_path, dtype):
    values = torch.rand(1001) + 1
    values[[5, 998, 1000]] = math.nan
    clean = torch.rand(1001) + 1
    state = {"a.weight": values.to(getattr(torch, dtype)), "b.weight": clean.to(getattr(torch, dtype))}
    torch.save(state, tmp_path / "model.pt")
    (finding,) = verify(tmp_path / "model.pt")["findings"]
    assert "a.weight is NaN in 3 of 1001 values, first at [5]" in finding["message"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lone_nan_is_found_in_every_position(verify, tmp_path, dtype):
    state = {f"{index}.weight": torch.ones(300, dtype=dtype) for index in range(300)}
    for index, tensor in enumerate(state.values()):
        tensor[index] = math.nan
    torch.save(state, tmp_path / "model.pt")
    assert [finding["tensor"] for finding in verify(tmp_path / "model.pt")["findings"]] == list(state)


def test_infinity_is_only_a_warning_in_a_buffer(verify, tmp_path):
    path, mask = tmp_path / "model.pt", torch.full((4, 4), -math.inf).triu(1)
    torch.save({"fc.weight": torch.ones(4), "attn.bias": mask}, path)
    assert summary(verify(path, status=0)["warnings"]) == [("inf", str(path), "attn.bias")]
    torch.save({"fc.weight": torch.ones(4), "fc.bias": mask}, path)
    assert summary(verify(path)["findings"]) == [("inf", str(path), "fc.bias")]


def test_checkpoint_that_cannot_be_opened_is_a_finding(verify, sample):
    (sample / RANK_1).unlink()
    (finding,) = verify(sample)["findings"]
    assert finding["kind"] == "incomplete" and "rank 1 of 3 is missing" in finding["message"]


def test_lost_optimizer_file_is_a_finding(verify, copy_case):
    checkpoint = copy_case("fsdp2-sharded-w3-llama-tied")
    (checkpoint / "optimizer_0/__1_0.distcp").unlink()
    (finding,) = verify(checkpoint)["findings"]
    assert "__1_0.distcp is missing" in finding["message"]


@pytest.mark.parametrize("name", ["hf-safetensors-shards", "torch-legacy-gpt2-fp16", "dcp-w2-safetensors"])
def test_it_says_what_has_no_checksums(ckptfs, name):
    assert b"without checksums" in ckptfs("verify", CASES / name / "checkpoint").stdout


def test_names_stay_text(ckptfs, verify, tmp_path):
    path, name = tmp_path / "model.pt", 'a\x1b[2J\n"\u009b.weight'
    torch.save({name: torch.tensor([math.nan])}, path)
    assert verify(path)["findings"][0]["tensor"] == name
    shown = ckptfs("verify", path, status=1).stdout.decode()
    assert "NaN" in shown and shown.replace("\n", "").isprintable()


def test_progress_shows_on_a_terminal_only(ckptfs):
    assert ckptfs("verify", SAMPLE / "checkpoint").stderr == ""
    shown = shown_on_terminal("verify", SAMPLE / "checkpoint")
    assert shown.startswith("\rverifying [") and shown.endswith("\r\x1b[K")
