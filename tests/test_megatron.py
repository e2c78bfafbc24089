"""Megatron's, Meta's and torchtitan's checkpoints: derived configs, rarer layouts and mixed-up files."""

import json
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml
from megatron_files import copy_case, drop_arguments, rewrite_ranks
from safetensors.torch import load_file
from support import AS_TRAINED, CASES, assert_weights, base_option, copy_folder, edit_json, facts

MEGATRON = sorted(path.name for path in CASES.glob("megatron-*"))
DIST = "megatron-dist-tp2-pp2-llama"
PER_RANK = "megatron-legacy-tp2-pp2-llama"
EXPERTS = "megatron-legacy-tp2-ep2-qwen2-moe"
META = CASES / "meta-consolidated-w2"
TITAN = CASES / "dcp-w2-torchtitan"

# The case DIST, under the names of Core's TransformerConfig.
CORE_SETTINGS = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 44,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "kv_channels": 4,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "num_moe_experts": None,
    "tensor_model_parallel_size": 2,
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def hub_weights(name):
    return CASES / name / "hub/model.safetensors"


def assert_logits(folder, case):
    answer = load_file(case / "logits.safetensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(model(answer["input_ids"]).logits, answer["logits"], rtol=0, atol=1e-5)


def refusal(ckptfs, source, *options, status=1):
    return ckptfs("info", source, *options, status=status).stderr


@pytest.mark.parametrize("name", [*MEGATRON, META.name, TITAN.name])
def test_folder_computes_the_live_models_logits(export, name):
    assert_logits(export(CASES / name / "checkpoint", *base_option(CASES / name)), CASES / name)


@pytest.mark.parametrize("name", [name for name in MEGATRON if "trained_names" in facts(CASES / name)])
def test_trained_names_are_those_of_one_rank(export, name):
    served = load_file(export(CASES / name / "checkpoint", "--names", "trained") / "model.safetensors")
    assert sorted(served) == facts(CASES / name)["trained_names"]


@pytest.mark.parametrize("name", [DIST, PER_RANK])
def test_trained_tensors_stay_fused_and_padded(export, name):
    served = load_file(export(CASES / name / "checkpoint", "--names", "trained") / "model.safetensors")
    hub = load_file(hub_weights(name))
    gate_and_up = torch.cat([hub[f"model.layers.3.mlp.{part}_proj.weight"] for part in ("gate", "up")])
    assert served["decoder.layers.3.mlp.linear_fc1.weight"].equal(gate_and_up)
    assert len(served["output_layer.weight"]) == 96


def test_transformer_engines_names(export, tmp_path):
    def rename(state):
        weights = {}
        for name, tensor in state["model"].items():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            name = re.sub(r"local_experts\.(\d+)\.(.*weight)", r"\2\1", name)
            weights[name] = torch.zeros(3, dtype=torch.uint8) if "_extra_state" in name else tensor
        state["model"] = weights

    iteration = copy_case(EXPERTS, tmp_path)
    rewrite_ranks(iteration, rename)
    assert_weights(export(iteration), hub_weights(EXPERTS))


def test_experts_packed_into_two_tensors(export, tmp_path):
    def pack(state):
        weights = state["model"]
        for layer in range(2):
            prefix = f"decoder.layers.{layer}.mlp.experts"
            for number, shape in ((1, (16, -1)), (2, (-1, 16))):
                experts = [weights.pop(f"{prefix}.local_experts.{j}.linear_fc{number}.weight").T for j in range(2)]
                weights[f"{prefix}.weight{number}"] = torch.stack(experts).view(shape)

    iteration = copy_case(EXPERTS, tmp_path)
    rewrite_ranks(iteration, pack)
    assert_weights(export(iteration), hub_weights(EXPERTS))


@pytest.mark.parametrize("setting", ["layernorm_zero_centered_gamma", "apply_layernorm_1p"])
def test_zero_centred_norms_gain_one(export, tmp_path, setting):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, **{"layernorm_zero_centered_gamma": None, setting: True})
    served = load_file(export(iteration) / "model.safetensors")
    for name, weight in load_file(hub_weights(PER_RANK)).items():
        assert served[name].equal((weight.float() + 1).bfloat16() if "norm" in name else weight)


