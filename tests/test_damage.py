"""A damaged or mixed checkpoint is refused with the file, the cause and the next step, or gives the right weights."""

import os
import re
import shutil
from fnmatch import fnmatch

import casecheck
import harms
import pytest
from support import BINARY, CASES, copy_folder, facts

ONE_OF_EACH_LAYOUT = [
    "dcp-w2-safetensors",
    "dcp-w2-zstd",
    "dcp-w3-hf-writer",
    "dcp-w3-rank-metadata",
    "ds-autoep-w4-ep2-zero3",
    "ds-autotp-w2-fused",
    "ds-moe-w2-ep2-zero0-fused-adam",
    "ds-moe-w4-ep2-bf16",
    "ds-pipeline-w2-pp2-zero1-frozen",
    "ds-universal-from-zero2",
    "fsdp1-full-w2-gpt2",
    "fsdp1-local-w2-batch-norm",
    "fsdp2-sharded-w3-llama-tied",
    "hf-bin-shards",
    "hf-safetensors-shards",
    "megatron-dist-tp2-qwen-bias-tied",
    "megatron-legacy-tp2-pp2-llama",
    "meta-consolidated-w2",
    "torch-legacy-gpt2-fp16",
    "torch-per-rank-w4-dtensor-v2.10",
    "verl-w4-fsdp1-hsdp",
    "zero1-w3-bf16-fp32-accumulation",
    "zero2-w3-bf16-frozen-tied",
    "zero3-w2-bf16-nvme-offload",
    "zero3-w3-bf16-trainer-llama-tied",
]
SERVED = sorted(path.name for path in CASES.iterdir() if path.is_dir() and "refused" not in facts(path))
MIXES = "another step", "another run"

# What leaves no trace, as ckptfs-formats(7) lists it: the case, the file, and the harms.
UNSEEN = [
    ("[df]*", "*.distcp", [*MIXES, "swapped"]),
    ("megatron-dist-moe-*", "*.distcp", MIXES),
    ("megatron-dist-tp2-*-llama*", "*.distcp", MIXES),
    ("megatron-legacy-pp2-*", "*.pt", MIXES),  # whose iteration `retrain` does not find
    ("*", "*model-*-of-*", MIXES),
    ("hf-dtypes", "*", MIXES),
    ("fsdp1-*", "pytorch_model_fsdp*.bin", MIXES),
    ("torch-per-rank-w[346]-[ds]*", "*.pt", MIXES),
    ("verl-w[23]-*", "model_*.pt", MIXES),
    ("torch-[dlnvz]*", "*", MIXES),  # one file, which is whole
    ("torch-p[ar]*", "*", MIXES),
    ("zero0-w2-*", "*", MIXES),
    ("zero[12]-*-v0.[345]", "mp_rank_00_model_states.pt", MIXES),
    ("*zero3*", "*.pt", ["another run"]),
    ("zero3-w1-*", "*.pt", MIXES),
    ("zero3-*-v0.6", "*optim_states.pt", ["swapped"]),
    ("*-nvme-*", "*.swp", ["swapped", "copied over"]),
    ("ds-universal-from-zero3", "fp32.pt", [*MIXES, *harms.OF_TWO_FILES]),
    ("ds-*-zero0-fp32", "*model_states.pt", MIXES),
    ("ds-pipeline-*", "layer_02-*", [*MIXES, "missing"]),  # which is frozen
    ("ds-pipeline-*-zero0-fp32", "layer_*", ["missing", "renamed"]),
]
CAUSES = {
    "missing": "missing|No such file|not a checkpoint|holds no weights|no piece holds|does not fit|no optimizer state",
    "truncated": "cut short|ends .* early|flat buffer",
    "empty": "is empty|flat buffer",
    "LFS pointer": "Git LFS pointer|flat buffer",
}


