"""Puts system messages where the template shows them."""

from itertools import groupby

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.discovery.conventions import Conventions


def add_instruction(messages: list[Json], text: str) -> None:
    """After the system messages that the conversation begins with."""
    place = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    messages.insert(place, {"role": "system", "content": [text]})


def place_instructions(messages: list[Json], conventions: Conventions) -> list[Json]:
    """Neighbours are joined. A later one joins the first, unless the template shows it in place."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"] == "system")]
    leading: list[Json] = []
    # Each turn, as the messages to join.
    turns: list[list[Json]] = []
    for run, following in zip(runs, [*runs[1:], None], strict=True):
        if run[0]["role"] != "system":
            # Many templates insist that turns alternate, and a system message no longer parts these two.
            if turns and turns[-1][0]["role"] == run[0]["role"] == "user":
                turns[-1].append(run.pop(0))
            turns += [[message] for message in run]
        # Templates look for a call's results right after it.
        elif turns and conventions.takes_later_system and not (following and following[0]["role"] == "tool"):
            turns.append(run)
        else:
            leading += run
    last = next((turn[0]["role"] for turn in reversed(turns) if turn[0]["role"] != "system"), "system")
    if leading and ("assistant" if last == "tool" else last) in conventions.system_shown_until:
        turns.insert(0, leading)
    elif leading:
        first = turns.pop(0) if turns and turns[0][0]["role"] == "user" else []
        turns.insert(0, [{**(first[0] if first else {"role": "user"}), "content": []}, *leading, *first])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def _joined(messages: list[Json]) -> Json:
    contents = [message["content"] for message in messages if message["content"] not in ([], [""])]
    return {**messages[0], "content": [part for content in contents for part in ("\n\n", *content)][1:] or [""]}
