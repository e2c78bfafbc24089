"""The Python package, against the live models' values and the libraries whose shapes it has."""

import copy
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ckptfs as package
import numpy
import pytest
import torch
import transformers
from ckptfs import _checkpoint, _memory, _options
from python_support import ENVIRONMENT, WITH_CLASS, assert_rounded, assert_same, base_of, bits, bytes_read
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import CASES, RANK_1, ROOT, SAMPLE, assert_weights, contents, copy_folder, edit_json, facts, wait_until

CHECKPOINT = SAMPLE / "checkpoint"
EMBEDDING = "model.embed_tokens.weight"


def python(script, *arguments, **settings):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT, **settings)


def open_files():
    return [os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.exists()]


def test_opens_as_safetensors_opens_the_merged_file():
    with package.open(CHECKPOINT, framework="pt", device="cpu") as ours:
        theirs = safe_open(SAMPLE / "hub/model.safetensors", "pt")
        names = theirs.keys()
        assert (ours.keys(), ours.metadata()) == (names, theirs.metadata())
        for name in names:
            assert bits(ours.get_tensor(name)) == bits(theirs.get_tensor(name))
            mine, other = ours.get_slice(name), theirs.get_slice(name)
            assert (mine.get_shape(), mine.get_dtype()) == (other.get_shape(), other.get_dtype())
        with pytest.raises(KeyError, match="no tensor named 'absent'"):
            ours.get_tensor("absent")


def test_state_dict_under_trained_names_shares_its_tied_tensors():
    state = package.load_state_dict(CHECKPOINT, names="trained", dtype="master")
    assert_same(state, load_file(SAMPLE / "expected.safetensors"))
    assert state["lm_head.weight"] is state[EMBEDDING]


def test_every_dtype_is_carried():
    wanted = load_file(CASES / "hf-dtypes/expected.safetensors")
    assert_same(package.load_state_dict(CASES / "hf-dtypes/checkpoint"), wanted)
    with package.open(CASES / "hf-dtypes/checkpoint") as file:
        for name, value in wanted.items():
            if value.ndim:
                assert bits(file.get_slice(name)[::-1][:1]) == bits(value[-1:]), name


def test_views_have_their_own_tensors(export):
    assert_same(
        package.load_state_dict(CHECKPOINT, view="master", names="trained"), load_file(SAMPLE / "expected.safetensors")
    )
    assert_same(
        package.load_state_dict(CHECKPOINT, view="optimizer"), load_file(SAMPLE / "expected_optimizer.safetensors")
    )
    lora = CASES / "zero3-w2-bf16-trainer-lora-no-frozen/checkpoint"
    adapter = load_file(export(lora, "--view", "adapter") / "adapter_model.safetensors")
    assert_same(package.load_state_dict(lora, view="adapter"), adapter)


def test_run_gives_its_latest_checkpoint_and_says_so(sample, caplog):
    assert_same(package.load_state_dict(sample.parent), load_file(SAMPLE / "hub/model.safetensors"))
    assert f"is a run; using its checkpoint {sample}" in caplog.text
    with pytest.raises(package.Error, match="7"):
        package.open(sample.parent, tag=7)


