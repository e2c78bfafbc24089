"""The wheel, a git URL and the .deb, each installed outside the checkout and made to load a real checkpoint."""

import os
import shutil
import sys
import sysconfig

import pytest
from support import BINARY, ROOT, SAMPLE, assert_weights, copy_folder, output_of

LOAD = """
import sys, ckptfs
assert ckptfs.__file__.startswith(sys.prefix)
ckptfs.export("checkpoint", "by-python")
"""


def install_and_load(requirement, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    settings = {"cwd": folder, "env": environment, "timeout": 1200}
    copy_folder(SAMPLE / "checkpoint", folder / "checkpoint")
    output_of(sys.executable, "-m", "venv", "venv", **settings)
    output_of("venv/bin/pip", "install", requirement, **settings)
    output_of("venv/bin/python", "-c", LOAD, **settings)
    output_of("venv/bin/ckptfs", "run", "checkpoint", "--", "cp", "-r", "{}/.", "by-command", **settings)
    assert_weights(folder / "by-python")
    assert_weights(folder / "by-command")
    (package,) = folder.glob("venv/lib/*/site-packages/ckptfs")
    assert (package / "py.typed").exists()
    return package


@pytest.mark.slow
def test_wheel_needs_only_glibc(tmp_path):
    output_of(ROOT / "tools/wheel", tmp_path, timeout=1200)
    (wheel,) = tmp_path.glob(f"ckptfs-*-py3-none-manylinux_*_{sysconfig.get_platform().split('-')[-1]}.whl")
    package = install_and_load(wheel, tmp_path)
    for binary in "ckptfs", "libckptfs.so":
        found = [line.split() for line in output_of("ldd", package / binary).splitlines() if "=>" in line]
        from_system = {name.partition(".")[0] for name, _, path, *_ in found if not path.startswith(str(tmp_path))}
        assert from_system <= {"libc", "libm", "libz", "libpthread", "libdl", "librt"}


@pytest.mark.slow
def test_git_url(tmp_path):
    install_and_load(f"git+file://{ROOT}", tmp_path)


@pytest.mark.skipif(not shutil.which("dpkg"), reason="only Debian and its kin can make a .deb")
def test_deb(tmp_path):
    output_of("cpack", "--config", BINARY.parent / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("ckptfs_*.deb")
    assert "fuse3," in output_of("dpkg-deb", "--field", package, "Depends")
    output_of("dpkg-deb", "--extract", package, tmp_path / "root")
    assert (tmp_path / "root/usr/share/man/man1/ckptfs.1.gz").exists()
    assert (tmp_path / "root/usr/share/zsh/vendor-completions/_ckptfs").exists()
    assert (tmp_path / "root/usr/sbin/mount.ckptfs").samefile(tmp_path / "root/usr/bin/ckptfs")
    output_of(tmp_path / "root/usr/bin/ckptfs", "export", SAMPLE / "checkpoint", tmp_path / "model")
    assert_weights(tmp_path / "model")
