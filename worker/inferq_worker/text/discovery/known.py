"""What models are known to write, though their templates do not show it."""

import re
from dataclasses import replace

from inferq_worker.text.formats.answer import AnswerFormat, Section
from inferq_worker.text.formats.calls import CallFormat
from inferq_worker.text.formats.notation import ID, NAME, to_pattern

THINK = Section("<think>", "</think>\n\n")
# A model may write these though neither its template nor its vocabulary has them.
UNANNOUNCED = (THINK, Section("◁think▷", "◁/think▷"))
_REASONING = (
    *UNANNOUNCED,
    Section("[THINK]", "[/THINK]"),
    Section("<|channel>thought\n", "<channel|>"),
    Section("<|START_THINKING|>", "<|END_THINKING|>"),
    Section("<|inner_prefix|>", "<|inner_suffix|>"),
    Section("<|begin_of_thought|>", "<|end_of_thought|>"),
    Section("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]\n"),
    Section("Here is my thought process:\n", "Here is my response:\n"),
)
_THINKING_TAG = re.compile(r"</([\w:|]*(?:think|thought|reasoning)[\w:|]*)>")
# These models may go from reasoning to a call without the closer.
_CALLS_THAT_END_REASONING = ("<|tools_prefix|>", "<|tool_calls_section_begin|>")

# Harmony: gpt-oss and its kin. A header may name a recipient before the channel or after it, and a content type.
_TYPE = r"[^<>]{0,32}(?:<\|constrain\|>[^<>]{0,32})?<\|message\|>"
_RECIPIENT = r"to=functions\.(?P<name>[\w.:-]{1,128})(?![\w.:-])"
_HARMONY_CALLS = (rf"{_RECIPIENT}\s*<\|channel\|>{_TYPE}", rf"<\|channel\|>\w+\s+{_RECIPIENT}{_TYPE}")
_HARMONY_HEAD = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>"


def reasoning_in(text: str) -> list[Section]:
    """The markers that a template's source, or a list of a vocabulary's, gives away."""
    known = [s for s in _REASONING if s.closer.strip() in text or (s is THINK and re.search(r"<think\b", text))]
    tags = dict.fromkeys(_THINKING_TAG.findall(text))
    return known + [Section(f"<{tag}>", f"</{tag}>") for tag in tags if tag != "think"]


def completed(form: AnswerFormat) -> AnswerFormat:
    reasoning, content, preamble, calls = form.reasoning, form.content, form.preamble, form.calls and _calls(form.calls)
    if reasoning and reasoning.opener.startswith("<|channel|>analysis"):
        # Calls to built-in tools, which inferq does not have, are a part of the reasoning too.
        built_in = rf"(?:to=(?!functions)[\w.]+\s*<\|channel\|>\w+|<\|channel\|>\w+\s+to=(?!functions)){_TYPE}"
        reasoning = replace(reasoning, other_openers=(built_in,))
        content = replace(content, other_openers=(rf"<\|channel\|>final{_TYPE}",))
        preamble = replace(preamble, opener="<|channel|>commentary<|message|>")
        calls = calls and replace(calls, other_heads=(_HARMONY_HEAD,), tolerated=_HARMONY_CALLS)
    if reasoning and reasoning.opener.startswith("<|channel>"):
        reasoning = replace(reasoning, anywhere=True)
    if calls and calls.start.lstrip().startswith(_CALLS_THAT_END_REASONING):
        section = reasoning or THINK
        section = replace(section, other_closers=(f"(?P<rest>{to_pattern(calls.start)})",))
        form = form if reasoning else replace(form, other_reasoning=(section, *form.other_reasoning))
        reasoning = reasoning and section
    if reasoning and "[BEGIN FINAL RESPONSE]" in reasoning.closer:
        form = replace(form, trailer="[END FINAL RESPONSE]")
    return replace(form, reasoning=reasoning, content=content, preamble=preamble, calls=calls)


def _calls(form: CallFormat) -> CallFormat:
    start = form.opener + form.head
    slips = []
    if form.unmarked and form.envelope:
        # Llama 3.
        form = replace(form, between=form.between or "; ")
        slips.append("<|python_tag|>")
    if "[ARGS]" in start:
        # Mistral's models write an id or none, by the version of their tokenizer.
        slips += [f"[TOOL_CALLS]{NAME}[ARGS]", f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]"]
    if form.pairs and f"<function={NAME}>" in start:
        # Qwen3-Coder often leaves out the tag before it.
        slips.append(f"<function={NAME}>")
    return replace(form, tolerated=tuple(map(to_pattern, slips)))
