"""From a request to the tokens of its prompt."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from inferq_shared.errors import InferqError, prompt_too_long
from inferq_shared.outbound import Network
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.text.discovery.chat_format import find_chat_format
from inferq_worker.text.markers import Markers
from inferq_worker.text.model import TextModel
from inferq_worker.text.picture import Tile, flatten
from inferq_worker.text.prompts.conversation import Conversation
from inferq_worker.text.prompts.fitting import Prompt, fitted, tokens_to_keep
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
        kept = tokens_to_keep(request, self._context_tokens, needed, wanted)
        if isinstance(request, ChatRequest):
            urls = [part.image_url for part in request.images]
            layouts = self._images.layouts(urls, owner) if self._images else []
            render = partial(self._chat, layouts=layouts, stand_in=stand_in, kept=kept)
            param, prompts = "messages", [fitted(request, render, self._context_tokens - wanted)]
        else:
            param, prompts = "prompt", [self._raw(prompt, kept) for prompt in request.prompt]
        for prompt in prompts:
            if not prompt.tokens:
                raise InferqError("The prompt is empty.", param=param)
            if len(prompt.tokens) + needed > self._context_tokens:
                raise self._too_long(str(len(prompt.tokens)), param)
        return prompts

    def _raw(self, prompt: str | list[int], kept: int | None) -> Prompt:
        if isinstance(prompt, list):
            if not all(0 <= token < len(self._vocabulary.pieces) for token in prompt):
                raise InferqError(f"prompt: token ids run from 0 to {len(self._vocabulary.pieces) - 1}", param="prompt")
            return self._cut(prompt, kept) if kept else Prompt(prompt)
        start = self._vocabulary.start_token

        def encode(text: str) -> list[int]:
            tokens = self._vocabulary.encode(text, controls=True)
            return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

        if kept:
            return self._cut(self._last_tokens(prompt, encode, kept), kept)
        with self._tokenising(prompt, "prompt"):
            return Prompt(encode(prompt))

    def _cut(self, tokens: list[int], kept: int) -> Prompt:
        """To its last tokens. A BOS stays in front, since models are lost without it."""
        if len(tokens) <= kept:
            return Prompt(tokens)
        front = tokens[:1] if tokens[0] == self._vocabulary.start_token and kept > 1 else []
        return Prompt(front + tokens[len(front) - kept :], truncated=True)

    def _last_tokens(self, text: str, encode: Callable[[str], list[int]], kept: int) -> list[int]:
        """The text's first token and at least its last `kept`, from tokenising little more than those."""
        chars = _CHARS_A_TOKEN * (kept + _CUT_TOKENS)
        with self._long_texts if len(text) > _PIECE_CHARS else nullcontext():
            while chars < len(text):
                if len(tokens := encode(text[-chars:])) > kept + _CUT_TOKENS:
                    return encode(text[: self._longest_token_bytes])[:1] + tokens
                chars *= 2
            return encode(text)

    def _rendered(self, request: ChatRequest, conversation: Conversation) -> str:
        if self.chat.template is None:
            raise InferqError("This model has no chat template. Send it a completion instead.", param="messages")
        messages, continues = conversation.spelled(self._image_text), request.continue_final_message
        text = self.chat.template.render(messages, conversation.tools, conversation.options, prompt=not continues)
        if continues and text.count(self.markers.end_mark) != 1:
            message = "continue_final_message: the model's chat template does not show the last message as it is"
            raise InferqError(message, "unsupported_parameter", "continue_final_message")
        return text.partition(self.markers.end_mark)[0] if continues else text

    def _chat(self, request: ChatRequest, layouts: list[list[int | Tile]], stand_in: bool, kept: int | None) -> Prompt:
        # A request cannot have both, but the number may be the model's default.
        kept = None if request.images else kept
        check_text = (lambda _: None) if kept else self._check_text
        conversation = Conversation(request, self.chat, self.markers, check_text, self._system_prompt, stand_in)
        text = self._rendered(request, conversation)
        if kept:
            return replace(
                self._cut(self._last_tokens(text, self.markers.encode, kept), kept), ending=text[-_ENDING_CHARS:]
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
        # Older releases of LiteLLM know only these words for the limit.
        limit = f"this model's maximum context length is {self._context_tokens} tokens, answer included"
        return prompt_too_long(f"It has {count} tokens, and {limit}.", param)
