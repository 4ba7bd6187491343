"""What a completion reports of its own prompt: its text, and its tokens' log probabilities."""

import codecs
from itertools import accumulate

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_shared.protocol.text.results import top_logprobs
from inferq_worker.text.decoding.choices import Rounds
from inferq_worker.text.decoding.logprobs import PromptScores, spelling
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.model import Logits, Vocabulary
from inferq_worker.text.shortlist import Shortlist


class Scorer(Scheduled):
    """Reads all of a prompt but its last token, which is just the prefix that the answer then starts from."""

    scores: PromptScores

    def __init__(self, answer: Sequence, scores: PromptScores) -> None:
        super().__init__(answer.tokens[:-1], {}, answer.flow, answer.prompt_tokens, greedy=True)
        self.scores = scores

    @property
    def stopped(self) -> bool:
        return self.scores.position == len(self.tokens) or self.error is not None

    @property
    def temperature(self) -> float:
        return 1

    def advance(self, logits: Logits | Shortlist) -> None:
        self.scores.add(logits)


def echoed_text(vocabulary: Vocabulary, tokens: list[int]) -> str:
    return b"".join(vocabulary.pieces[token] for token in tokens).decode(errors="replace")


def reporting_prompt(
    answer: Sequence, request: CompletionRequest, echo: str, vocabulary: Vocabulary, rounds: Rounds
) -> Rounds:
    """The answer's rounds, after a first delta about its prompt."""
    if not answer.resumed:
        delta: Json = {"content": echo} if echo else {}
        if request.prompt_alternatives is not None:
            prompt = list(answer.tokens)
            scores = PromptScores(prompt, request.prompt_alternatives)
            if len(prompt) > 1:
                yield [scorer := Scorer(answer, scores)]
                answer.follow(scorer)
            if request.echo and request.logprobs is not None:
                delta["logprobs"] = _logprobs(vocabulary, prompt, echo, scores, request.logprobs)
            if request.prompt_logprobs is not None:
                delta["prompt_logprobs"] = _prompt_logprobs(vocabulary, scores, request.prompt_logprobs)
        answer.deltas.append(delta)
    if request.max_tokens == 0:
        answer.finish_reason = "length"
    else:
        yield from rounds


def _logprobs(vocabulary: Vocabulary, prompt: list[int], echo: str, scores: PromptScores, alternatives: int) -> Json:
    """In OpenAI's form. Nothing predicts the first token."""
    rows = [
        [(spelling(vocabulary, token)[0], logprob) for token, logprob, _ in row] for row in scores.rows(alternatives)
    ]
    return {
        "tokens": [spelling(vocabulary, token)[0] for token in prompt],
        "token_logprobs": [None, *(row[-1][1] for row in rows)],
        "top_logprobs": [None, *map(top_logprobs, rows)],
        "text_offset": _offsets(vocabulary, prompt, echo),
    }


def _prompt_logprobs(vocabulary: Vocabulary, scores: PromptScores, alternatives: int) -> list[Json | None]:
    """In vLLM's form, which has the prompt's own token first."""

    def entries(row: list[tuple[int, float, int]]) -> Json:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": spelling(vocabulary, token)[0]}
            for token, logprob, rank in [row[-1], *row[:-1]]
        }

    return [None, *map(entries, scores.rows(alternatives))]


def _offsets(vocabulary: Vocabulary, prompt: list[int], echo: str) -> list[int]:
    """Counted back from the end, since a BOS or a space that the tokenizer put in front is not in the text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    *starts, end = accumulate((len(decoder.decode(vocabulary.pieces[token])) for token in prompt), initial=0)
    end += len(decoder.decode(b"", final=True))
    return [max(0, start - end + len(echo)) for start in starts]
