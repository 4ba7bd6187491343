"""From a job's request to the requests for its answers."""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.text.messages import Part, TextPart
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.server.bodies import Bodies
from inferq_worker.engines.server.call import Blocks
from inferq_worker.engines.server.messages import prepare_messages
from inferq_worker.engines.server.prefixes import blocks_of
from inferq_worker.text.defaults import Defaults

# A picture counts as this many digests of text: about 250 tokens.
_DIGESTS_A_PICTURE = 16


@dataclass
class Plan:
    # Each prompt's n answers in turn.
    answers: list[tuple[ChatRequest | CompletionRequest, Blocks]]
    answer_key: str | None


class Planner:
    """Any thread may call it."""

    def __init__(self, bodies: Bodies, settings: ModelSettings, allowed_networks: Collection[Network]) -> None:
        self._bodies = bodies
        self._defaults = Defaults(settings.defaults)
        self._system_prompt = settings.system_prompt
        self._allowed_networks = allowed_networks
        # Nothing says which weights a server has, so answers are reused only within this worker's life.
        self._identity = secrets.token_hex()
        bodies.require_supported(self._defaults.example)

    def plan(self, job: Job, body: Json) -> Plan:
        request = self._defaults.request_of(job, body)
        self._bodies.require_supported(request)
        prompts: list[ChatRequest | CompletionRequest]
        if isinstance(request, ChatRequest):
            request.stop = [*request.stop, *self._defaults.example.stop]
            prompts = [request := prepare_messages(request, self._system_prompt, self._allowed_networks)]
        else:
            prompts = [request.model_copy(update={"prompt": [prompt]}) for prompt in request.prompt]
        answers: list[tuple[ChatRequest | CompletionRequest, Blocks]] = []
        for prompt in prompts:
            blocks = blocks_of(job.owner, _text_of(prompt))
            for _ in range(request.n):
                seed = None if request.seed is None else request.seed + len(answers)
                answers.append((prompt.model_copy(update={"seed": seed}), blocks))
        # An unset field is not inferq's default: the server has its own.
        facts = request.model_dump_json(exclude={"stream", "stream_options", "cache"}, exclude_unset=True)
        key = hashlib.sha256(repr((self._identity, job.owner, facts)).encode()).hexdigest()
        return Plan(answers, key if request.is_reusable else None)


def _text_of(request: ChatRequest | CompletionRequest) -> str:
    """In about the order and the length in which the model reads it."""
    if isinstance(request, CompletionRequest):
        return str(request.prompt[0])
    turns = (message.role + "".join(map(_part_text, message.content)) for message in request.messages)
    return "".join([*(function.model_dump_json() for function in request.callable_functions), *turns])


def _part_text(part: Part) -> str:
    if isinstance(part, TextPart):
        return part.text
    return hashlib.sha256(part.image_url.url.encode()).hexdigest() * _DIGESTS_A_PICTURE
