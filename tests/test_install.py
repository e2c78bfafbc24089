"""What `cmake --install` puts in place, used as its users would use it."""

import os
import pty
import re
import select
import subprocess

import pytest
from support import BINARY, ROOT, SAMPLE, assert_weights, output_of

SOURCE = SAMPLE / "checkpoint"
PROGRAM = """
#include <ckptfs.h>
int main(int count, char **arguments)
{
    struct ckptfs_error error;
    struct ckptfs *checkpoint = ckptfs_open(arguments[1], &(struct ckptfs_options){ 0 }, &error);
    return !(count == 3 && checkpoint && ckptfs_export(checkpoint, arguments[2], &error));
}
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", BINARY.parent, "--prefix", folder)
    return folder


@pytest.fixture
def environment(prefix, tmp_path):
    return os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}


def test_pkg_config_builds_a_program(prefix, tmp_path):
    (description,) = prefix.rglob("ckptfs.pc")
    flags = output_of("pkg-config", "--cflags", "--libs", description).split()
    program = tmp_path / "program"
    output_of("cc", "-xc", "-", *flags, f"-Wl,-rpath,{description.parent.parent}", "-o", program, input=PROGRAM)
    output_of(program, SOURCE, tmp_path / "model")
    assert_weights(tmp_path / "model")


def test_cmake_builds_a_program_in_cpp(prefix, tmp_path):
    (tmp_path / "main.cpp").write_text(
        PROGRAM.replace("&(struct ckptfs_options){ 0 }", "&options").replace(
            "error;", "error; ckptfs_options options{};"
        )
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(program CXX)\nfind_package(ckptfs REQUIRED)\n"
        "add_executable(program main.cpp)\ntarget_link_libraries(program ckptfs::ckptfs)\n"
    )
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    output_of(tmp_path / "build/program", SOURCE, tmp_path / "model")
    assert_weights(tmp_path / "model")


def test_library_exports_just_what_the_headers_declare(prefix):
    (library,) = prefix.rglob("libckptfs.so")
    exported = set(output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split())
    headers = "".join(header.read_text() for header in (prefix / "include").glob("*.h"))
    assert exported == set(re.findall(r"^(?!typedef)\w.*?\b(ckptfs_\w+)\(", headers, re.MULTILINE))


def test_man_finds_every_page(prefix):
    for source in (ROOT / "man").glob("*.[1-8].md"):
        name, section, _ = source.name.split(".")
        assert re.search(f"NAME\\s+{name} +- ", output_of("man", "--manpath", prefix / "share/man", section, name))


def test_manual_names_every_option(ckptfs):
    manual = (ROOT / "man/ckptfs.1.md").read_text()
    options = re.findall(r"^  (--[a-z-]+)", ckptfs("--help").stdout.decode(), re.MULTILINE)
    assert len(options) > 20 and [option for option in options if option not in manual] == []


def complete_in_terminal(shell, setup, line, folder, environment):
    """Types a line and a tab, and gives the arguments that the line then has."""
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *shell], stdin=terminal, stdout=terminal, stderr=terminal, cwd=folder, env=environment
    ) as process:
        shown = b""
        try:
            for typed, awaited in (
                (f"{setup}; PS1=READY$((1+1))\n", b"READY2"),
                (f"{line}\t\x01echo GOT$((1+1)) \n", b"GOT2 "),
            ):
                os.write(screen, typed.encode())
                while awaited not in shown or (awaited == b"GOT2 " and b"\n" not in shown.partition(awaited)[2]):
                    assert select.select([screen], [], [], 60)[0], shown
                    shown += os.read(screen, 4096)
        finally:
            process.kill()
    os.close(screen)
    os.close(terminal)
    return shown.partition(b"GOT2 ")[2].decode().splitlines()[0]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    "completed",
    [
        "ckptfs exp|ort",
        "ckptfs export a b --distr|ibuted",
        "ckptfs mount a b --dtype b|f16",
        "ckptfs mount a b --view resume/f|sdp",
        "ckptfs info the-f|ile",
        "ckptfs info a --config the-f|ile",
    ],
)
def test_shells_complete(prefix, environment, tmp_path, shell, completed):
    (tmp_path / "the-file").touch()
    line, share = completed.partition("|")[0], prefix / "share"
    if shell == "fish":
        script = f"source {share}/fish/vendor_completions.d/ckptfs.fish; complete --do-complete '{line}'"
        (offered,) = output_of("fish", "--no-config", "-c", script, cwd=tmp_path, env=environment).splitlines()
        result = line.rpartition(" ")[0] + " " + offered.partition("\t")[0]
    else:
        command, setup = {
            "bash": (["bash", "--norc"], f"source {share}/bash-completion/completions/ckptfs"),
            "zsh": (["zsh", "-f"], f"bindkey -e; fpath+={share}/zsh/site-functions; autoload compinit; compinit -uD"),
        }[shell]
        result = complete_in_terminal(command, setup, line, tmp_path, environment)
    assert result.strip() == completed.replace("|", "")


@pytest.mark.parametrize("kind", ["ckptfs", "fuse.ckptfs"])
def test_fstab_mounts_through_the_helper(prefix, tmp_path, mount_point, kind):
    """In a namespace of its own, where mount(8) finds the installed helpers in /sbin."""
    helpers, folder, table = tmp_path / "sbin", mount_point(), tmp_path / "fstab"
    helpers.mkdir()
    for helper in (prefix / "sbin").iterdir():
        (helpers / helper.name).symlink_to(helper)
    table.write_text(f"{SOURCE} {folder} {kind} defaults,nofail,_netdev,x-systemd.automount,plain,dtype=bf16 0 0\n")
    script = f"""
        mount --bind {helpers} /sbin
        mount --fstab {table} --all --fake
        test -z "$(ls {folder})"
        mount --fstab {table} --all
        trap 'umount {folder}' EXIT
        mount --fstab {table} --all
        grep -c ' {folder} ' /proc/self/mountinfo
        cp -r {folder} {tmp_path}/copy
    """
    assert output_of("unshare", "--map-root-user", "--mount", "sh", "-ec", script) == "1\n"
    assert_weights(tmp_path / "copy")
    assert not (tmp_path / "copy/param_groups").exists()


def test_helper_fails_as_mount_expects(prefix, tmp_path, mount_point):
    helper = prefix / "sbin/mount.ckptfs"
    assert subprocess.run([helper, tmp_path / "absent", mount_point(), "-o", "rw"]).returncode == 32
    assert subprocess.run([helper, SOURCE, mount_point(), "-o", "dtype=int3"]).returncode == 1
