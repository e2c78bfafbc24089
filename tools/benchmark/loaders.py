"""Ways to get a model's weights into torch's memory.

    python -m benchmark.loaders

Each line of standard input is a request in JSON: a loader's name, a source, a dtype, a base model or "", and a file of
digests to check the tensors against or "". It is answered with the seconds of one load in a new process, less imports.
"""

import functools
import hashlib
import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import torch

from .digests import SAFETENSORS_DTYPES, live_weights

Loader = Callable[[Path, str, str], dict[str, Any]]


def ckptfs() -> Loader:
    load = importlib.import_module("ckptfs").load_state_dict
    return lambda checkpoint, dtype, base: load(checkpoint, dtype=dtype, base=base or None)


def zero() -> Loader:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather

    return lambda checkpoint, *_: gather(str(checkpoint))


def dcp() -> Loader:
    """Asks for no more than ckptfs gives: neither the optimizer's state nor a tied copy."""
    importlib.import_module("torch.distributed.tensor")  # the load would import it
    library = importlib.import_module("torch.distributed.checkpoint")

    def load(checkpoint: Path, *_: str) -> dict[str, Any]:
        reader = library.FileSystemReader(checkpoint / "pytorch_model_fsdp_0")
        items = reader.read_metadata().state_dict_metadata
        if json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"]:
            items.pop("model.lm_head.weight", None)
        state = {name: torch.empty(item.size, dtype=item.properties.dtype) for name, item in items.items()}
        library.load(state, storage_reader=reader, no_dist=True)
        return state

    return load


def safetensors_mmap() -> Loader:
    """load_file only maps the file, so the tensors are copied out."""
    from safetensors.torch import load_file

    return lambda file, *_: {name: tensor.clone() for name, tensor in load_file(file).items()}


def safetensors_pread() -> Loader:
    from safetensors.torch import load_file

    return lambda file, *_: load_file(file, backend="pread")


def pretrained() -> Loader:
    """The weights stay in their mapping, so every byte is then looked at."""
    import transformers

    for family in "Llama", "Qwen3Moe":
        getattr(transformers, f"{family}ForCausalLM")

    def load(folder: Path, *_: str) -> dict[str, Any]:
        state = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        return {name: weight.view(torch.uint8).max() for name, weight in state.items()}

    return load


LOADERS = {
    loader.__name__: functools.cache(loader)
    for loader in (ckptfs, zero, dcp, safetensors_mmap, safetensors_pread, pretrained)
}


def check(state: dict[str, Any], digests: Path, dtype: str) -> None:
    found = {
        name: (list(tensor.shape), hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest())
        for name, tensor in state.items()
    }
    stored_as = SAFETENSORS_DTYPES[dtype]
    if found != {name: (weight["shape"], weight[stored_as]) for name, weight in live_weights(digests).items()}:
        sys.exit(f"{digests}: the tensors differ from the live model's in {dtype}")


def time_once(load: Loader, source: str, dtype: str, base: str, digests: str, answers: TextIO) -> None:
    start = time.perf_counter()
    state = load(Path(source), dtype, base)
    seconds = time.perf_counter() - start
    if digests:
        check(state, Path(digests), dtype)
    print(seconds, file=answers, flush=True)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the libraries print too
    for name, *request in map(json.loads, sys.stdin):
        process = multiprocessing.get_context("fork").Process(
            target=time_once, args=(LOADERS[name](), *request, answers)
        )
        process.start()
        process.join()
        if process.exitcode:
            print(file=answers, flush=True)


if __name__ == "__main__":
    main()
