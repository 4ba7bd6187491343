"""Text jobs through the real runner, on the test's own thread and with no queue."""

from types import SimpleNamespace

from inferq_shared.errors import InferqError
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.settings import ModelSettings
from inferq_shared.store.suspects import Suspicion
from inferq_worker.engines.base import Attempt, TextModel
from inferq_worker.text.runner import TextRunner
from scripted import TEMPLATE, Engine, Vocabulary


class InProcess:
    def __init__(self, engine=None, vocabulary=None, template=TEMPLATE, model=None, **settings):
        model = model or TextModel(engine or Engine(2000, slots=8), vocabulary or Vocabulary(), "cpu", template)
        self.runner = TextRunner(model, ModelSettings(source="none", draft_tokens=0, **settings), [])
        self.published = []

    def submit(self, body, earlier=(), **job):
        """`earlier`: the deltas that an earlier attempt sent."""
        kind, body = "completion" if "prompt" in body else "chat", {"temperature": 0, **body}
        KINDS[kind].validate(KINDS[kind].parse(body))
        facts = {"id": "job", "owner": "", "model": "m", "priority": 0, "created_at": 0, "started_at": 0, "attempts": 1}
        job = SimpleNamespace(**facts | {"kind": kind, "batch_id": None, "timeout_s": None} | job)
        attempt, answers = Attempt(job, Suspicion()), self.runner.prepare(job, body)
        attempt.begin(None, [])
        answers.resume(list(earlier))
        self.runner.submit({attempt: answers})
        return attempt

    def step(self):
        self.runner.step(lambda batch: self.published.extend(fragment.data for fragment in batch.fragments))

    def result(self, attempt):
        """Raises the job's error."""
        while not attempt.outcome.done():
            self.step()
        outcome = attempt.outcome.result()
        if outcome.error:
            raise InferqError.from_json(outcome.error)
        return outcome.result

    def run(self, body, **options):
        return self.result(self.submit(body, **options))

    def choice(self, body, **options):
        return self.run(body, **options)["choices"][0]
