"""A model's forward pass over a step's inputs: in padded groups, or as one row."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from inferq_shared.protocol.embedding.vectors import Vectors
from inferq_worker.engines.base import Encoded

# Takes the inputs' lengths, and their features in one row. Returns the trunk's output for that row.
Trunk = Callable[[list[int], dict[str, Tensor]], Any]
# The most of a padded group that may be padding. A GPU would sooner pad than launch its kernels again.
_MOST_PADDING = {"cpu": 0.15, "cuda": 0.5}


class Network:
    def __init__(self, model: Any, head: nn.Module, scores: bool, device: torch.device) -> None:
        """With `scores`, the model is a classifier and `head` its activation. Otherwise `head` pools the trunk."""
        self.model = model
        self.unpadded: Trunk | None = None
        self._head = head
        self._scores = scores
        self._device = device
        # A causal classifier finds an input's end by this token.
        self._pad_token: int | None = getattr(model.config, "pad_token_id", None)

    @torch.inference_mode()
    def __call__(self, inputs: list[Encoded]) -> Vectors:
        outputs = self.outputs(inputs)
        if self._scores:
            pooled = self._head(torch.stack(outputs).float())
        else:
            pooled = self._head(outputs, [item.prompt_tokens for item in inputs])
        vectors: Vectors = pooled.cpu().numpy()
        return vectors

    @torch.inference_mode()
    def outputs(self, inputs: list[Encoded]) -> list[Tensor]:
        """Each input's hidden states, or its logit."""
        found: dict[int, Tensor] = {}
        for group in self._groups(inputs):
            found.update(zip(group, self._run([inputs[place] for place in group]), strict=True))
        return [found[place] for place in range(len(inputs))]

    def _groups(self, inputs: list[Encoded]) -> Iterator[list[int]]:
        if self._scores and self._pad_token is None:
            yield from ([place] for place in range(len(inputs)))
        elif self.unpadded:
            yield list(range(len(inputs)))
        else:
            yield from _similar_lengths([len(item.tokens) for item in inputs], _MOST_PADDING[self._device.type])

    def _run(self, inputs: list[Encoded]) -> list[Tensor]:
        lengths, features = [len(item.tokens) for item in inputs], _features(inputs)
        if self.unpadded:
            output = self.unpadded(lengths, {name: torch.cat(parts)[None] for name, parts in features.items()})
            states = list(output.last_hidden_state[0].split(lengths))
            return list(self._classify(output, states, self._padded(features))) if self._scores else states
        output = self.model(**self._padded(features))
        if self._scores:
            return list(output.logits)
        return [row[:length] for row, length in zip(output.last_hidden_state, lengths, strict=True)]

    def _padded(self, features: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        features = {**features, "attention_mask": [torch.ones_like(tokens) for tokens in features["input_ids"]]}
        fillers = {"input_ids": self._pad_token or 0}
        return {
            name: pad_sequence(rows, True, fillers.get(name, 0)).to(self._device) for name, rows in features.items()
        }

    def _classify(self, output: Any, states: list[Tensor], padded: dict[str, Tensor]) -> Tensor:
        """Each design has its own head, inside its `forward`. So that runs, with a trunk that gives these states."""
        trunk = self.model.base_model
        output.last_hidden_state = pad_sequence(states, batch_first=True)
        if getattr(output, "pooler_output", None) is not None:
            output.pooler_output = trunk.pooler(output.last_hidden_state)
        trunk.forward = lambda *_, **__: output
        try:
            logits: Tensor = self.model(**padded).logits
        finally:
            del trunk.forward
        return logits


def _features(inputs: list[Encoded]) -> dict[str, list[Tensor]]:
    features = {"input_ids": [torch.from_numpy(item.tokens).long() for item in inputs]}
    if inputs[0].second_type_at is not None:
        types = [torch.arange(len(item.tokens)) >= (item.second_type_at or 0) for item in inputs]
        features["token_type_ids"] = [row.long() for row in types]
    return features


def _similar_lengths(lengths: list[int], most_padding: float) -> Iterator[list[int]]:
    group: list[int] = []
    tokens = 0
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        if group and tokens + lengths[place] < (1 - most_padding) * lengths[group[0]] * (len(group) + 1):
            yield group
            group, tokens = [], 0
        group.append(place)
        tokens += lengths[place]
    yield group