@pytest.mark.parametrize(
    "setting", [{"rotary_interleaved": True}, {"rotary_percent": 0.5}, {"normalization": "LayerNorm"}]
)
def test_architecture_without_a_table_keeps_its_names(ckptfs, tmp_path, setting):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, **setting)
    said = ckptfs("export", iteration, tmp_path / "model", "--base", CASES / PER_RANK / "hub").stderr
    assert "trained names" in said and next(iter(setting)) in said
    assert "output_layer.weight" in load_file(tmp_path / "model/model.safetensors")
    assert not (tmp_path / "model/config.json").exists()


def test_rope_factor_that_megatron_may_have_ignored_is_not_stated(ckptfs, tmp_path):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, use_rope_scaling=True, rope_scaling_factor=32.0)
    assert "--rope-scaling-factor" in ckptfs("export", iteration, tmp_path / "model").stderr
    assert_weights(tmp_path / "model", hub_weights(PER_RANK))
    assert not (tmp_path / "model/config.json").exists()


def test_critics_value_head_is_not_served_as_a_language_model(ckptfs, tmp_path):
    name = "megatron-legacy-pp2-uneven-mistral"
    iteration = copy_case(name, tmp_path)
    head = {"output_layer.weight": torch.ones(1, 16)}
    rewrite_ranks(iteration, lambda state: state["model"].update(head), "mp_rank_00_001")
    assert "trained names" in ckptfs("export", iteration, tmp_path / "model").stderr


def test_tensor_with_no_rule_for_joining_is_refused(ckptfs, tmp_path):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, lambda state: state["model"].update({"decoder.layers.0.mixer.weight": torch.zeros(4)}))
    assert "mixer.weight" in refusal(ckptfs, iteration)


@pytest.mark.parametrize(
    ("name", "other"), [(PER_RANK, "mp_rank_01_000"), (PER_RANK, "mp_rank_00_001"), (EXPERTS, "mp_rank_00_001")]
)
def test_swapped_ranks_are_refused(ckptfs, tmp_path, name, other):
    iteration = copy_case(name, tmp_path)
    (iteration / other).rename(tmp_path / "held")
    (iteration / "mp_rank_00_000").rename(iteration / other)
    (tmp_path / "held").rename(iteration / "mp_rank_00_000")
    assert "was written by rank" in refusal(ckptfs, iteration)


def test_converter_may_write_every_file_as_rank_0(ckptfs, export, tmp_path):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, rank=0)
    assert_weights(export(iteration), hub_weights(PER_RANK))
    shutil.copy(iteration / "mp_rank_00_000/model_optim_rng.pt", iteration / "mp_rank_01_000")
    assert "is a copy of" in refusal(ckptfs, iteration)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.update(iteration=2), "iteration"),
        (lambda state: setattr(state["args"], "seed", 7), "seed"),
        (lambda state: state["model"]["decoder.layers.1.input_layernorm.weight"].add_(1), "input_layernorm"),
    ],
)
def test_rank_of_another_save_is_refused(ckptfs, tmp_path, change, cause):
    iteration = copy_case(PER_RANK, tmp_path)
    rewrite_ranks(iteration, change, "mp_rank_01_001")
    assert cause in refusal(ckptfs, iteration)


def test_missing_rank_is_named_and_may_lie_on_another_disk(ckptfs, export, tmp_path):
    iteration = copy_case(PER_RANK, tmp_path)
    (tmp_path / "node").mkdir()
    shutil.move(iteration / "mp_rank_01_001", tmp_path / "node")
    assert "mp_rank_01_001/model_optim_rng.pt" in refusal(ckptfs, iteration, status=3)
    assert_weights(export(iteration, "--also", tmp_path / "node"), hub_weights(PER_RANK))


