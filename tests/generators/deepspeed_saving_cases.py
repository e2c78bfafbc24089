"""Write the cases that vary how a DeepSpeed run is saved or converted. Run it as deepspeed_cases.py."""

from functools import partial

import torch
import torch.distributed as dist
from deepspeed_cases import (
    CHECKPOINT,
    LEARNING_RATE,
    STEPS,
    Answer,
    BufferedModel,
    Case,
    batch,
    engine_config,
    group_names,
    main,
    parameter_groups,
    read_answer,
    small_decoder,
    small_model,
    train_universal,
)


def train_accelerate(case: Case) -> Answer:
    import accelerate

    # accelerate does not expect DeepSpeed without a GPU.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    config = engine_config(case) | {"gradient_accumulation_steps": 1}
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config, zero3_init_flag=False))
    model = case.model()
    groups = parameter_groups(case, model)
    names = group_names(model, groups)
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(groups, lr=LEARNING_RATE))
    for step in range(STEPS):
        tokens = batch(100 * step + dist.get_rank())
        accelerator.backward(engine(input_ids=tokens, labels=tokens))
    accelerator.save_state(str(CHECKPOINT))
    return read_answer(engine, names)


TIED_LLAMA = small_decoder("llama", tie_word_embeddings=True)
FEW_TENSORS = ("blocks.1", "norm")  # frozen: a universal checkpoint has several files for each trained one
excluding_case = partial(Case, exclude_frozen=True, needs_base=True)

# fmt: off
CASES = [
    excluding_case("zero2-w2-bf16-exclude-frozen",
                   "exclude_frozen_parameters without adapters: only base/ has the frozen weights, or their names.",
                   2, 2, "bf16", small_decoder("qwen2"), frozen=("embed_tokens", "mlp")),
    excluding_case("zero2-w2-bf16-exclude-frozen-tie",
                   "A frozen tie is left out under its first name, but stays whole under its second.",
                   2, 2, "bf16", TIED_LLAMA, frozen=("embed_tokens", "mlp")),
    excluding_case("zero3-w2-bf16-exclude-frozen-tie",
                   "A frozen tie is left out under its first name; its second is a placeholder that base/ must fill.",
                   3, 2, "bf16", TIED_LLAMA, frozen=("embed_tokens", "mlp")),
    Case("zero3-w2-bf16-exclude-frozen-no-base", "A frozen tie left out at stage 3, with no base to fill it.",
         3, 2, "bf16", small_model(tied=True), frozen=("embed",), exclude_frozen=True,
         refused="head.weight is a placeholder that no master or fragment accounts for."),
    Case("zero3-w2-fp16-frozen-v0.6", "Stage 3 from before frozen_param_fragments, with a frozen layer.",
         3, 2, "fp16", small_model(), version="0.6.0", frozen=("blocks.0.up",),
         refused="The frozen parameters were never saved."),
    Case("zero2-w2-bf16-accelerate", "accelerate's save_state: the tag is pytorch_model.",
         2, 2, "bf16", small_model(tied=True), train_accelerate, libraries=("accelerate",)),
    Case("ds-universal-from-zero3",
         "What ds_to_universal made of stage 3: bare flat tensors, with frozen fragments in the model files.",
         3, 3, "bf16", small_model(BufferedModel, tied=True), train_universal, frozen=FEW_TENSORS),
    Case("ds-universal-from-round-robin", "What ds_to_universal made of a run with round_robin_gradients.",
         2, 2, "bf16", small_model(), train_universal, zero={"round_robin_gradients": True}, frozen=FEW_TENSORS,
         refused="The converter ignored the round-robin order, so its masters are not the model file's weights."),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
