"""A baseline that samples its actions."""

import random

from pipelines.config.stages.base import Fraction
from pipelines.eval.policies import ScriptedPolicy
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import MOVES, Action, Chunk, is_complete
from prospect.settings import Settings, derive_seed


class RandomSettings(Settings):
    """The settings of the `random` policy."""

    stop_probability: Fraction = 0.02
    """Probability of STOP at each step. The three moves are equally likely."""


class RandomPolicy(ScriptedPolicy):
    """Samples each chunk from the seed, the episode's id and the turn, and so independently of the worker."""

    USES_SEED = True
    settings_class = RandomSettings

    def select_chunk(self, rollout: EpisodeRollout) -> Chunk:
        rng = random.Random(derive_seed(self.seed, rollout.task.episode.id, len(rollout.executed)))
        chunk: Chunk = ()
        while not is_complete(chunk):
            action = Action.STOP if rng.random() < self.settings.stop_probability else rng.choice(MOVES)
            chunk = (*chunk, action)
        return chunk


POLICY = RandomPolicy
