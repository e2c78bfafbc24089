"""What each model class of the installed transformers holds and ties, learnt by building it without weights."""

import contextlib
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from .configs import default_config, fill_unset, make_shallow, sub_configs
from .ties import depends_on_config, describe_ties, tie_default

Facts = dict[str, Any]

# The mappings through which one model builds another from a sub-config.
ROLES: dict[str, Any] = {
    "base": modeling_auto.MODEL_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def model_classes() -> Iterator[Any]:
    for family in sorted(pkgutil.iter_modules(transformers.models.__path__), key=lambda found: found.name):
        folder = f"{transformers.models.__path__[0]}/{family.name}"
        for file in pkgutil.iter_modules([folder]):
            if file.name.startswith("modeling_"):
                yield from classes_in(f"transformers.models.{family.name}.{file.name}")


def classes_in(module_name: str) -> Iterator[Any]:
    try:
        module = importlib.import_module(module_name)
    except ImportError:
        return
    for name, value in vars(module).items():
        is_model = inspect.isclass(value) and issubclass(value, transformers.PreTrainedModel)
        if is_model and value.__module__ == module_name and not re.search("Pre[tT]rained", name):
            yield value


def build(model_class: Any) -> Any:
    """Tries few layers first, which is many times faster."""
    for changes in ([make_shallow], [make_shallow, fill_unset], [fill_unset]):
        with contextlib.suppress(Exception), torch.device("meta"):
            config = default_config(model_class)
            for change in changes:
                change(config)
            return model_class(config)
    return None


def inner_models(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            yield path + name, child
        else:
            yield from inner_models(child, f"{path}{name}.")


def roles_of(class_name: str, model_type: str) -> list[str]:
    return [role for role, names in ROLES.items() if names.get(model_type) == class_name]


def describe_part(path: str, part: Any, config: Any) -> list[str]:
    """Its path, its usual class, where its config lies, and the role by which that config picks another class."""
    configs = dict(sub_configs(config))
    keys = [key for key, each in configs.items() if each is part.config]
    keys += [key for key, each in configs.items() if type(each) is type(part.config)]
    key = keys[0] if keys else "-"
    parent, _, last = key.rpartition(".")
    is_open = configs[parent].sub_configs.get(last) in (transformers.AutoConfig, transformers.PreTrainedConfig)
    roles = roles_of(type(part).__name__, part.config.model_type) if is_open else []
    return [path, type(part).__name__, key, *roles[:1]]


def attributes_of(model: Any) -> list[str]:
    """Those that hold tensors, and those that another config, or an enclosing model, might fill."""
    initializers = [vars(each).get("__init__") for each in type(model).__mro__ if ".models." in each.__module__]
    source = "".join(inspect.getsource(each) for each in initializers if each)
    unset = {name for name in re.findall(r"self\.([a-z]\w*) = ", source) if getattr(model, name, None) is None}
    return sorted({name.split(".")[0] for name in model.state_dict()} | unset)


def describe(model_class: Any, model: Any) -> Facts:
    """`model` is None for a class that cannot be built from its default config."""
    if model is None:
        return {"type": getattr(model_class.config_class, "model_type", ""), "prefix": model_class.base_model_prefix}
    ties, has_unknown_ties = describe_ties(model)
    return {
        "type": model.config.model_type,
        "prefix": model_class.base_model_prefix,
        "holds": attributes_of(model),
        "parts": [describe_part(path, part, model.config) for path, part in inner_models(model)],
        "inner_parts": [
            describe_part(f"{path}.{inner_path}", inner, model.config)
            for path, part in inner_models(model)
            for inner_path, inner in inner_models(part)
        ],
        "roles": roles_of(model_class.__name__, model.config.model_type),
        "ties": ties,
        "tie_default": tie_default(model.config) if ties else "TIES_OFF",
        "has_optional_ties": depends_on_config(model_class),
        "has_unknown_ties": has_unknown_ties,
        "unsaved": sorted(model_class._keys_to_ignore_on_save or []),
    }


def add_replaced_parts(found: dict[str, Facts]) -> None:
    """A model may hand a part other parts than that would choose for itself. Those are listed as its own."""
    usual = {name: {(path, part) for path, part, *_ in facts.get("parts", [])} for name, facts in found.items()}
    for facts in found.values():
        expected = {(f"{path}.{at}", inner) for path, part, *_ in facts.get("parts", []) for at, inner in usual[part]}
        for record in facts.pop("inner_parts", []):
            if tuple(record[:2]) not in expected and record[2] == "":
                facts["parts"].append(record)


def survey_classes() -> dict[str, Facts]:
    found: dict[str, Facts] = {}
    for model_class in model_classes():
        model = build(model_class)
        if model is not None or model_class.__name__ not in found:
            found[model_class.__name__] = describe(model_class, model)
        # Some classes can be built only by the model that holds them.
        for part in model.modules() if model is not None else []:
            name = type(part).__name__
            if isinstance(part, transformers.PreTrainedModel) and "holds" not in found.get(name, {}):
                found[name] = describe(type(part), part)
    add_replaced_parts(found)
    return found
