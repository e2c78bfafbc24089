"""The CUDA back end on the emulated GPU of tests/cuda_tests, and the real command where there is no GPU."""

import json
import os
import subprocess

import pytest
from cuda_tests import compare_cases
from cuda_tests.compare_cases import ON_GPU
from support import BINARY, ROOT, SAMPLE

PROGRAMS = BINARY.parent / "tests/cuda_tests"
SOURCE = SAMPLE / "checkpoint"
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def programs():
    subprocess.run(["cmake", "--build", BINARY.parent, "--target", "gpu-tests", "-j", str(os.cpu_count())], check=True)
    return PROGRAMS


@pytest.fixture
def emulated(programs, tmp_path):
    """Calls a function of compare_cases with the emulated GPU, and adds its counts of calls, launches and doubts."""

    def run(function, *arguments, fails_at=0):
        variables = {"EMULATED_GPU_REPORT": str(tmp_path / "report"), "EMULATED_GPU_FAILS_AT": str(fails_at)}
        result = function(programs / "ckptfs-emulated", *arguments, *ON_GPU, env=os.environ | variables)
        return result, *map(int, (tmp_path / "report").read_text().split())

    return run


@pytest.fixture
def models(tmp_path):
    """Two files whose tensors fill many tiles, in every pair of types."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    dtypes = torch.float32, torch.bfloat16, torch.float16
    first = {f"{a}-{b}": torch.randn(70, 301).to(a) for a in dtypes for b in dtypes}
    second = {f"{a}-{b}": (first[f"{a}-{b}"] + torch.randn(70, 301) / 50).to(b) for a in dtypes for b in dtypes}
    first |= {"tiny": torch.randn(9000) * 1e-30, "special": torch.randn(9000), "whole": torch.arange(9000)}
    second |= {"tiny": first["tiny"] * 2, "special": first["special"].clone(), "whole": torch.arange(9000) * 2}
    second["special"][[3000, 7000]] = torch.tensor([torch.nan, torch.inf])
    second["large"] = torch.full((10,), 1e5)
    for name, tensors in ("first", first), ("second", second):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    return tmp_path / "first.safetensors", tmp_path / "second.safetensors"


@pytest.mark.parametrize("rounds", [5000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_back_end_gives_the_cpus_bytes(programs, rounds):
    subprocess.run([programs / "test_back_end", str(rounds)], check=True)


def test_back_end_batches_waits_stays_in_bounds_and_falls_back(programs):
    subprocess.run([programs / "test_conduct"], check=True)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if i % 3 else ()) for i, name in enumerate(compare_cases.SERVED)],
)
def test_case_gives_the_cpus_bytes(programs, name):
    compare_cases.compare(programs / "ckptfs-emulated", programs / "test_slices", name)


def test_export_finishes_on_the_cpu_wherever_the_gpu_fails(emulated):
    expected = compare_cases.export(BINARY, SOURCE)
    found, calls, launches, doubts = emulated(compare_cases.export, SOURCE, "--threads", "1")
    assert found == expected and launches and not doubts
    _, calls_to_start, _, _ = emulated(compare_cases.run, "info", SOURCE)
    for call in range(calls_to_start, calls, max((calls - calls_to_start) // 8, 1)):
        assert emulated(compare_cases.export, SOURCE, "--threads", "1", fails_at=call)[0] == expected


def test_diff_and_verify_report_what_the_cpu_does(emulated, models):
    for command in ("diff", *models, "--json"), ("verify", models[1], "--json"):
        expected = compare_cases.run(BINARY, *command)
        found, _, launches, _ = emulated(compare_cases.run, *command)
        assert found == expected and launches >= 9
        assert expected[0] == 1 and "special" in json.dumps(json.loads(expected[1]))


def test_an_overflow_of_fp16_is_an_error(emulated, models, tmp_path):
    (status, _, messages), _, _, doubts = emulated(
        compare_cases.run, "export", models[1], tmp_path / "out", "--dtype", "fp16"
    )
    assert status == 1 and "large: has a value that is too large for fp16" in messages and doubts


def test_info_names_the_device_but_no_served_byte_does(ckptfs, emulated):
    assert b"\ndevice      cpu" in ckptfs("info", SOURCE).stdout
    assert b"\ndevice      cuda:0 (emulated)\n" in emulated(compare_cases.run, "info", SOURCE)[0][1]
    assert emulated(compare_cases.run, "info", SOURCE, "--json")[0][1] == ckptfs("info", SOURCE, "--json").stdout


@pytest.mark.parametrize("command", ["info", "verify", "export", "mount"])
def test_cuda_without_a_gpu_is_a_clear_error(ckptfs, mount_point, command):
    target = [mount_point()] if command in ("export", "mount") else []
    cause, next_step = ckptfs(command, SOURCE, *target, "--device", "cuda:1", status=1, env=NO_GPU).stderr.splitlines()
    assert cause.startswith("ckptfs: cuda:1 cannot be used: ") and "--device cpu" in next_step


@pytest.mark.parametrize("name", ["ckptfs", "libckptfs.so"])
def test_the_program_needs_no_library_of_cudas(name):
    needed = subprocess.run(["objdump", "-p", BINARY.parent / name], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and "libcuda" not in needed and "libstdc++" not in needed


@pytest.mark.slow
def test_the_command_for_a_gpu_machine_runs_on_the_emulated_one():
    command = [ROOT / "tests/gpu", "--emulated", "--parameters", "2e6"]
    assert "fold to the host" in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
