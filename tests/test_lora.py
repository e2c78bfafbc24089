"""Adapters, against PEFT: its merge, the live adapted model's logits, and the files that it saves and loads."""

import copy
import json
import os
import platform
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from python_support import ENVIRONMENT
from safetensors.torch import load_file, save_file
from support import AS_TRAINED, CASES, ROOT, contents, copy_folder, edit_json, output_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(1, 40)[None]
DECODER = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
           "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}  # fmt: skip
VISION = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2,
          "num_attention_heads": 2, "image_size": 8, "patch_size": 4}  # fmt: skip
MODELS = {
    "llama": ("llama", DECODER),
    "tied": ("qwen2", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "bigcode": ("gpt_bigcode", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "neox": ("gpt_neox", DECODER),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 3}),
    "llava": ("llava", {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION}),
}
MODELS["llava-tied"] = ("llava", MODELS["llava"][1] | {"tie_word_embeddings": True})
ATTENTION = ["q_proj", "v_proj", "o_proj"]
VARIANTS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("tied", {"use_dora": True, "target_modules": [*ATTENTION, "up_proj"]}),
    "patterns": ("llama", {"rank_pattern": {r"^model\.layers\.0\..*q_proj": 5, "(k|v)_proj": 2, "proj": 7},
                           "alpha_pattern": {"1.self_attn.o_proj": 1.5, "^model.layers.0.*o_proj": 20,
                                             "ttn.q_proj": 5, "attn.v_proj": 99}}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d-and-head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "named-like-conv1d": ("bigcode", {"target_modules": ["attn.c_proj"]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "embedding-dora": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "tied-both": ("tied", {"target_modules": ["lm_head", "embed_tokens"]}),
    "saved-modules": ("llama", {"modules_to_save": ["lm_head", "norm", "mlp"]}),
    "saved-tied-embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved-tied-head": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved-and-kept-tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("tied", {"bias": "all"}),
    "resized": ("llama", {"vocabulary": 57}),
    "resized-tied": ("tied", {"vocabulary": 57}),
    "resized-and-saved": ("tied", {"vocabulary": 57, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "resized-and-adapted": ("tied", {"vocabulary": 57, "target_modules": ["embed_tokens", "q_proj"]}),
    "renamed-head": ("neox", {"target_modules": ["query_key_value"], "modules_to_save": ["lm_head"]}),
    "tied-vision-language": ("llava-tied", {"target_modules": ["q_proj", "embed_tokens"]}),
    "packed-experts": ("mixtral", {}),
    "vision-language": ("llava", {"target_modules": ["q_proj", "linear_1", "patch_embedding"]}),
}  # fmt: skip


class Run:
    """A base model on disk, and a live one with a random adapter, saved as PEFT and as a script would."""

    def __init__(self, folder, kind="llama", settings=None, vocabulary=None, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.base, self.adapter, self.whole = folder / "base", folder / "adapter", folder / "whole"
        model_type, sizes = MODELS[kind]
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes))
        self.auto = transformers.AutoModelForImageTextToText if "llava" in kind else transformers.AutoModelForCausalLM
        self.auto.from_config(config, dtype=dtype).save_pretrained(self.base)
        self.vocabulary = vocabulary
        settings = settings or peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": ATTENTION} | options)
        self.live = peft.get_peft_model(self.load_base(), settings).eval()
        for parameter in filter(lambda parameter: parameter.requires_grad, self.live.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        self.save()

    def load_base(self):
        model = self.auto.from_pretrained(self.base)
        if self.vocabulary:
            model.resize_token_embeddings(self.vocabulary, mean_resizing=False)
        return model

    def save(self):
        self.live.save_pretrained(self.adapter)
        shutil.copytree(self.adapter, self.whole, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        torch.save(self.live.state_dict(), self.whole / "pytorch_model_fsdp.bin")

    def assert_same_logits(self, model):
        torch.testing.assert_close(model.eval()(TOKENS).logits, self.live(TOKENS).logits, atol=2e-6, rtol=1e-5)

    def assert_loads_merged(self, folder):
        assert not (folder / "adapter_config.json").exists()
        model, report = self.auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        self.assert_same_logits(model)


def weights(folder, stem="model"):
    return load_file(folder / f"{stem}.safetensors")


def assert_equal(got, expected):
    torch.testing.assert_close(got, dict(expected), atol=0, rtol=0)


@pytest.fixture
def refusal(ckptfs):
    return lambda *arguments: ckptfs("info", *arguments, status=1).stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, export, refusal, variant):
    kind, options = VARIANTS[variant]
    run = Run(tmp_path, kind, **options)
    merged = export(run.adapter), export(run.whole)
    for folder in merged:
        run.assert_loads_merged(folder)
    assert_equal(*map(weights, merged))

    if variant == "packed-experts":
        assert "--names trained" in refusal(run.adapter, *AS_TRAINED)
    else:
        assert_equal(weights(export(run.adapter, *AS_TRAINED)), run.live.state_dict())

    view = export(run.whole, "--view", "adapter")
    run.assert_same_logits(peft.PeftModel.from_pretrained(run.load_base(), view))
    if variant not in ("resized-and-saved", "resized-tied"):  # where PEFT saves a table more than once
        assert_equal(weights(view, "adapter_model"), weights(run.adapter, "adapter_model"))

    ties = json.loads((merged[0] / "config.json").read_text()).get("tie_word_embeddings")
    if kind in ("tied", "gpt2"):
        assert ties == ("lm_head.weight" not in weights(merged[0]))
    if ties == run.live.config.tie_word_embeddings:  # otherwise, PEFT's merge is wrong
        run.live.merge_and_unload().save_pretrained(tmp_path / "merged")
        torch.testing.assert_close(weights(merged[0]), weights(tmp_path / "merged"), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fold_is_rounded_once(tmp_path, export, dtype):
    run = Run(tmp_path, dtype=dtype)
    exact = copy.deepcopy(run.live).double().merge_and_unload().state_dict()
    masters = weights(export(run.adapter, "--dtype", "master"))
    torch.testing.assert_close({name: t.double() for name, t in masters.items()}, dict(exact), atol=1e-7, rtol=1e-6)
    assert_equal(weights(export(run.adapter)), {name: tensor.to(dtype) for name, tensor in masters.items()})


def test_mount_serves_the_model_and_the_adapter(tmp_path, mount):
    run = Run(tmp_path, use_dora=True, modules_to_save=["lm_head"])
    folder = mount(run.whole)
    run.assert_loads_merged(folder)
    assert ".ckptfs" not in os.listdir(folder)
    for view in folder / ".ckptfs/adapter", mount(run.whole, "-o", "view=adapter"):
        run.assert_same_logits(peft.PeftModel.from_pretrained(run.load_base(), view))


def test_bytes_do_not_depend_on_threads_or_reads(tmp_path, mount, export, monkeypatch):
    monkeypatch.setitem(MODELS, "wide", ("llama", DECODER | {"hidden_size": 200, "intermediate_size": 1500}))
    run = Run(tmp_path, "wide", target_modules="all-linear", use_dora=True, r=9)
    expected = contents(export(run.adapter, "--threads", "1"))["model.safetensors"]
    assert contents(export(run.adapter, "--threads", "7"))["model.safetensors"] == expected
    with (mount(run.adapter) / "model.safetensors").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for offset in reversed(range(0, len(expected), 20011)):
            assert os.pread(file.fileno(), 20011, offset) == expected[offset : offset + 20011]


def test_a_locale_with_decimal_commas_changes_nothing(tmp_path, export):
    """The library runs in other people's programs, and Turkish also has its own lower case of I."""
    run = Run(tmp_path, lora_alpha=7.5)
    output_of("localedef", "--inputfile=tr_TR", "--charmap=ISO-8859-9", tmp_path / "commas")
    script = """
import locale, sys, ckptfs
locale.setlocale(locale.LC_ALL, "commas")
assert locale.localeconv()["decimal_point"] == ","
adapter, out, zero = sys.argv[1:]
ckptfs.export(adapter, out + "/saved")
ckptfs.export(adapter, out + "/given", lora_alpha=7.5, max_shard_size="1.5GIB")
ckptfs.export(zero, out + "/zero", param_groups=True)
"""
    zero = CASES / "zero2-w3-bf16-frozen-tied/checkpoint"
    output_of(sys.executable, "-c", script, run.adapter, tmp_path, zero, env=ENVIRONMENT | {"LOCPATH": str(tmp_path)})
    run.assert_loads_merged(tmp_path / "saved")
    run.assert_loads_merged(tmp_path / "given")
    assert contents(tmp_path / "zero") == contents(export(zero, "--param-groups"))


def test_neon_gives_the_same_bytes(tmp_path):
    sources = [
        ROOT / "tests/unit/test_fold_kernels.c",
        ROOT / "core/engine/fold_kernels.c",
        ROOT / "core/engine/fold_neon.c",
    ]
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-static", "-I", ROOT / "core"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-o", tmp_path / "kernels", *sources, "-lm"], check=True)
    emulator = [] if platform.machine() == "aarch64" else ["qemu-aarch64"]
    assert subprocess.check_output([*emulator, tmp_path / "kernels"], text=True) == "neon\nportable\n"


def test_base_published_without_its_head(tmp_path, export):
    run = Run(tmp_path, "gpt2", target_modules=["c_proj", "wte"])
    headless = {name.removeprefix("transformer."): tensor.clone() for name, tensor in weights(run.base).items()}
    (run.base / "model.safetensors").unlink()
    save_file(headless, run.base / "model.safetensors")
    run.assert_loads_merged(export(run.adapter))


def test_adapter_with_its_own_name_and_no_wrapper(tmp_path, export):
    run = Run(tmp_path)
    state = run.live.get_base_model().state_dict()
    torch.save({n.replace(".default.", ".mine."): t for n, t in state.items()}, run.whole / "pytorch_model_fsdp.bin")
    run.assert_loads_merged(export(run.whole))
    view = export(run.whole, "--view", "adapter")
    assert_equal(weights(view, "adapter_model"), weights(run.adapter, "adapter_model"))


@pytest.mark.parametrize("saves_frozen", [True, False])
def test_adapter_inside_a_wrapper(tmp_path, export, saves_frozen):
    run = Run(tmp_path, "tied", target_modules=["embed_tokens", "q_proj"])
    state = {f"net.{name}": t for name, t in run.live.state_dict().items() if saves_frozen or "lora_" in name}
    torch.save(state, run.whole / "pytorch_model_fsdp.bin")
    run.assert_loads_merged(export(run.whole))
    view = export(run.whole, "--view", "adapter")
    run.assert_same_logits(peft.PeftModel.from_pretrained(run.load_base(), view))


def test_classifier(tmp_path, export):
    run = Run(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    settings = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    run.live = peft.get_peft_model(auto.from_pretrained(run.base, num_labels=3), settings).eval()
    run.save()
    model, report = auto.from_pretrained(export(run.adapter), num_labels=3, output_loading_info=True)
    assert not any(report.values()), report
    run.assert_same_logits(model)


def test_weights_from_the_base_are_counted(tmp_path, ckptfs):
    run = Run(tmp_path, modules_to_save=["lm_head"])
    info = json.loads(ckptfs("info", run.adapter, "--json").stdout)
    assert info["tensors_from_base"] == len(weights(run.base)) - 1
    assert info["adapter"]["is_folded"]


@pytest.mark.parametrize("form", ["adapter", "whole"])
def test_scaling_is_never_assumed(tmp_path, export, refusal, form):
    run = Run(tmp_path, "tied", rank_pattern={"v_proj": 5}, use_dora=True, modules_to_save=["embed_tokens"])
    source = getattr(run, form)
    settings = shutil.move(source / "adapter_config.json", tmp_path / "settings.json")
    for view in "model", "adapter":
        assert "--lora-alpha" in refusal(source, "--base", run.base, "--view", view)
    for options in ("--lora-alpha", "7"), ("--adapter-config", settings):
        run.assert_loads_merged(export(source, "--base", run.base, *options))
        view = export(source, "--view", "adapter", *options)
        run.assert_same_logits(peft.PeftModel.from_pretrained(run.load_base(), view))


def test_order_of_overlapping_alphas_is_not_saved(tmp_path, export, refusal):
    alphas = {"q_proj": 2, ".*_proj": 9}
    run = Run(tmp_path, alpha_pattern=alphas, rank_pattern={"q_proj": 4, ".*_proj": 2})
    assert "came first" in refusal(run.adapter)
    edit_json(run.adapter / "adapter_config.json", alpha_pattern=alphas)
    run.assert_loads_merged(export(run.adapter, "--adapter-config", run.adapter))


def test_adapter_view_needs_no_base(tmp_path, ckptfs, refusal):
    run = Run(tmp_path)
    shutil.rmtree(run.base)
    assert all(option in refusal(run.adapter) for option in ("--base", "--view adapter"))
    served = ckptfs("cat", run.adapter, "adapter_model.safetensors", "--view", "adapter").stdout
    assert served == (run.adapter / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("placeholder", [b"", (2).to_bytes(8, "little") + b"{}", "zeros"])
def test_shards_beat_the_adapter_file(tmp_path, export, placeholder):
    case = CASES / "zero3-w2-bf16-trainer-lora-no-frozen"
    source = copy_folder(case / "checkpoint", tmp_path / "checkpoint")
    live = {name.replace(".default", ""): t for name, t in weights(case, "expected").items() if "lora_" in name}
    if placeholder == "zeros":
        save_file({name: torch.zeros_like(t) for name, t in live.items()}, source / "adapter_model.safetensors")
    else:
        (source / "adapter_model.safetensors").write_bytes(placeholder)
    assert_equal(weights(export(source, "--view", "adapter", "--dtype", "master"), "adapter_model"), live)


def test_frozen_resized_tables_that_the_shards_leave_out(tmp_path, export, refusal):
    run = Run(tmp_path, vocabulary=57)
    trained = {name: parameter for name, parameter in run.live.named_parameters() if parameter.requires_grad}
    torch.save(trained, run.adapter / "pytorch_model_fsdp.bin")
    run.assert_loads_merged(export(run.adapter))
    placeholders = {name: torch.empty(0) for name in weights(run.adapter, "adapter_model")}
    save_file(placeholders, run.adapter / "adapter_model.safetensors")
    assert "was resized" in refusal(run.adapter)


UNFOLDABLE = {
    "lora_bias": {"kind": "tied", "lora_bias": True, "target_modules": ["q_proj"]},
    "target_parameters": {"kind": "mixtral", "target_parameters": ["experts.down_proj"]},
    "trainable_token_indices": {"trainable_token_indices": [1, 2]},
    "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "alora_invocation_tokens": {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"},
    "IA3": {"settings": peft.IA3Config()},
    "LOHA": {"settings": peft.LoHaConfig(target_modules=ATTENTION)},
}


@pytest.mark.parametrize("reason", UNFOLDABLE)
@pytest.mark.parametrize("form", ["adapter", "whole"])
def test_unfoldable_adapter_has_only_its_view(tmp_path, export, refusal, reason, form):
    run = Run(tmp_path, **copy.deepcopy(UNFOLDABLE[reason]))
    message = refusal(getattr(run, form)).replace(str(tmp_path), "")
    assert reason in message and "--view adapter" in message
    view = export(getattr(run, form), "--view", "adapter")
    assert_equal(weights(view, "adapter_model"), weights(run.adapter, "adapter_model"))


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
def test_changed_base_folds_only_if_it_was_saved(tmp_path, export, refusal, initialization):
    run = Run(tmp_path, init_lora_weights=initialization)
    assert "init_lora_weights" in refusal(run.adapter)
    run.assert_loads_merged(export(run.whole))


def test_quantized_base_has_only_the_adapter_view(tmp_path, export, refusal):
    run = Run(tmp_path)
    state = run.live.state_dict()
    for name in [name for name in state if name.endswith("base_layer.weight")]:  # as bitsandbytes keeps them
        state[name] = torch.zeros(state[name].numel() // 2, 1, dtype=torch.uint8)
        state[f"{name}.absmax"] = torch.ones(4)
    torch.save(state, run.whole / "pytorch_model_fsdp.bin")
    edit_json(run.base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    for source in run.whole, run.adapter:
        message = refusal(source).replace(str(tmp_path), "")
        assert "quantized" in message and "--view adapter" in message
        view = export(source, "--view", "adapter")
        assert_equal(weights(view, "adapter_model"), weights(run.adapter, "adapter_model"))


def test_several_adapters(tmp_path, export, refusal):
    run = Run(tmp_path)
    run.live.add_adapter("reference", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    run.save()
    assert "2 adapters" in refusal(run.whole)
    view = export(run.whole, "--view", "adapter")
    for name in ".", "reference":
        assert_equal(weights(view / name, "adapter_model"), weights(run.adapter / name, "adapter_model"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"r": 4}, "has rank 3"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"lora_alpha": 0}, "--lora-alpha"),
        ({"alpha_pattern": {"q_proj": "much"}}, "no usable alpha"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"alpha_pattern": {"(.*.*)*(.*.*)*[xy]": 1}}, "takes too long"),
        ({"use_a_later_invention": True}, "use_a_later_invention"),
        ({"init_lora_weights": "loftq"}, "loftq"),
    ],
)
def test_settings_that_do_not_give_a_fold(tmp_path, refusal, changes, reason):
    run = Run(tmp_path)
    edit_json(run.adapter / "adapter_config.json", **changes)
    assert reason in refusal(run.adapter)


def test_other_refusals(tmp_path, refusal):
    run, other = Run(tmp_path / "one"), Run(tmp_path / "other", "gpt2", target_modules=["c_attn"])
    assert "no such weight" in refusal(run.adapter, "--base", other.base)
    assert "holds no PEFT adapter" in refusal(run.base, "--view", "adapter")
    both = shutil.copytree(run.adapter, copy_folder(run.base, tmp_path / "both"), dirs_exist_ok=True)
    assert "whether they are merged" in refusal(both)
    factors = weights(run.adapter, "adapter_model")
    save_file(
        {n: t for n, t in factors.items() if "0.self_attn.v_proj.lora_B" not in n}, both / "adapter_model.safetensors"
    )
    assert "lora_B is missing" in refusal(both / "adapter_model.safetensors")
    resized = Run(tmp_path / "resized", vocabulary=57, target_modules=["embed_tokens"])
    assert "new rows are lost" in refusal(resized.adapter)
