"""What is measured, against what, and the targets. A new row is one entry in ROWS."""

from dataclasses import dataclass

COMMAND_SPEEDUP, HEADLINE_SPEEDUP = 10, 20  # of an export over a converter
FUNCTION_SPEEDUP = 3  # the same, without the converter's imports
DISK_SHARE = 1 / 1.2  # of the speed of `cp` to a disk
FIRST_READ_SHARE, HEADLINE_READ_SHARE = 0.6, 0.85  # of the idle server's speed
COLD_SHARE = 0.85  # of the speed of large parallel reads
READ_EXCESS = 1.1  # source bytes read over those needed
LATENCY_MICROSECONDS = 2000
SLOW_MOUNT_SPEEDUP, SLOW_READ_SPEEDUP = 10, 3  # over one request at a time
SECOND_READ_SHARE = 0.9  # of a plain file's speed
MOUNT_SHARE = 0.01  # of the converter's time
LAYOUT_SHARE = 0.7  # of the speed of contiguous tensors
CHECK_SHARE = 0.7  # of the speed of reading the input
AVERAGE_SPEEDUP = 10
LOAD_SPEEDUP = 3  # of load_state_dict over the framework's own loader
LOAD_SHARE = 0.67  # of the speed of reading a merged file: at most 1.5 times as long
MEMORY_MIB = 128
LONG_RUN, SINGLE_MOUNTS = 1000, 10  # a run of so many checkpoints may take as long as so many mounts


@dataclass(frozen=True)
class Peer:
    label: str
    dtype: str  # of what it writes
    arguments: str  # for Python, split at spaces; {checkpoint} and {out} are filled in
    options: tuple[str, ...] = ("",)  # each is tried once, and the fastest that works is kept
    is_command: bool = True  # users run it as it is, imports and all
    times_itself: bool = False  # it prints the seconds that leave its imports out
    package: str = ""  # a requirement to install beside the inputs, without its dependencies


@dataclass(frozen=True)
class Layout:
    label: str
    endings: tuple[str, ...]  # of the names of the tensors that are stored so


@dataclass(frozen=True)
class Row:
    name: str
    dtype: str  # what ckptfs serves when it is not told
    source_width: int  # the bytes that a parameter takes in the source, or 0 if all of every file is needed
    peers: tuple[Peer, ...] = ()
    is_headline: bool = False
    other_mount_dtypes: tuple[str, ...] = ()
    needs_base: bool = False
    layer: str = ".1."  # what the names of one layer's tensors contain
    layouts: tuple[Layout, ...] = ()  # to time through a mount, against the first
    times_runs: bool = False
    weights_folder: str = ""  # holds just the files that diff reads
    loader: str = ""  # the one in loaders.py that load_state_dict is timed against


def own_script(label: str, dtype: str, name: str, is_command: bool = True, package: str = "") -> Peer:
    arguments = f"-m benchmark.peers {name} {{checkpoint}} {{out}}"
    return Peer(label, dtype, arguments, is_command=is_command, times_itself=True, package=package)


ZERO_PEERS = (
    Peer(
        "zero_to_fp32.py",
        "fp32",
        "-m deepspeed.utils.zero_to_fp32 {checkpoint} {out}",
        options=("", "--safe_serialization", "--max_shard_size=500MB"),
    ),
    own_script("zero_to_fp32's function", "bf16", "zero_function", is_command=False),
)
MERGE_PEERS = (
    Peer(
        "accelerate merge-weights",
        "fp32",
        "-m accelerate.commands.accelerate_cli merge-weights {checkpoint}/pytorch_model_fsdp_0 {out}",
        options=("", "--unsafe_serialization"),
    ),
    own_script("merge-weights' function", "bf16", "dcp_function", is_command=False),
)
DCP_PEERS = (own_script("dcp_to_torch_save", "fp32", "dcp_to_torch"),)
HUB_PEERS = (own_script("from_pretrained, save_pretrained", "bf16", "pretrained"),)
PEFT_PEERS = (own_script("PEFT's load, merge and save", "bf16", "peft_merge"),)

META_LAYOUTS = (
    Layout("contiguous tensors", ("gate_proj.weight", "up_proj.weight")),
    Layout("column-split tensors", ("o_proj.weight", "down_proj.weight")),
    Layout("permuted tensors", ("q_proj.weight", "k_proj.weight")),
)

ROWS = [
    Row("zero3", "bf16", 4, ZERO_PEERS, is_headline=True, loader="zero"),
    Row(
        "fsdp2",
        "fp32",
        4,
        MERGE_PEERS,
        is_headline=True,
        other_mount_dtypes=("bf16",),
        weights_folder="pytorch_model_fsdp_0",
        loader="dcp",
    ),
    Row("zero2", "bf16", 2, ZERO_PEERS, times_runs=True),
    Row("zero3-512", "bf16", 4, ZERO_PEERS),
    # zero_to_fp32.py fails on these four.
    Row("ds-moe", "bf16", 2, layer="blocks.1."),
    Row("ds-pipeline", "bf16", 2, layer="11."),
    Row("ds-autotp", "bf16", 2),
    Row("ds-universal", "bf16", 2),
    Row("fsdp1-local", "fp32", 4),
    Row("fsdp1-full", "fp32", 4, (own_script("torch.load, save_file", "fp32", "torch_load"),)),
    Row("dcp-fsdp-tp", "fp32", 4, DCP_PEERS),
    Row("dcp-zstd", "fp32", 0, DCP_PEERS),
    Row("few-huge", "fp32", 4, DCP_PEERS, layer="layers.0."),
    Row("moe-small", "fp32", 4, DCP_PEERS, layer="layers.1."),
    Row("moe-packed", "fp32", 4, DCP_PEERS, layer="layers.1."),
    Row("dcp-hf-writer", "bf16", 2, (own_script("consolidate_safetensors_files", "bf16", "consolidate"),)),
    Row("verl", "fp32", 4, (own_script("verl.model_merger", "bf16", "verl_merger", package="verl==0.9.1"),)),
    Row("hf-bin", "bf16", 2, HUB_PEERS),
    Row("hf-safetensors", "bf16", 2, HUB_PEERS),
    Row("lora-16", "bf16", 0, PEFT_PEERS, needs_base=True),
    Row("lora-128", "bf16", 0, PEFT_PEERS, needs_base=True),
    Row("megatron", "bf16", 2),
    Row("meta", "bf16", 2, layouts=META_LAYOUTS),
]
