"""The README's commands and Python examples, as they are typed there.

They run in a namespace with a /mnt of its own. The programs that need a GPU, a network or a cluster are stand-ins:
one that takes a model folder keeps a copy of it, and one that starts tasks starts them here.
"""

import os
import re
import subprocess
import sys

import pytest
from support import BINARY, ROOT, SAMPLE, assert_weights, copy_folder, edit_json

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", README, re.MULTILINE | re.DOTALL)

TAKES_A_MODEL = """#!/bin/sh
for word; do
    [ ! -f "${word#*=}/config.json" ] || exec cp -r --no-preserve=mode "${word#*=}/." "$(mktemp -d taken.XXXXXX)"
done
exit 1
"""
STAND_INS = {
    "bin/lm_eval": TAKES_A_MODEL,
    "bin/vllm": TAKES_A_MODEL,
    "bin/hf": TAKES_A_MODEL,
    "llama.cpp/convert_hf_to_gguf.py": "import os, sys\nos.execvp('vllm', sys.argv)\n",
    "bin/docker": '#!/bin/sh\nwhile [ "$1" != my-image ]; do shift; done\nshift\nexec "$@"\n',
    "bin/srun": """#!/bin/sh -e
export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=$2 SLURM_STEP_NUM_TASKS=$2
shift 2
for task in $(seq 0 $((SLURM_NTASKS - 1))); do SLURM_PROCID=$task "$@"; done
""",
}


@pytest.fixture
def folder(tmp_path):
    """Holds a run whose two checkpoints have the sample's weights."""
    for step in 1, 2:
        checkpoint = copy_folder(SAMPLE / "checkpoint", tmp_path / f"output/checkpoint-{step}")
        edit_json(checkpoint / "trainer_state.json", global_step=step, best_model_checkpoint="output/checkpoint-1")
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return tmp_path


def run(script, folder):
    paths = [folder / "bin", BINARY.parent, os.path.dirname(sys.executable), os.environ["PATH"]]
    result = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-e"],
        input=f"mount -t tmpfs none /mnt; mkdir /mnt/model /mnt/run\n{script}",
        cwd=folder,
        env=os.environ | {"PATH": ":".join(map(str, paths)), "PYTHONPATH": str(BINARY.parent / "python")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def blocks(language):
    return [text for kind, text in BLOCKS if kind == language]


def test_transcript(folder):
    """The README's is of a larger model, so numbers and the run's place may differ."""
    (lines,) = map(str.splitlines, blocks("console"))
    shown = run("\n".join(line[2:] for line in lines if line.startswith("$ ")), folder)
    for line in lines:
        pattern = re.sub(r"\b\d+(\\ MB)?|/runs/smol", ".+", re.escape(line))
        assert line.startswith("$ ") or re.search(f"^{pattern}$", shown, re.MULTILINE), shown


@pytest.mark.parametrize("script", blocks("sh"), ids=lambda script: "-".join(script.split()[:2]))
def test_recipe_gives_the_models_weights(folder, script):
    run(script, folder)
    models = [*folder.glob("taken.*"), *folder.glob("merged*")]
    assert len(models) >= len(re.findall(r"ckptfs (run|export|mount)", script)) > 0
    for model in models:
        assert_weights(model)


def test_python_example(folder):
    (example,) = blocks("python")
    check = f"""
from safetensors.torch import load_file
expected = load_file("{SAMPLE}/hub/model.safetensors")
assert all(model.state_dict()[name].equal(weight) for name, weight in expected.items())
assert rows.equal(expected["model.embed_tokens.weight"][:8])
"""
    (folder / "example.py").write_text(example + check)
    run("python example.py", folder)


def test_every_block_is_run_and_every_page_is_linked():
    assert {kind for kind, _ in BLOCKS} == {"console", "sh", "python"}
    links = set(re.findall(r"\]\(([^)]+)\)", README))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {f"man/{page.name}" for page in (ROOT / "man").glob("*.md")} <= links
