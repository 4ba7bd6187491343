"""An engine that says what the prompt tells it to. Workers load it as `engine = "scripted:load"`.

A prompt holds a JSON list, whose items are said in turn:

    "text"           one token if it is in PIECES, else a token a byte
    {"hex": "f09f"}  the same, for bytes that are not text
    {"wait": PATH}   says nothing until the file exists
    {"raise": TEXT}  the engine raises
    {"exit": 1}      the process dies
    {"hang": 1}      the engine never returns, and holds the GIL
    {"slow": 0.01}   every step that this job is in takes this many seconds
    {"random": 8}    leaves this many lower-case letters to the sampler
"""

import ctypes
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from inferq_worker.engines import base

CONTROLS = ["<|end|>", "<|turn|>", "<|answer|>", "<|pause|>", "[TOOL_CALLS]"]
PIECES = [b"\xf0\x9f", b"\xa6\x8a", b"ok E", b"D more", b"THE ", b"EN"]
TOKENS = [bytes([byte]) for byte in range(256)] + PIECES + [text.encode() for text in CONTROLS]
IDS = {piece: token for token, piece in enumerate(TOKENS)}
END, TURN, ANSWER, PAUSE, TOOL_CALLS = range(len(TOKENS) - len(CONTROLS), len(TOKENS))
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System messages must come first') }}{% endif %}"
    "{% if m.name == 'nobody' %}{{ raise_exception('Nobody may speak') }}{% endif %}"
    "<|turn|>{{ m.role }}: {{ m.content }}"
    "{% endfor %}<|answer|>"
)


def script(*items):
    return json.dumps(items, default=str, ensure_ascii=False)


def saying(label):
    """The script of an answer to `inferq batch --choices`."""
    return script(json.dumps({"answer": label}))


def chat(*items, **options):
    return {"model": "scripted", "messages": [{"role": "user", "content": script(*items)}], **options}


class Vocabulary(base.Vocabulary):
    def __init__(self):
        super().__init__(TOKENS, controls=range(END, len(TOKENS)), end_tokens=[END])

    def encode(self, text, *, controls):
        parts = re.split(f"({'|'.join(map(re.escape, CONTROLS))})", text) if controls else [text]
        return [token for n, part in enumerate(parts) for token in ([IDS[part.encode()]] if n % 2 else part.encode())]


class Slot:
    def __init__(self, tokens=()):
        self.tokens = list(tokens)
        self.steps = None
        self.step_s = 0


class Engine:
    rewinds = True

    def __init__(self, context_tokens, slots=2):
        self.slots = slots
        self.context_tokens = context_tokens
        self.held = {}

    @property
    def free_tokens(self):
        return 10**9

    def feed(self, feeds):
        logits = np.full((sum(feed.logits for feed in feeds), len(TOKENS)), -50, np.float32)
        rows = iter(logits)
        for feed in feeds:
            slot = self.held.setdefault(feed.slot, Slot())
            if feed.position == 0:
                slot.steps = None
            slot.tokens[feed.position :] = feed.tokens
            for unseen in reversed(range(feed.logits)):
                next(rows)[self._next(slot, len(slot.tokens) - unseen)] = 0
        pausing = len(logits) and (logits[:, PAUSE] == 0).all()
        if seconds := 0.02 if pausing else max(self.held[feed.slot].step_s for feed in feeds):
            time.sleep(seconds)
        return logits

    def share(self, source, target, length):
        self.held[target] = Slot(self.held[source].tokens[:length])
        return length

    def free(self, slot):
        self.held.pop(slot, None)

    def _next(self, slot, length):
        if ANSWER not in slot.tokens:
            return END
        start = slot.tokens.index(ANSWER) + 1
        if slot.steps is None:
            prompt = bytes(token for token in slot.tokens[:start] if token < 256).decode(errors="replace")
            slot.steps = [step for item in _script_in(prompt) for step in _steps(item)]
        index = length - start - slot.tokens[start:length].count(PAUSE)
        for step in slot.steps:
            if isinstance(step, dict) and "wait" in step:
                if index == 0 and not Path(step["wait"]).exists():
                    return PAUSE
            elif isinstance(step, dict) and "slow" in step:
                slot.step_s = step["slow"]
            elif index:
                index -= 1
            elif not isinstance(step, dict):
                return step
            elif "raise" in step:
                raise RuntimeError(step["raise"])
            elif "hang" in step:
                ctypes.PyDLL(None).sleep(3600)
            elif "exit" in step:
                os._exit(1)
            else:
                return END
        return END


def _script_in(prompt):
    """A fuzzer's prompt, or tokens sampled under heavy penalties, may only look like a script."""
    if found := re.search(r"(^|: )(?=\[)(?![^<]*</tools>)", prompt):
        with suppress(json.JSONDecodeError):
            return json.JSONDecoder().raw_decode(prompt, found.end())[0]
    return ["ok"]


def _steps(item):
    if isinstance(item, dict) and "random" in item:
        return [slice(ord("a"), ord("z") + 1)] * item["random"]
    if isinstance(item, dict) and "hex" not in item:
        return [item]
    data = item.encode() if isinstance(item, str) else bytes.fromhex(item["hex"])
    return [IDS[data]] if data in IDS else list(data)


def load(settings, share):
    """A source that is an absolute path is a file to wait for. Each load adds a line to PATH.loads."""
    # A script acts when its logits are computed, so none may be computed ahead.
    settings.draft_tokens = 0
    if (gate := Path(settings.source)).is_absolute():
        with gate.with_suffix(".loads").open("a") as loads:
            loads.write("load\n")
        while not gate.exists():
            time.sleep(0.02)
    return base.TextModel(
        Engine(settings.context_tokens or 8192, 2 * settings.slots),
        Vocabulary(),
        "cpu",
        TEMPLATE,
        weights_id="scripted",
    )
