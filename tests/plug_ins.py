"""Engines that use nothing but the documented seam."""

import queue

from inferq_worker.engines.base import Family, Progress, Runner, Usage
from pictures import saved, square


class Painter:
    device, family, samplers = "cpu", Family("16x16", 1, 1, "euler", grid_px=16), ["euler"]

    def revive(self):
        pass

    def draw(self, drawing):
        yield Progress(1, 1, 0)
        yield [saved(square(drawing.prompt, drawing.width))]


class Shout:
    answer_key = None

    def __init__(self, body):
        self.text = body["prompt"].upper()


class Shouter(Runner):
    kinds, device = ["completion"], "cpu"

    def __init__(self):
        self.waiting = queue.SimpleQueue()

    def prepare(self, job, body):
        return Shout(body)

    def submit(self, prepared):
        for item in prepared.items():
            self.waiting.put(item)

    def run_forever(self, context):
        while True:
            attempt, shout = self.waiting.get()
            choice = {"index": 0, "text": shout.text, "logprobs": None, "finish_reason": "stop"}
            attempt.succeed({"choices": [choice], "usage": Usage(3, 0, 2, 0).to_completion_json()})


def painter(settings, share):
    return Painter()


def shouter(settings, share):
    return Shouter()
