"""Times loading and folding on each device, against the targets in ckptfs-gpu(7). Wrong bytes fail it; a missed
target is only shown. All files are in the page cache, and torch has started CUDA before any clock does."""

import argparse
import ctypes
import importlib.util
import json
import os
import tempfile
import time
from pathlib import Path

import inputs
import plain_safetensors
import recipes
import torch
import torch.distributed.checkpoint as dcp

DEVICES = ("auto", "cpu", "cuda")  # in the order of enum ckptfs_device


class Target(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("out", ctypes.c_void_p), ("size", ctypes.c_size_t)]


class Bench:
    def __init__(self, settings, shapes):
        self.shapes, self.repeats = shapes, settings.repeats
        self.gpu = torch.device("cpu" if settings.emulated else "cuda:0")
        self.load_all = ctypes.CDLL(str(settings.loader)).load_all
        self.load_all.restype = ctypes.c_char_p
        self.wait()

    def wait(self):
        if self.gpu.type == "cuda":
            torch.cuda.synchronize()

    def best_seconds(self, work, check=None):
        times = []
        for _ in range(self.repeats):
            start = time.perf_counter()
            tensors = work()
            self.wait()
            times.append(time.perf_counter() - start)
            if check:
                check(tensors)
            for tensor in tensors.values() if check else ():
                tensor.fill_(float("nan"))  # the next try gets the same memory
            self.wait()
            del tensors
        return min(times)

    def allocate(self, place):
        return {name: torch.empty(shape, dtype=torch.bfloat16, device=place) for name, shape in self.shapes.items()}

    def load(self, source, base, device, tensors):
        targets = (Target * len(tensors))(*((name.encode(), t.data_ptr(), t.nbytes) for name, t in tensors.items()))
        place = 0 if next(iter(tensors.values())).is_cuda else -1
        arguments = bytes(source), base and bytes(base), DEVICES.index(device), place, targets
        if failure := self.load_all(*arguments, ctypes.c_size_t(len(targets))):
            raise SystemExit(failure.decode())
        return tensors

    def time_each_device(self, source, base, expected, host):
        """The host's memory is used again, since faulting it in would hide the difference."""

        def check(tensors):
            for name, tensor in tensors.items():
                if not torch.equal(tensor.to(self.gpu).view(torch.int16), expected[name].view(torch.int16)):
                    raise SystemExit(f"{source.name}: {name} has wrong bytes")

        return {
            memory: {
                device: self.best_seconds(lambda d=device, new=new: self.load(source, base, d, new()), check)
                for device in DEVICES
            }
            for memory, new in {"GPU": lambda: self.allocate(self.gpu), "host": lambda: host}.items()
        }


def merge_as_torch_does(checkpoint, merged, config):
    """The steps of accelerate's merge_fsdp_weights, and a cast."""
    state = {name: torch.empty(shape) for name, shape in inputs.shapes_of(config).items()}
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    merged.mkdir()
    plain_safetensors.save({name: state.pop(name).bfloat16() for name in list(state)}, merged / "model.safetensors")
    (merged / "config.json").write_text(json.dumps(config))


def find_safetensors():
    if not importlib.util.find_spec("safetensors"):
        return "a stand-in for safetensors", plain_safetensors.load_file
    from safetensors.torch import load_file

    return "safetensors", load_file


def show(measure, other_seconds, our_seconds, target):
    ratio = other_seconds / our_seconds
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{measure:<66} {other_seconds:8.3f} {our_seconds:8.3f} {ratio:7.2f}x {target:6.2f}x  {verdict}")


def measure(settings, folder):
    config = inputs.config_for(settings.parameters)
    shapes = inputs.shapes_of(config)
    checkpoint, merged, adapter = folder / "checkpoint", folder / "merged", folder / "adapter"
    inputs.make_checkpoint(checkpoint, config)
    inputs.make_adapter(adapter, config)
    os.sync()
    start = time.perf_counter()
    merge_as_torch_does(checkpoint, merged, config)
    merging = time.perf_counter() - start
    os.sync()
    if "engine" in settings.loader.name:
        print("The engine runs alone, so the times leave out reading the metadata.")
        recipes.write_for_checkpoint(checkpoint, shapes)
        recipes.write_for_adapter(adapter, merged, shapes)

    bench = Bench(settings, shapes)
    peer, load_file = find_safetensors()
    arguments = merged / "model.safetensors", str(bench.gpu)
    reading = bench.best_seconds(lambda: load_file(*arguments))
    host = bench.allocate("cpu")
    folded = {name: t.to(bench.gpu, copy=True) for name, t in bench.load(adapter, merged, "cpu", host).items()}
    times = {
        "load": bench.time_each_device(checkpoint, None, load_file(*arguments), host),
        "fold": bench.time_each_device(adapter, merged, folded, host),
    }

    gpu = "an emulated GPU, so the times mean nothing" if settings.emulated else torch.cuda.get_device_name()
    print(f"{sum(t.numel() for t in host.values()):,} parameters, {len(os.sched_getaffinity(0))} cores, {gpu}")
    print(f"{'seconds':<66} {'other':>8} {'ours':>8} {'ratio':>8} {'target':>7}")
    show(f"load to the GPU / torch's merge, then {peer}", merging + reading, times["load"]["GPU"]["auto"], 10)
    show(f"load to the GPU / {peer} of a merged file", reading, times["load"]["GPU"]["auto"], 1)
    for memory, seconds in times["fold"].items():
        show(f"fold to the {memory}: cuda / cpu", seconds["cpu"], seconds["cuda"], 2)
    for work, by_memory in times.items():
        for memory, seconds in by_memory.items():
            better = min("cpu", "cuda", key=seconds.get)
            show(f"{work} to the {memory}: auto / {better}, the better", seconds[better], seconds["auto"], 1 / 1.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", type=Path)
    parser.add_argument("--parameters", type=float, default=7e9)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--emulated", action="store_true", help="the host's memory then stands in for the GPU's")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(settings, Path(folder))


if __name__ == "__main__":
    main()
