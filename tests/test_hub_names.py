"""The default view is what save_pretrained writes. Every expected value here comes from transformers."""

import json
import shutil
import sys

import casecheck
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT, assert_weights, edit_json

sys.path.append(str(ROOT / "tests/sweep"))
import tiny_models  # noqa: E402

# One class for each kind of rule and of tie.
CLASSES = [
    "BartForConditionalGeneration",
    "BertForMaskedLM",
    "DFineForObjectDetection",
    "Ernie4_5_VLMoeForConditionalGeneration",
    "GPTNeoXForCausalLM",
    "Gemma3ForConditionalGeneration",
    "Kimi_K25ForConditionalGeneration",
    "MarianMTModel",
    "MixtralForCausalLM",
    "MllamaModel",
    "NemotronHForCausalLM",
    "Qwen2VLForConditionalGeneration",
    "SpeechT5ForSpeechToText",
    "T5ForConditionalGeneration",
    "T5Gemma2Model",
    "ViTForImageClassification",
]


@pytest.fixture
def saved(tmp_path):
    """Builds a model. Its live tensors are in tmp_path/checkpoint, and what it saves is in tmp_path/hub."""

    def save(class_name, **settings):
        model = tiny_models.build(getattr(transformers, class_name), **settings)
        tiny_models.save_case(model, tmp_path)
        return model

    return save


@pytest.fixture
def checkpoint(tmp_path):
    """Saves other tensors beside the config that `saved` wrote."""

    def save(state):
        folder = tiny_models.save_sharded(state, tmp_path / "other/checkpoint")
        shutil.copy(tmp_path / "hub/config.json", folder)
        return folder

    return save


@pytest.fixture
def answer(tmp_path):
    return tmp_path / "hub/model.safetensors"


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def names(folder):
    return set(casecheck.load(folder / "model.safetensors"))


def notes(ckptfs, *arguments):
    return " ".join(json.loads(ckptfs("info", "--json", *arguments).stdout)["notes"])


def assert_loads_as(model, folder):
    loaded = type(model).from_pretrained(folder).state_dict()
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("class_name", CLASSES)
def test_default_view_is_what_save_pretrained_writes(saved, export, ckptfs, tmp_path, answer, class_name):
    model = saved(class_name)
    assert_weights(export(tmp_path / "checkpoint"), answer)
    assert names(export(tmp_path / "checkpoint", "--names", "trained")) == set(model.state_dict())
    assert "vocab_size" not in notes(ckptfs, tmp_path / "checkpoint")


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "Qwen2VLForConditionalGeneration", "Gemma3Model"])
def test_names_that_are_the_hubs_already_stay(saved, checkpoint, export, tmp_path, answer, class_name):
    saved(class_name)
    assert_weights(export(tmp_path / "hub"), answer)
    assert_weights(export(checkpoint(load_file(answer))), answer)


def test_rules_hold_once_they_run_as_machine_code(saved, export, tmp_path, answer):
    """That takes a few hundred names."""
    saved("MixtralForCausalLM", num_local_experts=100)
    assert len(load_file(answer)) > 300
    assert_weights(export(tmp_path / "checkpoint"), answer)
    assert_weights(export(tmp_path / "checkpoint", "--base", tmp_path / "hub"), answer)


def test_sub_config_decides_the_inner_models_rules(export, tmp_path, answer):
    config = tiny_models.build(transformers.LlavaForConditionalGeneration).config
    config.text_config = tiny_models.build(transformers.Qwen3MoeModel).config
    tiny_models.save_case(tiny_models.randomized(transformers.LlavaForConditionalGeneration(config)), tmp_path)
    assert_weights(export(tmp_path / "checkpoint"), answer)


@pytest.mark.parametrize(
    ("class_name", "spell"),
    [
        ("Qwen3MoeForCausalLM", lambda name: name),
        ("CLIPVisionModel", lambda name: f"vision_model.{name}"),
        ("BertModel", lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma")),
    ],
)
def test_base_decides_packing_and_prefixes(saved, export, tmp_path, answer, class_name, spell):
    model = saved(class_name)
    save_file({spell(name): tensor for name, tensor in model.state_dict().items()}, answer, {"format": "pt"})
    type(model).from_pretrained(tmp_path / "hub").save_pretrained(tmp_path / "again")
    assert_weights(export(tmp_path / "checkpoint", "--base", tmp_path / "hub"), tmp_path / "again/model.safetensors")


def test_remote_code_gets_no_rules_unless_the_base_shows_them(saved, export, ckptfs, tmp_path, answer):
    model, source = saved("MixtralForCausalLM"), tmp_path / "checkpoint"
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "org/repo--modeling.MixtralForCausalLM"})
    assert names(export(source)) == set(model.state_dict())
    assert "names are as trained" in notes(ckptfs, source)
    assert_weights(export(source, "--base", tmp_path / "hub"), answer)


