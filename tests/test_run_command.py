"""`ckptfs run`, with FUSE and without."""

import os
import signal
import subprocess

import casecheck
import pytest
from exporting import find_once, flip_bit
from support import BINARY, RANK_1, SAMPLE, assert_weights, wait_until


def in_namespace(setup):
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]


HIDE_FUSE = "mount --bind /dev/null /dev/fuse"
BOTH_WAYS = pytest.mark.parametrize("prefix", [[], in_namespace(HIDE_FUSE)], ids=["mounted", "exported"])


@pytest.fixture
def start(tmp_path):
    """Starts `ckptfs run`, and at teardown checks that it left nothing in $TMPDIR."""
    temporary = tmp_path / "temporary"
    temporary.mkdir()

    def run(prefix, source, *command):
        return subprocess.Popen(
            [*prefix, BINARY, "run", source, "--", *command],
            env=os.environ | {"TMPDIR": str(temporary)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    yield run
    wait_until(lambda: not os.listdir(temporary))


@BOTH_WAYS
def test_command_gets_a_private_model_and_its_status_is_returned(start, sample, tmp_path, prefix):
    script = 'cp "$0" "$1"; stat -c %a {}/..; exit 7'
    process = start(prefix, sample.parent, "sh", "-c", script, "{}/model.safetensors", tmp_path)
    output, said = process.communicate(timeout=60)
    assert (process.returncode, output) == (7, "700\n"), said
    assert "using its latest checkpoint, checkpoint-2" in said
    assert ("temporary copy" in said) == bool(prefix)
    assert_weights(tmp_path)


@BOTH_WAYS
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)])
def test_signal_ends_the_command_and_leaves_nothing(start, prefix, number, status):
    with start(prefix, SAMPLE / "checkpoint", "sh", "-c", "exec 3<{}/config.json; echo ready; exec cat") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(timeout=60) == status


def test_model_outlasts_a_command_that_handles_the_signal(start, tmp_path):
    script = 'trap "cp {}/model.safetensors $0; exit 0" TERM; echo ready; while :; do sleep 0.05; done'
    with start([], SAMPLE / "checkpoint", "sh", "-c", script, tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(timeout=60) == 0
    assert_weights(tmp_path)


def test_command_does_not_start_without_room_for_the_copy(start):
    prefix = in_namespace(f'{HIDE_FUSE} && mount -t tmpfs -o size=4k tmpfs "$TMPDIR"')
    process = start(prefix, SAMPLE / "checkpoint", "echo", "started")
    output, said = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "")
    assert "but its disk has" in said


def test_command_does_not_start_on_a_copy_that_fails_its_checksum(start, sample):
    weight = casecheck.load(SAMPLE / "expected.safetensors")["model.layers.1.mlp.down_proj.weight"]
    path, offset = find_once(sample.glob("*/*.pt"), weight.data[-16:])
    flip_bit(path, offset)
    process = start(in_namespace(HIDE_FUSE), sample, "echo", "started")
    output, said = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "")
    assert f"{path}: the checksum" in said


def test_failures_before_the_command_keep_their_status(start, sample):
    with start([], sample, "./no-such-command") as process:
        assert process.wait(timeout=60) == 127
    (sample / RANK_1).unlink()
    process = start([], sample, "echo", "started")
    assert process.communicate(timeout=60)[0] == ""
    assert process.returncode == 3
