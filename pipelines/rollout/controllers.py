"""The rollout loop's interface to whatever chooses the actions: a checkpoint's agent or another policy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from model.tokens.chunks import Decision
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import Chunk
from prospect.embodiment import Camera

if TYPE_CHECKING:
    from model.agent import Agent, Stream


class Proposal(NamedTuple):
    """A controller's choice for one turn."""

    chunk: Chunk
    logits: np.ndarray | None = None
    """The action logits at each step of `chunk`, as [len(chunk), actions], if the policy has any."""

    @staticmethod
    def from_decision(decision: Decision) -> "Proposal":
        """Return the greedy chunk of `decision`, with its logits."""
        return Proposal(decision.chunk, decision.get_step_logits(decision.chunk))


class Controller(ABC):
    """Proposes chunks for the rollouts of one loop. Its methods are called from one thread."""

    needs_frames = True
    """If False, nothing is rendered for it, and the loop runs in lockstep, so it may use the simulators."""

    @abstractmethod
    def propose_chunks(
        self, rollouts: Sequence[EpisodeRollout], frames: np.ndarray | None
    ) -> Sequence[Proposal | None]:
        """Return a proposal for each of `rollouts`, or None for one that it has marked as failed.

        `frames` is uint8 RGB [rollouts, height, width, 3], or None without `needs_frames`.
        """

    @abstractmethod
    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        """Free the state of `rollouts`, which have ended. Those that it has not seen are skipped."""

    def warm_up(self, camera: Camera, capacity: int) -> None:
        """Prepare a GPU for up to `capacity` concurrent episodes."""
        return

    def abort_rollouts(self) -> None:
        """Free the state that it holds outside this process, because an error has stopped the loop."""
        return


class AgentController(Controller):
    """Runs `agent`, with one stream for each rollout."""

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._streams: dict[EpisodeRollout, Stream] = {}

    def propose_chunks(self, rollouts: Sequence[EpisodeRollout], frames: np.ndarray | None) -> list[Proposal]:
        assert frames is not None
        for rollout in rollouts:
            if rollout in self._streams:
                self._streams[rollout].executed = rollout.executed[-1]
            else:
                self._streams[rollout] = self._agent.start(rollout.task.episode.instruction)
        decisions = self._agent.step([self._streams[rollout] for rollout in rollouts], frames)
        return [Proposal.from_decision(decision) for decision in decisions]

    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        for rollout in rollouts:
            self._streams.pop(rollout, None)

    def warm_up(self, camera: Camera, capacity: int) -> None:
        self._agent.warm_up(camera, capacity)
