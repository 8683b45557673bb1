"""The exact distribution over all 121 chunks, from the action logits at the 40 prefixes."""

import functools

import torch
from torch import Tensor

from model.tokens.chunks import PREFIXES
from prospect.actions import Action, Chunk, is_complete

CHUNKS: list[Chunk] = [
    (*prefix, action) for prefix in PREFIXES for action in Action if is_complete((*prefix, action))
]
CHUNK_INDICES = {chunk: index for index, chunk in enumerate(CHUNKS)}


def compute_chunk_log_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Map float32 `logits`, [turns, prefixes, actions], to log probabilities of `CHUNKS`, [turns, 121]."""
    return (logits / temperature).log_softmax(2).flatten(1) @ _build_step_matrix(logits.device)


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Return each turn's entropy in nats, [turns], from [turns, chunks]."""
    return -(log_probabilities.exp() * log_probabilities).sum(1)


def compute_kl_divergence(log_probabilities: Tensor, reference_log_probabilities: Tensor) -> Tensor:
    """Return each turn's KL(policy || reference) in nats, [turns], from two tensors of [turns, chunks]."""
    return (log_probabilities.exp() * (log_probabilities - reference_log_probabilities)).sum(1)


@functools.cache
def _build_step_matrix(device: torch.device) -> Tensor:
    """Return [prefixes x actions, chunks], which is 1 where a chunk takes the action after the prefix."""
    matrix = torch.zeros(len(PREFIXES), len(Action), len(CHUNKS))
    for index, chunk in enumerate(CHUNKS):
        for step, action in enumerate(chunk):
            matrix[PREFIXES.index(chunk[:step]), action, index] = 1
    return matrix.flatten(0, 1).to(device)
