"""How a caller says when a file is to be deleted."""

from typing import Annotated, Literal

from pydantic import Field

from inferq_shared.protocol.body import Body

_LONGEST_LIFETIME_S = 10 * 365 * 24 * 3600

Anchor = Literal["created_at"]
LifetimeSeconds = Annotated[int, Field(ge=1, le=_LONGEST_LIFETIME_S)]


class ExpiresAfter(Body):
    anchor: Anchor = "created_at"
    seconds: LifetimeSeconds
