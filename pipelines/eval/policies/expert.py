"""The expert that labels the training data, as an upper bound."""

from collections.abc import Iterable

from navigation.expert import Expert, ExpertSettings
from pipelines.eval.policies import ScriptedPolicy
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import Action, Chunk


class ExpertPolicy(ScriptedPolicy):
    """Follows the episode's reference path, and stops at the goal or where the planner finds no route."""

    NEEDS_GOALS = True
    settings_class = ExpertSettings

    def __init__(self, settings: ExpertSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self._experts: dict[EpisodeRollout, Expert] = {}

    def select_chunk(self, rollout: EpisodeRollout) -> Chunk:
        if rollout.executed:
            self._experts[rollout].advance(rollout.poses[-len(rollout.executed[-1]) :])
        else:
            self._experts[rollout] = Expert.start(rollout.simulator, rollout.task.episode, self.settings)
        return self._experts[rollout].plan_chunk(rollout.poses[-1]) or (Action.STOP,)

    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        for rollout in rollouts:
            self._experts.pop(rollout, None)


POLICY = ExpertPolicy
