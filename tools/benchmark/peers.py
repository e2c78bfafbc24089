"""The converters that have no command of their own, and the others' functions without their imports.

    python -m benchmark.peers NAME CHECKPOINT OUT

Each peer imports only what it needs and returns its work; the seconds of that work are printed.
"""

import importlib.util
import json
import os
import runpy
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = Callable[[Path, Path], object]


def bf16_saver() -> Callable[[dict[str, Any], Path, Path], None]:
    """Writes what `ckptfs export --dtype bf16` does: no tied copy, and one fp32 tensor in flight."""
    from safetensors.torch import save_file

    def save(weights: dict[str, Any], checkpoint: Path, out: Path) -> None:
        if json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"]:
            weights.pop("lm_head.weight", None)
        cast = {name: weights.pop(name).contiguous().bfloat16() for name in list(weights)}
        save_file(cast, out / "model.safetensors", {"format": "pt"})

    return save


def zero_function() -> Work:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather

    save = bf16_saver()
    return lambda checkpoint, out: save(gather(str(checkpoint), lazy_mode=True), checkpoint, out)


def zero_average() -> Work:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather

    save = bf16_saver()

    def work(run: Path, out: Path) -> None:
        checkpoints = sorted(run.iterdir())
        models = [gather(str(checkpoint)) for checkpoint in checkpoints]
        save({name: sum(model[name] for model in models) / len(models) for name in models[0]}, checkpoints[-1], out)

    return work


def dcp_function() -> Work:
    """The load inside accelerate's merge_fsdp_weights, which has no way to ask for a cast."""
    import torch.distributed.tensor  # noqa: F401 (the load would import it)
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    save = bf16_saver()

    def work(checkpoint: Path, out: Path) -> None:
        state: dict[str, Any] = {}
        reader = FileSystemReader(checkpoint / "pytorch_model_fsdp_0")
        _load_state_dict(state, reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True)  # type: ignore[no-untyped-call]
        save(state["model"], checkpoint, out)

    return work


def dcp_to_torch() -> Work:
    import torch.distributed.tensor  # noqa: F401 (the load would import it)
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    return lambda checkpoint, out: dcp_to_torch_save(checkpoint, out / "model.pt")


def torch_load() -> Work:
    import torch
    from safetensors.torch import save_file

    return lambda checkpoint, out: save_file(
        torch.load(checkpoint / "pytorch_model_fsdp.bin", mmap=True), out / "model.safetensors"
    )


def consolidate() -> Work:
    from safetensors import safe_open
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    def work(checkpoint: Path, out: Path) -> None:
        shards: list[Any] = [safe_open(path, "pt") for path in checkpoint.glob("*.safetensors")]
        names = [name for shard in shards for name in shard.offset_keys()]
        consolidate_safetensors_files(str(checkpoint), str(out), dict.fromkeys(names, 1), os.cpu_count() or 1)

    return work


def pretrained() -> Work:
    from transformers import LlamaForCausalLM

    return lambda checkpoint, out: LlamaForCausalLM.from_pretrained(checkpoint).save_pretrained(out)


def peft_merge() -> Work:
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    def work(checkpoint: Path, out: Path) -> None:
        model: Any = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(checkpoint / "base"), checkpoint)
        model.merge_and_unload().save_pretrained(out)

    return work


def verl_merger() -> Work:
    """verl's own command, less the package's start-up code, which needs Ray. That flatters it."""
    spec = importlib.util.find_spec("verl")
    assert spec and spec.origin
    root = Path(spec.origin).parent
    for package, folder in ("verl", root), ("verl.utils", root / "utils"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
    for loader in "hf_processor", "hf_tokenizer":  # the input has neither
        setattr(sys.modules["verl.utils"], loader, lambda *_, **__: None)

    for module in "verl.model_merger.fsdp_model_merger", "transformers.models.llama.modeling_llama":
        importlib.import_module(module)

    def work(checkpoint: Path, out: Path) -> None:
        sys.argv[1:] = ["merge", "--backend=fsdp", f"--local_dir={checkpoint}", f"--target_dir={out}"]
        runpy.run_module("verl.model_merger", run_name="__main__")

    return work


PEERS = {
    peer.__name__: peer
    for peer in (
        zero_function,
        zero_average,
        dcp_function,
        dcp_to_torch,
        torch_load,
        consolidate,
        pretrained,
        peft_merge,
        verl_merger,
    )
}


def main() -> None:
    name, checkpoint, out = sys.argv[1:]
    work = PEERS[name]()
    start = time.perf_counter()
    work(Path(checkpoint), Path(out))
    print(f"\n{time.perf_counter() - start}")


if __name__ == "__main__":
    main()
