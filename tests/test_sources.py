"""Every way of naming a checkpoint, and its files as people leave them."""

import codecs
import json
import os
import shutil

import pytest
from support import CASES, SAMPLE, assert_weights, base_option, copy_folder, edit_json

OLDER = CASES / "zero3-w2-bf16-trainer-placeholders"
TWO_TAGS = CASES / "zero2-w2-bf16-two-tags"
INDEXED = CASES / "hf-safetensors-shards"

RESAVED = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n") + b"\r\n",
    "blank space": lambda text: b"\n " + text + b" \t\n\n",
}


@pytest.fixture
def run(tmp_path):
    """checkpoint-9 is the best, and checkpoint-10, which sorts before it as text, the latest."""
    copy_folder(OLDER / "checkpoint", tmp_path / "run/checkpoint-9")
    latest = copy_folder(SAMPLE / "checkpoint", tmp_path / "run/checkpoint-10")
    edit_json(latest / "trainer_state.json", best_model_checkpoint="/elsewhere/checkpoint-9", best_global_step=9)
    return tmp_path / "run"


def answer(case):
    return case / "hub/model.safetensors"


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        (SAMPLE.name, "global_step2"),
        (SAMPLE.name, "global_step2/../"),
        (SAMPLE.name, "latest"),
        ("fsdp2-sharded-w3-llama-tied", "pytorch_model_fsdp_0"),
        ("fsdp1-full-w2-gpt2", "pytorch_model_fsdp.bin"),
        ("fsdp1-full-w2-gpt2", "model.safetensors"),
        (INDEXED.name, "model.safetensors.index.json"),
        (INDEXED.name, "model-00001-of-00002.safetensors"),
        ("verl-w2-run-actor-critic", "global_step_2"),
        ("verl-w2-run-actor-critic", "global_step_2/actor"),
    ],
)
def test_source_may_lie_inside_the_checkpoint(mount, name, inside):
    case = CASES / name
    folder = mount(f"{case}/checkpoint/{inside}", *base_option(case))
    assert_weights(folder, answer(case))
    assert (folder / "config.json").exists()


def test_source_may_be_relative_or_a_link(ckptfs, mount_point, tmp_path):
    (tmp_path / "link").symlink_to(SAMPLE / "checkpoint")
    folder = mount_point()
    ckptfs("mount", "link/", folder.name, cwd=tmp_path)
    assert_weights(folder)


def test_mounted_run_shows_each_checkpoint_and_links(mount, run):
    folder = mount(run)
    assert sorted(os.listdir(folder)) == ["best", "checkpoint-10", "checkpoint-9", "latest"]
    assert_weights(folder / "latest")
    assert_weights(folder / "best", answer(OLDER))


def test_other_commands_take_a_runs_latest_and_say_so(ckptfs, run, tmp_path):
    assert "checkpoint-10" in ckptfs("export", run, tmp_path / "model").stderr
    assert_weights(tmp_path / "model")


@pytest.mark.parametrize(("tag", "case"), [("latest", SAMPLE), ("best", OLDER), ("checkpoint-9", OLDER)])
def test_tag_picks_from_a_run(mount, run, tag, case):
    assert_weights(mount(run, "--tag", tag), answer(case))


def test_stale_weights_and_training_files_never_show(mount, sample):
    shutil.copyfile(answer(OLDER), sample / "model.safetensors")
    shutil.copyfile(OLDER / "checkpoint/pytorch_model.bin", sample / "pytorch_model.bin")
    shutil.copyfile(INDEXED / "checkpoint/model.safetensors.index.json", sample / "model.safetensors.index.json")
    (sample / "zero_to_fp32.py").write_text("raise SystemExit")
    folder = mount(sample, "--plain")
    assert_weights(folder)
    assert sorted(os.listdir(folder)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]


@pytest.mark.parametrize(
    "name",
    ["with space", "a,b=c", "back\\slash", "new\nline\ttab", "\x1b[31mred", "模型 %s%n", "\udcff", "-dash"],
    ids=ascii,
)
def test_any_character_may_be_in_a_path(ckptfs, mount_point, tmp_path, name):
    source = copy_folder(SAMPLE / "checkpoint", tmp_path / name)
    folder = mount_point(f"{name} mount")
    said = ckptfs("mount", "--", source.name, folder.name, cwd=tmp_path).stderr
    assert_weights(folder)
    ckptfs("unmount", folder)
    assert not folder.is_mount()
    said += ckptfs("export", source, folder).stderr + ckptfs("info", source).stdout.decode()
    assert_weights(folder)
    assert all(line.isprintable() for line in said.split("\n"))
    assert json.loads(ckptfs("info", "--json", source).stdout)["ranks"] == 3


def test_a_comma_is_escaped_in_o(mount, tmp_path):
    own = copy_folder(SAMPLE / "checkpoint", tmp_path / "a,b")
    edit_json(own / "config.json", note="mine")
    folder = mount(SAMPLE / "checkpoint", "-o", f"config={tmp_path}/a\\,b/config.json,plain")
    assert json.loads((folder / "config.json").read_text())["note"] == "mine"


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_text_files_may_be_saved_again_by_an_editor(export, run, tmp_path, resave):
    tags = copy_folder(TWO_TAGS / "checkpoint", tmp_path / "tags")
    (tags / "global_step10").rename(tags / "chosen")
    (tags / "latest").write_text("chosen")
    indexed = copy_folder(INDEXED / "checkpoint", tmp_path / "indexed")
    for path in (
        tags / "latest",
        tags / "config.json",
        indexed / "model.safetensors.index.json",
        run / "checkpoint-10/trainer_state.json",
    ):
        path.write_bytes(resave(path.read_bytes()))
    assert_weights(export(indexed), answer(INDEXED))
    assert_weights(export(run, "--tag", "best"), answer(OLDER))
    folder = export(tags)
    assert_weights(folder, answer(TWO_TAGS))
    saved = json.loads((TWO_TAGS / "checkpoint/config.json").read_text())
    assert json.loads((folder / "config.json").read_text()).items() >= (saved | {"dtype": "bfloat16"}).items()


def test_latest_in_utf16_is_refused_with_the_cause(ckptfs, sample):
    (sample / "latest").write_text("global_step2", encoding="utf-16")
    assert "latest: is not a line of UTF-8" in ckptfs("info", sample, status=1).stderr


def test_malformed_config_is_left_out_with_its_line(ckptfs, sample, tmp_path):
    (sample / "config.json").write_text('{\n"model_type": "llama",\n// mine\n}')
    assert "config.json: is not valid JSON, near line 3" in ckptfs("export", sample, tmp_path / "model").stderr
    assert_weights(tmp_path / "model")
    assert not (tmp_path / "model/config.json").exists()


def test_a_key_added_twice_to_the_config_cannot_undo_the_dtype(export, sample):
    path = sample / "config.json"
    path.write_text(path.read_text().rstrip().removesuffix("}") + ', "dtype": "float16"}')
    assert json.loads((export(sample, "--dtype", "fp32") / "config.json").read_text())["dtype"] == "float32"
