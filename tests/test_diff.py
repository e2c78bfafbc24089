"""diff gives the statistics that torch computes in double precision."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support import AS_TRAINED, CASES, SAMPLE
from terminal import shown_on_terminal


@pytest.fixture
def saved(tmp_path):
    def save(first, second):
        torch.save(first, tmp_path / "a.pt")
        torch.save(second, tmp_path / "b.pt")
        return tmp_path / "a.pt", tmp_path / "b.pt"

    torch.manual_seed(0)
    return save


@pytest.fixture
def diff(ckptfs):
    return lambda *arguments, status=1: json.loads(ckptfs("diff", *arguments, "--json", status=status).stdout)


def as_reals(tensor):
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def assert_statistics(entry, first, second):
    first, second = as_reals(first), as_reals(second)
    assert entry["changed"] == (first != second).sum()
    assert entry["largest_change"] == pytest.approx((second - first).abs().max().item(), rel=1e-6, abs=0)
    relative = ((second - first).norm() / first.norm()).item()
    assert entry["relative_change"] == (pytest.approx(relative, rel=1e-5, abs=0) if first.any() else None)


def test_checkpoint_equals_what_its_trainer_saved(ckptfs):
    result = ckptfs("diff", SAMPLE / "checkpoint", SAMPLE / "hub")
    assert result.stdout.decode() == f"all {len(load_file(SAMPLE / 'hub/model.safetensors'))} tensors are the same\n"


def test_shards_against_a_changed_copy(diff, saved):
    case = CASES / "zero2-w3-bf16-frozen-tied"
    before = load_file(case / "expected.safetensors")
    after = {name: tensor + 1 for name, tensor in before.items()}
    report = diff(case / "checkpoint", saved(before, after)[1], *AS_TRAINED)
    assert report["differing"] == len(before)
    for entry in report["tensors"]:
        assert_statistics(entry, before[entry["name"]], after[entry["name"]])


def test_the_optimizer_view_compares_every_moment(diff):
    report = diff(SAMPLE / "checkpoint", SAMPLE / "checkpoint", "--view", "optimizer", status=0)
    assert {entry["name"].rpartition(".")[2] for entry in report["tensors"]} == {"exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float16", "float64", "complex64", "int8", "uint8", "int16", "int32", "int64"]
    + ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"],
)
def test_statistics_in_every_type(diff, saved, dtype):
    values = torch.randn(10_007) * 20
    values = values.abs() if dtype in ("uint8", "float8_e8m0fnu") else values
    first, second = (each.to(getattr(torch, dtype)) for each in (values, values * (1 + torch.rand(10_007) / 4)))
    (entry,) = diff(*saved({"w": first}, {"w": second}))["tensors"]
    assert_statistics(entry, first, second)


@pytest.mark.parametrize("scale", [1e-42, 1e-25, 1e25, 5e37])
def test_values_whose_squares_leave_fp32(diff, saved, scale):
    first, second = torch.randn(5000) * scale, torch.randn(5000) * scale
    assert_statistics(diff(*saved({"w": first}, {"w": second}))["total"], first, second)


def test_large_integers_that_differ_by_one(diff, saved):
    (entry,) = diff(*saved({"w": torch.tensor([2**62])}, {"w": torch.tensor([2**62 + 1])}))["tensors"]
    assert (entry["changed"], entry["largest_change"]) == (1, 1)


def test_threads_change_nothing(diff, saved):
    first = torch.randn(7_000_001)
    second = first + torch.randn(7_000_001) / 1000
    paths = saved({"w": first}, {"w": second})
    reports = [diff(*paths, "--threads", threads) for threads in (1, 2, 7)]
    assert reports[0] == reports[1] == reports[2]
    assert_statistics(reports[0]["total"], first, second)


def test_names_shapes_and_types(diff, saved):
    values = torch.randn(3000)
    first = {name: values.clone() for name in ("same", "gone", "shape", "type")}
    second = {"same": values, "new": values.clone(), "shape": values.view(3, -1), "type": values.bfloat16()}
    entries = {entry["name"]: entry for entry in diff(*saved(first, second))["tensors"]}
    assert {name: entry["status"] for name, entry in entries.items()} == {
        "same": "same",
        "gone": "only_first",
        "new": "only_second",
        "shape": "other_shape",
        "type": "other_dtype",
    }
    assert entries["shape"]["second"] == {"dtype": "fp32", "shape": [3, 1000]}
    assert_statistics(entries["type"], values, values.bfloat16())


def test_nan_and_infinity_are_counted_apart(diff, saved):
    first = torch.ones(5000)
    first[:2] = torch.tensor([math.nan, -math.inf])
    assert diff(*saved({"w": first}, {"w": first}), status=0)["same"]
    second = first.clone()
    second[2:4] = torch.tensor([math.nan, 3])
    total = diff(*saved({"w": first}, {"w": second}))["total"]
    assert total == {"changed": 2, "not_finite": 1, "largest_change": 2, "relative_change": None}


def test_table_has_the_largest_change_first_and_a_bar_per_layer(ckptfs, diff, saved):
    factors = {"layers.2.a": 1.5, "layers.2.b": 1.0, "layers.10.a": 2.0, "norm.\x1b[2J": 1.25}
    first = {name: torch.ones(8) for name in factors}
    paths = saved(first, {name: first[name] * factor for name, factor in factors.items()})
    layers = {layer["name"]: layer["relative_change"] for layer in diff(*paths)["layers"]}
    assert layers == pytest.approx({"layers.2": 0.5 / math.sqrt(2), "layers.10": 1, "norm": 0.25})
    table, bars, _ = ckptfs("diff", *paths, status=1).stdout.decode().split("\n\n")
    assert [row.split()[-1] for row in table.splitlines()[1:]] == ["layers.10.a", "layers.2.a", "norm.?[2J"]
    assert [(row.split()[-1], row.count("#")) for row in bars.splitlines()[1:]] == [
        ("layers.2", 9),
        ("layers.10", 24),
        ("norm", 6),
    ]


def test_missing_side_is_an_error(ckptfs, tmp_path):
    result = ckptfs("diff", SAMPLE / "checkpoint", tmp_path / "absent", status=1)
    assert "absent" in result.stderr and not result.stdout


def test_progress_shows_on_a_terminal_only(ckptfs):
    arguments = ("diff", SAMPLE / "checkpoint", SAMPLE / "hub")
    assert "\r" not in ckptfs(*arguments).stderr
    assert "\rcomparing [" in shown_on_terminal(*arguments)
