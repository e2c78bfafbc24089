"""Write the cases of DeepSpeed's AutoTP. Run it as deepspeed_cases.py."""

import copy
from functools import partial
from typing import Any

from deepspeed_cases import Answer, Case, main, small_decoder, train_tensor_parallel, train_universal
from torch import nn


def autotp(*specs: dict[str, Any]) -> dict[str, Any]:
    """Two tensor ranks, cut by `specs` or else by the model's own plan."""
    plan = {"partition_config": {"use_default_specs": False, "layer_specs": list(specs)}} if specs else {}
    return {"tensor_parallel": {"autotp_size": 2} | plan}


def cut(layers: str, partition_type: str, **options: Any) -> dict[str, Any]:
    return {"patterns": [rf".*({layers})\.weight$"], "partition_type": partition_type} | options


def phi_for_two_ranks() -> nn.Module:
    """Phi-3 splits its fused projection by head counts, which AutoTP does not halve for it."""
    model = small_decoder("phi3", intermediate_size=10, num_attention_heads=4, original_max_position_embeddings=32)()

    def halve_heads(attention: nn.Module, _: Any) -> None:
        attention.config = copy.copy(model.config)
        attention.config.num_attention_heads, attention.num_key_value_heads = 2, 1

    model.model.layers[0].self_attn.register_forward_pre_hook(halve_heads)
    return model


def train_naming_device(case: Case) -> Answer:
    """Old releases take the local rank for a device, which only CUDA allows."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().current_device = lambda: "cpu"
    return train_tensor_parallel(case)


QWEN = small_decoder("qwen2", intermediate_size=10)
UNEVEN = small_decoder("qwen2", hidden_size=6, num_attention_heads=3, num_key_value_heads=3)
FUSED_MLP = [cut("gate_up_proj", "column", shape=[2, -1], partition_dim=0), cut("down_proj", "row")]
FUSED_ATTENTION = [cut("qkv_proj", "column", shape=[[8, 4, 4], -1], partition_dim=0), cut("o_proj", "row")]
VOCABULARY_CUT = [
    cut("lm_head", "column", gather_output=True),
    cut("gate_proj|up_proj", "column"),
    cut("down_proj", "row"),
]
autotp_case = partial(Case, train=train_tensor_parallel, config=autotp())

# fmt: off
CASES = [
    autotp_case("ds-autotp-w2-fused", "Fused qkv_proj, in unequal parts, and gate_up_proj: each part is cut alone.",
                2, 2, "bf16", phi_for_two_ranks, config=autotp(*FUSED_ATTENTION, *FUSED_MLP)),
    autotp_case("ds-autotp-w2-vocabulary", "The output layer's 67 rows are cut unevenly between two ranks.",
                2, 2, "bf16", QWEN, config=autotp(*VOCABULARY_CUT)),
    autotp_case("ds-autotp-w2-uneven-heads", "Three heads and an odd MLP over two ranks, under stage 1.",
                1, 2, "bf16", UNEVEN),
    autotp_case("ds-autotp-w2-zero0-fp32", "AutoTP with no ZeRO: the slices are in the two model files.",
                0, 2, "fp32", QWEN, records_groups=False),
    autotp_case("ds-autotp-w4-zero3", "AutoTP under stage 3: each tensor rank's slices are cut again.",
                3, 4, "bf16", QWEN),
    autotp_case("ds-autotp-w2-fused-v0.20", "Fused weights, whose slices affine_map describes as strided boxes.",
                2, 2, "bf16", phi_for_two_ranks, config=autotp(*FUSED_ATTENTION, *FUSED_MLP), version="0.20.4"),
    autotp_case("ds-autotp-w2-uneven-heads-v0.20", "Uneven slices by rows and by columns, in affine_map.",
                1, 2, "bf16", UNEVEN, version="0.20.4"),
    autotp_case("ds-autotp-w2-no-info-v0.17", "AutoTP from before universal_checkpoint_info.",
                1, 2, "bf16", QWEN, train=train_naming_device, version="0.17.5",
                refused="No file says along which dimension each parameter was cut."),
    autotp_case("ds-universal-from-autotp", "What ds_to_universal made of two tensor ranks: whole tensors.",
                1, 2, "bf16", small_decoder("llama", intermediate_size=10, tie_word_embeddings=True),
                train=partial(train_universal, train=train_tensor_parallel)),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
