"""What is measured, against what, and the targets. A new row is one entry in ROWS."""

from dataclasses import dataclass

FIRST_READ_SHARE = 0.7  # of the idle server's speed
SECOND_READ_SHARE = 0.9  # of a plain file's speed
MOUNT_SHARE = 0.01  # of the converter's time
LAYOUT_SHARE = 0.7  # of the speed of contiguous tensors
CHECK_SHARE = 0.7  # of the speed of reading the input
AVERAGE_SPEEDUP = 10
LOAD_SPEEDUP = 3  # of load_state_dict over the framework's own loader
LOAD_SHARE = 0.67  # of the speed of reading a merged file: at most 1.5 times as long
LONG_RUN, SINGLE_MOUNTS = 1000, 10  # a run of so many checkpoints may take as long as so many mounts


@dataclass(frozen=True)
class Peer:
    label: str
    dtype: str  # of what it writes
    arguments: str  # for Python, split at spaces; {checkpoint} and {out} are filled in
    options: tuple[str, ...] = ("",)  # each is tried once, and the fastest that works is kept
    function_only: bool = False  # take the seconds that it prints, which leave its imports out
    speedup: float = 10  # the target
    package: str = ""  # a requirement to install beside the inputs, without its dependencies


@dataclass(frozen=True)
class Layout:
    label: str
    endings: tuple[str, ...]  # of the names of the tensors that are stored so


@dataclass(frozen=True)
class Row:
    name: str
    dtype: str  # what ckptfs serves when it is not told
    peers: tuple[Peer, ...] = ()
    mount_dtypes: tuple[str, ...] = ()
    trainer: str = ""  # the kind of large_checkpoint.py that makes the input, if not the row's name
    options: str = ""  # for ckptfs; {checkpoint} is filled in
    memory_mib: int = 128
    layouts: tuple[Layout, ...] = ()  # to time through a mount, against the first
    times_runs: bool = False
    times_checks: bool = False
    weights_folder: str = ""  # holds just the files that diff reads
    loader: str = ""  # the one in loaders.py that load_state_dict is timed against


def own_script(name: str) -> str:
    return f"-m benchmark.peers {name} {{checkpoint}} {{out}}"


ZERO_TO_FP32 = Peer(
    "zero_to_fp32.py",
    "fp32",
    "{checkpoint}/zero_to_fp32.py {checkpoint} {out}",
    options=("", "--safe_serialization", "--max_shard_size=500MB"),
)
ZERO_FUNCTION = Peer("zero_to_fp32's function", "bf16", own_script("zero_function"), function_only=True, speedup=2)
MERGE_WEIGHTS = Peer(
    "accelerate merge-weights",
    "fp32",
    "-m accelerate.commands.accelerate_cli merge-weights {checkpoint}/pytorch_model_fsdp_0 {out}",
    options=("", "--unsafe_serialization"),
)
MERGE_FUNCTION = Peer("merge-weights' function", "bf16", own_script("dcp_function"), function_only=True, speedup=2)
DCP_TO_TORCH = Peer(
    "dcp_to_torch_save", "fp32", "-m torch.distributed.checkpoint.format_utils dcp_to_torch {checkpoint} {out}/model.pt"
)
PRETRAINED = Peer("from_pretrained, save_pretrained", "bf16", own_script("pretrained"))
PEFT_MERGE = Peer("PEFT's load, merge and save", "bf16", own_script("peft_merge"), function_only=True, speedup=3)

META_LAYOUTS = (
    Layout("contiguous tensors", ("gate_proj.weight", "up_proj.weight")),
    Layout("column-split tensors", ("o_proj.weight", "down_proj.weight")),
    Layout("permuted tensors", ("q_proj.weight", "k_proj.weight")),
)

ROWS = [
    Row("zero3", "bf16", (ZERO_TO_FP32, ZERO_FUNCTION), mount_dtypes=("bf16",), times_checks=True, loader="zero"),
    Row(
        "fsdp2",
        "fp32",
        (MERGE_WEIGHTS, MERGE_FUNCTION),
        mount_dtypes=("fp32", "bf16"),
        times_checks=True,
        weights_folder="pytorch_model_fsdp_0",
        loader="dcp",
    ),
    Row("zero2", "bf16", (ZERO_TO_FP32,), times_runs=True),
    # zero_to_fp32.py fails on these four.
    Row("ds-moe", "bf16"),
    Row("ds-pipeline", "bf16"),
    Row("ds-autotp", "bf16"),
    Row("ds-universal", "bf16"),
    Row("fsdp1-local", "fp32"),
    Row("fsdp1-full", "fp32", (Peer("torch.load, save_file", "fp32", own_script("torch_load")),)),
    Row("dcp-fsdp-tp", "fp32", (DCP_TO_TORCH,)),
    Row("dcp-zstd", "fp32", (DCP_TO_TORCH,)),
    Row("dcp-hf-writer", "bf16", (Peer("consolidate_safetensors_files", "bf16", own_script("consolidate")),)),
    Row("verl", "fp32", (Peer("verl.model_merger", "bf16", own_script("verl_merger"), package="verl==0.9.1"),)),
    Row("hf-bin", "bf16", (PRETRAINED,)),
    Row("hf-safetensors", "bf16", (PRETRAINED,)),
    Row("lora-16", "bf16", (PEFT_MERGE,), options="--base {checkpoint}/base", memory_mib=256),
    Row("lora-128", "bf16", (PEFT_MERGE,), options="--base {checkpoint}/base", memory_mib=256),
    Row("meta", "bf16", layouts=META_LAYOUTS),
]
