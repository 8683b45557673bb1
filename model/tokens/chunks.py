"""Decodes a chunk from one forward pass, in which every incomplete prefix branches from the reply's start."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from prospect.actions import CHUNK_LENGTH, MOVES, Action, Chunk, is_complete

PREFIXES: list[Chunk] = sorted(
    prefix for length in range(CHUNK_LENGTH) for prefix in itertools.product(MOVES, repeat=length)
)
"""The empty prefix and the 39 others. Sorted order is depth-first order."""

_PREFIX_INDICES = {prefix: index for index, prefix in enumerate(PREFIXES)}


@dataclass(frozen=True)
class Decision:
    """The agent's distribution over the chunks of one turn."""

    logits: np.ndarray
    """[prefixes, actions]: the scores of the action that follows each of `PREFIXES`."""

    @functools.cached_property
    def chunk(self) -> Chunk:
        """The chunk that greedy decoding selects."""
        chunk: Chunk = ()
        while not is_complete(chunk):
            chunk = (*chunk, Action(self.logits[_PREFIX_INDICES[chunk]].argmax()))
        return chunk

    def get_step_logits(self, chunk: Chunk) -> np.ndarray:
        """Return the action logits at each step of `chunk`, [len(chunk), actions]."""
        return self.logits[[_PREFIX_INDICES[chunk[:step]] for step in range(len(chunk))]]

    def probability(self, chunk: Chunk) -> float:
        """Return the probability of `chunk`, with a softmax over the four actions at each step."""
        logits = self.get_step_logits(chunk)
        log_probabilities = logits[range(len(chunk)), chunk] - np.logaddexp.reduce(logits, axis=1)
        return math.exp(log_probabilities.sum())
