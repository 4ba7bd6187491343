"""From a request to the tokens of its prompt."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inferq_shared.errors import InferqError
from inferq_shared.requests import ChatRequest, Message, Request
from inferq_worker.engines.base import TextModel


class PromptFormat:
    def __init__(self, model: TextModel) -> None:
        self._vocabulary = model.vocabulary
        self._context_tokens = model.engine.context_tokens
        self._template = _compile(model.chat_template) if model.chat_template else None
        self._variables = model.template_variables
        spellings = sorted(
            {self._vocabulary.pieces[t].decode() for t in self._vocabulary.controls} - {""}, key=len, reverse=True
        )
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def tokens(self, request: Request) -> list[int]:
        if isinstance(request, ChatRequest):
            param, tokens = "messages", self._chat_tokens(request.messages)
        elif isinstance(request.prompt, str):
            self._refuse_if_hopeless(request.prompt, "prompt")
            param, tokens = (
                "prompt",
                self._with_start(self._vocabulary.encode(request.prompt, controls=True)),
            )
        else:
            param, tokens = "prompt", request.prompt
            if not all(0 <= token < len(self._vocabulary.pieces) for token in tokens):
                raise InferqError(f"prompt: token ids run from 0 to {len(self._vocabulary.pieces) - 1}", param=param)
        if not tokens:
            raise InferqError("The prompt is empty.", param=param)
        if len(tokens) >= self._context_tokens:
            raise self._too_long(str(len(tokens)), param)
        return tokens

    def _with_start(self, tokens: list[int]) -> list[int]:
        start = self._vocabulary.start_token
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def _chat_tokens(self, messages: list[Message]) -> list[int]:
        # A control token's spelling in a message is broken by a mark until the template's own have been found.
        mark = f"\ufdd0{secrets.token_hex(8)}"

        def guard(text: str) -> str:
            return self._control.sub(lambda found: mark.join(found[0]), text)

        text = self._render(
            [
                {
                    "role": "system" if message.role == "developer" else message.role,
                    "content": guard("".join(part.text for part in message.content)),
                    **({"name": guard(message.name)} if message.name else {}),
                }
                for message in messages
            ]
        )
        self._refuse_if_hopeless(text.replace(mark, ""), "messages")
        if mark not in text:
            return self._vocabulary.encode(text, controls=True)
        # Splitting on a group alternates between other text and control tokens.
        parts = enumerate(self._control.split(text))
        return [t for n, part in parts for t in self._vocabulary.encode(part.replace(mark, ""), controls=n % 2 == 1)]

    def _render(self, messages: list[dict[str, str]]) -> str:
        if self._template is None:
            raise InferqError("This model has no chat template. Send it a completion instead.", param="messages")
        try:
            return self._template.render(**self._variables, messages=messages, tools=None, add_generation_prompt=True)
        except TemplateError as error:
            raise InferqError(f"The model's chat template refused the messages: {error}", param="messages") from None

    def _refuse_if_hopeless(self, text: str, param: str) -> None:
        """Tokenising takes a hundred times the text's size in memory: skip it for a text that cannot fit."""
        fewest_tokens = len(text) // max(map(len, self._vocabulary.pieces))
        if fewest_tokens >= self._context_tokens:
            raise self._too_long(f"at least {fewest_tokens}", param)

    def _too_long(self, count: str, param: str) -> InferqError:
        message = f"The prompt has {count} tokens, but the context holds {self._context_tokens}, answer included."
        return InferqError(message, "context_length_exceeded", param)


def _compile(source: str) -> Template:
    """Compile a chat template with the options and helpers that transformers gives it."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # {% generation %} marks the assistant's text for training. `with` is a block that likewise does nothing.
    return jinja.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))
