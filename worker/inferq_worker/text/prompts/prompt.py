"""From a request to the tokens of its prompt."""

import secrets
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.discovery.chat_format import find_chat_format
from inferq_worker.text.markers import Markers
from inferq_worker.text.model import TextModel
from inferq_worker.text.picture import Tile, flatten
from inferq_worker.text.prompts.conversation import Conversation
from inferq_worker.text.prompts.fitting import Prompt, fitted
from inferq_worker.text.prompts.images import ImageReader

_PIECE_CHARS = 2**14
# A cut between two pieces adds fewer tokens than this.
_CUT_TOKENS = 32
# A text with more characters than this for each token of the context is unlikely to fit.
_CHARS_A_TOKEN = 8
_ENDING_CHARS = 128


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
        self.chat = find_chat_format(source, model.template_variables, model.response_template, vocabulary)
        self._images = ImageReader(model.vision, allowed_networks) if model.vision else None
        template = self.chat.template
        placeholder = None
        if model.vision and template and template.takes_parts:
            placeholder = model.vision.placeholder or template.image_mark
        # No user can guess it, so it cannot come from a message.
        self._placeholder = placeholder or secrets.token_hex(8)
        self._image_text = None if placeholder else self._placeholder
        self.markers = Markers(vocabulary, self.chat.text, placeholder)

    def prompts(
        self,
        request: ChatRequest | CompletionRequest,
        owner: str = DEFAULT_OWNER,
        needed: int = 1,
        wanted: int = 1,
        stand_in: bool = False,
    ) -> list[Prompt]:
        """A prompt must leave `needed` tokens for the answer. One that may be truncated is cut to leave `wanted`.

        `stand_in`: tools and calls are spelled out in the Hermes format, even if the model has its own.
        """
        if isinstance(request, ChatRequest):
            urls = [part.image_url for part in request.images]
            layouts = self._images.layouts(urls, owner) if self._images else []
            render = partial(self._chat, layouts=layouts, stand_in=stand_in)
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

    def _chat(self, request: ChatRequest, layouts: list[list[int | Tile]], stand_in: bool) -> Prompt:
        if self.chat.template is None:
            raise InferqError("This model has no chat template. Send it a completion instead.", param="messages")
        conversation = Conversation(request, self.chat, self.markers, self._check_text, self._system_prompt, stand_in)
        text = self.chat.template.render(
            conversation.spelled(self._image_text), conversation.tools, conversation.options
        )
        first, *after_images = text.split(self._placeholder)
        if len(after_images) != len(request.images) or (after_images and not self._images):
            raise InferqError("The model's chat template has no place for one of the images.", param="messages")
        layouts = [layouts[n] for n in conversation.image_order]
        prompt, pending = Prompt([], ending=text[-_ENDING_CHARS:]), first
        with self._tokenising(text, "messages"):
            for layout, following in zip(layouts, after_images, strict=True):
                tokens, tiles = flatten(layout)
                # Plain text at the layout's edges is tokenised with its neighbours, as it was in training.
                solid = [n for n, token in enumerate(tokens) if token < 0 or token in self._vocabulary.controls]
                prompt.tokens += (
                    self.markers.encode(pending + self._spell(tokens[: solid[0]])) + tokens[solid[0] : solid[-1] + 1]
                )
                prompt.tiles |= tiles
                pending = self._spell(tokens[solid[-1] + 1 :]) + following
            prompt.tokens += self.markers.encode(pending)
        if prompt.tokens and prompt.tokens[-1] < 0:
            raise InferqError("The prompt ends in an image. Add text after it.", param="messages")
        return prompt

    def _spell(self, tokens: list[int]) -> str:
        return b"".join(self._vocabulary.pieces[token] for token in tokens).decode()

    def _check_text(self, text: str) -> None:
        self._check_length(len(text), "messages")

    def _check_length(self, characters: int, param: str) -> None:
        if (fewest_tokens := characters // self._longest_token_bytes) >= self._context_tokens:
            raise self._too_long(f"at least {fewest_tokens}", param)

    @contextmanager
    def _tokenising(self, text: str, param: str) -> Iterator[None]:
        """Tokenising takes a hundred times the text's size in memory. So long texts take turns, and one that is far
        too long is refused after as many pieces as fill the context."""
        plain = self.markers.unescape(text)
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
