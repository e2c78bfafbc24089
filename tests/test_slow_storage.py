"""Storage that keeps readers waiting turns prefetching on, which must change no byte."""

import casecheck
import pytest
from support import BINARY, CASES, facts, output_of

SERVED = sorted(path.parent.name for path in CASES.glob("*/case.json") if "refused" not in facts(path.parent))
MICROSECONDS = 300


@pytest.mark.parametrize("name", SERVED)
def test_case_gives_the_live_models_weights(mount_point, name):
    far = mount_point()
    output_of(BINARY.with_name("slow-fuse"), MICROSECONDS, CASES / name, far)
    assert casecheck.check_master(casecheck.Case(far, BINARY, export=True))
