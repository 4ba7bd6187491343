"""The grammar of a whole answer: any reasoning, then content or calls."""

import re
from collections.abc import Mapping

from inferq_shared.protocol.text.lark import json_lark
from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.formats.answer import AnswerFormat, Section, Start
from inferq_worker.text.formats.calls import CallFormat
from inferq_worker.text.formats.notation import NAME
from inferq_worker.text.formats.schemas import with_sorted_properties
from inferq_worker.text.rules.arguments import ArgumentRules
from inferq_worker.text.rules.lark import Lark, choice


class AnswerRules:
    def __init__(self, lark: Lark, form: AnswerFormat, start: Start, padded: bool) -> None:
        """`padded`: the answer starts with a space to drop."""
        self._lark = lark
        self._format = form
        self._start = start
        self._padded = padded and start.place in ("before", "after")

    def reasoning_alone(self) -> str:
        return self._lark.grammar(self._reasoning())

    def answer(
        self, content: str | None, form: CallFormat, arguments: Mapping[str, Schema], must_call: bool, several: bool
    ) -> str:
        """`content`: its rule, if it is constrained. `arguments`: by function, if calls are."""
        alternatives = []
        if content and not must_call:
            alternatives.append(self._constrained(content))
        if arguments:
            starts = _CallRules(self._lark, form, arguments, several).starts()
            alternatives.append(self._calls(starts))
            alternatives += [] if content or must_call else self._prose(form, starts)
        lead = "" if not self._padded else '" "?' if arguments or self._format.content.opener else '" "'
        if self._start.may_reason:
            thought = rf'{self._reasoning()} "\n"? "\n"?'
            space = '" "?' if self._padded else ""
            lead = choice([f"{space} {thought}", lead or '""']) if self._start.place == "before" else thought
        return self._lark.grammar(f"{lead} {choice(alternatives)}")

    def _reasoning(self) -> str:
        section = self._start.reasoning
        assert section
        opener = self._lark.padded(section.opener) if self._start.place == "before" else ""
        return f"{opener} {self._lark.until(section.closer.rstrip())}"

    def _opener(self, section: Section) -> str:
        return "" if self._start.place == "content" else self._lark.padded(section.opener)

    def _constrained(self, content: str) -> str:
        section, lark = self._format.content, self._lark
        # Content that could go on, such as a number, needs the marker with which the model is used to ending it.
        closer = f"({lark.text(section.closer)})?" if lark.begins_with_token(section.closer) else ""
        return f"{self._opener(section)} {lark.named(content)} {closer}"

    def _calls(self, starts: Mapping[str, str]) -> str:
        calls = choice(f"{self._lark.padded(start)} {rest}" for start, rest in starts.items())
        if not self._format.needs_preamble and self._start.place != "content":
            return calls
        return f"{self._opener(self._format.preamble)} {self._lark.text(self._format.preamble.closer)} {calls}"

    def _prose(self, form: CallFormat, starts: Mapping[str, str]) -> list[str]:
        """Free content, with calls after it or none."""
        lark, content, preamble = self._lark, self._format.content, self._format.preamble
        if content.marked:
            text = lark.free_text([content.closer, preamble.closer, *(() if form.bare else starts)])
            calls = choice(f"{lark.padded(start)} {rest}" for start, rest in starts.items())
            alternatives = [f"{self._opener(content)} {text}"]
            alternatives += [f"{self._opener(content)} {lark.until(content.closer, text)}"] if content.closer else []
            before_calls = [f"{self._opener(preamble)} {lark.until(preamble.closer, text)} {calls}"]
            return alternatives + (before_calls if preamble.closer else [])
        if form.bare:
            first = re.escape(form.start.strip()[:1] or "{")
            return [rf"/\s*[^\s{first}](?s:.*)/"]
        text = lark.free_text(starts)
        return [text, *(f"{lark.until(start.lstrip(), text)} {rest}" for start, rest in starts.items())]


class _CallRules:
    def __init__(self, lark: Lark, form: CallFormat, arguments: Mapping[str, Schema], several: bool) -> None:
        self._lark = lark
        self._form = form
        self._several = several and form.between is not None
        self._endings = {name: lark.named(self._ending(name, schema)) for name, schema in arguments.items()}

    def starts(self) -> dict[str, str]:
        """For each text that may begin the calls, up to the first name, a rule for all that follows it."""
        lark, form = self._lark, self._form
        calls = {}
        for head in (form.head, *form.other_heads):
            # What all functions share is written once, or the parser would follow each of them through it.
            lead, name, rest = head.partition(NAME)
            named = (f"{lark.text((name + rest).replace(NAME, f))} {ending}" for f, ending in self._endings.items())
            calls[lead] = lark.named(choice(named))
        more = choice(f"{lark.text((form.between or '') + lead)} {call}" for lead, call in calls.items())
        ending = f"{more + '*' if self._several else ''} {lark.text(form.closer)}"
        return {form.opener + lead: f"{call} {ending}" for lead, call in calls.items()}

    def _ending(self, name: str, schema: Schema) -> str:
        """A call's arguments and tail."""
        lark, form = self._lark, self._form
        tail = lark.text(form.tail.replace(NAME, name))
        schema = with_sorted_properties(schema) if form.sorted_keys else schema
        if not form.pairs:
            return f"{lark.named(json_lark(schema, form.spacing))} {tail}"
        some, may_be_empty = ArgumentRules(lark, form.pairs, schema).arguments()
        empty = [lark.text((form.empty_tail or form.tail).replace(NAME, name))] if may_be_empty else []
        return choice([*(f"{arguments} {tail}" for arguments in some), *empty])
