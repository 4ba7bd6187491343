"""How --choices asks its question. benchmarks/labels.py measures it."""

import csv
import json
from collections.abc import Sequence

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

_INSTRUCTION = "Classify the user's text, and choose the best answer. Reply with one of these:"


class Choices:
    """A chat model would rather open with "The" than with a label, so each label is offered inside a JSON object."""

    def __init__(self, given: str | Sequence[str], bare: bool = False) -> None:
        """`bare` asks as version 1 of the pending file did."""
        rows = csv.reader(given.splitlines(), skipinitialspace=True) if isinstance(given, str) else [list(given)]
        self.labels = list(dict.fromkeys(filter(None, (cell.strip() for row in rows for cell in row))))
        if len(self.labels) < 2:
            raise InferqError("--choices needs two or more answers with commas between them, such as yes,no.")
        if bare:
            replies = self.labels
            self.instructions = f"Answer with one of: {', '.join(replies)}."
            self.fields: Json = {"guided_choice": replies}
        else:
            replies = [json.dumps({"answer": label}, ensure_ascii=False) for label in self.labels]
            self.instructions = "\n".join([_INSTRUCTION, *replies])
            self.fields = {"guided_choice": replies, "choice_probabilities": True}
        self._labels_by_reply = dict(zip(replies, self.labels, strict=True))

    def label(self, reply: str) -> str:
        if reply not in self._labels_by_reply:
            raise InferqError("The answer is not one of the choices. A stop string may have cut it short.")
        return self._labels_by_reply[reply]

    def probabilities(self, choice: Json) -> dict[str, float]:
        """Of each label, in their order."""
        if "choice_probabilities" not in choice:
            raise InferqError("The model's server gave no probabilities. Leave out --confidence and --calibrate.")
        return {label: choice["choice_probabilities"][reply] for reply, label in self._labels_by_reply.items()}
