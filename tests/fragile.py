"""The scripted engine, with a load that can go wrong. Workers load it as `engine = "fragile:load"`."""

import dataclasses
import os
import signal
import sys
from pathlib import Path

import scripted


def load(settings, share):
    """The source is a file. "crash" in it kills the process, and "raise" is an error. Each load adds to PATH.seen."""
    source = Path(settings.source)
    with source.with_suffix(".seen").open("a") as seen:
        print(settings.device, os.getenv("CUDA_VISIBLE_DEVICES"), file=seen)
    if source.read_text() == "crash":
        signal.raise_signal(signal.SIGKILL)
    if source.read_text() == "raise":
        raise RuntimeError("bad weights")
    model = scripted.load(settings, share)
    on_gpu = settings.device == "cuda:0"
    return dataclasses.replace(model, device="cuda:0", vram_bytes=lambda: 2**30) if on_gpu else model


def noisy(settings, share):
    """Writes as a library's progress bar does."""
    for stream in (sys.stdout, sys.stderr):
        print("loading " * 20_000, file=stream, flush=True)
    return scripted.load(settings, share)
