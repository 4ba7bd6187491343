"""A model's values for the fields that a request leaves out."""

from collections.abc import Mapping
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import CHAT, KINDS
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest


class Defaults:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        try:
            # Its `stop` ends a chat's turn, and so holds beside a request's own. It is not applied here.
            self.example = CHAT.parse({"messages": [{"role": "user", "content": ""}], **fields})
        except InferqError as error:
            raise InferqError(f"Bad setting defaults.{error}") from None
        self._values = {name: getattr(self.example, name) for name in self.example.model_fields_set - {"stop"}}
        # Completions give this field another meaning.
        if self._values.keys() & {"logprobs", "top_logprobs"}:
            raise InferqError("Bad setting defaults.logprobs: only a request can ask for them")

    def request_of(self, job: Job, body: Json) -> ChatRequest | CompletionRequest:
        request = KINDS[job.kind].parse(body)
        assert isinstance(request, ChatRequest | CompletionRequest)
        unset = type(request).model_fields.keys() - request.model_fields_set
        return request.model_copy(update={name: value for name, value in self._values.items() if name in unset})
