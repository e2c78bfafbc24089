"""Every checkpoint in cases/ gives the live model's answers, or is refused where its case says so."""

import casecheck
import pytest
from support import AS_TRAINED, BINARY, CASES, assert_weights, base_option, facts

ALL = sorted(path.name for path in CASES.iterdir() if path.is_dir())
REFUSED = [name for name in ALL if "refused" in facts(CASES / name)]
SERVED = [name for name in ALL if name not in REFUSED]
KEYS = [(name, *pair) for name in SERVED for pair in facts(CASES / name).get("keys", {}).items()]


@pytest.mark.parametrize("way", ["mount", "export"])
@pytest.mark.parametrize("name", SERVED)
def test_case_gives_the_live_models_weights(name, way):
    case = casecheck.Case(CASES / name, BINARY, export=way == "export")
    assert casecheck.check_master(case)
    assert casecheck.check_hub(case)
    casecheck.check_groups(case)
    casecheck.check_optimizer(case)


@pytest.mark.parametrize(("name", "key", "answer"), KEYS)
def test_key_gives_the_other_model(mount, name, key, answer):
    assert_weights(mount(CASES / name / "checkpoint", "--key", key, *AS_TRAINED), CASES / name / answer)


@pytest.mark.parametrize("command", ["mount", "export"])
@pytest.mark.parametrize("name", REFUSED)
def test_case_is_refused_with_a_cause_and_a_next_step(ckptfs, mount_point, name, command):
    case, folder = CASES / name, mount_point()
    cause, *next_step = ckptfs(command, case / "checkpoint", folder, *base_option(case), status=1).stderr.splitlines()
    assert cause.startswith("ckptfs: ") and "checkpoint" in cause
    assert next_step
    assert not folder.is_mount() and not list(folder.iterdir())