def random_index(generator, shape):
    def bound(size):
        return generator.choice([None, generator.randint(-size - 2, size + 2)])

    items = [
        generator.choice(
            [generator.randrange(-size, size), slice(bound(size), bound(size), generator.choice([None, 2, 5, -1, -3]))]
        )
        for size in shape
    ]
    start, end = sorted(generator.choices(range(len(items) + 1), k=2))
    items = generator.choice([items, items[:start], [*items[:start], ..., *items[end:]]])
    for _ in range(generator.choice([0, 0, 1, 2])):
        items.insert(generator.randint(0, len(items)), None)
    return items[0] if len(items) == 1 else tuple(items)


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize(
    "case", [SAMPLE.name, "dcp-w4-fsdp-tp", "zero3-w2-bf16-mixtral", "zero3-w3-fp16-frozen-buffers"]
)
def test_slices_index_as_numpy_does(case, framework):
    generator, wanted = random.Random(0), load_file(CASES / case / "expected.safetensors")
    with package.open(CASES / case / "checkpoint", framework, names="trained", dtype="fp32") as file:
        for name in generator.choices(file.keys(), k=400):
            whole = (wanted[name].float() if wanted[name].is_floating_point() else wanted[name]).numpy()
            index = random_index(generator, whole.shape)
            got = file.get_slice(name)[index]
            assert isinstance(got, torch.Tensor if framework == "pt" else numpy.ndarray)
            numpy.testing.assert_array_equal(got.numpy() if framework == "pt" else got, whole[index], strict=True)


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (10**6, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (slice(0, 2, 0), ValueError),
        *((index, TypeError) for index in [True, [0, 1], 1.0, torch.tensor([1]), torch.tensor(True)]),
    ],
    ids=str,
)
def test_other_indices_are_refused(index, error):
    with package.open(CHECKPOINT) as file, pytest.raises(error):
        file.get_slice(EMBEDDING)[index]


def test_slice_reads_only_its_own_bytes(tmp_path):
    whole = torch.randn(64, 8192)
    save_file({"weight": whole}, tmp_path / "model.safetensors")
    with package.open(tmp_path, dtype="bf16") as file:
        for index in 5, slice(8, 16), slice(None, None, 7), (..., slice(1024, 2048)), (slice(1, 9, 2), 17):
            before = bytes_read()
            got = file.get_slice("weight")[index]
            assert 0 <= bytes_read() - before - whole[index].nbytes < 400  # the counter is read, and a byte a range
            assert bits(got) == bits(whole[index].bfloat16())


def test_reads_in_several_batches(monkeypatch):
    monkeypatch.setattr(_memory, "_BATCH_BYTES", 1000)
    assert_same(package.load_state_dict(CHECKPOINT), load_file(SAMPLE / "hub/model.safetensors"))


def test_numpy_has_no_bfloat16_of_its_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(package.UsageError, match='dtype="fp32"'):
        package.load_state_dict(CHECKPOINT, framework="np")
    with pytest.raises(package.UsageError, match="numpy has no arrays on the device cuda"):
        package.open(CHECKPOINT, "np", "cuda")


def test_device_that_the_library_cannot_write_to_gets_a_copy(monkeypatch):
    monkeypatch.setattr(_memory, "_place_of", lambda *_: None)
    assert_same(package.load_state_dict(CHECKPOINT), load_file(SAMPLE / "hub/model.safetensors"))
    assert package.load_state_dict(CHECKPOINT, device="meta")[EMBEDDING].is_meta


def test_absent_gpu_is_not_written_to(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12")
    with _checkpoint.Checkpoint(CHECKPOINT, {}) as checkpoint:
        assert _memory._place_of(checkpoint, torch.device("cuda", 100)) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_go_to_the_gpu():
    wanted = load_file(SAMPLE / "hub/model.safetensors")
    state = package.load_state_dict(CHECKPOINT, device="cuda")
    assert_same({name: value.cpu() for name, value in state.items() if value.is_cuda}, wanted)
    with torch.cuda.stream(torch.cuda.Stream()), package.open(CHECKPOINT, device=0) as file:
        assert bits(file.get_slice(EMBEDDING)[1::3, 2:].cpu()) == bits(wanted[EMBEDDING][1::3, 2:])
    model = package.from_pretrained(CHECKPOINT, device="cuda").float()
    package.load_into(model, CHECKPOINT)
    assert_same(model.cpu().state_dict(), load_file(SAMPLE / "expected.safetensors"))


def test_close_waits_for_the_threads_that_read(sample):
    wanted, file = load_file(SAMPLE / "hub/model.safetensors"), package.open(sample)
    part, started = file.get_slice(EMBEDDING), threading.Barrier(5)

    def read_until_closed():
        started.wait()
        with pytest.raises(package.UsageError, match="is closed"):
            while True:
                assert bits(part[...]) == bits(wanted[EMBEDDING])

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read_until_closed) for _ in range(4)]
        started.wait()
        assert_same(file.get_tensors(), wanted)
        file.close()
        assert not [path for path in open_files() if path.startswith(str(sample))]
    for reader in readers:
        reader.result()
    file.close()


