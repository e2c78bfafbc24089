"""Compares ckptfs's default view with save_pretrained, for a tiny model of each architecture.

    python tests/sweep/hub_names.py generate FOLDER [--all] [CLASS ...]     needs torch and transformers
    python tests/sweep/hub_names.py compare build/ckptfs FOLDER

The classes are those that transformers' conversion table covers and some common others, or with --all every one.
Each is exported with only its config, and where transformers can reload the tiny model, also with --base and
from a checkpoint that has the Hub's names already.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
import casecheck  # noqa: E402

COMMON_TYPES = """
    albert bart bert bloom clip codegen cohere cohere2 convnext dbrx deberta-v2 distilbert electra falcon falcon_h1
    florence2 gemma gemma2 gemma3_text gemma3n gemma4 glm4 gpt2 gpt_bigcode gpt_neo gpt_oss gptj granite idefics3
    llama llama4 m2m_100 mamba mamba2 marian mbart mistral modernbert mpt mt5 olmo2 olmo3 opt pegasus phi phi3 qwen2
    qwen3 qwen3_5 qwen3_5_moe qwen3_vl resnet roberta siglip smollm3 smolvlm stablelm starcoder2 t5 vit wav2vec2
    whisper xlm-roberta xlnet vision-encoder-decoder
""".split()  # noqa: SIM905
VERDICTS = SAME, NOTED, REFUSED, WRONG = "same", "kept a tied copy and said so", "refused", "WRONG"
UNBUILT = "could not be built or saved"


def generate(root: Path, names: list[str], takes_all: bool) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable()
    import tiny_models
    import transformers
    from architecture_table.classes import model_classes
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    transformers.logging.disable_progress_bar()
    wanted = set(names) or {*_build_checkpoint_conversion_mapping(), *COMMON_TYPES}
    for model_class in model_classes():
        name, folder = model_class.__name__, root / model_class.__name__
        is_wanted = takes_all or {name, getattr(model_class.config_class, "model_type", "")} & wanted
        if not is_wanted or not hasattr(transformers, name) or folder.exists():
            continue
        folder.mkdir(parents=True)
        try:
            model = tiny_models.build(model_class)
            tiny_models.save_again(model, tiny_models.save_case(model, folder))
        except Exception as failure:
            shutil.rmtree(folder)
            folder.mkdir()
            (folder / "failure.txt").write_text(repr(failure))


def describe_difference(got: casecheck.Tensors, want: casecheck.Tensors) -> str:
    try:
        casecheck.compare(got, want, [])
    except casecheck.Mismatch as mismatch:
        return str(mismatch)
    return ""


def changed_settings(served: Path, saved: Path) -> list[str]:
    def load(folder: Path) -> dict:
        text = (folder / "config.json").read_text() if (folder / "config.json").exists() else "{}"
        return json.loads(text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if not k.endswith("dtype")})

    got, want = load(served), load(saved)
    return [key for key in want if repr(got.get(key)) != repr(want[key])]


def judge(ckptfs: Path, case: Path, answer: Path, *options: str | Path) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        served = Path(scratch) / "model"
        command = [ckptfs, "export", case / "checkpoint", served, *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if result.returncode:
            cause = result.stderr.replace(str(case), "")
            model_type = json.loads((case / "checkpoint/config.json").read_text())["model_type"]
            is_explained = result.returncode == 1 and (case.name in cause or model_type in cause)
            return (REFUSED if is_explained else WRONG), cause.strip()
        got, want = (casecheck.load(folder / "model.safetensors") for folder in (served, answer))
        notes = " ".join(json.loads(subprocess.check_output([ckptfs, "info", "--json", case / "checkpoint"]))["notes"])
        if changed := changed_settings(served, answer if not options else case / "hub"):
            return WRONG, f"config.json differs in {changed[:3]}. {notes}"
    difference = describe_difference(got, want)
    if "save_pretrained drops may be kept" in notes:
        return (
            WRONG if any(got.get(name) != want[name] for name in want) else NOTED if difference else SAME
        ), difference
    return (WRONG, f"{difference} {notes}") if difference or notes else (SAME, "")


def judge_as_older(ckptfs: Path, case: Path) -> tuple[str, str]:
    """transformers 4 trained under the Hub's names, and then nothing is to be done to them."""
    with tempfile.TemporaryDirectory() as scratch:
        older = Path(scratch) / case.name
        (older / "checkpoint").mkdir(parents=True)
        shutil.copy(case / "hub/config.json", older / "checkpoint")
        shutil.copy(case / "hub/model.safetensors", older / "checkpoint/trained.safetensors")
        return judge(ckptfs, older, case / "hub")


def judge_case(ckptfs: Path, case: Path) -> tuple[str, str]:
    if (case / "failure.txt").exists():
        return UNBUILT, (case / "failure.txt").read_text()[:150]
    findings = [judge(ckptfs, case, case / "hub")]
    if (case / "again").exists():
        findings.append(judge(ckptfs, case, case / "again", "--base", case / "hub"))
        findings.append(judge_as_older(ckptfs, case))
    return max(findings, key=lambda finding: VERDICTS.index(finding[0]))


def compare(ckptfs: Path, root: Path) -> bool:
    counts: Counter[str] = Counter()
    for case in sorted(root.iterdir()):
        verdict, message = judge_case(ckptfs, case)
        counts[verdict] += 1
        if verdict != SAME:
            print(f"{verdict}: {case.name}: {message}", flush=True)
    print(f"{counts.total()} classes:", ", ".join(f"{counts[verdict]} {verdict}" for verdict in (*VERDICTS, UNBUILT)))
    print(len(list(root.glob("*/again"))), "were also compared with --base, and from the Hub's names")
    return counts[SAME] > 0 and not counts[WRONG]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    generator, comparer = commands.add_parser("generate"), commands.add_parser("compare")
    generator.add_argument("folder", type=Path)
    generator.add_argument("names", nargs="*", help="classes or model types")
    generator.add_argument("--all", action="store_true")
    comparer.add_argument("ckptfs", type=Path)
    comparer.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.command == "compare":
        return int(not compare(args.ckptfs.resolve(), args.folder.resolve()))
    generate(args.folder, args.names, args.all)
    return 0


if __name__ == "__main__":
    sys.exit(main())
