import pytest

import conformance
from subjects.every import SUBJECTS


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]()


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_an_engine_conforms(subject, check):
    conformance.run(check, subject)