def test_slice_keeps_its_checkpoint_open_and_no_longer(sample):
    part = package.open(sample).get_slice(EMBEDDING)
    assert bits(part[:]) == bits(load_file(SAMPLE / "hub/model.safetensors")[EMBEDDING])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(part)
    del part
    assert not [path for path in open_files() if path.startswith(str(sample))]


def test_forked_worker_reads_from_an_open_checkpoint():
    script = """import ckptfs, os, sys
file = ckptfs.open(sys.argv[1], "np", dtype="fp32")
before = file.get_tensor("model.norm.weight")
if not os.fork():
    print((file.get_tensor("model.norm.weight") == before).all(), flush=True)
    file.close()
    os._exit(0)
print(os.wait()[1], "torch" in sys.modules)"""
    assert python(script, CHECKPOINT).communicate(timeout=60)[0].split() == ["True", "0", "False"]


def test_package_needs_only_the_standard_library():
    script = "import ckptfs, sys; print(ckptfs.info(sys.argv[1])['ranks'])"
    command = [sys.executable, "-S", "-c", script, CHECKPOINT]
    assert subprocess.check_output(command, env=ENVIRONMENT) == b"3\n"


def test_module_runs_the_command(ckptfs):
    result = subprocess.run([sys.executable, "-m", "ckptfs", "--version"], env=ENVIRONMENT, capture_output=True)
    assert result.stdout == ckptfs("--version").stdout and package.__version__.encode() in result.stdout


def test_manuals_example_runs(tmp_path, monkeypatch):
    copy_folder(CHECKPOINT, tmp_path / "output/checkpoint-2")
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "man/ckptfs-python.7.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert_weights(tmp_path / "merged")
    assert bits(names["rows"]) == bits(load_file(SAMPLE / "hub/model.safetensors")[EMBEDDING][:8])


def enter_mount(*arguments, **options):
    with package.mount(*arguments, **options):
        pass


@pytest.mark.parametrize("function", [package.open, package.info, package.from_pretrained, enter_mount])
def test_errors_are_the_commands(ckptfs, sample, function):
    def check(kind, source, *words, **options):
        with pytest.raises(package.Error) as caught:
            function(source, **options)
        assert type(caught.value) is kind and caught.value.message
        assert f"ckptfs: {caught.value}\n" == ckptfs("info", source, *words, status=kind.status).stderr
        assert str(copy.copy(caught.value)) == str(caught.value)

    check(package.UsageError, sample, "--strip-prefix=absent", strip_prefix="absent")
    check(package.Error, CASES / "torch-script/checkpoint")
    (sample / RANK_1).unlink()
    check(package.IncompleteError, sample)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.int8},
        {"names": "mine"},
        {"threads": 0},
        {"threads": 2**32 + 1},
        {"max_shard_size": "5 parsecs"},
        {"max_shard_size": "inf"},
        {"max_shard_size": -1},
        {"lora_alpha": float("nan")},
        {"base": ""},
        {"device": "cuda:x"},
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [package.info, enter_mount])
def test_wrong_values_are_usage_errors(function, options):
    with pytest.raises(package.UsageError, match=next(iter(options)).replace("_", ".")):
        function(CHECKPOINT, **options)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="'dtpye'"):
        package.open(CHECKPOINT, dtpye="bf16")
    with pytest.raises(package.UsageError, match="NUL"):
        package.open(f"{CHECKPOINT}\0other")


