"""Files made to do harm are served rightly or refused with the cause, within a second and 1 GiB."""

import os
import pickle
import re
import resource
import struct
import subprocess
import tempfile
import zipfile

import pytest
from raw_files import (
    VALUES,
    Raw,
    again,
    call,
    dcp,
    instance,
    kept,
    named,
    pickled,
    safetensors,
    tensor,
    torch_zip,
    whole_pickle,
)
from safetensors import deserialize
from support import BINARY, CASES, copy_folder, edit_json

MOST_SECONDS = 1  # of processor time
MOST_BYTES = 1 << 30
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_capped(*arguments):
    """Returns the exit status, standard output and standard error, which must be fit for a terminal."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (5 * MOST_SECONDS, 5 * MOST_SECONDS))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MOST_BYTES, MOST_BYTES))

    command = [BINARY, *arguments, "--threads", "2"]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(command, stdout=out, stderr=err, preexec_fn=limit)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        output, message = (os.pread(file.fileno(), file.tell(), 0).decode() for file in (out, err))
    assert usage.ru_utime + usage.ru_stime < MOST_SECONDS, message
    assert not CONTROL_CHARACTER.search(message if "--json" in arguments else output + message)
    assert "memory" not in message
    return child.returncode, output, message


def write(tmp_path, files):
    source = tmp_path / "source"
    source.mkdir()
    for name, content in files.items():
        (source / name).write_bytes(content)
    return source


def assert_refused(source, cause, *options):
    status, _, message = run_capped("export", source, source.parent / "model", *options)
    first, *next_step = message.splitlines()
    assert status in (1, 3), message
    assert cause in first and source.name in first and next_step, message
    assert os.listdir(source.parent) == [source.name]
    assert run_capped("verify", source, *options)[0] in (0, 1, 3)


def assert_served(source, names):
    status, _, message = run_capped("export", source, source.parent / "model")
    assert status == 0, message
    served = deserialize((source.parent / "model/model.safetensors").read_bytes())
    assert {name: bytes(entry["data"]) for name, entry in served} == dict.fromkeys(names, VALUES)
    assert sorted(os.listdir(source.parent)) == ["model", source.name]
    for command in (("info", "--tensors"), ("info", "--tensors", "--json"), ("verify",), ("diff", source)):
        assert run_capped(*command, source)[0] == 0


def saved(value, name="model.pt", **settings):
    return {name: torch_zip(value, **settings)}


def beside_weights(value):
    return saved({"state_dict": {"a.weight": tensor()}, "args": value})


def doubled(container, levels=60):
    """Each level holds the one below twice."""
    value = kept(0, container(None, None))
    for level in range(levels):
        value = kept(level + 1, container(value, again(level)))
    return value


def cycle(count, key="k", **others):
    """A dict that holds itself under `count` keys."""
    pairs = pickled({f"{key}{i}": again(0) for i in range(count)} | others)
    return Raw(kept(0, Raw(b"}")) + pairs[1:])


def one_tensor(**changes):
    return {"a.weight": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | changes}


def with_header(header):
    return {"model.safetensors": safetensors(header)}


def with_index(text):
    return {"model.safetensors.index.json": text}


def many_settings(count, is_compressed):
    archive = torch_zip(Raw(b"(" + b"N" * 3_000_000 + b"t"))
    archives = [bytearray(archive) if is_compressed else archive for _ in range(count)]
    return dcp((4,), [((0,), (4,))], settings=archives, is_compressed=is_compressed)


REPEATS = "repeats its values"
NESTING = "nests deeper than the limit of 1000"
REFUSED = {
    "doubled-lists": (lambda: beside_weights(doubled(lambda a, b: (a, b))), REPEATS),
    "doubled-dicts": (lambda: saved(doubled(lambda a, b: {"a": a, "b": b})), REPEATS),
    "doubled-objects": (lambda: beside_weights(doubled(lambda a, b: instance("m.Node", a=a, b=b))), REPEATS),
    "one-long-key-many-times": (
        lambda: saved(Raw(b"}(" + kept(0, "k" * 10**6) + b"N" + (again(0) + b"N") * 10**5 + b"u"), "pytorch_model.bin"),
        REPEATS,
    ),
    "one-large-dict-many-times": (
        lambda: saved(
            {"a": kept(0, dict.fromkeys(map(str, range(50_000))))} | {f"k{i}": again(0) for i in range(50_000)}
        ),
        REPEATS,
    ),
    "memo-of-2**31-slots": (lambda: beside_weights(kept(2**31, None)), "its memo skips ahead"),
    "text-of-2**62-bytes": (lambda: beside_weights(Raw(b"\x8d" + struct.pack("<Q", 2**62))), "bytes early"),
    "wide-cycle": (lambda: saved(cycle(50_000)), "more than the limit"),
    "narrow-cycle": (lambda: saved(cycle(10, w=tensor())), "more than the limit"),
    "cycle-with-long-keys": (lambda: saved(cycle(9, "k" * 500)), "more than the limit"),
    "cycle-in-the-model": (lambda: saved({"model": cycle(99, "optim" * 80, w=tensor())}), "more than the limit"),
    "tensor-that-wraps-itself": (
        lambda: saved({"a.weight": Raw(named("t._rebuild_parameter") + kept(0, Raw(b"]")) + b"R\x94h\x00h\x01a0")}),
        "not a plain tensor",
    ),
    "nested-marks": (lambda: beside_weights(Raw(b"(" * 1001 + b"t" * 1001)), NESTING),
    "nested-appends": (lambda: beside_weights(Raw(b"]" * 1001 + b"a" * 1000)), NESTING),
    "a-million-nested-tuples": (lambda: beside_weights(Raw(b"N" + b"\x85" * 10**6)), NESTING),
    "nested-states": (lambda: beside_weights(Raw(call("m.Node") * 10**5 + b"b" * (10**5 - 1))), NESTING),
    "count-wraps-to-0": (lambda: saved({"a.weight": tensor((2**32, 2**32), (0, 0))}), "does not fit"),
    "count-wraps-to-4": (lambda: saved({"a.weight": tensor((2**62 + 1, 4), (0, 1))}), "impossible size"),
    "reach-wraps": (lambda: saved({"a.weight": tensor((2**18 + 1,), (2**46,))}), "does not fit"),
    "offset-wraps": (lambda: saved({"a.weight": tensor(offset=-1)}), "does not fit"),
    "negative-stride": (lambda: saved({"a.weight": tensor(strides=(-1,), offset=3)}), "impossible size"),
    "storage-bytes-wrap": (lambda: saved({"a.weight": tensor(stored=2**62 + 4)}), "names a storage"),
    "storage-past-its-member": (lambda: saved({"a.weight": tensor((5,), stored=5)}), "too small"),
    "stride-0": (lambda: saved({"a.weight": tensor((2**23, 2**23), (0, 0))}), "repeats 4 stored elements"),
    "stride-0-many-times": (
        lambda: saved({f"{i}.weight": tensor((2**30 + i,), (0,)) for i in range(1000)}),
        "its tensors come to",
    ),
    "stride-0-in-an-item": (
        lambda: dcp((2**40,), [((0,), (2**40,))], torch_zip(tensor((2**40,), (0,)))),
        "repeats 4 stored elements",
    ),
    "9-dimensions": (lambda: saved({"a.weight": tensor((1,) * 9, (1,) * 9)}), "limit of 8 dimensions"),
    "9-dimensions-in-dcp": (lambda: dcp((1,) * 9, [((0,) * 9, (1,) * 9)]), "limit of 8 dimensions"),
    "9-dimensions-in-safetensors": (lambda: with_header(one_tensor(shape=[1] * 8 + [4])), "limit of 8 dimensions"),
    "safetensors-count-wraps": (lambda: with_header(one_tensor(shape=[2**31 + 1, 2**31, 4])), "does not fit"),
    "safetensors-overlap": (lambda: with_header(one_tensor() | {"b": one_tensor()["a.weight"]}), "overlap"),
    "safetensors-header-of-2**63": (
        lambda: {"model.safetensors": struct.pack("<Q", 2**63) + b"{}"},
        "not a safetensors",
    ),
    "overlapping-pieces": (lambda: dcp((6,), [((0,), (4,)), ((2,), (4,))]), "overlap"),
    "overlap-that-hides-a-gap": (lambda: dcp((12,), [((0,), (4,)), ((1,), (4,)), ((8,), (4,))]), "overlap"),
    "piece-past-the-end": (lambda: dcp((4,), [((2**46,), (4,))]), "does not fit"),
    "deflate-bomb": (
        lambda: saved(Raw(b"N0" * 10**7 + b"N"), compression=zipfile.ZIP_DEFLATED),
        "is a compressed zip",
    ),
    "zstd-bomb": (
        lambda: dcp((4,), [((0,), (4,))], torch_zip(Raw(b"N" * 60_000_000)), is_compressed=True),
        "its pickle is larger than the limit",
    ),
    "many-zstd-bombs": (lambda: many_settings(30, True), "its settings take more than the limit"),
    "one-item-many-times": (lambda: many_settings(1000, False), "its settings take more than the limit"),
    "json-of-zeros": (lambda: with_header(b'{"a":[' + b"0," * 20_000_000 + b"0]}"), "values for its size"),
    "json-of-objects": (lambda: with_index(b"[" + b"{}," * 10_000_000 + b"{}]"), "values for its size"),
    "json-just-below-the-limit": (lambda: with_index(b"[" + b'{"a":0},' * 500_000 + b"0]"), "has no weight_map"),
    "json-of-one-key": (lambda: with_index(b"{" + b'"a":0,' * 500_000 + b'"a":0}'), "has no weight_map"),
    "nested-json": (lambda: with_index(b"[" * 10**6), "nests deeper than the limit of 100"),
    "bad-utf-8-in-a-name": (lambda: saved({b"a.\xff\x1b[2J": tensor()}), "cannot have a tensor named a.??[2J"),
    "surrogate-in-a-name": (lambda: saved({b"a.\xed\xa0\x80": tensor()}), "cannot have a tensor named"),
    "nul-in-a-name": (lambda: saved({"a.weight": tensor(), "a.\0b": tensor()}), "name is not text"),
    "bad-utf-8-in-json": (lambda: with_header(b'{"\xff":{}}'), "not JSON in UTF-8"),
    "nul-in-json": (lambda: with_header({"a\0b": one_tensor()["a.weight"]}), "NUL character"),
    "name-of-the-metadata": (lambda: saved({"__metadata__": tensor()}), "cannot have a tensor named"),
    "name-of-a-megabyte": (lambda: saved({"a." * 500_000: tensor()}), "4096 bytes"),
    "storage-outside-the-zip": (lambda: saved({"a.weight": tensor(key="../../model.pt")}), "is missing"),
    "escape-in-a-storage-key": (lambda: saved({"a.weight": tensor(key="\x1b]0;x\x07")}), "its storage ?]0;x?"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    make, cause = REFUSED[name]
    assert_refused(write(tmp_path, make()), cause)


HARMLESS = {
    "list-in-itself": Raw(kept(0, Raw(b"]")) + again(0) + b"a"),
    "object-in-itself": Raw(kept(0, call("m.Node")) + pickled({"parent": again(0)}) + b"b"),
    "nesting-at-the-limit": Raw(b"]" * 999 + b"a" * 998),  # in the file's own dict
    "mesh-that-every-tensor-shares": [kept(0, list(range(16384))), *[again(0)] * 10_000],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_served(tmp_path, name):
    assert_served(write(tmp_path, beside_weights(HARMLESS[name])), ["a.weight"])


def test_names_are_only_names(tmp_path):
    names = ["../../escaped", "/escaped", "..", "a.\x1b[2J\r\n\x7f\x9b", 'a."\\', "a.%s%n"]
    storages = dict.fromkeys(names, VALUES)
    assert_served(write(tmp_path, saved({name: tensor(key=name) for name in names}, storages=storages)), names)


def test_a_compressed_tensor_is_not_unpacked_whole(tmp_path):
    count = 1 << 25
    item = torch_zip(tensor((count,), stored=count), {"0": bytes(4 * count)})
    source = write(
        tmp_path, dcp((16 * count,), [((i * count,), (count,)) for i in range(16)], item, is_compressed=True)
    )
    status, output, _ = run_capped("info", source, "--tensors")
    assert status == 0 and str(16 * count) in output


@pytest.mark.parametrize("function", ["os.system", "posix.system", "os.popen", "subprocess.getoutput"])
@pytest.mark.parametrize("place", ["beside-weights", "as-a-weight", "dcp-metadata", "dcp-item"])
def test_nothing_is_run(tmp_path, tmp_path_factory, function, place):
    canary = tmp_path_factory.mktemp("canary") / "ran"
    command = call(function, f"touch '{canary}'")
    if place == "beside-weights":
        assert_served(write(tmp_path, beside_weights(command)), ["a.weight"])
    elif place == "as-a-weight":
        assert_refused(write(tmp_path, saved({"a.weight": tensor(), "a.bias": command})), "not a plain tensor")
    elif place == "dcp-metadata":
        assert_refused(write(tmp_path, {".metadata": whole_pickle(command)}), "is not the metadata")
    else:
        assert_refused(write(tmp_path, dcp((4,), [((0,), (4,))], torch_zip(command))), "not a plain tensor")
    assert not canary.exists()
    getattr(pickle.loads(whole_pickle(command)), "close", int)()
    assert canary.exists(), "Python would not have run it either"


def aliases(first, levels=12):
    lines = [f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 9)}]" for i in range(levels)]
    return "\n".join([f"l0: &l0 {first}", *lines, f"model: {{hidden_size: *l{levels}}}"])


YAML_BOMBS = {
    "aliases": (lambda: aliases("[0]"), "with its aliases"),
    "aliases-of-a-long-text": (lambda: aliases("a" * 10**6, levels=4), "with its aliases"),
    "alias-of-itself": (lambda: "model: &a [*a]", "no finished anchor"),
    "nesting": (lambda: "model: " + "[" * 10**6, "nests deeper"),
    "zeros": (lambda: "model: [" + "0," * 5_000_000 + "0]", "more than the limit"),
}


@pytest.mark.parametrize("name", YAML_BOMBS)
def test_yaml_bomb(tmp_path, name):
    make, cause = YAML_BOMBS[name]
    source = copy_folder(CASES / "megatron-dist-tp2-singleton-llama-bias/checkpoint", tmp_path / "source")
    (source / "iter_0000001/common.pt").write_bytes(torch_zip({"checkpoint_version": 3}))  # with no arguments
    (source / "iter_0000001/run_config.yaml").write_text(make())
    assert_refused(source, cause)


PATTERNS = {
    "backtracking": ["(.*.*)*(.*.*)*[xy]"],
    "backtracking-many-times": [f"(.*)(.*)(.*)(.*)[#%]{i}" for i in range(10_000)],
    "counted-repeats": [f"((a|b){{20}}){{20}}{i}" for i in range(50_000)],
    "references": [r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\1\2\3[#%]"],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_an_adapters_pattern_cannot_take_long(tmp_path, name):
    case = CASES / "zero3-w2-bf16-trainer-lora-no-frozen"
    source = copy_folder(case / "checkpoint", tmp_path / "source")
    edit_json(source / "adapter_config.json", alpha_pattern=dict.fromkeys(PATTERNS[name], 1))
    assert_refused(source, "takes too long to match", "--base", case / "base")


@pytest.mark.parametrize(("size", "cause"), [(490, "has no place for names"), (4000, "too long")])
@pytest.mark.parametrize("part", ["experts.0.", "0"])
def test_long_names_are_matched_quickly(tmp_path, size, cause, part):
    names = {(part * size)[:size] + f".{i}.weight": tensor() for i in range(500_000 // size)}
    assert_refused(write(tmp_path, saved(names) | {"config.json": b'{"model_type": "mixtral"}'}), cause)


def test_a_config_cannot_grow_as_it_is_printed(tmp_path):
    source = write(tmp_path, with_header(one_tensor()))
    (source / "config.json").write_bytes(b'{"a":' + b"[" * 98 + b'{"a":0},' * 500_000 + b"0" + b"]" * 98 + b"}")
    assert_refused(source, "values for its size", "--config", source / "config.json")
