"""The built-in policies. Each module's `POLICY` is a subclass of `ScriptedPolicy`."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from navigation.simulators import SimulatorError
from pipelines.rollout.controllers import Controller, Proposal
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import Chunk


class ScriptedPolicy(Controller):
    """A policy that is not trained, and acts on a rollout's state instead of its frames.

    `settings` is an instance of the subclass's `settings_class`, if it has one, and `seed` is the recipe's.
    """

    needs_frames = False
    NEEDS_GOALS: ClassVar[bool] = False
    USES_SEED: ClassVar[bool] = False

    def __init__(self, settings: Any, seed: int) -> None:
        self.settings = settings
        self.seed = seed

    @abstractmethod
    def select_chunk(self, rollout: EpisodeRollout) -> Chunk:
        """Return the next chunk of `rollout`. It may use `rollout.simulator`."""

    def propose_chunks(
        self, rollouts: Sequence[EpisodeRollout], frames: np.ndarray | None
    ) -> list[Proposal | None]:
        return [self._propose_chunk(rollout) for rollout in rollouts]

    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        return

    def _propose_chunk(self, rollout: EpisodeRollout) -> Proposal | None:
        try:
            return Proposal(self.select_chunk(rollout))
        except SimulatorError as error:
            rollout.mark_failed(error)
            return None
