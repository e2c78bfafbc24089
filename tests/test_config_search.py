"""Where config.json and the tokenizer come from, and how a found config is held against the checkpoint."""

import json
import shutil

import huggingface_hub
import pytest
import yaml
from megatron_files import copy_case, drop_arguments, rewrite_ranks
from safetensors.torch import load_file
from support import CASES, assert_weights, edit_json

PER_RANK = CASES / "megatron-legacy-tp2-pp2-llama"  # 83 tokens, padded to 96 by a unit of 32
DIST = CASES / "megatron-dist-tp2-pp2-llama"
CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def iteration(tmp_path):
    return copy_case(PER_RANK.name, tmp_path)


@pytest.fixture
def unknown_vocabulary(iteration):
    rewrite_ranks(iteration, tokenizer_type="HuggingFaceTokenizer", vocab_size=None)
    return iteration


def write_model_files(folder, mark, case=PER_RANK, **changes):
    """A config and a tokenizer that say where they came from."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(case / "hub/config.json", folder / "config.json")
    edit_json(folder / "config.json", mark=mark, **changes)
    (folder / "tokenizer_config.json").write_text(json.dumps({"mark": mark}))
    return folder


def add_to_cache(cache, name, commit="a" * 40, case=PER_RANK, **changes):
    """Lays out a download, and has huggingface_hub confirm that it is one."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = write_model_files(repository / "snapshots" / commit, commit, case, **changes)
    (repository / "blobs").mkdir(exist_ok=True)
    for number, path in enumerate(sorted(snapshot.iterdir())):
        blob = path.rename(repository / "blobs" / f"{commit[:-1]}{number}")
        path.symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    assert huggingface_hub.try_to_load_from_cache(name, "config.json", cache) == str(snapshot / "config.json")
    return commit


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def marks(folder):
    return read(folder).get("mark"), read(folder, "tokenizer_config.json")["mark"]


def test_order_of_search(export, iteration, tmp_path, home):
    rewrite_ranks(iteration, tokenizer_type="HuggingFaceTokenizer", tokenizer_model="org/model")
    cached = add_to_cache(home / ".cache/huggingface/hub", "org/model")
    assert marks(export(iteration)) == (cached, cached)
    write_model_files(iteration.parent, "run")
    assert marks(export(iteration)) == ("run", "run")
    base = ("--base", write_model_files(tmp_path / "base", "base"))
    assert marks(export(iteration, *base)) == ("base", "base")
    write_model_files(iteration / "huggingface", "subfolder")
    assert marks(export(iteration, *base)) == ("subfolder", "subfolder")
    write_model_files(iteration, "own")
    assert marks(export(iteration, *base)) == ("own", "own")
    given = write_model_files(tmp_path / "given", "given")
    assert marks(export(iteration, *base, "--config", given / "config.json")) == ("given", "own")
    assert marks(export(iteration, *base, "--tokenizer", given)) == ("own", "given")


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_base_by_name_is_the_caches_main_revision(export, monkeypatch, iteration, tmp_path, variable, below):
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    add_to_cache(tmp_path / "cache" / below, "org/model", "c" * 40)
    main = add_to_cache(tmp_path / "cache" / below, "org/model", "b" * 40)
    assert marks(export(iteration, "--base", "org/model")) == (main, main)


def test_base_that_is_not_cached_is_refused(ckptfs, iteration):
    assert "org/absent" in ckptfs("info", iteration, "--base", "org/absent", status=1).stderr


@pytest.mark.parametrize(
    "record", [{"hf_model_id": "org/model"}, {"extra_checkpoint_metadata": {"hf_model_id": "org/model"}}]
)
def test_base_that_megatron_bridge_names(export, tmp_path, home, record):
    iteration = copy_case(DIST.name, tmp_path)
    drop_arguments(iteration)
    settings = {
        "gated_linear_unit": True,
        "num_layers": 4,
        "hidden_size": 32,
        "num_attention_heads": 8,
        "num_query_groups": 4,
    }
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": settings | record}))
    cached = add_to_cache(home / ".cache/huggingface/hub", "org/model", case=DIST)
    folder = export(iteration)
    assert marks(folder) == (cached, cached)
    assert_weights(folder, DIST / "hub/model.safetensors")


def test_tokenizer_may_be_another_models(export, iteration, home):
    rewrite_ranks(iteration, tokenizer_type="HuggingFaceTokenizer", tokenizer_model="gpt2")
    cached = add_to_cache(home / ".cache/huggingface/hub", "gpt2", model_type="gpt2")
    folder = export(iteration)
    assert marks(folder) == (None, cached)
    assert read(folder)["model_type"] == "llama"


def test_megatrons_own_tokenizer_folder(export, iteration):
    (write_model_files(iteration / "tokenizer", "copied") / "config.json").unlink()
    assert marks(export(iteration)) == (None, "copied")


@pytest.mark.parametrize(
    "change",
    [
        {"intermediate_size": 40},
        {"num_hidden_layers": 5},
        {"model_type": "qwen3"},
        {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},  # the same shapes, cut elsewhere
    ],
)
def test_config_of_another_model_is_not_used(ckptfs, iteration, tmp_path, change):
    base = write_model_files(tmp_path / "base", "base", **change)
    assert "Not used" in ckptfs("export", iteration, tmp_path / "model", "--base", base).stderr
    assert "mark" not in read(tmp_path / "model")
    assert_weights(tmp_path / "model", PER_RANK / "hub/model.safetensors")
    assert "does not fit" in ckptfs("info", iteration, "--config", base, status=1).stderr


def test_what_training_changed_is_corrected_unless_the_config_was_named(ckptfs, export, iteration, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0}
    base = write_model_files(tmp_path / "base", "base", rope_parameters=rope, tie_word_embeddings=True, vocab_size=80)
    served, live = read(export(iteration, "--base", base)), read(PER_RANK / "hub")
    for key in ("rope_parameters", "tie_word_embeddings", "vocab_size"):
        assert served[key] == live[key]
    assert "not what training used" in ckptfs("export", iteration, tmp_path / "model", "--config", base).stderr
    assert read(tmp_path / "model")["rope_parameters"] == rope


def assert_vocabulary(folder, size):
    assert read(folder)["vocab_size"] == size
    assert len(load_file(folder / "model.safetensors")["lm_head.weight"]) == size


def test_padding_is_kept_where_nothing_tells_it_from_tokens(ckptfs, unknown_vocabulary, tmp_path):
    assert "padding" in ckptfs("export", unknown_vocabulary, tmp_path / "model").stderr
    assert_vocabulary(tmp_path / "model", 96)


@pytest.mark.parametrize(("stated", "served"), [(83, 83), (64, 96), (200, 96)])
def test_base_gives_the_vocabulary_where_padding_explains_the_rest(
    export, unknown_vocabulary, tmp_path, stated, served
):
    base = write_model_files(tmp_path / "base", "base", vocab_size=stated)
    assert_vocabulary(export(unknown_vocabulary, "--base", base), served)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("tokenizer.json", {"added_tokens": [{"id": 82}]}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"82": {}}}),
    ],
)
def test_added_tokens_are_not_cut_off_as_padding(export, unknown_vocabulary, tmp_path, name, tokens):
    (unknown_vocabulary / name).write_text(json.dumps(tokens))
    base = write_model_files(tmp_path / "base", "base", vocab_size=80)
    assert_weights(export(unknown_vocabulary, "--base", base), PER_RANK / "hub/model.safetensors")
