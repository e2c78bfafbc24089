"""ckptfs.load_into fills live models with the values that the trained model held."""

import json
import subprocess
import sys

import ckptfs
import peft
import pytest
import torch
import transformers
from python_support import ENVIRONMENT, WITH_CLASS, assert_rounded, assert_same, base_of
from safetensors.torch import load_file, save_file
from support import CASES, ROOT, SAMPLE, facts
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def new_model(case=SAMPLE, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.from_pretrained(case / "hub", **changes)
    return getattr(transformers, facts(case)["hf_class"])(config).to(dtype)


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_fills_in_place_with_one_rounding(dtype):
    model = new_model(dtype=dtype)
    addresses, version = [each.data_ptr() for each in model.parameters()], model.lm_head.weight._version
    assert ckptfs.load_into(model, SAMPLE / "checkpoint") == ([], [])
    assert_rounded(model.state_dict(), load_file(SAMPLE / "expected.safetensors"))
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight._version > version


@pytest.mark.parametrize("case", WITH_CLASS, ids=lambda case: case.name)
def test_checkpoint_and_hub_folder_fill_the_transformers_model(case):
    """Among them are Megatron's and Meta's names, adapters to fold, and experts that the Hub keeps one by one."""
    wanted = getattr(transformers, facts(case)["hf_class"]).from_pretrained(case / "hub").state_dict()
    model = new_model(case)
    ckptfs.load_into(model, case / "hub")
    assert_rounded(model.state_dict(), wanted)

    model = new_model(case)
    ckptfs.load_into(model, case / "checkpoint", base=base_of(case))
    got = {name: value.to(wanted[name].dtype) for name, value in model.state_dict().items()}
    if any("lora_" in name for name in load_file(case / "expected.safetensors")):
        torch.testing.assert_close(got, wanted)  # PEFT's merge sums in another order
    else:
        assert_same(got, wanted)


def test_wrappers_are_seen_through():
    model = new_model()
    inner = dict(model.state_dict())
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    ckptfs.load_into(torch.compile(nn.DataParallel(model), backend="eager"), SAMPLE / "checkpoint")
    assert_same(inner, load_file(SAMPLE / "expected.safetensors"))


def test_model_with_no_head_takes_the_body_of_one_with_a_head():
    model = new_model().model
    assert ckptfs.load_into(model, SAMPLE / "checkpoint") == ([], [])
    assert torch.equal(model.norm.weight, load_file(SAMPLE / "expected.safetensors")["model.norm.weight"])


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(3)
        self.again = self.norm
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.zeros(0, 3))
        self.register_buffer("mask", torch.rand(9) > 0.5)
        self.register_buffer("cache", torch.randn(2), persistent=False)
        self.extra = torch.randint(200, (3,), dtype=torch.uint8)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_buffers_strides_scalars_and_extra_state(tmp_path):
    saved, model = Odd(), Odd()
    saved.norm(torch.randn(5, 3))
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    assert ckptfs.load_into(model, tmp_path / "model.pt") == ([], [])
    assert_same(model.state_dict(), saved.state_dict())
    assert not model.convolution.weight.is_contiguous()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 5}, "lacks .* of the model's tensors, such as model.layers"),
        ({"num_hidden_layers": 1}, "tensors that the model lacks, such as model.layers.1"),
        ({"intermediate_size": 7}, r"gate_proj.weight: it has the shape \[7, "),
    ],
)
def test_another_model_is_refused_before_anything_changes(changes, message):
    model = new_model(**changes)
    before = copy_of(model)
    with pytest.raises(ckptfs.Error, match=message):
        ckptfs.load_into(model, SAMPLE / "checkpoint")
    assert_same(model.state_dict(), before)


def test_tensors_that_transformers_transposes_under_the_same_name(tmp_path):
    text = {"hidden_size": 8, "moe_intermediate_size": 3, "num_experts": 2, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"num_attention_heads": 1, "num_key_value_heads": 1},
        vision_config={"depth": 0, "hidden_size": 16, "out_hidden_size": 8, "deepstack_visual_indexes": []},
    )
    wanted, model = transformers.Qwen3VLMoeModel(config).state_dict(), transformers.Qwen3VLMoeModel(config)
    torch.save({name: value.mT if ".experts." in name else value for name, value in wanted.items()}, tmp_path / "a.pt")
    ckptfs.load_into(model, tmp_path / "a.pt")
    assert_same(model.state_dict(), wanted)


def test_lost_expert_is_refused(tmp_path):
    case = CASES / "zero3-w2-bf16-mixtral"
    tensors = load_file(case / "hub/model.safetensors")
    save_file({name: value for name, value in tensors.items() if ".experts.1." not in name}, tmp_path / "a.safetensors")
    with pytest.raises(ckptfs.Error, match="experts"):
        ckptfs.load_into(new_model(case), tmp_path / "a.safetensors", strict=False)


