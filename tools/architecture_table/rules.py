"""transformers' rules for names, as patterns for each direction and steps for the values."""

import re
from typing import Any

from transformers import conversion_mapping

KINDS = {
    "WeightRenaming": "RULE_RENAME",
    "GroupWeightRename": "RULE_GROUP",
    "PrefixChange": "RULE_PREFIX",
    "WeightConverter": "RULE_CONVERT",
}


def step_of(operation: Any, sources: list[str]) -> str:
    """An operation of saving, as core/transform/hub/steps.c spells it. Any other name is refused there."""
    match type(operation).__name__:
        case "Concatenate":
            return f"join:{operation.dim}"
        case "Chunk":
            return f"cut:{operation.dim}:{operation.num_shards_attribute or ''}".rstrip(":")
        case "SplitModulelist" if operation.dim == 0:
            return "unstack"
        case "Transpose":
            # One that goes by the live shape finds it right when saving, and does nothing.
            return "" if operation.check_dims else f"transpose:{operation.dim0}:{operation.dim1}"
        case "Interleave" if operation.inverse:
            return f"zip:{operation.dim}"
        case "ErnieSplitAndDecoupleTextVisionExperts" if operation.stack_dim == 0:
            return f"join:0 cut:{operation.concat_dim} unstack"
        case "PermuteForRope" if operation.inverse:
            names = operation.permute_layer_names or [""]
            permuted = [any(name in source for name in names) for source in sources]
            if permuted == sorted(permuted, reverse=True):
                return f"rotary:{sum(permuted)}:{operation.subconfig_key or ''}"
    return type(operation).__name__


def way_of(transform: Any) -> list[list[str]]:
    """The patterns as compiled, but in their declared order, which is the order in which tensors are joined."""
    _, *pieces = re.split(r"\|?\(\?P<g(\d+)>", transform.compiled_sources.pattern)
    branches = sorted(zip(map(int, pieces[::2]), pieces[1::2], strict=True))
    return [[branch.removesuffix(")") for _, branch in branches], list(transform.target_patterns)]


def describe(loading: Any) -> dict[str, Any]:
    saving = loading.reverse_transform()
    ways = [way_of(loading), way_of(saving)]
    is_plain = not any(re.search(r"\\[2-9]|\\1.*\\1", text) for _, replacements in ways for text in replacements)
    steps = [step_of(operation, saving.source_patterns) for operation in getattr(saving, "operations", [])]
    return {
        "kind": KINDS.get(type(loading).__name__, "RULE_UNKNOWN") if is_plain else "RULE_UNKNOWN",
        "ways": ways,
        "steps": " ".join(filter(None, steps)),
    }


def survey_rules() -> dict[str, list[dict[str, Any]]]:
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()  # type: ignore[no-untyped-call]
    return {owner: [describe(rule) for rule in rules] for owner, rules in mapping.items()}
