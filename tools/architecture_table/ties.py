"""What a class ties, and when."""

import contextlib
import copy
import inspect
import re
from typing import Any

import torch

Tie = tuple[str, str]


def tie_default(config: Any) -> str:
    """What the loader makes of a config with no tie_word_embeddings, or ALWAYS if it overrides a false one."""
    with contextlib.suppress(Exception):
        untied = type(config)(tie_word_embeddings=False)
        if untied.tie_word_embeddings and not untied.sub_configs:
            return "TIES_ALWAYS"
    return "TIES_ON" if getattr(config, "tie_word_embeddings", False) else "TIES_OFF"


def ties_of(owner: Any) -> list[Tie]:
    return list(owner._tied_weights_keys.items()) if isinstance(owner._tied_weights_keys, dict) else []


def depends_on_config(model_class: Any) -> bool:
    own_classes = [each for each in model_class.__mro__ if ".models." in each.__module__]
    methods = [method for each in own_classes for method in vars(each).values() if inspect.isfunction(method)]
    return any("_tied_weights_keys" in inspect.unwrap(method).__code__.co_names for method in methods)


def variants(model: Any) -> list[Any]:
    """The model, and one more for each switch of its config turned the other way."""
    built = [model]
    for key, value in vars(model.config).items():
        if isinstance(value, bool):
            with contextlib.suppress(Exception), torch.device("meta"):
                config = copy.deepcopy(model.config)
                setattr(config, key, not value)
                built.append(type(model)(config))
    return built


def is_dependable(tie: Tie, models: list[Any]) -> bool:
    """Whether every variant that has both names ties them. A layer's number would come from the config."""
    if tie not in ties_of(type(models[0])) and re.search(r"\d", tie[1]) and not tie[1].endswith(".weight"):
        return False
    others = [model.state_dict() for model in models if tie not in ties_of(model)]
    return not any(all(any(re.match(side, name) for name in names) for side in tie) for names in others)


def describe_ties(model: Any) -> tuple[list[Tie], bool]:
    """The ties that hold under any config, and whether some config makes others."""
    if not depends_on_config(type(model)):
        return ties_of(model), False
    models = variants(model)
    every = list(dict.fromkeys(tie for each in models for tie in ties_of(each)))
    dependable = [tie for tie in every if is_dependable(tie, models)]
    return dependable, dependable != every or not every
