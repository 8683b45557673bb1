"""Samples the chunks of groups of rollouts. The agent runs once for rollouts whose histories agree."""

import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from model.agent import Agent, Stream
from model.chunk_distribution import CHUNKS, compute_chunk_log_probabilities, compute_entropy
from pipelines.rl.episode_sampler import SampledTask
from pipelines.rollout.controllers import Controller, Proposal
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import Chunk


@dataclass(eq=False)
class TurnState:
    """One turn of the rollouts of a group that have agreed so far. Its tensors are in host memory."""

    frame: Tensor
    """uint8, [height, width, 3]."""
    spatial: Tensor
    """F^3D of `frame`."""
    log_probabilities: np.ndarray
    """The distribution over `CHUNKS` that was sampled from."""
    entropy: float
    semantic: Tensor | None = None
    """The teacher's F^2D of `frame`, once the latent prediction loss needs it."""


@dataclass
class Trace:
    """The state and the sampled chunk at each turn of one rollout."""

    states: list[TurnState] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class SamplingController(Controller):
    """Runs `agent` on `SampledTask`s, and records their traces. A group must start in one step."""

    def __init__(self, agent: Agent, temperature: float) -> None:
        self.traces: dict[EpisodeRollout, Trace] = {}
        """The caller removes the trace of a rollout that has ended."""
        self._agent = agent
        self._temperature = temperature
        self._streams: dict[EpisodeRollout, Stream] = {}
        self._rngs: dict[EpisodeRollout, random.Random] = {}

    def propose_chunks(self, rollouts: Sequence[EpisodeRollout], frames: np.ndarray | None) -> list[Proposal]:
        assert frames is not None
        indices_by_history: dict[Hashable, list[int]] = {}
        for index, rollout in enumerate(rollouts):
            indices_by_history.setdefault(self._get_history_key(rollout), []).append(index)
        first_indices = [indices[0] for indices in indices_by_history.values()]
        streams = self._assign_streams([rollouts[index] for index in first_indices])
        states = self._step_agent(streams, frames[first_indices])
        for indices, stream, state in zip(indices_by_history.values(), streams, states, strict=True):
            cumulative_probabilities = np.exp(state.log_probabilities, dtype=np.float64).cumsum()
            for index in indices:
                rollout = rollouts[index]
                self._streams[rollout] = stream
                trace = self.traces.setdefault(rollout, Trace())
                trace.states.append(state)
                trace.chunks.append(self._sample_chunk(rollout, cumulative_probabilities))
        return [Proposal(self.traces[rollout].chunks[-1]) for rollout in rollouts]

    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        for rollout in rollouts:
            self._streams.pop(rollout, None)
            self._rngs.pop(rollout, None)

    def _get_history_key(self, rollout: EpisodeRollout) -> Hashable:
        """Return a key that is equal for rollouts for which the agent's whole input is equal."""
        trace = self.traces.get(rollout)
        if trace is None:
            return cast("SampledTask", rollout.task).group_index
        is_masked = self._agent.prompt_builder.config.action_history == "masked"
        return trace.states[-1], rollout.poses[-1] if is_masked else trace.chunks[-1]

    def _assign_streams(self, rollouts: Sequence[EpisodeRollout]) -> list[Stream]:
        """Return a separate stream for each of `rollouts`, forking those that some have shared until now."""
        streams = []
        assigned_streams = set()
        for rollout in rollouts:
            stream = self._streams.get(rollout) or self._agent.start(rollout.task.episode.instruction)
            if stream in assigned_streams:
                stream = self._agent.fork_stream(stream)
            stream.executed = rollout.executed[-1] if rollout.executed else ()
            assigned_streams.add(stream)
            streams.append(stream)
        return streams

    def _step_agent(self, streams: Sequence[Stream], frames: np.ndarray) -> list[TurnState]:
        decisions = self._agent.step(streams, frames)
        logits = torch.from_numpy(np.stack([decision.logits for decision in decisions]))
        log_probabilities = compute_chunk_log_probabilities(logits, self._temperature)
        entropies = compute_entropy(log_probabilities).tolist()
        spatial = torch.stack([cast("Tensor", stream.spatial_latents) for stream in streams]).cpu()
        # Views would keep the whole batch in memory after most of its groups have been dropped.
        return [
            TurnState(torch.tensor(frame), latents.clone(), distribution, entropy)
            for frame, latents, distribution, entropy in zip(
                frames, spatial, log_probabilities.numpy(), entropies, strict=True
            )
        ]

    def _sample_chunk(self, rollout: EpisodeRollout, cumulative_probabilities: np.ndarray) -> Chunk:
        if rollout not in self._rngs:
            self._rngs[rollout] = random.Random(cast("SampledTask", rollout.task).seed)
        threshold = self._rngs[rollout].random() * cumulative_probabilities[-1]
        return CHUNKS[cumulative_probabilities[:-1].searchsorted(threshold, "right")]