@pytest.mark.parametrize("is_nested", [False, True])
def test_megatron_bridges_settings(export, tmp_path, is_nested):
    iteration = copy_case(DIST, tmp_path)
    drop_arguments(iteration)
    silu = {"_call_": False, "_target_": "torch.nn.functional.silu"}
    layers = CORE_SETTINGS | {"activation_func": silu}
    model = {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "position_embedding_type": "rope",
        "rotary_base": 500000,
        "seq_length": 64,
        "share_embeddings_and_output_weights": False,
        "vocab_size": 75,
    }
    model |= {"transformer": layers} if is_nested else layers
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"anchored_first": silu, "model": model}))
    assert_logits(export(iteration), CASES / DIST)


def test_without_settings_a_config_must_decide(ckptfs, export, tmp_path):
    iteration = copy_case(DIST, tmp_path)
    drop_arguments(iteration)
    assert "--base" in refusal(ckptfs, iteration)
    assert_weights(export(iteration, "--base", CASES / DIST / "hub"), hub_weights(DIST))


@pytest.fixture
def verl_actor(tmp_path):
    actor = tmp_path / "verl/global_step_7/actor"
    (actor / "huggingface").mkdir(parents=True)
    shutil.copy(CASES / DIST / "hub/config.json", actor / "huggingface")
    (actor / "transformer_config.json").write_text(json.dumps(CORE_SETTINGS))
    (tmp_path / "verl/latest_checkpointed_iteration.txt").write_text("7")
    return actor


def test_verls_dist_ckpt(export, tmp_path, verl_actor):
    drop_arguments(copy_case(DIST, tmp_path).rename(verl_actor / "dist_ckpt"))
    assert_logits(export(tmp_path / "verl"), CASES / DIST)


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_verls_weights_saved_by_a_bridge(export, tmp_path, verl_actor, has_optimizer):
    shutil.copy(hub_weights(DIST), verl_actor / "huggingface")
    (verl_actor / "dist_ckpt").mkdir()
    if has_optimizer:
        dcp.save({"optimizer.distributed.exp_avg": torch.ones(4)}, checkpoint_id=verl_actor / "dist_ckpt")
        drop_arguments(verl_actor / "dist_ckpt")
    assert_weights(export(tmp_path / "verl"), hub_weights(DIST))


