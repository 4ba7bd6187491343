"""The turns of `inferq chat`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from inferq.cli.comparison import print_jobs, require_success, side_by_side, submitted
from inferq.cli.printing import console, print_text
from inferq.cli.terminal import for_terminal, report
from inferq.client import Client
from inferq.job import Job
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.attachments import user_message


class Conversation:
    """Each model sees the same questions, and only its own answers."""

    def __init__(
        self, client: Client, models: Sequence[str | None], images: Sequence[Path], options: Json, as_json: bool
    ) -> None:
        self._client = client
        self._histories: dict[str | None, list[Json]] = {model: [] for model in models}
        # These go with the first question.
        self._images = images
        self._options = options
        self._as_json = as_json

    def hold(self) -> None:
        # Importing it gives `input` line editing and history.
        import readline  # noqa: F401

        # A gateway that is not there is found before anything is typed.
        self._client.models()
        report("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
        while True:
            try:
                text = input("> ")
            except EOFError:
                print()
                return
            try:
                if text.strip():
                    self.ask(text)
            except KeyboardInterrupt:
                report("Cancelled.")
            except InferqError as error:
                report(error.message)

    def ask(self, text: str) -> None:
        """A turn that fails or is interrupted is left out of the history."""
        question = user_message([*self._images, text] if self._images else text)
        prompts = {model: {"messages": [*history, question]} for model, history in self._histories.items()}
        with submitted(self._client, prompts, **self._options) as jobs:
            ended = self._show(jobs)
        require_success(ended)
        for history, job in zip(self._histories.values(), ended, strict=True):
            history += [question, {"role": "assistant", "content": job.text}]
        self._images = ()

    def _show(self, jobs: list[Job]) -> list[Job]:
        if not self._as_json:
            return side_by_side(self._client, jobs) if len(jobs) > 1 else [self._stream(jobs[0])]
        ended = [self._client.wait(job) for job in jobs]
        print_jobs([job.to_json() for job in ended])
        return ended

    def _stream(self, job: Job) -> Job:
        """The answer goes to standard output, and reasoning to standard error."""
        printed, thinking, aside = "", False, console(stderr=True)
        try:
            for event in self._client.stream(job):
                if event.name == "restart" and printed:
                    if not sys.stdout.isatty():
                        raise InferqError("The answer was lost partway. Try again; --json waits for a whole one.")
                    print()
                    report("The answer was lost partway, and starts again.")
                if reasoning := event.data.get("reasoning_content"):
                    aside.out(for_terminal(reasoning), style="dim", end="")
                elif thinking:
                    aside.line()
                print_text(event.content)
                printed, thinking, job = event.text, bool(reasoning), event.job or job
        finally:
            if printed and not printed.endswith("\n"):
                print()
        return job
