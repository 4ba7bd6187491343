"""From a request to the tokens of its prompt."""

import re
import secrets
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.model import TextModel
from inferq_worker.text.picture import Tile, flatten
from inferq_worker.text.prompts.conversation import template_options, to_conversation
from inferq_worker.text.prompts.fitting import Prompt, fitted
from inferq_worker.text.prompts.images import ImageReader
from inferq_worker.text.prompts.template import ChatTemplate

_PIECE_CHARS = 2**14
# A cut between two pieces adds fewer tokens than this.
_CUT_TOKENS = 32
# A text with more characters than this for each token of the context is unlikely to fit.
_CHARS_A_TOKEN = 8


class PromptFormat:
    def __init__(self, model: TextModel, settings: ModelSettings, allowed_networks: Collection[Network] = ()) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._context_tokens = model.engine.context_tokens
        self._longest_token_bytes = max(map(len, vocabulary.pieces))
        self._long_texts = threading.Lock()
        self._system_prompt = settings.system_prompt
        source = settings.chat_template or model.chat_template
        if source and source == settings.chat_template and source.endswith(".jinja"):
            source = Path(source).expanduser().read_text("utf-8-sig")
        self.template = ChatTemplate(source, model.template_variables) if source else None
        self._images = ImageReader(model.vision, allowed_networks) if model.vision else None
        # No user can guess these two, so neither can come from a message.
        self._mark = secrets.token_hex(8)
        self._image_text: str | None = secrets.token_hex(8)
        if model.vision and self.template and self.template.takes_parts:
            placeholder = model.vision.placeholder or self.template.image_mark
        else:
            placeholder = None
        if placeholder:
            self._placeholder, self._image_text = placeholder, None
        else:
            self._placeholder = self._image_text or ""
        spellings = {vocabulary.pieces[token].decode(errors="replace") for token in vocabulary.controls} - {""}
        if self._image_text is None:
            spellings.add(self._placeholder)
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")

    def prompts(
        self, request: ChatRequest | CompletionRequest, owner: str = DEFAULT_OWNER, needed: int = 1, wanted: int = 1
    ) -> list[Prompt]:
        """A prompt must leave `needed` tokens for the answer. One that may be truncated is cut to leave `wanted`."""
        if isinstance(request, ChatRequest):
            urls = [part.image_url for part in request.images]
            layouts = self._images.layouts(urls, owner) if self._images else []
            render = partial(self._chat, layouts=layouts)
            param, prompts = "messages", [fitted(request, render, self._context_tokens - wanted)]
        else:
            param, prompts = "prompt", [Prompt(self._raw(prompt)) for prompt in request.prompt]
        for prompt in prompts:
            if not prompt.tokens:
                raise InferqError("The prompt is empty.", param=param)
            if len(prompt.tokens) + needed > self._context_tokens:
                raise self._too_long(str(len(prompt.tokens)), param)
        return prompts

    def _raw(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            if not all(0 <= token < len(self._vocabulary.pieces) for token in prompt):
                raise InferqError(f"prompt: token ids run from 0 to {len(self._vocabulary.pieces) - 1}", param="prompt")
            return prompt
        with self._tokenising(prompt, "prompt"):
            tokens, start = self._vocabulary.encode(prompt, controls=True), self._vocabulary.start_token
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def _chat(self, request: ChatRequest, layouts: list[list[int | Tile]]) -> Prompt:
        if self.template is None:
            raise InferqError("This model has no chat template. Send it a completion instead.", param="messages")
        messages, tools = to_conversation(request, self.template, self._system_prompt, self._image_text)
        text = self.template.render(*self._escape_controls([messages, tools, template_options(request)]))
        first, *after_images = text.split(self._placeholder)
        if len(after_images) != len(request.images) or (after_images and not self._images):
            raise InferqError("The model's chat template has no place for one of the images.", param="messages")
        prompt, pending = Prompt([], ending=text[-32:]), first
        with self._tokenising(text, "messages"):
            for layout, following in zip(layouts, after_images, strict=True):
                tokens, tiles = flatten(layout)
                # Plain text at the layout's edges is tokenised with its neighbours, as it was in training.
                solid = [n for n, token in enumerate(tokens) if token < 0 or token in self._vocabulary.controls]
                prompt.tokens += (
                    self._encode(pending + self._spell(tokens[: solid[0]])) + tokens[solid[0] : solid[-1] + 1]
                )
                prompt.tiles |= tiles
                pending = self._spell(tokens[solid[-1] + 1 :]) + following
            prompt.tokens += self._encode(pending)
        if prompt.tokens and prompt.tokens[-1] < 0:
            raise InferqError("The prompt ends in an image. Add text after it.", param="messages")
        return prompt

    def _spell(self, tokens: list[int]) -> str:
        return b"".join(self._vocabulary.pieces[token] for token in tokens).decode()

    def _escape_controls(self, value: Any) -> Any:
        """Break every control token's spelling in users' text with a mark, until the template's own are found."""
        if isinstance(value, str):
            self._check_length(len(value), "messages")
            return self._control.sub(lambda found: self._mark.join(found[0]), value)
        if isinstance(value, dict):
            return {self._escape_controls(key): self._escape_controls(item) for key, item in value.items()}
        return [self._escape_controls(item) for item in value] if isinstance(value, list) else value

    def _encode(self, text: str) -> list[int]:
        if self._mark not in text:
            return self._vocabulary.encode(text, controls=True)
        # Splitting on a group alternates between other text and control tokens.
        parts = enumerate(part.replace(self._mark, "") for part in self._control.split(text))
        return [token for n, part in parts for token in self._vocabulary.encode(part, controls=n % 2 == 1)]

    def _check_length(self, characters: int, param: str) -> None:
        if (fewest_tokens := characters // self._longest_token_bytes) >= self._context_tokens:
            raise self._too_long(f"at least {fewest_tokens}", param)

    @contextmanager
    def _tokenising(self, text: str, param: str) -> Iterator[None]:
        """Tokenising takes a hundred times the text's size in memory. So long texts take turns, and one that is far
        too long is refused after as many pieces as fill the context."""
        plain = text.replace(self._mark, "")
        self._check_length(len(plain), param)
        with self._long_texts if len(plain) > _PIECE_CHARS else nullcontext():
            count = 0
            for start in (
                range(0, len(plain), _PIECE_CHARS) if len(plain) > _CHARS_A_TOKEN * self._context_tokens else ()
            ):
                count += len(self._vocabulary.encode(plain[start : start + _PIECE_CHARS], controls=True)) - _CUT_TOKENS
                if count >= self._context_tokens:
                    raise self._too_long(f"at least {count}", param)
            yield

    def _too_long(self, count: str, param: str) -> InferqError:
        message = f"The prompt has {count} tokens, but the context holds {self._context_tokens}, answer included."
        return InferqError(message, "context_length_exceeded", param)
