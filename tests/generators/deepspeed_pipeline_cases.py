"""Write the cases of DeepSpeed's pipeline parallelism. Run it as deepspeed_cases.py."""

from functools import partial

import torch
from deepspeed_cases import VOCABULARY, Answer, Block, Case, main, map_answer, token_loss, train_pipeline
from torch import Tensor, nn

WIDTH = 7


class BufferedBlock(Block):
    def __init__(self) -> None:
        super().__init__(WIDTH, 5)
        self.register_buffer("tokens_seen", torch.tensor(2**40 + 1))
        self.register_buffer("rotation", torch.randn(3, 7).t())


def small_pipeline() -> nn.Module:
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    def project(embedding: nn.Embedding, hidden: Tensor) -> Tensor:
        return hidden @ embedding.weight.t()

    layers = [
        TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH),
        LayerSpec(BufferedBlock),
        LayerSpec(Block, WIDTH, 5),
        torch.tanh,
        LayerSpec(BufferedBlock),
        TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH, forward_fn=project),
    ]
    return PipelineModule(layers, num_stages=2, loss_fn=token_loss, partition_method="uniform", seed_layers=True)


def train_without_names(case: Case) -> Answer:
    """The answer calls the tied layer by its number, as its file does."""
    return map_answer(train_pipeline(case), lambda name, tensor: (name.replace("tied_modules.embed", "0"), tensor))


pipeline_case = partial(Case, model=small_pipeline, train=train_pipeline, frozen=("2.", "4.up"))

# fmt: off
CASES = [
    pipeline_case("ds-pipeline-w4-pp2-zero0-bf16",
                  "Stage 0 in bf16 writes optimizer files but no param_shapes; one layer is frozen, two have buffers.",
                  0, 4, "bf16"),
    pipeline_case("ds-pipeline-w2-pp2-zero0-fp32",
                  "Nothing records the name under which the tied layer was trained, so it goes by its number.",
                  0, 2, "fp32", train=train_without_names, records_groups=False),
    pipeline_case("ds-pipeline-w2-pp2-zero1-frozen", "Stage 1 with a frozen layer, a half-frozen one, and buffers.",
                  1, 2, "fp16"),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
