"""Inputs that are token ids. They do not say whose they are, and the wrong vocabulary gives a well-formed vector."""

import threading
from concurrent.futures import Future
from typing import Any

from inferq_shared.errors import InferqError, describe
from inferq_shared.protocol.embedding.requests import EmbeddingRequest
from inferq_worker.embedding.model import Frame

# The models whose ids are of cl100k_base. LangChain sends such ids under any other name too.
_OPENAI_MODELS = ("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002")
# In cl100k_base, the ids below this are single ASCII characters, with which a text may well begin and end.
_ASCII_IDS = 94
# tiktoken downloads a vocabulary once, and sets no time limit on that.
_LOADING_S = 30
_SEND_TEXT = "Send text: in LangChain, set check_embedding_ctx_length=False."


def resolve_inputs(request: EmbeddingRequest, frame: Frame | None) -> list[str] | list[list[int]]:
    """Texts, or the model's own ids. `frame` is None if the model's special tokens are not known."""
    inputs: list[Any] = request.inputs
    if isinstance(inputs[0], str) or request.token_encoding == "model":
        return inputs
    if not request.token_encoding and frame and all(_is_framed(tokens, frame) for tokens in inputs):
        return inputs
    if request.token_encoding or request.model in _OPENAI_MODELS:
        return _decoded(inputs)
    raise InferqError(
        f"input: these token ids may be tiktoken's or the model's own. {_SEND_TEXT} "
        'Or set token_encoding to "cl100k_base" or "model", in the request or in the model\'s defaults.',
        param="input",
    )


def _is_framed(tokens: list[int], frame: Frame) -> bool:
    before, after = list(frame.before), list(frame.after)
    distinctive = before and after and min(before + after) >= _ASCII_IDS
    return bool(distinctive) and tokens[: len(before)] == before and tokens[-len(after) :] == after


def _decoded(inputs: list[list[int]]) -> list[str]:
    encoding = _load_encoding()
    try:
        return [encoding.decode(tokens) for tokens in inputs]
    except KeyError:
        raise InferqError("input: it holds an id that cl100k_base lacks", param="input") from None


def _load_encoding() -> Any:
    loaded: Future[Any] = Future()

    def load() -> None:
        try:
            import tiktoken

            loaded.set_result(tiktoken.get_encoding("cl100k_base"))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    try:
        return loaded.result(_LOADING_S)
    except Exception as error:
        raise InferqError(
            f"input: these are tiktoken's ids, and the worker cannot load cl100k_base ({describe(error)[:200]}). "
            f"{_SEND_TEXT} Or give the worker a TIKTOKEN_CACHE_DIR that holds it.",
            param="input",
        ) from None
