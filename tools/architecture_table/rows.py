"""Spells surveys as rows of C, in the layout of core/transform/hub/tables.h."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

Survey = dict[str, Any]


def words(items: Iterable[str]) -> str:
    items = list(items)
    if any(" " in item for item in items):
        raise ValueError(f"a list cannot hold a space: {items}")
    return json.dumps(" ".join(items))


def changes(surveys: list[Survey], table: str) -> Iterator[tuple[str, int, Any]]:
    """Each name, with each release in which its entry is new or other than before. A removed one is None."""
    for name in sorted({name for survey in surveys for name in survey[table]}):
        previous = None
        for release, survey in enumerate(surveys):
            entry = survey[table].get(name)
            if entry != previous:
                yield name, release, entry
            previous = entry


def class_row(name: str, release: int, facts: dict[str, Any]) -> str:
    fields = [str(release), *map(json.dumps, (name, facts["type"], facts["prefix"]))]
    if "holds" in facts:
        fields += [
            words(facts["holds"]),
            words(":".join(part) for part in facts["parts"]),
            words(facts["roles"]),
            words(side for tie in facts["ties"] for side in tie),
            facts["tie_default"],
            json.dumps(facts["has_optional_ties"]),
            json.dumps(facts["has_unknown_ties"]),
            words(facts["unsaved"]),
        ]
        while len(fields) > 5 and fields[-1] in ('""', "TIES_OFF", "false"):
            fields.pop()
    return f"{{{','.join(fields)}}},"


def class_rows(surveys: list[Survey]) -> Iterator[str]:
    """What an older release showed of a class stands where a newer one could not build it."""
    built = set()
    for name, release, facts in changes(surveys, "classes"):
        if facts and ("holds" in facts or name not in built):
            yield class_row(name, release, facts)
            built.add(name)


def rule_rows(surveys: list[Survey]) -> Iterator[str]:
    first_owners: dict[str, str] = {}
    for owner, release, rules in changes(surveys, "rules"):
        name = json.dumps(owner)
        first_owner = first_owners.setdefault(json.dumps([release, rules]), owner)
        if not rules:
            yield f"{{{release},RULE_NONE,{name}}},"
        elif first_owner != owner:
            yield f"{{{release},RULE_SAME_AS,{name},.steps={json.dumps(first_owner)}}},"
        else:
            for rule in rules:
                ways = ",".join(f"{{{words(patterns)},{words(targets)}}}" for patterns, targets in rule["ways"])
                yield f"{{{release},{rule['kind']},{name},{{{ways}}},{json.dumps(rule['steps'])}}},"


def release_rows(surveys: list[Survey]) -> Iterator[str]:
    return (f"{json.dumps(survey['version'])}," for survey in surveys)
