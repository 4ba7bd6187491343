"""Finds the markers around an answer's reasoning and content, by comparing turns with and without them."""

from dataclasses import replace

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.discovery.probes import NUMBERS, SAID, TEXTS, THOUGHT, Prober, answer
from inferq_worker.text.formats.answer import Section
from inferq_worker.text.formats.notation import TAG, atoms, before_any, common_prefix, common_suffix, through_first_tag

_ARGUMENT = TEXTS["key_a"]


class Turns:
    """A template's assistant turns, as the model would write them: without the header and the end marker."""

    def __init__(self, prober: Prober, known_reasoning: Section | None) -> None:
        """`known_reasoning` stands in if the template writes none."""
        self._prober = prober
        prompts = [text for on in (True, False) if (text := prober.after_question(thinking=on))]
        plain = [
            text for on in (True, False) if SAID in (text := prober.after_question(answer(said=SAID), thinking=on))
        ]
        leads = [text.partition(SAID)[0] for text in plain]
        called = prober.after_question(answer(TEXTS, NUMBERS) if prober.conventions.several_calls else answer(TEXTS))
        called = called if _ARGUMENT in called else ""
        header = common_prefix(*prompts, *leads, *filter(None, [called]))
        lead = min(leads, key=len, default=header)
        self.reasoning = self._find_reasoning(header, lead, called, prompts[:1]) or known_reasoning
        if self.reasoning and (opener := self.reasoning.opener.strip()) in header:
            header = header.rpartition(opener)[0]
        self._header, self._lead = header, lead.removeprefix(header)
        expected = ("", self._skip_reasoning(self._lead).strip())
        if any(self._skip_reasoning(text.removeprefix(header)).strip() not in expected for text in prompts):
            # The prompt's header is not the one that earlier turns get, so what differs is no marker.
            self._header, self._lead = lead, ""
        self._ending = plain[0].partition(SAID)[2].rstrip() if plain else ""
        called = called.removeprefix(self._header).rstrip()
        self._common_ending = common_suffix(self._ending, called) if called else self._ending
        self.ends = self._find_ends(called)

    def written(self, *arguments: Json, said: str = "") -> str:
        """A turn with these calls, from after its empty reasoning."""
        text = self._prober.after_question(answer(*arguments, said=said))
        return self._without_ending(self._skip_reasoning(text.removeprefix(common_prefix(text, self._header))))

    def content(self) -> Section:
        if (opener := self._skip_reasoning(self._lead)).strip():
            return Section(opener, self._without_ending(self._ending))
        return Section(_line_breaks(self._lead))

    def preamble(self) -> Section:
        """The markers of content that calls follow."""
        content, calls = self.content(), self.written(TEXTS)
        before, said, after = self.written(TEXTS, said=SAID).partition(SAID)
        if said and calls == before + after:
            return Section(before, common_prefix(after, content.closer))
        if said and (closer := after.removesuffix(calls.lstrip())) != after:
            return Section(before, closer.rstrip())
        # The template drops such content. What leads from reasoning to the next message will do for content too.
        if self.reasoning and self.reasoning.closer.startswith(content.closer):
            return replace(content, closer=self.reasoning.closer)
        return content

    def _find_reasoning(self, header: str, lead: str, called: str, prompts: list[str]) -> Section | None:
        text, follower = self._prober.after_question(answer(said=SAID, thought=THOUGHT)), SAID
        if THOUGHT not in text:
            # Many templates keep only the reasoning that led to a call.
            text, follower = self._prober.after_question(answer(TEXTS, thought=THOUGHT)), _ARGUMENT
            lead = called.partition(follower)[0]
        before, _, after = text.partition(THOUGHT)
        if follower not in after:
            return None
        header, gap = common_prefix(header, before), after.partition(follower)[0]
        # What also leads to the follower in a turn with no reasoning is the follower's, but for a first tag.
        closer = max(gap.removesuffix(common_suffix(gap, lead.removeprefix(header))), through_first_tag(gap), key=len)
        closer += _line_breaks(gap.removeprefix(closer))
        # If the turn has no opener of its own, the prompt writes it, or else every turn has it.
        tags = list(TAG.finditer(before))
        openers = [text.removeprefix(header) for text in (before, *prompts)]
        opener = next(
            (text for text in openers if text.strip() not in ("", closer.strip())),
            before[tags[-1].start() :] if tags else "",
        )
        return Section(opener, closer) if opener and closer.strip() else None

    def _skip_reasoning(self, text: str) -> str:
        for marker in (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ():
            if text.lstrip().startswith(marker.strip()):
                text = text.lstrip().removeprefix(marker.strip()).lstrip("\n")
        return text

    def _find_ends(self, called: str) -> tuple[str, ...]:
        """An end marker is a tag that closes a turn and never stands within one."""
        within = "".join(text.removesuffix(self._common_ending) for text in (called, self._ending))
        within += self.reasoning.closer if self.reasoning else ""
        if self._common_ending or not self._ending:
            return tuple(tag for tag in TAG.findall(self._common_ending) if tag not in within)[:1]
        # A turn with calls has an end marker of its own.
        lasts = (atoms(text)[-1] for text in (self._ending, called))
        return tuple(tag for tag in lasts if TAG.fullmatch(tag) and within.count(tag) == 1)

    def _without_ending(self, text: str) -> str:
        return (before_any(text, self.ends) if self.ends else text.rstrip().removesuffix(self._common_ending)).rstrip()


def _line_breaks(text: str) -> str:
    """Those that it begins with."""
    return text.removesuffix(text.lstrip("\n"))
