"""A request's fields, over the configured defaults."""

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.requests import EmbeddingRequest, RerankRequest
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.protocol.kinds import KINDS

Request = EmbeddingRequest | RerankRequest
_TRUNCATION = {"truncate", "truncate_prompt_tokens"}


class Defaults:
    def __init__(self, kind: Kind, defaults: Json) -> None:
        self._kind = KINDS[kind]
        self._defaults = defaults
        try:
            self.example = self.apply(
                {name: value for name, value in self._kind.example.items() if name != "dimensions"}
            )
        except InferqError as error:
            raise InferqError(f"Bad setting defaults.{error}") from None

    def apply(self, body: Json) -> Request:
        given = {name: value for name, value in body.items() if value is not None}
        # Either field speaks for both, so that `truncate: false` is heard.
        overridden = _TRUNCATION if _TRUNCATION & given.keys() else ()
        kept = {name: value for name, value in self._defaults.items() if name not in overridden}
        request: Request = self._kind.parse(kept | given)
        return request
