from typing import get_args

import pytest

from inferq_shared.protocol.jobs import Kind
from inferq_shared.protocol.kinds import ENDPOINTS, KINDS


def test_every_kind_has_an_entry():
    assert set(KINDS) == set(get_args(Kind))


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_kind_takes_its_own_example_and_a_plain_prompt_at_its_endpoint(kind, stack):
    for request in (kind.example, kind.example | kind.request_for("a prompt")):
        assert ENDPOINTS[kind.endpoint].validate(kind.parse(request)) in KINDS
        assert kind.prompt_of(request)
    assert kind.preview(kind.request_for("a prompt")) == "a prompt"
    assert "post" in stack.http.get("/openapi.json").json()["paths"][kind.endpoint]
