"""`export --distributed`. Tasks that run one after another show that none waits, and fix the order."""

import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from exporting import bytes_read, calls_below, flip_bit, save_flat, storage_offsets, with_fault
from support import BINARY, CASES, SAMPLE, contents


def srun(rank, count=4, step="0"):
    numbers = {"PROCID": rank, "NTASKS": count, "STEP_NUM_TASKS": count, "JOB_ID": 7, "STEP_ID": step}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()} | {"SLURMD_NODENAME": "node"}


def torchrun(rank, count=4):
    return {"RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_RANK": str(rank), "TORCHELASTIC_RUN_ID": "none"}


BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node"}
LAUNCHERS = {
    "srun": srun,
    "srun of part of a job": lambda rank: srun(rank) | {"SLURM_NTASKS": "64"},
    "torchrun under srun": lambda rank: srun(rank // 2, 2) | torchrun(rank),
    "deepspeed under srun": lambda rank: srun(0, 1) | {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_RANK": str(rank)},
    "srun with a stray RANK": lambda rank: srun(rank) | {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0"},
    "Open MPI in a job": lambda rank: BATCH_SCRIPT | {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "4"},
    "Hydra in a job": lambda rank: srun(rank // 2, 2) | {"PMI_RANK": str(rank), "PMI_SIZE": "4"},
    "by hand": lambda rank: {"RANK": str(rank), "WORLD_SIZE": "4"},
}


class Job:
    def __init__(self, ckptfs, export, folder):
        self.ckptfs, self.export, self.log = ckptfs, export, folder / "log"
        self.source, self.target = save_flat(folder / "model.pt"), folder / "out/model"

    def arguments(self, *options):
        return ["export", self.source, self.target, "--distributed", *options]

    def run(self, ranks, *options, launcher=torchrun, status=0):
        return [self.ckptfs(*self.arguments(*options), env=launcher(rank), status=status).stderr for rank in ranks]

    def reset(self):
        shutil.rmtree(self.target.parent, ignore_errors=True)

    def assert_absent(self):
        assert not list(self.target.parent.glob("[!.]*"))

    def assert_whole(self, *options):
        single = self.export(self.source, *options)
        assert contents(self.target) == contents(single)
        assert self.target.stat().st_mode == single.stat().st_mode
        assert os.listdir(self.target.parent) == ["model"]
        shutil.rmtree(single)


@pytest.fixture
def job(ckptfs, export, tmp_path):
    return Job(ckptfs, export, tmp_path)


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_folder_appears_with_the_last_task(job, launcher):
    assert all("share is written" in said for said in job.run([2, 0, 3], launcher=launcher))
    job.assert_absent()
    job.run([1], launcher=launcher)
    job.assert_whole()


@pytest.mark.parametrize(
    ("case", "count", "options"),
    [
        (SAMPLE, 1, []),
        (SAMPLE, 3, ["--param-groups", "--max-shard-size", "20KB"]),
        (SAMPLE, 12, ["--view", "resume/deepspeed"]),
        (CASES / "dcp-w2-zstd", 3, ["--max-shard-size", "20KB"]),
    ],
)
def test_any_folder_and_any_number_of_tasks(job, case, count, options):
    job.source = case / "checkpoint"
    job.run(range(count), *options, launcher=lambda rank: torchrun(rank, count))
    job.assert_whole(*options)


@pytest.mark.parametrize("variables", [{}, BATCH_SCRIPT, srun(0, step="4294967290"), torchrun(4), torchrun("x")])
def test_flag_without_a_task_is_wrong_usage(job, variables):
    assert "--distributed" in job.run([0], launcher=lambda _: variables, status=2)[0]
    assert not job.target.parent.exists()


def test_export_without_the_flag_writes_everything_and_clears_shares(job):
    job.run([0, 1])
    job.ckptfs("export", job.source, job.target, env=srun(1) | torchrun(1))
    job.assert_whole()


def test_tasks_together_read_the_source_once(job):
    reads = [bytes_read(*job.arguments(), env=torchrun(rank)) for rank in range(4)]
    size = job.source.stat().st_size
    assert sum(reads) < 1.05 * size and max(reads) < 0.36 * size


@pytest.mark.parametrize("place", [0, 1_000_000, 3_500_000, (6 << 20) - 1])
def test_checksum_that_straddles_shares(job, place):
    flip_bit(job.source, next(storage_offsets(job.source)) + place)
    job.run(range(3))
    assert f"{job.source}: the checksum" in job.run([3], status=1)[0]
    assert not os.listdir(job.target.parent)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_compressed", [False, True])
def test_dcp_items_within_and_across_shares(job, tmp_path, is_compressed):
    job.source = tmp_path / "dcp"
    extensions = [dcp._extension.ZStandard()] if is_compressed else []
    writer = dcp.FileSystemWriter(job.source, _extensions=extensions)
    state = {name: torch.randint(1 << 31, (size,), dtype=torch.int32) for name, size in [("a", 1000), ("b", 1 << 20)]}
    dcp.save(state, storage_writer=writer, no_dist=True)
    job.run(range(4))
    job.assert_whole()
    path = job.source / "__0_0.distcp"
    for name, passing, failing in [("a", [], 0), ("b", [3, 2, 0], 1)]:
        job.reset()
        offset = path.read_bytes().index(state[name][900:904].numpy().tobytes())
        flip_bit(path, offset)
        job.run(passing)
        assert f"values of {name}" in job.run([failing], status=1)[0]
        job.assert_absent()
        flip_bit(path, offset)


def rewrite_source(job):
    before = job.source.stat()
    save_flat(job.source, seed=1)
    os.utime(job.source, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 3, 1, 0)])
@pytest.mark.parametrize("change", ["source", "options", "count", "job"])
def test_leftovers_of_another_attempt_are_not_used(job, change, order):
    options = ["--strip-prefix", "a."] if change == "options" else []
    job.run([0, 1, 2], *options, launcher=lambda rank: srun(rank, 5 if change == "count" else 4, int(change == "job")))
    (left,) = job.target.parent.glob(".*/*/model.safetensors")
    left.write_bytes(b"?" * left.stat().st_size)
    if change == "source":
        rewrite_source(job)
    job.run(order[:-1], launcher=srun)
    job.assert_absent()
    job.run(order[-1:], launcher=srun)
    job.assert_whole()


def test_restart_in_which_the_folder_appears_before_most_tasks_start(job):
    job.run([0, 1, 2])
    job.run([3, 0, 1, 2])
    job.assert_whole()


@pytest.mark.parametrize("change", ["byte", "extra file", "source"])
def test_other_folder_is_not_taken_for_the_result(job, change):
    job.run(range(4))
    if change == "byte":
        flip_bit(job.target / "model.safetensors", 500)
    elif change == "source":
        rewrite_source(job)
    else:
        (job.target / "notes").write_text("mine")
    before = contents(job.target.parent)
    assert "is not empty" in job.run([0], status=1)[0]
    assert contents(job.target.parent) == before and os.listdir(job.target.parent) == ["model"]


def test_tasks_that_see_different_sources_fail(job):
    job.run([0, 1])
    rewrite_source(job)
    job.run([2])
    assert "saw different source files or options" in job.run([3], status=1)[0]
    job.assert_absent()
    job.run(range(4))
    job.assert_whole()


@pytest.mark.parametrize("rounds", [8, pytest.param(300, marks=pytest.mark.slow)])
def test_tasks_that_start_and_finish_at_once(job, rounds):
    job.source = SAMPLE / "checkpoint"
    for turn in range(rounds):
        job.reset()
        job.run(range(turn % 4 * 2), launcher=partial(srun, count=8, step=turn // 4 % 2))
        tasks = [
            subprocess.Popen([BINARY, *job.arguments()], env=srun(rank, 8), stderr=subprocess.PIPE, text=True)
            for rank in range(8)
        ]
        said = [task.communicate(timeout=60)[1] for task in tasks]
        assert [task.returncode for task in tasks] == [0] * 8, said
        assert sum("share is written" not in each for each in said) == 1
        job.assert_whole()


@pytest.mark.parametrize("fault", ["signal=KILL", "error=EIO"])
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_last_task_is_killed_or_fails_at_each_call(job, fault, stride):
    job.source = SAMPLE / "checkpoint"
    expected = contents(job.export(job.source))

    def run(*ranks):
        job.run(ranks, launcher=lambda rank: torchrun(rank, 2))

    run(0)
    for call in calls_below(job.target.parent, job.log, job.arguments(), env=torchrun(1, 2))[::stride]:
        job.reset()
        run(0)
        result = with_fault(job.log, job.arguments(), call, fault, env=torchrun(1, 2))
        assert result.returncode in (0, 1, -9), result.stderr
        assert contents(job.target) == expected if job.target.exists() else result.returncode, call
        run(1, 0)
        assert contents(job.target) == expected and os.listdir(job.target.parent) == ["model"], call


KILL_TASK_1_ONCE = """
    if [ "$OMPI_COMM_WORLD_RANK$RANK" = 1 ] && mkdir "$0" 2>/dev/null; then
        exec strace -o "$0/log" -e inject=pwrite64:signal=KILL:when=2 "$@"
    fi
    exec "$@"
"""


def launch(job, launcher, flag):
    command = [*launcher, "sh", "-c", KILL_TASK_1_ONCE, flag, BINARY, *job.arguments("--threads", "1")]
    variables = {name: os.environ[name] for name in ("PATH", "HOME")}
    return subprocess.run(["timeout", "200", *command], capture_output=True, text=True, env=variables)


def mpirun_command():
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "4"]


def torchrun_command():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(server.getsockname()[1])]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", *address, "--no-python"]


@pytest.mark.parametrize("command", [mpirun_command, pytest.param(torchrun_command, marks=pytest.mark.slow)])
def test_real_launcher_loses_a_task_and_runs_again(job, tmp_path, command):
    assert launch(job, command(), tmp_path / "killed").returncode
    assert "killed by SIGKILL" in (tmp_path / "killed/log").read_text()
    job.assert_absent()
    result = launch(job, command(), tmp_path / "killed")
    assert result.returncode == 0, result.stderr
    job.assert_whole()


def test_torchrun_restarts_after_losing_a_task(job, tmp_path):
    result = launch(job, [*torchrun_command(), "--max-restarts", "1"], tmp_path / "killed")
    assert result.returncode == 0, result.stderr
    assert "killed by SIGKILL" in (tmp_path / "killed/log").read_text()
    job.assert_whole()
