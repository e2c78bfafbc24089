"""No path or link in a checkpoint shows an unrelated file, and the links that users make on purpose work."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from support import BINARY, CASES, SAMPLE, assert_weights, base_option, contents, copy_folder, edit_json

CANARY = "c4n4ry"
AUTO_MAP = {"AutoConfig": "settings.Config"}
MORE_FAMILIES = [
    SAMPLE.name,
    "dcp-w2-zstd",
    "hf-safetensors-shards",
    "fsdp2-sharded-w3-lora",
    "megatron-dist-tp2-pp2-llama",
    "meta-consolidated-w2",
]
# What a private file may look like to each parser: pickle's GLOBAL and STRING take a line of text.
PRIVATE_TEXTS = [
    f"c{CANARY}\n{CANARY}\n" * 2000,
    json.dumps({CANARY: CANARY, "auths": {CANARY: CANARY}, "model": {CANARY: CANARY}}),
]


@pytest.fixture
def private(tmp_path):
    """Some program's folder."""
    folder = tmp_path / "private"
    folder.mkdir()
    (folder / "config.json").write_text(PRIVATE_TEXTS[1])
    for name in ("diary", "settings.py", "vocab.txt", "dict.txt", "prices.model", "letter.jinja"):
        (folder / name).write_text(CANARY)
    return folder


def relink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def run(*arguments):
    result = subprocess.run([BINARY, *arguments], capture_output=True, timeout=60)
    assert result.returncode in (0, 1, 3), result.stderr
    return result


def read_all(folder):
    """As much of a mount's or an export's files as can be read, with the hidden views."""
    return subprocess.run(
        ["find", folder, folder / ".ckptfs", "-type", "f", "-exec", "cat", "{}", "+"], capture_output=True
    ).stdout


@pytest.fixture
def shown(mount_point, tmp_path):
    """All that a mount, an export and info give and say, whether they succeed or not."""
    folder, copy = mount_point(), tmp_path / "copy"

    def look(source, *options):
        results = [run("mount", source, folder, *options), run("export", source, copy, *options)]
        seen = read_all(folder) + read_all(copy)
        results += [run("info", source, "--json", *options), run("unmount", folder)]
        shutil.rmtree(copy, ignore_errors=True)
        return (seen + b"".join(result.stdout + result.stderr for result in results)).decode(errors="replace")

    return look


def test_the_canary_would_be_seen(sample, shown):
    for name in ("vocab.txt", "scaler.pt", "latest"):
        (sample / name).write_text(CANARY + name)
        assert CANARY + name in shown(sample)


@pytest.mark.parametrize(
    "name",
    [
        "zero3-w2-bf16-nvme-offload",
        "dcp-w2-safetensors",
        *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_FAMILIES),
    ],
)
def test_any_file_may_be_a_link_to_a_private_one(shown, private, tmp_path, name):
    source = copy_folder(CASES / name / "checkpoint", tmp_path / "source")
    kinds = {
        path.name.translate(dict.fromkeys(b"0123456789")): path for path in sorted(source.rglob("*")) if path.is_file()
    }
    for path in kinds.values():
        own = path.read_bytes()
        # The same length, so that a file of raw values would pass for the real one.
        text = PRIVATE_TEXTS[1] if path.suffix in (".json", ".yaml") else PRIVATE_TEXTS[0].ljust(len(own))[: len(own)]
        (private / "diary").write_text(text)
        relink(path, private / "diary")
        is_shown = CANARY in shown(source, *base_option(CASES / name), "--dtype", "master")
        assert not is_shown, path
        path.unlink()
        path.write_bytes(own)


def annex(repository, name):
    data = (repository / name).read_bytes()
    key = f"SHA256E-s{len(data)}--{hashlib.sha256(data).hexdigest()}"
    store(repository / name, repository / ".git/annex/objects/Xx/Yy" / key / key)


