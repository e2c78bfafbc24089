"""Rewrites Megatron's cases into layouts that need a GPU, another release or another trainer to write."""

import pickle
import types

import torch
from support import CASES, copy_folder

ITERATION = "iter_0000001"


class WithoutMegatron(pickle.Unpickler):
    """The arguments hold a few of Megatron's enums, which become their numbers."""

    def find_class(self, module, name):
        return int if module.startswith("megatron") else super().find_class(module, name)


def load(path):
    pickle_module = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutMegatron, load=pickle.load)
    return torch.load(path, pickle_module=pickle_module, weights_only=False)


def copy_case(name, tmp_path):
    """Returns the folder of the copy's one iteration."""
    return copy_folder(CASES / name / "checkpoint", tmp_path / "run") / ITERATION


def rewrite_ranks(iteration, change=lambda state: None, pattern="mp_rank_*", **arguments):
    for path in iteration.glob(f"{pattern}/model_optim_rng.pt"):
        state = load(path)
        vars(state["args"]).update(arguments)
        change(state)
        torch.save(state, path)


def drop_arguments(iteration):
    """As other trainers save torch_dist. Megatron too reads common.pt where there is one."""
    torch.save({"checkpoint_version": 3.0}, iteration / "common.pt")