def test_each_of_the_commands_options_is_a_keyword(ckptfs):
    listed = dict(re.findall(r"^  --([a-z-]+) ?(.*)", ckptfs("cat", "--help").stdout.decode(), re.MULTILINE))
    assert {name.replace("-", "_") for name in listed} == _options.Options.__optional_keys__
    for name in "dtype", "names", "view", "device":
        choices = listed[name].removesuffix("[:N]").split("|")
        assert [getattr(_options.to_struct({name: choice}), name) for choice in choices] == list(range(len(choices)))


def test_export_and_mount_take_the_commands_options(export, sample, tmp_path):
    other = tmp_path / "other, node"
    (other / RANK_1).parent.mkdir(parents=True)
    (sample / RANK_1).rename(other / RANK_1)
    options = {"dtype": torch.float16, "names": "trained", "also": [other], "max_shard_size": "4 KiB", "threads": 2}
    words = "--dtype=fp16", "--names=trained", "--also", other, "--max-shard-size=4096", "--param-groups"
    wanted = contents(export(sample, *words))
    assert package.export(sample, tmp_path / "out", param_groups=True, tag=None, **options) is True
    assert contents(tmp_path / "out") == wanted
    with package.mount(sample, fuse_options=["noatime"], **options) as folder:
        assert contents(folder) == wanted
    with package.mount(CHECKPOINT, plain=True) as folder:
        assert not (folder / "param_groups").exists()


