"""Draws the sweep's training set-ups. The seed and the index alone decide each one."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

ARCHITECTURES = ("llama", "gpt2", "bert", "t5", "convnet")
SPLITS = ("one", "decay", "three", "equal", "alternate", "empty")
FROZEN_SETS = ("none", "none", "none", "embedding", "first-block", "vectors", "scattered")
# Taken in turn, so that even a short sweep meets each.
METHODS = (
    "zero3",
    "fsdp2-dcp",
    "zero2",
    "fsdp1-sharded",
    "zero1",
    "fsdp1-local",
    "zero0",
    "fsdp2-verl",
    "zero3",
    "fsdp1-full",
    "zero2",
    "fsdp1-ranks",
    "zero1",
    "fsdp1-local",
    "zero0",
    "fsdp1-verl",
    "zero3",
    "fsdp2-dcp",
)


@dataclass(frozen=True)
class Combination:
    index: int
    seed: int
    method: str
    ranks: int
    architecture: str
    width: int
    inner: int
    tied: bool
    dtype: str
    split: str
    frozen: str
    optimizer_holds_frozen: bool = False
    optimizer_saved: bool = True
    base: str = ""  # what base/ supplies: "", "config" or "weights"
    # DeepSpeed only
    zero: dict[str, Any] = field(default_factory=dict)
    fp32_accumulation: bool = False
    fused_adam: bool = False
    aligned: bool = False  # parameter_alignment, where the release has it
    # FSDP only
    replicas: int = 1
    compute_dtype: str = ""
    orig_params: bool = True
    use_dcp: bool = True  # accelerate's option, where it has it

    @property
    def name(self) -> str:
        return f"{self.index:03}-{self.method}-w{self.ranks}-{self.architecture}-{self.dtype}"

    @property
    def is_deepspeed(self) -> bool:
        return self.method.startswith("zero")

    @property
    def stage(self) -> int:
        return int(self.method.removeprefix("zero"))


def draw_deepspeed(common: Combination, dice: random.Random) -> Combination:
    stage, zero = common.stage, {}
    if stage in (1, 2) and dice.random() < 0.4:
        zero["round_robin_gradients"] = True
    if stage in (1, 2) and dice.random() < 0.3:
        zero["elastic_checkpoint"] = True
    if stage == 3 and dice.random() < 0.6:
        zero["sub_group_size"] = dice.choice((1, 100, 400))
    if stage > 0 and dice.random() < 0.25:
        zero["offload_optimizer"] = {"device": "cpu"}
    return replace(
        common,
        zero=zero,
        optimizer_holds_frozen=stage == 3 and dice.random() < 0.5,
        fp32_accumulation=stage > 0 and common.dtype == "bf16" and dice.random() < 0.5,
        fused_adam=stage == 0 and dice.random() < 0.5,
        aligned=stage in (1, 2) and dice.random() < 0.4,
    )


def draw_fsdp(common: Combination, dice: random.Random) -> Combination:
    version, saver = common.method.split("-")
    drawn = replace(common, dtype=dice.choice(("fp32", "fp32", "bf16")), optimizer_saved=dice.random() < 0.75)
    if drawn.dtype == "fp32" and drawn.architecture != "convnet":  # batch norm wants one dtype throughout
        drawn = replace(drawn, compute_dtype=dice.choice(("", "bf16")))
    divisors = [count for count in range(2, drawn.ranks) if drawn.ranks % count == 0]
    if divisors and saver in ("dcp", "verl", "sharded") and dice.random() < 0.7:
        drawn = replace(drawn, replicas=dice.choice(divisors))
    if version == "fsdp1" and dice.random() < 0.45:  # a flat parameter has one group and is frozen whole
        drawn = replace(drawn, orig_params=False, split="one", frozen=dice.choice(("none", "none", "first-block")))
    if saver == "verl":
        return replace(drawn, split="one", optimizer_holds_frozen=True, base="")
    if saver == "ranks":
        return replace(drawn, optimizer_saved=False)
    if saver in ("dcp", "sharded"):
        return replace(drawn, use_dcp=dice.random() < 0.7)
    lacks_shapes = saver == "local" and (drawn.frozen != "none" or not drawn.optimizer_saved)
    if lacks_shapes and drawn.architecture != "convnet":
        return replace(drawn, base="weights")
    return drawn


def draw(seed: int, index: int) -> Combination:
    dice = random.Random(f"{seed}/{index}")
    architecture = dice.choice(ARCHITECTURES)
    common = Combination(
        index=index,
        seed=dice.getrandbits(31),
        method=METHODS[index % len(METHODS)],
        ranks=dice.randint(1, 9),
        architecture=architecture,
        width=dice.choice((6, 12, 18)),
        inner=dice.choice((3, 7, 13, 16, 29)),
        tied=dice.random() < 0.5,
        dtype=dice.choice(("bf16", "bf16", "fp16", "fp32")),
        split=dice.choice(SPLITS),
        frozen=dice.choice(FROZEN_SETS),
        base="config" if architecture != "convnet" and dice.random() < 0.3 else "",
    )
    return (draw_deepspeed if common.is_deepspeed else draw_fsdp)(common, dice)