def save_flattened_ranges(folder, weight, master):
    """As Core 0.13 saves two layers of a tensor whose columns are cut in two."""
    key = "decoder.layers.self_attention.linear_proj.weight"
    boxes = torch.stack([half.flatten(1) for half in master.chunk(2, 2)], 1).unsqueeze(1)
    dcp.save({key: weight, f"optimizer.state.fp32_param.{key}": boxes}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.mcore_data = {f"optimizer.state.fp32_param.{key}": {"nd_reformulated_orig_global_shape": master.shape}}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    drop_arguments(folder)
    return folder


def test_masters_in_flattened_ranges(ckptfs, export, tmp_path):
    master = torch.randn(2, 3, 8)
    folder = export(save_flattened_ranges(tmp_path / "own", master.bfloat16(), master), *AS_TRAINED)
    assert load_file(folder / "model.safetensors")["decoder.layers.1.self_attention.linear_proj.weight"].equal(
        master[1]
    )
    assert "does not round" in refusal(ckptfs, save_flattened_ranges(tmp_path / "mixed", master.bfloat16(), -master))


def test_zarr_is_refused(ckptfs, tmp_path):
    iteration = copy_case(DIST, tmp_path)
    edit_json(iteration / "metadata.json", sharded_backend="zarr")
    assert "zarr" in refusal(ckptfs, iteration)


def test_llama_2_cuts_the_width_of_its_embedding(export, tmp_path):
    source = copy_folder(META / "checkpoint", tmp_path / "source")
    table = load_file(META / "expected.safetensors")["tok_embeddings.weight"]
    for path, columns in zip(sorted(source.glob("*.pth")), table.chunk(2, 1), strict=True):
        torch.save(torch.load(path) | {"tok_embeddings.weight": columns, "rope.freqs": torch.ones(2)}, path)
    assert_weights(export(source), hub_weights(META.name))


def test_metas_last_rank_is_missed_even_without_params(ckptfs, tmp_path):
    source = copy_folder(META / "checkpoint", tmp_path / "source")
    (source / "params.json").unlink()
    (source / "consolidated.01.pth").unlink()
    assert "rank 1 of 2" in refusal(ckptfs, source, "--names", "trained", status=3)


def test_unrecorded_rope_factor_is_not_guessed(ckptfs, tmp_path):
    source = copy_folder(META / "checkpoint", tmp_path / "source")
    edit_json(source / "params.json", use_scaled_rope=True)
    assert "use_scaled_rope" in ckptfs("export", source, tmp_path / "model").stderr
    assert_weights(tmp_path / "model", hub_weights(META.name))
    assert not (tmp_path / "model/config.json").exists()


def test_torchtitan_without_a_config_is_refused(ckptfs):
    assert "--names trained" in refusal(ckptfs, TITAN / "checkpoint")
    ckptfs("info", TITAN / "checkpoint", "--names", "trained")


def test_torchtitans_fused_attention(export, tmp_path):
    weights = load_file(TITAN / "expected.safetensors")
    groups = json.loads((TITAN / "base/config.json").read_text())["num_key_value_heads"]
    prefix = "layers.0.attention.qkv_linear"
    parts = [weights.pop(f"{prefix}.w{x}.weight").unflatten(0, (groups, -1)) for x in "qkv"]
    dcp.save(weights | {f"{prefix}.wqkv.weight": torch.cat(parts, 1).flatten(0, 1)}, checkpoint_id=tmp_path / "step-1")
    assert_weights(export(tmp_path / "step-1", "--base", TITAN / "base"), hub_weights(TITAN.name))


def torchtitan_state(model):
    """A live Qwen3-MoE of one layer, as torchtitan names it. That rotates halves, as the Hub's class does."""
    layer = model.model.layers[0]
    attention, experts = layer.self_attn, layer.mlp.experts
    gate, up = experts.gate_up_proj.chunk(2, 1)
    in_layer = {f"attention.w{x}.weight": getattr(attention, f"{x}_proj").weight for x in "qkvo"} | {
        "attention.q_norm.weight": attention.q_norm.weight,
        "attention.k_norm.weight": attention.k_norm.weight,
        "attention_norm.weight": layer.input_layernorm.weight,
        "ffn_norm.weight": layer.post_attention_layernorm.weight,
        "moe.router.gate.weight": layer.mlp.gate.weight,
        "moe.experts.w1": gate,
        "moe.experts.w3": up,
        "moe.experts.w2": experts.down_proj,
    }
    state = {f"layers.0.{name}": tensor for name, tensor in in_layer.items()}
    state |= {"tok_embeddings.weight": model.model.embed_tokens.weight, "norm.weight": model.model.norm.weight}
    return {name: tensor.detach().clone() for name, tensor in (state | {"output.weight": model.lm_head.weight}).items()}


def test_torchtitans_qwen3_moe(ckptfs, export, tmp_path):
    config = transformers.Qwen3MoeConfig(
        vocab_size=11,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=4,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=6,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "live")
    dcp.save(torchtitan_state(model), checkpoint_id=tmp_path / "step-1")
    assert_weights(export(tmp_path / "step-1", "--config", tmp_path / "live"), tmp_path / "live/model.safetensors")

    # It steers the router, and the Hub's class has no place for it.
    dcp.save(torchtitan_state(model) | {"layers.0.moe.expert_bias": torch.ones(3)}, checkpoint_id=tmp_path / "step-2")
    assert "expert_bias" in refusal(ckptfs, tmp_path / "step-2", "--base", tmp_path / "live")
