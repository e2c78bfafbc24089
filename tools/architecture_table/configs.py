"""Configs from which each class can be built: its defaults, and what they leave unset or contradictory."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import transformers

DEPTH_SETTING = re.compile(r"(\w+_)?(n_layers?|num_layers|num_hidden_layers|(en|de)coder_layers|depth)")
FILLERS = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "intermediate_size": 48,
    "vocabulary_map": {"<image>": 1},
}

BERT = {"model_type": "bert"}
BERT_DECODER = BERT | {"is_decoder": True, "add_cross_attention": True}
MUSICGEN = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
TALKER = {"shared_expert_intermediate_size": 24}
OCR_TEXT = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
SAPIENS_HEAD = {
    "upsample_out_channels": [8] * 4,
    "conv_out_channels": [8] * 3,
    "scale_conv_out_channels": [8] * 3,
    "scale_final_input_size": 8,
    "scale_final_hidden_sizes": [8] * 2,
    "use_pixel_shuffle": True,
}
GRANITE_VISION = {
    "text_config": {"model_type": "granite4_vision_text"},
    "downsample_rate": "1/2",
    "deepstack_layer_map": [[-1, 0]],
    "spatial_target_layers": [0, 1, 2, 3],
}
FORECAST = {"prediction_length": 4}
PADDED = {"text_config": {"model_type": "llama", "pad_token_id": 0}}
# By class, or else by model type.
SETTINGS: dict[str, dict[str, Any]] = {
    "BeitForSemanticSegmentation": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "add_fpn": True},
    "ReformerModelWithLMHead": {"is_decoder": True},
    "T5GemmaEncoderModel": {"is_encoder_decoder": False},
    "ViltForImagesAndTextClassification": {"num_images": 2},
    "autoformer": FORECAST,
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "convnext": {"hidden_sizes": [8, 8, 8, 8]},
    "convnextv2": {"hidden_sizes": [8, 8, 8, 8]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0}},
    "deepseek_ocr2": {"text_config": OCR_TEXT},
    "deepseek_ocr2_text": OCR_TEXT,
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "encoder-decoder": {"encoder": BERT, "decoder": BERT_DECODER},
    "focalnet": {"hidden_sizes": [8, 8, 8, 8]},
    "granite4_vision": GRANITE_VISION,
    "idefics3": PADDED,
    "informer": FORECAST,
    "lfm2_moe": {"num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "musicgen": MUSICGEN,
    "musicgen_melody": MUSICGEN,
    "perception_lm": {
        "vision_config": {"architecture": "vit_pe_core_tiny_patch16_384", "model_args": {"embed_dim": 48}}
    },
    "qwen3_omni_moe": {"talker_config": {"text_config": TALKER, "spatial_merge_size": 2}},
    "qwen3_omni_moe_talker_text": TALKER,
    "sapiens2": {"head_config": SAPIENS_HEAD},
    "smolvlm": PADDED,
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": BERT_DECODER},
    "time_series_transformer": FORECAST,
    "timm_backbone": {"backbone": "resnet18", "use_pretrained_backbone": False},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": BERT_DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": BERT},
    "vitmatte": {"fusion_hidden_sizes": [256, 128, 64, 32], "convstream_hidden_sizes": [48, 96, 192]},
}


def default_config(model_class: Any) -> Any:
    settings = SETTINGS.get(model_class.__name__, SETTINGS.get(model_class.config_class.model_type, {}))
    return model_class.config_class(**copy.deepcopy(settings))


def sub_configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The config and all below it, by dotted path."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from sub_configs(value, f"{path}.{key}" if path else key)


def fill_unset(config: Any) -> None:
    for _, each in sub_configs(config):
        for key, value in FILLERS.items():
            if key in vars(each) and vars(each)[key] is None:
                setattr(each, key, value)


def make_shallow(config: Any) -> None:
    for _, each in sub_configs(config):
        for key, value in vars(each).items():
            if DEPTH_SETTING.fullmatch(key) and isinstance(value, int) and value > 2:
                vars(each)[key] = 2
