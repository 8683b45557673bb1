"""Turns groups into training samples, in which the turns that rollouts share appear once."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model.batch import Batch, Example, collate_examples
from model.chunk_distribution import CHUNK_INDICES
from model.tokens.prompt_builder import TokenizedSample
from model.tokens.rollout_tree import RolloutTree, RolloutTreeBuilder, Transition
from pipelines.rl.controller import Trace, TurnState
from prospect.actions import CHUNK_LENGTH


class Segment(NamedTuple):
    """One window of one rollout."""

    path: list[Transition[TurnState]]
    advantage: float


@dataclass(frozen=True)
class RolloutSample:
    """Segments that start in the same state, as one token tree."""

    sample: TokenizedSample
    layout: RolloutTree[TurnState]
    first_turn: int
    keyframes: list[TurnState]
    segments: list[Segment]


class RolloutBatch(NamedTuple):
    """The tensors of one forward pass. A decision is one turn of one rollout."""

    inputs: Batch
    """Its `sources` are those of `RolloutTree`, and it has one prediction for each distinct transition."""
    states: Tensor
    """The index of each decision's state, [decisions]. The fields below have the same shape."""
    chunks: Tensor
    """The index into `CHUNKS` of the sampled chunk."""
    old_log_probabilities: Tensor
    """The log probability with which it was sampled."""
    advantages: Tensor
    weights: Tensor
    """The reciprocal of the number of decisions in the optimizer step, or 0 for padding."""

    def to(self, device: torch.device) -> "RolloutBatch":
        """Return a copy on `device`. The transfer is asynchronous."""
        inputs, *tensors = self
        return RolloutBatch(inputs.to(device), *(tensor.to(device, non_blocking=True) for tensor in tensors))


def build_samples(
    builder: RolloutTreeBuilder,
    instruction: str,
    traces: Sequence[Trace],
    advantages: Sequence[float],
    max_tokens: int,
) -> Iterator[RolloutSample]:
    """Yield samples that together have each decision of a group once.

    A tree that would exceed `max_tokens` is split, and each part repeats the turns that lead to it.
    """
    config = builder.config
    segments: dict[tuple[int, TurnState], list[Segment]] = collections.defaultdict(list)
    keyframes = {}
    # In this order, neighbours share the longest prefixes.
    for trace, advantage in sorted(zip(traces, advantages, strict=True), key=lambda pair: pair[0].chunks):
        next_states = [*trace.states[1:], None]
        path = list(map(Transition[TurnState], trace.states, trace.chunks, next_states))
        for turns in config.split_windows(len(path)):
            state = trace.states[turns.start]
            segments[turns.start, state].append(Segment(path[turns.start : turns.stop], advantage))
            keyframes[state] = [trace.states[turn] for turn in config.select_keyframes(turns.start)]
    for (first_turn, state), state_segments in segments.items():
        for part in _split_segments(builder, instruction, first_turn, state_segments, max_tokens):
            layout = builder.build_rollout_tree(instruction, first_turn, [segment.path for segment in part])
            prediction_count = builder.has_queries * len(layout.transitions)
            # No label needs the vocabulary's logits. As in a conversation, one prediction is never omitted.
            turn_sources = layout.sources[:1] * max(prediction_count, 1)
            sample = TokenizedSample(layout.tree, layout.sources, [], prediction_count, turn_sources)
            yield RolloutSample(sample, layout, first_turn, keyframes[state], part)


def _split_segments(
    builder: RolloutTreeBuilder, instruction: str, first_turn: int, segments: list[Segment], max_tokens: int
) -> Iterator[list[Segment]]:
    prediction = builder.config.prediction
    transition_tokens = CHUNK_LENGTH + builder.has_queries * len(prediction.modalities) * prediction.queries
    first_state_tokens = builder.count_tokens(instruction, first_turn)
    state_tokens = builder.count_tokens(instruction, first_turn + 1)

    def count_tokens(transitions: set[Transition[TurnState]]) -> int:
        state_count = len({transition.state for transition in transitions})
        return first_state_tokens + (state_count - 1) * state_tokens + len(transitions) * transition_tokens

    part: list[Segment] = []
    transitions: set[Transition[TurnState]] = set()
    for segment in segments:
        merged = transitions.union(segment.path)
        if part and merged != transitions and count_tokens(merged) > max_tokens:
            yield part
            part = []
            merged = set(segment.path)
        part.append(segment)
        transitions = merged
    yield part


def collate_samples(rows: Sequence[Sequence[RolloutSample]], weight: float) -> RolloutBatch:
    """Pack `rows` into one micro-batch, in which each decision has `weight`."""
    inputs = collate_examples([[_build_example(sample) for sample in row] for row in rows], 0.0, 0.0)
    decisions = []
    prediction_weights = []
    state_offset = 0
    for sample in itertools.chain.from_iterable(rows):
        state_indices = {state: index for index, state in enumerate(sample.layout.states, state_offset)}
        state_offset += len(state_indices)
        for segment in sample.segments:
            for state, chunk, _ in segment.path:
                chunk_index = CHUNK_INDICES[chunk]
                log_probability = float(state.log_probabilities[chunk_index])
                decisions.append((state_indices[state], chunk_index, log_probability, segment.advantage))
        counts = collections.Counter(transition for segment in sample.segments for transition in segment.path)
        for transition in _list_predicted_transitions(sample):
            prediction_weights.append(weight * counts[transition] if transition.next_state else 0.0)
    states, chunks, log_probabilities, advantages = zip(*decisions, strict=True)
    return RolloutBatch(
        inputs._replace(per_turn=torch.tensor(prediction_weights)),
        torch.tensor(states),
        torch.tensor(chunks),
        torch.tensor(log_probabilities),
        torch.tensor(advantages, dtype=torch.float32),
        torch.full((len(decisions),), weight),
    )


def _list_predicted_transitions(sample: RolloutSample) -> list[Transition[TurnState]]:
    return sample.layout.transitions[: len(sample.sample.turn_sources)]


def _build_example(sample: RolloutSample) -> Example:
    """The frame after a rollout's last turn is not rendered, so that turn's own stands in, at weight 0."""
    states = [*sample.keyframes, *sample.layout.states]
    targets = [
        transition.next_state or transition.state for transition in _list_predicted_transitions(sample)
    ]
    next_semantic = [torch.zeros(1) if state.semantic is None else state.semantic for state in targets]
    return Example(
        sample=sample.sample,
        keyframes=len(sample.keyframes),
        frames=[state.frame for state in states],
        spatial=[state.spatial for state in states],
        next_semantic=next_semantic,
        next_spatial=[state.spatial for state in targets],
        first_turn=sample.first_turn,
        first_semantic=next_semantic[0],
        names=states,
    )
