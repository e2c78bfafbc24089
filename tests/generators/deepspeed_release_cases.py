"""Write the cases whose layout belongs to an old release of DeepSpeed. Run it as deepspeed_cases.py."""

from functools import partial
from typing import Any

from deepspeed_cases import (
    LEARNING_RATE,
    STEPS,
    VOCABULARY,
    Answer,
    BufferedModel,
    Case,
    main,
    parameter_groups,
    prepare,
    read_answer,
    save,
    small_model,
    start_engine,
    take_steps,
    token_loss,
)
from torch import Tensor, nn


class TwinGroupModel(nn.Module):
    """Its two groups have the same size, and the optimizer's first is the model's last."""

    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.Parameter(nn.init.normal_(Tensor(VOCABULARY * 9), 1, 0.1))
        self.embed = nn.Embedding(VOCABULARY, 5)
        self.shifts = nn.Parameter(nn.init.normal_(Tensor(VOCABULARY)))
        self.head = nn.Linear(5, VOCABULARY, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        return token_loss(self.head(self.embed(input_ids)) * self.gains.view(9, -1).mean(0) + self.shifts, labels)


def train_with_idle_group(case: Case) -> Answer:
    """The optimizer's second group holds only frozen parameters."""
    model = prepare(case, case.model())
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups: list[dict[str, Any]] = parameter_groups(case, model)
    groups.insert(1, {"params": [p for p in names if not p.requires_grad], "lr": LEARNING_RATE / 4})
    engine = start_engine(case, model, groups)
    take_steps(engine, STEPS)
    save(case, engine)
    # The answer is the group whose settings each parameter was in fact trained with.
    trained_in: list[list[str]] = [[] for _ in groups]
    for index, members in enumerate(engine.optimizer.fp16_groups):
        trained_in[engine.optimizer.sub_group_to_group_id[index]] += [names[parameter] for parameter in members]
    return read_answer(engine, trained_in)


SMALL = small_model()
TIED = small_model(tied=True)
BUFFERED = small_model(BufferedModel, tied=True)
SUB_GROUPS = {"sub_group_size": 100}
old_case = partial(Case, dtype="fp16")

# fmt: off
CASES = [
    old_case("zero3-w2-fp16-no-shapes-v0.3", "Stage 3 from before param_shapes.",
             3, 2, model=SMALL, version="0.3.13", groups=1,
             refused="No file records the shapes of the parameters."),
    old_case("zero2-w2-fp16-no-shapes-v0.3",
             "Stage 2 from before param_shapes, whose optimizer files lack the _ before optim_states.",
             2, 2, model=TIED, version="0.3.13"),
    old_case("zero3-w3-fp16-one-group-v0.3",
             "param_shapes is one dict in model order, which is the buffer's order because there is one group.",
             3, 3, model=TIED, version="0.3.16", groups=1, zero=SUB_GROUPS),
    old_case("zero3-w2-fp16-two-groups-v0.4", "Stage 3 with two groups and param_shapes in model order.",
             3, 2, model=SMALL, version="0.4.1",
             refused="No file says which parameters each group holds."),
    old_case("zero3-w3-fp16-one-dict-v0.5",
             "param_shapes is one dict in buffer order that runs the sub-groups of two groups together.",
             3, 3, model=BUFFERED, version="0.5.3", zero=SUB_GROUPS),
    old_case("zero1-w3-fp16-chunks-v0.3",
             "The first stage 1: each rank holds several chunks of a group, dealt out in turn.",
             1, 3, model=TIED, version="0.3.16", zero={"reduce_bucket_size": 150}),
    old_case("zero1-w2-fp16-rigid-chunks-v0.3",
             "The first stage 1 with elastic_checkpoint off: no zero_stage, no partition_count, no trimming.",
             1, 2, model=SMALL, version="0.3.16", zero={"reduce_bucket_size": 150, "elastic_checkpoint": False}),
    old_case("zero1-w3-fp16-v0.5", "One-dict param_shapes, padding to W, and stage 1 calling itself stage 2.",
             1, 3, model=BUFFERED, version="0.5.1"),
    old_case("zero2-w4-fp16-round-robin-v0.5", "One-dict param_shapes in round-robin order, with padding to 2W.",
             2, 4, model=SMALL, version="0.5.3", zero={"round_robin_gradients": True}, groups=3),
    old_case("zero2-w3-bf16-v0.5",
             "param_shapes is a list in the optimizer file, and bf16 puts no prefix on the file names.",
             2, 3, dtype="bf16", model=TIED, version="0.5.8", config={"bfloat16": {"enabled": True}}),
    old_case("zero2-w2-fp16-equal-groups-v0.4",
             "Two groups of one size, in the opposite order to the model's: only values match them to storages.",
             2, 2, model=TwinGroupModel, version="0.4.1"),
    old_case("zero3-w2-fp16-idle-group-v0.14",
             "The second of three groups has nothing to train, so the third's parameters were trained in it.",
             3, 2, model=SMALL, train=train_with_idle_group, version="0.14.0", frozen=("embed",)),
    old_case("zero3-w2-fp16-idle-group", "The second of three groups has nothing to train, and stays empty.",
             3, 2, model=SMALL, train=train_with_idle_group, frozen=("embed",)),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
