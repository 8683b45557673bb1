"""A Gymnasium environment that moves and scores with the evaluator's own code."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from navigation.alignment import align_to_floor
from navigation.simulators import Simulator
from navigation.simulators.restarting import RestartingSimulator
from pipelines.config.recipe import Recipe
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EpisodeDataset, EpisodeTask
from pipelines.data.scenes import download_scene
from pipelines.eval.results import METRICS
from pipelines.eval.scoring import score_rollouts
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from prospect.actions import Action
from prospect.errors import InputError

Observation = dict[str, Any]
"""`rgb`, the uint8 frame [height, width, 3], and `instruction`, a string."""


class NavigationEnv(gymnasium.Env[Observation, Any]):
    """Runs one of `tasks` at a time in `simulator`, which it owns. Create it with `make_env`.

    An action is 0 (STOP), 1 (forward), 2 (left) or 3 (right). STOP terminates an episode, and the step limit
    truncates it. The reward is 1 for a successful STOP, and otherwise 0.

    `info` has `episode_id`, `pose` (x, y, z, yaw) and, if the episode has a goal, `distance_to_goal` in
    metres. The last step's also has `metrics`: `ne`, `sr`, `spl`, `osr`, `ndtw`, `sdtw` and `collisions`,
    without those that the episode does not define.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(
        self, tasks: Sequence[EpisodeTask], simulator: Simulator, stage: Evaluate, render_mode: str | None
    ) -> None:
        self.render_mode = render_mode
        self.embodiment = simulator.embodiment
        self._tasks = tasks
        self._simulator = simulator
        self._stage = stage
        self._download_scene = functools.lru_cache(1)(download_scene)
        self._task_indices: dict[str, int] = {}
        self._rollout: EpisodeRollout | None = None
        self._frame: np.ndarray | None = None
        self._is_closed = False

    @classmethod
    def from_recipe(cls, recipe: Recipe, render_mode: str | None) -> Self:
        """Validate the episodes of `recipe`, whose only stage is an evaluation, and start their simulator."""
        (stage,) = recipe.stages.values()
        assert isinstance(stage, Evaluate)
        context = RunContext(recipe, Path())
        dataset = EpisodeDataset.from_name(context, stage.episodes, truth=True, goals=False)
        if context.problems:
            raise context.problems[0]
        simulator = RestartingSimulator.start(recipe.simulator, recipe.embodiment)
        environment = cls(dataset.tasks, simulator, stage, render_mode)
        environment._index_tasks()
        return environment

    @property
    def episode_ids(self) -> list[str]:
        """The ids of all episodes, in file order."""
        return list(self._task_indices)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start the episode `options["episode_id"]`, or else a random one. Returns `observation, info`."""
        super().reset(seed=seed)
        if self._is_closed:
            raise gymnasium.error.ClosedEnvironmentError("The environment is closed. Call `make_env` again.")
        task = self._select_task(options or {})
        self._rollout = None
        self._simulator.load(self._download_scene(task.scene))
        config = RolloutConfig(self._stage.max_steps, lighting=self._stage.lighting)
        self._rollout = EpisodeRollout(task, self._simulator, config)
        return self._render_observation(self._rollout), self._build_info(self._rollout)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Execute `action`. Returns `observation, reward, terminated, truncated, info`."""
        rollout = self._rollout
        if rollout is None or rollout.outcome:
            raise gymnasium.error.ResetNeeded("No episode is running. Call `reset` before `step`.")
        if not self.action_space.contains(action):
            raise InputError(
                f"`action` must be 0 (STOP), 1 (forward), 2 (left) or 3 (right), not {action!r}."
            )
        rollout.advance((Action(int(action)),))
        info = self._build_info(rollout)
        if rollout.outcome:
            info["metrics"] = self._compute_metrics(rollout)
        reward = info.get("metrics", {}).get("sr", 0.0)
        terminated = rollout.outcome == "stopped"
        truncated = rollout.outcome == "step_limit"
        return self._render_observation(rollout), reward, terminated, truncated, info

    def render(self) -> Any:
        """Return a copy of the current frame if `render_mode` is `rgb_array`, and otherwise None."""
        return self._frame.copy() if self.render_mode and self._frame is not None else None

    def close(self) -> None:
        """End the simulator's process. A repeated call has no effect."""
        if not self._is_closed:
            self._is_closed = True
            self._rollout = None
            self._simulator.close()

    def _index_tasks(self) -> None:
        """Read the episodes once, for their ids and the spaces."""
        characters: set[str] = set()
        max_length = 1
        for index, task in enumerate(self._tasks):
            self._task_indices[task.episode.id] = index
            characters.update(task.episode.instruction)
            max_length = max(max_length, len(task.episode.instruction))
        camera = self.embodiment.camera
        frame_space = spaces.Box(0, 255, (camera.height, camera.width, 3), np.uint8)
        instruction_space = spaces.Text(max_length, min_length=0, charset="".join(sorted(characters)))
        self.observation_space = spaces.Dict({"rgb": frame_space, "instruction": instruction_space})
        self.action_space = spaces.Discrete(len(Action))

    def _select_task(self, options: dict[str, Any]) -> EpisodeTask:
        if unknown_options := options.keys() - {"episode_id"}:
            raise InputError(f"`reset` has no option {min(unknown_options)!r}. It takes `episode_id`.")
        if "episode_id" not in options:
            return self._tasks[int(self.np_random.integers(len(self._tasks)))]
        episode_id = str(options["episode_id"])
        if episode_id not in self._task_indices:
            raise InputError(f"There is no episode {episode_id!r}. `episode_ids` lists the valid ids.")
        return self._tasks[self._task_indices[episode_id]]

    def _render_observation(self, rollout: EpisodeRollout) -> Observation:
        (view,) = self._simulator.render_frames([rollout.poses[-1]])
        self._frame = rollout.build_observation(view)
        return {"rgb": self._frame.copy(), "instruction": rollout.task.episode.instruction}

    def _build_info(self, rollout: EpisodeRollout) -> dict[str, Any]:
        episode = rollout.task.episode
        pose = rollout.poses[-1]
        info: dict[str, Any] = {"episode_id": episode.id, "pose": np.array(pose)}
        if episode.goals:
            episode, positions = align_to_floor(self._simulator, episode, [pose[:3]])
            info["distance_to_goal"] = self._simulator.compute_geodesic_distances(positions, episode.goals)[0]
        return info

    def _compute_metrics(self, rollout: EpisodeRollout) -> dict[str, float]:
        table = score_rollouts(self._stage, self.embodiment.step, [rollout])
        (row,) = table.select([*METRICS, "collisions"]).to_pylist()
        return {name: value for name, value in row.items() if value is not None}