def test_tasks_export_their_shares(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in 0, 1:
        assert not (tmp_path / "out").exists()
        monkeypatch.setenv("RANK", str(rank))
        assert package.export(CHECKPOINT, tmp_path / "out", distributed=True) is (rank == 1)
    assert_weights(tmp_path / "out")


def test_ctrl_c_stops_an_export_and_leaves_nothing(tmp_path):
    """Another thread sends it, and can do so only because the library has released the GIL."""
    size, source, out = 2 << 30, tmp_path / "model.safetensors", tmp_path / "out"
    header = json.dumps({"zeros": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with source.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    out.mkdir()

    def interrupt():
        wait_until(lambda: any(out.iterdir()))
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        package.export(source, out / "model")
    signal.signal(signal.SIGINT, before)
    assert not list(out.iterdir())


def test_wait_ends_when_the_checkpoint_is_whole(sample, tmp_path):
    (sample / RANK_1).rename(tmp_path / "late")
    threading.Timer(0.1, (tmp_path / "late").rename, [sample / RANK_1]).start()
    assert_same(package.load_state_dict(sample, wait=60), load_file(SAMPLE / "hub/model.safetensors"))


def test_reports_are_the_commands(ckptfs):
    assert package.info(CHECKPOINT, tensors=True) == json.loads(
        ckptfs("info", CHECKPOINT, "--json", "--tensors").stdout
    )
    assert package.verify(CHECKPOINT) == json.loads(ckptfs("verify", CHECKPOINT, "--json").stdout)
    assert package.diff(CHECKPOINT, SAMPLE / "hub")["same"]
    assert not package.diff(CHECKPOINT, SAMPLE / "hub", dtype="master")["same"]


def test_mount_is_cleaned_up_after_an_exception_while_it_is_in_use():
    with pytest.raises(ZeroDivisionError), package.mount(CHECKPOINT) as folder:
        file = safe_open(folder / "model.safetensors", "pt")
        raise ZeroDivisionError
    assert not folder.exists() and str(folder) not in Path("/proc/mounts").read_text()
    assert bits(file.get_tensor(EMBEDDING)) == bits(load_file(SAMPLE / "hub/model.safetensors")[EMBEDDING])


def test_mount_is_cleaned_up_after_its_process_is_killed():
    script = "import ckptfs, sys\nwith ckptfs.mount(sys.argv[1]) as folder: print(folder, flush=True); input()"
    with python(script, CHECKPOINT, stdin=subprocess.PIPE) as process:
        folder = Path(process.stdout.readline().strip())
        assert_weights(folder)
        process.kill()
    wait_until(lambda: not folder.exists())


def test_mount_without_fuse_says_what_is_missing(tmp_path):
    hide_devices = 'mount -t tmpfs none /dev && touch /dev/null && exec "$@"'
    script = f"import ckptfs\nwith ckptfs.mount({str(CHECKPOINT)!r}): pass"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide_devices, "sh", sys.executable, "-c", script]
    result = subprocess.run(command, env=ENVIRONMENT | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert re.search(r"Error: cannot mount on .*/dev/fuse.*Docker", result.stderr, re.DOTALL), result.stderr
    assert not list(tmp_path.iterdir())


def assert_same_model(ours, theirs):
    assert type(ours).__name__ == type(theirs).__name__ and ours.training == theirs.training
    assert_same(dict(ours.named_buffers()) | ours.state_dict(), dict(theirs.named_buffers()) | theirs.state_dict())
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    assert ours.config.to_dict() | {"_name_or_path": ""} == theirs.config.to_dict() | {"_name_or_path": ""}
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)


@pytest.mark.parametrize("case", WITH_CLASS, ids=lambda case: case.name)
def test_from_pretrained_gives_what_transformers_does_for_an_export(case, tmp_path):
    base = base_of(case)
    package.export(case / "checkpoint", tmp_path / "out", base=base)
    theirs = getattr(transformers, facts(case)["hf_class"]).from_pretrained(tmp_path / "out")
    assert_same_model(package.from_pretrained(case / "checkpoint", base=base), theirs)


def test_from_pretrained_passes_arguments_on(sample):
    (sample / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    arguments = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "device_map": "cpu", "dtype": torch.float32}
    model, report = package.from_pretrained(sample, output_loading_info=True, **arguments)
    assert not any(report.values()) and model.name_or_path == str(sample)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert model.generation_config.top_k == 7
    assert_same(model.state_dict(), load_file(SAMPLE / "expected.safetensors"))

    config = transformers.AutoConfig.from_pretrained(sample, num_labels=5)
    model = package.from_pretrained(
        sample, transformers.AutoModelForSequenceClassification, config=config, device="cpu"
    )
    assert model.score.out_features == 5
    assert bits(model.model.embed_tokens.weight) == bits(load_file(SAMPLE / "hub/model.safetensors")[EMBEDDING])


def test_from_pretrained_offloads_to_disk(tmp_path):
    case, places = CASES / "zero3-w2-bf16-mixtral", {"model": "disk", "lm_head": "cpu"}
    model = package.from_pretrained(case / "checkpoint", device_map=places, offload_folder=tmp_path)
    tokens, theirs = torch.arange(5)[None], transformers.AutoModelForCausalLM.from_pretrained(case / "hub")
    for each in model, theirs:
        each.set_experts_implementation("eager")
    assert model.model.norm.weight.is_meta and torch.equal(model(tokens).logits, theirs(tokens).logits)


def test_from_pretrained_invents_no_weights(tmp_path):
    source = copy_folder(SAMPLE / "hub", tmp_path / "hub")
    tensors = load_file(source / "model.safetensors")
    save_file(
        {name: value for name, value in tensors.items() if name != "model.norm.weight"}, source / "model.safetensors"
    )
    with pytest.raises(package.Error, match="lacks 1 of the tensors of LlamaForCausalLM, such as model.norm.weight"):
        package.from_pretrained(source)
    (source / "config.json").unlink()
    with pytest.raises(package.Error, match="no config.json"):
        package.from_pretrained(source)


def test_code_of_a_checkpoint_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, trace = copy_folder(SAMPLE / "hub", tmp_path / "hub"), tmp_path / "ran"
    (source / "own.py").write_text(
        f"import transformers\nopen({str(trace)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(source / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(ValueError, match="trust_remote_code"):
        package.from_pretrained(source)
    assert not trace.exists()
    model = package.from_pretrained(source, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and trace.exists()
    assert_rounded(model.state_dict(), load_file(SAMPLE / "expected.safetensors"))
