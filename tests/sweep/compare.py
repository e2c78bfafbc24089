"""Judges ckptfs on generated cases: right, refused or WRONG."""

import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from casecheck import CHECKS, Case, Mismatch, Refused

VERDICTS = RIGHT, REFUSED, WRONG, UNTRAINED = "right", "refused", "WRONG", "not trained"  # in rising order of concern


def judge(case: Case, check: str) -> tuple[str, str]:
    try:
        CHECKS[check](case)
    except Refused as refusal:
        # A crash or a silent failure is no refusal.
        explained = refusal.status in (1, 3) and refusal.message.strip()
        return (REFUSED, refusal.message.strip()) if explained else (WRONG, str(refusal))
    except (Mismatch, OSError, ValueError, subprocess.TimeoutExpired) as fault:
        return WRONG, str(fault)
    return RIGHT, ""


def judge_case(case: Case, checks: list[str]) -> str:
    """Prints each distinct finding, and returns the worst verdict."""
    findings = defaultdict(list)
    for check in checks:
        findings[judge(case, check)].append(check)
    for (verdict, message), names in findings.items():
        if verdict != RIGHT:
            print(f"{verdict} {case.folder} ({', '.join(names)}):", *message.splitlines(), sep="\n    ", flush=True)
    return max((verdict for verdict, _ in findings), key=VERDICTS.index)


def untied_bert_bias(case: Case) -> list[str]:
    """transformers 4 drops this tied bias even from an untied BERT, which transformers 5 then leaves at zero."""
    bias, weight = "cls.predictions.decoder.bias", "cls.predictions.decoder.weight"
    tied = {name for names in case.tied for name in names}
    return [bias] if bias in tied and weight not in tied else []


def compare(ckptfs: Path, folders: Iterable[Path], checks: list[str]) -> bool:
    """Returns whether there were cases, and every one was right or refused."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for folder in folders:
        if (folder / "case.json").exists():
            case = Case(folder, ckptfs, export=True)
            case.also_kept = untied_bert_bias(case)
            totals[case.facts["producer"]][judge_case(case, checks)] += 1
        else:
            print(f"{UNTRAINED} {folder}")
            totals[str(folder.parent)][UNTRAINED] += 1
    overall = sum(totals.values(), Counter())
    for label, counts in [*sorted(totals.items()), ("all", overall)]:
        shown = [verdict for verdict in VERDICTS if verdict != UNTRAINED or counts[verdict]]
        print(f"{label}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in shown)}")
    return bool(overall) and not overall[WRONG] and not overall[UNTRAINED]
