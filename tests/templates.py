"""Chat templates, small ones and llama.cpp's, and vocabularies to try them with."""

import functools
import json
import re
from types import SimpleNamespace

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel, Vocabulary
from inferq_worker.text.markers import any_of
from inferq_worker.text.planner import Planner
from llama_source import source
from scripted import Engine

JOB = SimpleNamespace(owner="", id="job", kind="chat", priority=0, created_at=0, model="m")
END = "<|eos|>"
VARIABLES = {"bos_token": "<|bos|>", "eos_token": END}
_MARKER = re.compile(
    r"""\]<\]minimax\[>\[|\[e~\[|\]~b\]|｜DSML｜|<\|"\|>|<(?!/?｜DSML)[\w/|｜▁:]{4,40}>|\[/?[A-Z_]{4,20}\]"""  # noqa: RUF001
)

HERMES_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
LLAMA_CALL = (
    "{{ raise_exception('One call at a time') if loop.length > 1 }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
)
MISTRAL_CALL = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
MISTRAL_LIST_CALL = "[TOOL_CALLS][{{ f | tojson }}]"


def template_with_calls(call, tools="tools or ()"):
    return (
        f"{{% for tool in {tools} %}}{{{{ tool.function.name }}}};{{% endfor %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
        f"{{% for f in m.tool_calls | map(attribute='function') | list %}}{call}{{% endfor %}}"
        "{% endfor %}<|answer|>"
    )


@functools.cache
def real_templates():
    """The chat templates in llama.cpp's source, by name."""
    return {path.stem: path.read_text() for path in sorted((source() / "models" / "templates").glob("*.jinja"))}


class Pieces(Vocabulary):
    """Bytes, markers that are control or added tokens, and any further pieces, which `encode` never gives."""

    def __init__(self, controls=(), added=(), ends=(), more=()):
        markers = list(dict.fromkeys([END, *ends, *controls, *added]))
        pieces = [*(bytes([byte]) for byte in range(256)), *(marker.encode() for marker in markers), *more]
        self.ids = {marker: token for token, marker in enumerate(markers, 256)}
        self._splits = {False: any_of(added).split, True: any_of(markers).split}
        special = [self.ids[marker] for marker in markers if marker not in added]
        super().__init__(pieces, special, [self.ids[e] for e in (END, *ends)], added=[self.ids[a] for a in added])

    def encode(self, text, *, controls):
        parts = enumerate(self._splits[controls](text))
        return [token for n, part in parts for token in ([self.ids[part]] if n % 2 else part.encode())]

    def spell(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode()


def markers_in(text):
    """What a vocabulary would have tokens for."""
    return sorted(set(_MARKER.findall(text)))


def planner_for(template, vocabulary, engine=None, **facts):
    model = TextModel(engine or Engine(50_000), vocabulary, "cpu", template, VARIABLES, **facts)
    return Planner(model, ModelSettings(source="none"), [])


def outcome(answers):
    """The first answer's reasoning, content, calls and finish reason."""
    answers.take_deltas(answers.sequences[0])
    choice = answers.result()["choices"][0]
    message = choice["message"]
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"]


def replay(planner, body, tokens):
    """The outcome if the model says these tokens and ends. Raises InferqError if a grammar forbids one."""
    answers = planner.plan(JOB, body)
    answers.sequences[0].force([*tokens, 256])
    return outcome(answers)