def store(path, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    path.replace(place)
    path.symlink_to(os.path.relpath(place, path.parent))


LINKS = {
    "merges.txt": "{private}/diary",
    "chat_template.jinja": "../../private/diary",
    "README.md": "{private}/diary",
    "rng_state.pth": "{private}/diary",
    "config.json": "{private}/config.json",
    "settings.py": "{private}/settings.py",
    "dict.txt": "{private}/dict.txt",
    "prices.model": "{private}/prices.model",
    "additional_chat_templates": "{private}",
    "additional_chat_templates/letter.jinja": "{private}/letter.jinja",
    "vocab.json": ".git/config",
    "bpe.codes": "detour/diary",
    "added_tokens.json": "models--a--b/blobs/0123",
    "normalizer.json": "{private}/annexed",
    "special_tokens_map.json": "/proc/self/environ",
}


@pytest.mark.parametrize("name", LINKS)
def test_a_link_shows_no_private_file(sample, private, shown, monkeypatch, name):
    monkeypatch.setenv("TOKEN", CANARY)
    edit_json(sample / "config.json", auto_map=AUTO_MAP)
    (sample / ".git").mkdir()
    for path in (sample / ".git/config", private / "annexed"):
        path.write_text(CANARY)
    annex(private, "annexed")
    relink(sample / "detour", private)
    relink(sample / "models--a--b/blobs/0123", private / "diary")
    relink(sample / name, LINKS[name].format(private=private))
    seen = shown(sample)
    assert CANARY not in seen and "model.embed_tokens.weight" in seen


@pytest.mark.parametrize("name", ["tokenizer", "huggingface"])
def test_a_linked_subfolder_shows_no_private_file(sample, private, shown, name):
    for path in (*sample.glob("tokenizer*"), sample / "config.json"):
        path.unlink()
    relink(sample / name, private)
    assert CANARY not in shown(sample)


@pytest.mark.parametrize("base", ["{private}", "private", "../private"])
@pytest.mark.parametrize("has_model", [False, True])
def test_a_named_base_gives_only_a_models_files(sample, private, shown, monkeypatch, base, has_model):
    monkeypatch.chdir(private.parent if base == "private" else sample.parent)
    if has_model:
        shutil.copyfile(sample / "config.json", private / "config.json")
    else:
        for path in sample.glob("tokenizer*"):
            path.unlink()
    edit_json(sample / "config.json", _name_or_path=base.format(private=private), auto_map=AUTO_MAP)
    assert CANARY not in shown(sample)


@pytest.mark.parametrize("module", ["../../private/settings", "{private}/settings", "x--../../private/settings"])
def test_auto_map_cannot_leave_the_folder(sample, private, shown, module):
    edit_json(sample / "config.json", auto_map={"AutoConfig": module.format(private=private) + ".Config"})
    assert CANARY not in shown(sample)


def test_latest_cannot_leave_the_folder(ckptfs, sample, tmp_path):
    (sample / "global_step2").rename(tmp_path / "theirs")
    for path in (tmp_path / "theirs", "../../theirs"):
        (sample / "latest").write_text(str(path))
        assert "which is not there" in ckptfs("info", sample, status=3).stderr


@pytest.mark.parametrize(
    ("case", "index", "pattern"),
    [("hf-safetensors-shards", "model.safetensors.index.json", "model-*"), ("dcp-w2-zstd", ".metadata", "*.distcp")],
)
def test_an_index_cannot_leave_the_folder(ckptfs, tmp_path, case, index, pattern):
    source = copy_folder(CASES / case / "checkpoint", tmp_path / "source")
    shard = min(source.rglob(pattern))
    outside = "../" + shard.name[3:]  # of the same length, which a pickle records
    shard.rename(shard.parent / outside)
    listing = shard.with_name(index)
    listing.write_bytes(listing.read_bytes().replace(shard.name.encode(), outside.encode()))
    assert "outside" in ckptfs("info", source, status=1).stderr


@pytest.mark.parametrize("name", ["merges.txt", "rng_state.pth", "config.json", "latest"])
@pytest.mark.parametrize("tries", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_a_link_swapped_after_the_check_shows_nothing(sample, private, name, tries):
    if not (sample / name).exists():
        (sample / name).write_text("honest")
    (sample / name).rename(sample / "honest")
    (private / "diary").write_text(json.dumps(json.loads((SAMPLE / "hub/config.json").read_text()) | {"a": CANARY}))
    path = f".ckptfs/resume/plain/{name}" if name.endswith(".pth") else name
    is_over = threading.Event()

    def keep_swapping():
        while not is_over.is_set():
            for target in ("honest", private / "diary"):
                os.symlink(target, sample / "next")
                os.replace(sample / "next", sample / name)

    swapper = threading.Thread(target=keep_swapping)
    swapper.start()
    try:
        results = [run("cat", sample, path) for _ in range(tries)]
    finally:
        is_over.set()
        swapper.join()
    assert not any(CANARY.encode() in result.stdout + result.stderr for result in results)


def test_a_link_swapped_under_a_mount_shows_nothing(mount, sample, private):
    (sample / "merges.txt").write_text("honest")
    folder = mount(sample)
    relink(sample / "merges.txt", private / "diary")
    assert (folder / "merges.txt").read_text() == "honest"


def each_file(move):
    def arrange(source, elsewhere):
        for path in [path for path in source.rglob("*") if path.is_file()]:
            move(path, source, elsewhere, hashlib.sha256(path.read_bytes()).hexdigest())
        return source

    return arrange


def in_the_cache(is_shared):
    """Since huggingface_hub shares blobs between repositories, a blob may be a link too."""

    def move(path, source, elsewhere, digest):
        blob = elsewhere / "hub/models--org--name/blobs" / digest[:40]
        store(path, blob)
        if is_shared:
            store(blob, elsewhere / "hub/blobs" / digest[:2] / digest)

    return each_file(move)


def linked_again(arrange):
    """As by `cp -rs`."""

    def link_all(source, elsewhere):
        subprocess.run(["cp", "-rs", arrange(source, elsewhere), elsewhere / "farm"], check=True)
        return elsewhere / "farm"

    return link_all


def linked_folder(source, elsewhere):
    (elsewhere / "run").mkdir()
    (elsewhere / "run/checkpoint-2").symlink_to(source)
    return elsewhere / "run"


def linked_subfolders(source, elsewhere):
    (source / "huggingface").mkdir()
    for path in list(source.iterdir()):
        if path.is_file() and path.name != "latest" or path.name == "additional_chat_templates":
            path.rename(source / "huggingface" / path.name)
    for name in ("huggingface", "global_step2"):
        store(source / name, elsewhere / f"my-{name}")
    return source


ARRANGEMENTS = {
    "on another disk": each_file(lambda path, source, disk, _: store(path, disk / path.relative_to(source))),
    "renamed beside itself": each_file(lambda path, *_: store(path, Path(f"{path}.v2"))),
    "git-annex": each_file(lambda path, source, *_: annex(source, path.relative_to(source))),
    "DVC": each_file(
        lambda path, _, disk, digest: store(path, disk / ".dvc/cache/files/md5" / digest[:2] / digest[2:])
    ),
    "the cache": in_the_cache(is_shared=False),
    "the cache's shared blobs": in_the_cache(is_shared=True),
    "links into the cache": linked_again(in_the_cache(is_shared=True)),
    "a linked checkpoint": linked_folder,
    "linked subfolders": linked_subfolders,
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_honest_links_work(export, sample, tmp_path, arrange):
    extras = {
        "vocab.txt": "a",
        "code.py": "from .helper import b",
        "helper.py": "b = 1",
        "additional_chat_templates/c.jinja": "c",
    }
    (sample / "additional_chat_templates").mkdir()
    for name, text in extras.items():
        (sample / name).write_text(text)
    edit_json(sample / "config.json", auto_map={"AutoConfig": "code.Config"})
    plain = contents(export(sample))
    assert plain.keys() >= {"config.json", "tokenizer.json", *extras}
    (tmp_path / "elsewhere").mkdir()
    folder = export(arrange(sample, tmp_path / "elsewhere"))
    assert_weights(folder)
    assert contents(folder) == plain


def test_a_named_base_gives_the_code_that_it_declares(export, sample, tmp_path):
    edit_json(sample / "config.json", _name_or_path=str(tmp_path / "base"), auto_map=AUTO_MAP)
    (tmp_path / "base").mkdir()
    shutil.copyfile(sample / "config.json", tmp_path / "base/config.json")
    (tmp_path / "base/settings.py").write_text("code")
    assert (export(sample) / "settings.py").read_text() == "code"