def outcome(case, checkpoint):
    """The refusal's message, "right" or "wrong"."""
    try:
        casecheck.check_hub(case, checkpoint)
    except casecheck.Refused as refusal:
        assert refusal.status in (1, 3)
        cause, *next_step = refusal.message.splitlines()
        assert str(checkpoint) in cause and next_step
        return refusal.message
    except (casecheck.Mismatch, FileNotFoundError):
        return "wrong"
    try:
        casecheck.check_master(case, checkpoint)
    except casecheck.Refused as refusal:  # the 16-bit weights are whole, and the masters are not
        assert refusal.status in (1, 3)
    except casecheck.Mismatch:
        return "wrong"
    return "right"


def list_harms(checkpoint, is_thorough):
    families = harms.families(checkpoint)
    if not is_thorough:
        side_files = "rng_|scheduler|training_args|extra_state|exp_avg|/zero/(?!model.embed.*fp32)"
        families = [
            family for family in families if not re.search(side_files, str(family[0].relative_to(checkpoint.parent)))
        ]
    for family in families:
        for name, harm in harms.OF_ONE_FILE.items():
            for path in family if is_thorough else {family[-1], family[0 if name == "missing" else -1]}:
                yield name, harm, [path]
        for name, harm in harms.OF_TWO_FILES.items():
            for pair in zip(family[1:], family, strict=False) if is_thorough else [family[:-3:-1]] * (len(family) > 1):
                yield name, harm, pair


@pytest.mark.parametrize(
    ("name", "is_thorough"),
    [(name, False) for name in ONE_OF_EACH_LAYOUT]
    + [pytest.param(name, True, marks=pytest.mark.slow) for name in SERVED],
)
def test_every_harm_is_refused_or_harmless(tmp_path, name, is_thorough):
    case, checkpoint = casecheck.Case(CASES / name, BINARY, export=True), tmp_path / "checkpoint"
    copy_folder(CASES / name / "checkpoint", checkpoint)
    faults = []
    for harm, apply, paths in list(list_harms(checkpoint, is_thorough)):
        healthy = {path: path.read_bytes() for path in paths}
        apply(*paths)
        result, file = outcome(case, checkpoint), paths[0].name
        is_unseen = any(
            fnmatch(name, cases) and fnmatch(file, files) and harm in kinds for cases, files, kinds in UNSEEN
        )
        is_explained = harm not in CAUSES or (re.search(CAUSES[harm], result) and (harm == "missing" or file in result))
        if not (is_unseen if result == "wrong" else result == "right" or is_explained):
            faults.append(f"{paths[0].relative_to(checkpoint)}, {harm}: {result}")
        for path, content in healthy.items():
            path.write_bytes(content)
    assert not faults
    assert outcome(case, checkpoint) == "right"


