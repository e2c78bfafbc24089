"""Ways to get a model's weights into torch's memory.

    python -m benchmark.loaders NAME SOURCE DTYPE

Prints the seconds of one load in a new process, less the imports. ckptfs's tensors are then checked.
"""

import hashlib
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .digests import SAFETENSORS_DTYPES, live_weights

Loader = Callable[[Path, str], dict[str, Any]]


def ckptfs() -> Loader:
    load = importlib.import_module("ckptfs").load_state_dict
    return lambda checkpoint, dtype: load(checkpoint, dtype=dtype)


def zero() -> Loader:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather

    return lambda checkpoint, _: gather(str(checkpoint))


def dcp() -> Loader:
    """Asks for no more than ckptfs gives: neither the optimizer's state nor a tied copy."""
    importlib.import_module("torch.distributed.tensor")  # the load would import it
    library = importlib.import_module("torch.distributed.checkpoint")

    def load(checkpoint: Path, _: str) -> dict[str, Any]:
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

    return lambda file, _: {name: tensor.clone() for name, tensor in load_file(file).items()}


def safetensors_pread() -> Loader:
    from safetensors.torch import load_file

    return lambda file, _: load_file(file, backend="pread")


LOADERS = {loader.__name__: loader for loader in (ckptfs, zero, dcp, safetensors_mmap, safetensors_pread)}


def check(state: dict[str, Any], checkpoint: Path, dtype: str) -> None:
    found = {
        name: (list(tensor.shape), hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest())
        for name, tensor in state.items()
    }
    stored_as = SAFETENSORS_DTYPES[dtype]
    if found != {name: (weight["shape"], weight[stored_as]) for name, weight in live_weights(checkpoint).items()}:
        sys.exit(f"{checkpoint}: the tensors differ from the live model's in {dtype}")


def main() -> None:
    name, source, dtype = sys.argv[1:]
    load = LOADERS[name]()
    start = time.perf_counter()
    state = load(Path(source), dtype)
    print(f"\n{time.perf_counter() - start}")
    if name == "ckptfs":
        check(state, Path(source), dtype)


if __name__ == "__main__":
    main()
