"""Write the cases of one process that vary the container, the pickle or the kind of tensor. See torch_only.py."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed_cases import CHECKPOINT, Tensors
from torch import Tensor, nn
from torch_only import Answer, Case, main, trained_model, write_values

FILE = CHECKPOINT / "model.pt"
TIE = [["embed.weight", "head.weight"]]
# fp16 and bf16 are left out: they are cast, not carried.
CARRIED_DTYPES = (
    *("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float64", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
)


def every_dtype() -> Tensors:
    tensors = {"weight": torch.randn(3, 5), "as_bool": torch.randn(3, 5) > 0}
    for name in CARRIED_DTYPES:
        dtype = getattr(torch, name)
        # Small bytes are finite in every format. The first row is dropped so that the view has an offset.
        tensors[f"as_{name}"] = torch.randint(1, 60, (4, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)[1:]
    return tensors


def save_dtypes(save: Callable[[Tensors], Any]) -> Answer:
    tensors = every_dtype()
    save(tensors)
    return Answer(tensors)


def save_dcp(state: dict[str, Any]) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=CHECKPOINT, no_dist=True)


class Settings:
    """Keyword arguments to __new__ need an opcode of their own."""

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, int]]:
        return (), {"seed": 3}


def save_protocol(protocol: int) -> Answer:
    weights = trained_model(tied=True)[0].state_dict()
    cycle: tuple[list[Any], ...] = ([], 1, 2, 3)
    short_cycle: tuple[list[Any], ...] = ([],)
    for loop in cycle, short_cycle:  # a tuple that holds itself is pickled with POP_MARK or POP
        loop[0].append(loop)
    extras = [b"", b"\xff\0", b"long" * 70, bytearray(b"abc"), {1, 2}, frozenset({3}), -(2**70), 2**2100, 1j]
    state = {"extras": [*extras, cycle, short_cycle, Settings(), "é" * 200], "state_dict": weights}
    torch.save(state, FILE, pickle_protocol=protocol)
    return Answer(weights, TIE)


def save_lazy_signs() -> Answer:
    spectrum, weight = torch.randn(3, 5, dtype=torch.complex64), torch.randn(4, 3)
    weight[0, 0] = 0
    weights = {
        "weight": weight,
        "negated": torch._neg_view(weight),  # the same storage, offset, shape and strides, yet no tie
        "conjugated": spectrum.conj(),
        "both": torch._neg_view(spectrum.conj()),
        "imaginary": spectrum.clone().conj().imag,
    }
    torch.save(weights, FILE)
    return Answer(weights)


def save_attributes() -> Answer:
    model = trained_model(tied=True)[0]
    model.register_buffer("scale", torch.randn(3))
    weights = model.state_dict(keep_vars=True)
    for name, tensor in weights.items():
        tensor.label, tensor.main_grad = name, torch.ones(2)
    torch.save(weights, FILE)
    return Answer(weights, TIE)


def save_plain() -> Answer:
    weights = trained_model(tied=True)[0].state_dict()
    torch.save(weights, FILE)
    return Answer(weights, TIE)


def save_big_endian() -> None:
    weights = {"weight": torch.randn(3, 5), "counts": torch.arange(300, 305), "short": torch.tensor([258]).short()}
    with patch.object(sys, "byteorder", "big"):
        torch.save({name: torch.from_numpy(t.numpy().byteswap()) for name, t in weights.items()}, FILE)
    assert all(torch.equal(weights[name], tensor) for name, tensor in torch.load(FILE).items())


def save_beside_weights(make: Callable[[], Tensor]) -> None:
    torch.save({"bias": torch.randn(3), "weight": make()}, FILE)


def save_without_data() -> None:
    with torch.serialization.skip_data():
        torch.save(trained_model()[0].state_dict(), FILE)


def save_script() -> None:
    """The module has no methods, since an archive records the path of each method's source."""
    module = nn.Module()
    module.weight = nn.Parameter(torch.randn(3, 5))
    torch.jit.script(module).save(str(FILE))


def odd_tensor_case(kind: str, make: Callable[[], Tensor], refused: str) -> Case:
    about = f"A state dict with one {kind} tensor."
    return Case(f"torch-{kind}", about, "torch", partial(save_beside_weights, make), refused=refused)


ALL_DTYPES = "Every dtype that torch and safetensors share and that is never cast"

# fmt: off
CASES = [
    Case("torch-dtypes", f"{ALL_DTYPES}, as views with an offset.",
         "torch", partial(save_dtypes, partial(torch.save, f=FILE))),
    Case("dcp-w1-dtypes", f"{ALL_DTYPES}.", "dcp", partial(save_dtypes, save_dcp)),
    Case("hf-dtypes", f"{ALL_DTYPES}, with no config.",
         "hf", partial(save_dtypes, partial(write_values, path=CHECKPOINT / "model.safetensors"))),
    *(Case(f"torch-protocol-{protocol}", f"Pickle protocol {protocol}, with bytes, sets, long integers and cycles.",
           "torch", partial(save_protocol, protocol)) for protocol in (3, 4, 5)),
    Case("torch-neg-conj", "Views whose values are the stored ones negated, conjugated or both.",
         "torch", save_lazy_signs),
    Case("torch-parameter-attributes", "Parameters and a buffer with attributes, one of which is a tensor.",
         "torch", save_attributes),
    Case("torch-zip-v1.13", "A zip with no byteorder, .format_version or serialization_id.",
         "torch", save_plain, version="1.13.1"),
    Case("torch-big-endian", "byteorder is big: the storages were swapped before saving, and torch.load undoes it.",
         "torch", save_big_endian, synthetic=True, refused="Big-endian files are not read."),
    odd_tensor_case("negated-integer", lambda: torch._neg_view(torch.arange(7)), "Negated integers are not read."),
    odd_tensor_case("quantized", lambda: torch.quantize_per_tensor(torch.randn(3, 5), 0.1, 2, torch.qint8),
                    "safetensors has no type for integers with a scale and a zero point."),
    odd_tensor_case("sparse", lambda: torch.eye(3).to_sparse(), "The tensor is stored as indices and values."),
    odd_tensor_case("nested", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
                    "The tensor's rows have different lengths."),
    odd_tensor_case("meta", lambda: torch.empty(3, 5, device="meta"), "The tensor has a shape but no data."),
    odd_tensor_case("complex128", lambda: torch.randn(3, dtype=torch.complex128), "safetensors has no such type."),
    Case("torch-skip-data", "Saved under skip_data: the storages have CRC 0 and were never written.",
         "torch", save_without_data, refused="The file has room for the weights but does not hold them."),
    Case("torch-script", "A TorchScript archive, known by its constants.pkl.",
         "torch", save_script, refused="The file is a program, not a state dict."),
]
# fmt: on

if __name__ == "__main__":
    main(CASES)