def test_experts_that_cannot_be_cut_are_refused(saved, checkpoint, ckptfs, export, tmp_path):
    state = saved("MixtralForCausalLM").state_dict()
    source = checkpoint(state | {"model.layers.0.mlp.experts.gate_up_proj": torch.ones(4)})
    message = ckptfs("export", source, tmp_path / "out", status=1).stderr
    assert "MixtralForCausalLM" in message and "--names trained" in message
    assert names(export(source, "--names", "trained")) == set(state)


def test_prediction_layers_come_from_the_base(saved, export, ckptfs, tmp_path, answer):
    saved("Glm4MoeForCausalLM", num_nextn_predict_layers=1)
    extra = {f"model.layers.{tiny_models.DEPTH}.eh_proj.weight": torch.rand(32, 64), "mtp.fc.weight": torch.rand(3)}
    save_file(load_file(answer) | extra, answer)
    options = (tmp_path / "checkpoint", "--base", tmp_path / "hub")
    assert_weights(export(*options), answer)
    assert json.loads(ckptfs("info", "--json", *options).stdout)["tensors_from_base"] == len(extra)


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"])
def test_trained_names_include_the_tied_ones_that_the_source_left_out(saved, export, tmp_path, class_name):
    live = saved(class_name).state_dict()
    served = load_file(export(tmp_path / "hub", "--names", "trained") / "model.safetensors")
    assert served.keys() == live.keys() and all(torch.equal(served[name], live[name]) for name in live)


def test_config_that_does_not_mention_tying_means_the_default(saved, export, tmp_path, answer):
    saved("GPT2LMHeadModel")
    path = tmp_path / "checkpoint/config.json"
    config = json.loads(path.read_text()) | {"transformers_version": "4.44.2"}
    del config["tie_word_embeddings"]
    path.write_text(json.dumps(config))
    assert_weights(export(tmp_path / "checkpoint"), answer)


@pytest.mark.parametrize("class_name", ["BartForConditionalGeneration", "T5ForConditionalGeneration"])
def test_head_that_was_trained_apart_still_loads(saved, checkpoint, export, class_name):
    model = saved(class_name)
    model.lm_head.weight = torch.nn.Parameter(torch.rand_like(model.lm_head.weight))
    assert_loads_as(model, export(checkpoint(model.state_dict())))


def test_equal_tensors_are_kept_where_the_config_does_not_tie_them(saved, checkpoint, export):
    model = saved("LlamaForCausalLM", tie_word_embeddings=False)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    assert_loads_as(model, export(checkpoint(model.state_dict())))


@pytest.mark.parametrize("prefix", ["model.", "net.student."])
@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "GPT2LMHeadModel", "LlamaModel"])
def test_wrapper_is_removed(saved, checkpoint, export, answer, class_name, prefix):
    state = under(prefix, saved(class_name))
    source = checkpoint(state)
    assert_weights(export(source), answer)
    assert names(export(source, "--names", "trained")) == set(state)


def test_value_head_stays_beside_the_model(saved, checkpoint, export, answer):
    model, head = saved("GPT2LMHeadModel"), {"v_head.summary.weight": torch.rand(1, 32)}
    folder = export(checkpoint(under("pretrained_model.", model) | head))
    assert names(folder) == {*load_file(answer), *head}
    assert_loads_as(model, folder)


def test_policy_is_served_and_not_the_value_model(saved, checkpoint, export, answer):
    critic = tiny_models.build(transformers.LlamaForSequenceClassification)
    assert_weights(
        export(checkpoint(under("value_model.", critic) | under("policy.", saved("LlamaForCausalLM")))), answer
    )


def test_two_models_need_a_choice(saved, checkpoint, ckptfs, export, tmp_path):
    model = saved("LlamaForCausalLM")
    teacher = {name: tensor + 1 for name, tensor in under("a.", model).items()}
    source = checkpoint(teacher | under("b.", model))
    assert "--strip-prefix" in ckptfs("export", source, tmp_path / "out", status=1).stderr
    assert_loads_as(model, export(source, "--strip-prefix", "b"))
    assert "starts with c." in ckptfs("export", source, tmp_path / "out", "--strip-prefix", "c.", status=2).stderr


def test_base_shows_the_wrapper_of_a_class_outside_the_table(saved, checkpoint, export, tmp_path, answer):
    source = checkpoint(under("net.", saved("LlamaForCausalLM")))
    edit_json(source / "config.json", architectures=["HomeMade"], model_type="home-made")
    assert_weights(export(source, "--base", tmp_path / "hub"), answer)


def test_names_that_would_not_load_are_refused(saved, checkpoint, ckptfs, tmp_path):
    saved("LlamaForCausalLM")
    message = ckptfs("export", checkpoint({"blocks.0.up.weight": torch.rand(3, 3)}), tmp_path / "out", status=1).stderr
    assert "LlamaForCausalLM" in message and "--names trained" in message


def test_head_that_the_configs_class_lacks_is_pointed_out(saved, checkpoint, ckptfs, export):
    saved("LlamaForCausalLM", tie_word_embeddings=True)
    state = tiny_models.build(transformers.LlamaForSequenceClassification).state_dict()
    source = checkpoint(state)
    assert "random weights" in notes(ckptfs, source)
    assert names(export(source, "--names", "trained")) == set(state)