def test_misfits_are_returned_when_not_strict():
    model, expected = new_model(), load_file(SAMPLE / "expected.safetensors")
    model.value_head = nn.Linear(2, 1, bias=False)
    del model.model.norm, expected["model.norm.weight"]
    expected["value_head.weight"] = model.value_head.weight.clone()
    assert ckptfs.load_into(model, SAMPLE / "checkpoint", strict=False) == (
        ["value_head.weight"],
        ["model.norm.weight"],
    )
    assert_same(model.state_dict(), expected)
    with pytest.raises(ckptfs.Error, match="lacks 2 of"):
        ckptfs.load_into(nn.Linear(2, 2), SAMPLE / "checkpoint", strict=False)


def test_tied_model_refuses_two_different_tensors(tmp_path):
    torch.save(new_model(tie_word_embeddings=False).state_dict(), tmp_path / "model.pt")
    with pytest.raises(ckptfs.Error, match="differ, but the model ties them"):
        ckptfs.load_into(new_model(), tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("saved", "dtype", "message"),
    [
        (torch.ones(1, 1, dtype=torch.int8), torch.float32, "torch.int8"),
        (torch.ones(1, 1).to(torch.float8_e4m3fn), torch.bfloat16, "float8"),
        (torch.full((1, 1), 1e6), torch.float16, "too large for fp16"),
    ],
)
def test_values_that_would_change_their_meaning_are_refused(tmp_path, saved, dtype, message):
    torch.save({"weight": saved}, tmp_path / "model.pt")
    with pytest.raises(ckptfs.Error, match=message):
        ckptfs.load_into(nn.Linear(1, 1, bias=False, dtype=dtype), tmp_path / "model.pt")


def adapted(base, **settings):
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["norm"]}], ids=["lora", "dora"])
@pytest.mark.parametrize("view", [None, "adapter"])
def test_peft_model_takes_an_adapter_folder(tmp_path, settings, view):
    saved, model = adapted(SAMPLE / "hub", **settings), adapted(SAMPLE / "hub", **settings)
    for parameter in saved.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    saved.save_pretrained(tmp_path)
    assert ckptfs.load_into(model, tmp_path, view=view) == ([], [])
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("view", [None, "adapter"])
def test_model_with_an_injected_adapter_takes_an_adapter_folder(tmp_path, view):
    saved, model = adapted(SAMPLE / "hub"), transformers.AutoModelForCausalLM.from_pretrained(SAMPLE / "hub").float()
    saved.save_pretrained(tmp_path)
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, target_modules=["q_proj"]), model)
    assert ckptfs.load_into(model, tmp_path, view=view) == ([], [])
    assert_same(model.state_dict(), saved.get_base_model().state_dict())


def test_peft_model_takes_its_base_and_names_the_adapter_as_missing():
    model = adapted(SAMPLE / "hub")
    missing, unexpected = ckptfs.load_into(model, SAMPLE / "checkpoint", strict=False)
    assert missing == [name for name in model.state_dict() if "lora_" in name] and not unexpected
    assert_same(model.unload().state_dict(), load_file(SAMPLE / "expected.safetensors"))


def test_peft_model_never_takes_a_folded_adapter(tmp_path):
    adapted(SAMPLE / "hub").save_pretrained(tmp_path)
    with pytest.raises(ckptfs.Error, match="count twice"):
        ckptfs.load_into(adapted(SAMPLE / "hub"), tmp_path, names="hub", strict=False)
    model = adapted(SAMPLE / "hub")
    model.merge_adapter()
    with pytest.raises(ckptfs.Error, match="unmerge_adapter"):
        ckptfs.load_into(model, tmp_path)


@pytest.fixture(scope="module")
def ranks():
    """timeout ends the ranks too, where subprocess's own limit would end only their parent."""
    command = ["timeout", "600", sys.executable, ROOT / "tests/sharded_loads.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as server:
        yield server


SCENARIOS = """fsdp1-flat fsdp1-original-parameters fsdp1-refusals fsdp2-uneven fsdp2-hub-experts fsdp2-from-zero3
    fsdp2-tensor-parallel placements zero2-round-robin zero3 deepspeed-experts trainer-zero3 trainer-fsdp2-lora"""
MORE_SCENARIOS = """ddp fsdp1-mixed-precision fsdp1-no-shard hsdp zero0 zero1-fp32-sums zero3-hub-experts
    zero3-hpz trainer-fsdp1 trainer-fsdp2"""


@pytest.mark.parametrize(
    "scenario", [*SCENARIOS.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_SCENARIOS.split())]
)
def test_sharded_model(ranks, scenario, tmp_path):
    print(json.dumps([scenario, str(tmp_path)]), file=ranks.stdin, flush=True)
    assert json.loads(ranks.stdout.readline()), (tmp_path / "log").read_text()