@pytest.mark.parametrize(
    ("name", "larger", "shards"),
    [
        ("zero3-w3-fp16-frozen-buffers", "zero3-w8-fp32-tiny-tensors", "*optim_states.pt"),
        ("zero3-w2-bf16-mixtral", "zero3-w4-bf16-sub-groups", "*model_states.pt"),
        ("zero2-w3-bf16-frozen-tied", "zero2-w4-bf16-v0.9", "*optim_states.pt"),
        ("zero0-w2-fp32-gpt2", "zero2-w4-bf16-v0.9", "*optim_states.pt"),
        ("zero2-w3-bf16-frozen-tied", "ds-autotp-w4-tp2-bf16", "*mp_rank_01*"),
        ("ds-moe-w2-ep2-zero0-fused-adam", "ds-moe-w4-ep2-bf16", "*_states.pt"),
        ("ds-pipeline-w2-pp2-zero1-frozen", "ds-pipeline-w4-pp2-bf16", "*optim_states.pt"),
        ("dcp-w2-lightning", "dcp-w4-fsdp-tp", "*.distcp"),
        ("dcp-w3-rank-metadata", "dcp-w4-fsdp-tp", "*.distcp"),
        ("fsdp1-local-w3-unaligned", "fsdp1-local-w4-bf16-orig", "pytorch_model_fsdp_rank*"),
        ("verl-w3-fsdp2-qwen3-tied", "verl-w4-fsdp1-hsdp", "model_*.pt"),
        ("torch-per-rank-w4-strided", "torch-per-rank-w6-strided-uneven", "*.pt"),
        ("megatron-dist-moe-ep2", "megatron-dist-tp2-pp2-llama", "*.distcp"),
        ("megatron-legacy-pp2-uneven-mistral", "megatron-legacy-tp2-pp2-llama", "mp_rank_*"),
    ],
)
def test_ranks_left_from_a_larger_world(tmp_path, name, larger, shards):
    checkpoint = copy_folder(CASES / name / "checkpoint", tmp_path / "checkpoint")
    folder = next(checkpoint.rglob("*" + max(harms.shards(checkpoint), key=os.path.getsize).name)).parent
    folder = folder.parent if folder.name.startswith("mp_rank") else folder
    left = [path for path in (CASES / larger / "checkpoint").rglob(shards) if not (folder / path.name).exists()]
    for path in left:
        (copy_folder if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    assert left and outcome(casecheck.Case(CASES / name, BINARY, export=True), checkpoint) != "wrong"


@pytest.mark.parametrize(
    ("name", "files", "harm", "cause"),
    [
        ("zero2-w3-bf16-frozen-tied", "*rank_1_*optim_states.pt", "another run", "does not round to the weight in"),
        ("zero1-w3-fp16-frozen", "mp_rank_00_model_states.pt", "another run", "does not round to the weight in"),
        ("zero3-w3-bf16-trainer-llama-tied", "*rank_2_*model_states.pt", "another step", "its step differs"),
        ("ds-pipeline-w4-pp2-bf16", "layer_00-model_states.pt", "another step", "does not round to the weight in"),
        ("fsdp2-sharded-w3-llama-tied", "__1_0.distcp", "another step", "is from the optimizer's step"),
        ("verl-w3-fsdp2-qwen3-tied", "*_rank_2.pt", "another step", "is from step"),
        ("verl-w4-fsdp1-hsdp", "model_*_rank_0.pt", "another step", "most other weights differ"),
    ],
)
def test_a_foreign_rank_is_named(ckptfs, tmp_path, name, files, harm, cause):
    checkpoint = copy_folder(CASES / name / "checkpoint", tmp_path / "checkpoint")
    paths = list(checkpoint.rglob(files))
    for path in paths:
        harms.OF_ONE_FILE[harm](path)
    message = ckptfs("info", checkpoint, status=1).stderr
    assert cause in message and any(path.name in message for path in paths)


@pytest.mark.parametrize("file", ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"])
def test_a_file_from_a_real_earlier_step(ckptfs, tmp_path, file):
    checkpoint = copy_folder(CASES / "zero2-w2-bf16-two-tags/checkpoint", tmp_path / "checkpoint")
    older, newer = sorted(checkpoint.glob(f"*/{file}"))
    newer.write_bytes(older.read_bytes())
    assert str(newer) in ckptfs("info", newer.parent, status=1).stderr


@pytest.mark.parametrize("name", ["dcp-w4-fsdp-tp", "verl-w3-fsdp2-qwen3-tied", "dcp-w3-hf-writer"])
def test_a_rank_that_is_much_older_than_the_rest_is_pointed_out(ckptfs, tmp_path, name):
    checkpoint = copy_folder(CASES / name / "checkpoint", tmp_path / "checkpoint")
    old = max((path for path in harms.shards(checkpoint) if "optim" not in path.name), key=os.path.getsize)
    assert "minutes older" not in ckptfs("export", checkpoint, tmp_path / "before").stderr
    os.utime(old, (0, old.stat().st_mtime - 3600))
    assert f"{old}, are 60 minutes older" in ckptfs("export", checkpoint, tmp_path / "after").stderr


def test_a_weight_that_was_changed_in_place_is_no_mix(ckptfs, tmp_path):
    case, name = CASES / "zero2-w3-bf16-frozen-tied", "model.layers.1.input_layernorm.weight"
    checkpoint = copy_folder(case / "checkpoint", tmp_path / "checkpoint")
    (path,), answers = checkpoint.rglob("mp_rank_00_model_states.pt"), casecheck.load(case / "hub/model.safetensors")
    changed = harms.other_values(answers[name].data)
    path.write_bytes(path.read_bytes().replace(answers[name].data, changed))
    assert changed in ckptfs("cat", checkpoint, "model.safetensors").stdout
