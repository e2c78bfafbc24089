"""Each stage of ARCHITECTURE.md includes only itself and those before it."""

import re

import pytest
from support import ROOT

# The GPU is one of the engine's two back ends, so those folders are one stage.
STAGES = ["base", "io", "container", "catalog", "format", "transform", "view", "engine gpu", "model", "check", "export"]
POSITIONS = {folder: position for position, stage in enumerate(STAGES) for folder in stage.split()}


def included(folder):
    sources = [path for path in folder.rglob("*") if path.suffix in (".c", ".h", ".cu")]
    assert sources
    return {name for path in sources for name in re.findall(r'^#include ["<](.*)[">]', path.read_text(), re.MULTILINE)}


@pytest.mark.parametrize("folder", sorted(path.name for path in (ROOT / "core").iterdir() if path.is_dir()))
def test_a_stage_knows_only_those_before_it(folder):
    names = included(ROOT / "core" / folder)
    assert not [name for name in names if POSITIONS.get(name.split("/")[0], 0) > POSITIONS[folder] or "fuse" in name]


@pytest.mark.parametrize("folder", ["fs", "tools/cli"])
def test_a_front_end_uses_only_the_public_interface(folder):
    assert not [name for name in included(ROOT / folder) if name.split("/")[0] in POSITIONS or name == "handle.h"]
