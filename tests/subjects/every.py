"""The engines and models that the conformance suite runs on: a name for each, and a function that loads it."""

from subjects import hf, llama, rwkv7

SUBJECTS = hf.SUBJECTS | llama.SUBJECTS | rwkv7.SUBJECTS
