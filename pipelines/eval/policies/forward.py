"""A baseline that only moves forward."""

from pipelines.eval.policies import ScriptedPolicy
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import CHUNK_LENGTH, Action, Chunk


class ForwardPolicy(ScriptedPolicy):
    """Moves forward until the step limit. It never stops, so only NE, OSR and nDTW can differ from 0."""

    def select_chunk(self, rollout: EpisodeRollout) -> Chunk:
        return (Action.FORWARD,) * CHUNK_LENGTH


POLICY = ForwardPolicy
