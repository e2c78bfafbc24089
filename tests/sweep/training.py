"""Train tiny models under random DeepSpeed and FSDP set-ups, and compare ckptfs with the live models.

Generating needs the libraries under test, a C++ compiler and numactl. Make one environment with the
newest releases and one with old ones (Python 3.11):

    uv venv -p 3.11 venv-new
    uv pip install -p venv-new torch deepspeed transformers accelerate ninja setuptools
    uv venv -p 3.11 venv-old
    uv pip install -p venv-old torch==2.3.1 deepspeed==0.15.4 transformers==4.44.2 accelerate==1.6.0 \\
        'numpy<2' ninja 'setuptools<80'

    venv-new/bin/python tests/sweep/training.py generate sweep/new --seed 1
    venv-old/bin/python tests/sweep/training.py generate sweep/old --seed 2

A run that is stopped carries on where it was. Comparing needs only Python:

    python3 tests/sweep/training.py compare build/ckptfs sweep/new sweep/old

It prints every refusal and every wrong answer, then totals by library version, and fails unless each
combination is right or refused.
"""

import argparse
import os
import sys
from pathlib import Path

from combinations import draw

TESTS = Path(__file__).resolve().parent.parent


def run_generate(args: argparse.Namespace) -> bool:
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")  # read at import
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "torch_extensions")))  # one per torch
    from generate import generate

    return generate([draw(args.seed, index) for index in args.only or range(args.count)], args.out.resolve())


def run_compare(args: argparse.Namespace) -> bool:
    from compare import compare

    if not args.ckptfs.is_file():
        raise SystemExit(f"{args.ckptfs} does not exist: build it first")
    folders = [path.parent for root in args.folders for path in sorted(root.glob(f"{args.match}/checkpoint"))]
    return compare(args.ckptfs.resolve(), folders, args.checks.split(","))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    generate = commands.add_parser("generate", help="train, and write one case folder for each combination")
    generate.add_argument("out", type=Path)
    generate.add_argument("--seed", type=int, default=1)
    generate.add_argument("--count", type=int, default=72)
    generate.add_argument("--only", type=int, nargs="+", metavar="INDEX", help="just these combinations")
    generate.set_defaults(run=run_generate)
    compare = commands.add_parser("compare", help="export each case with ckptfs, and judge the result")
    compare.add_argument("ckptfs", type=Path)
    compare.add_argument("folders", type=Path, nargs="+")
    compare.add_argument("--match", default="*", metavar="GLOB", help="just the cases with such a name")
    compare.add_argument("--checks", default="master,hub,groups", help="of those in tests/casecheck.py")
    compare.set_defaults(run=run_compare)
    args = parser.parse_args()
    sys.path += [str(TESTS), str(TESTS / "generators")]
    return 0 if args.run(args) else 1


if __name__ == "__main__":
    sys.exit(main())
