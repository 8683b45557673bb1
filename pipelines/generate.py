"""The `generate` stage: procedural houses and episodes, in the same file formats as a researcher's data."""

import contextlib
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import publish_directory, write_bytes
from infra.storage.lazy import spill_to_disk
from navigation.episodes import SolvedEpisode, write_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.config.stages.generate import Generate
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY
from pipelines.core.job import Job
from pipelines.core.progress import Progress
from pipelines.core.scene_checks import check_scenes, require_self_contained
from pipelines.data.frame_datasets import DatasetSize
from pipelines.data.scenes import download_scene, hash_scene, list_scene_files
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.settings import derive_seed

VERSION = 1
"""Changes whenever the same settings would give other houses or episodes."""
SCENES_PER_TASK = 8
TYPICAL_TURN_COUNT = 8


class GenerateJob(Job):
    """Writes generated houses, copies of the stage's `scenes`, and episodes in all of them."""

    PRODUCT = "episodes"
    stage: Generate
    _scene_paths: dict[str, Path]
    """Maps the scene id in the output to the source file, for each of the stage's `scenes`."""
    _seed: int
    _simulator_name: str

    def resolve_inputs(self) -> None:
        context = self.context
        paths = map(context.resolve_data_path, self.stage.scenes)
        self._scene_paths = {f"given_{index}/{path.name}": path for index, path in enumerate(paths)}
        if not self.stage.houses and not self.stage.scenes:
            raise InputError("The stage has no scene to generate episodes in. Set `houses` or `scenes`.")
        with context.collect_problems():
            check_scenes(context, dict.fromkeys(self._scene_paths.values(), ()), context.recipe.embodiment)
            require_self_contained(self._scene_paths.values())
        base_seed = context.recipe.seed if self.stage.seed is None else self.stage.seed
        # The stage's name is part of the seed, so that no two splits share a house.
        self._seed = derive_seed(base_seed, self.name)
        self._simulator_name = context.simulator

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "seed": self._seed,
            "simulator": self._simulator_name,
            "embodiment": self.context.recipe.embodiment.get_fingerprint_fields(),
            "scenes": [[scene, hash_scene(path)] for scene, path in self._scene_paths.items()],
        }

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        from infra.cluster.parallel_map import map_tasks

        for scene, path in self._scene_paths.items():
            for file in list_scene_files(path):
                write_bytes(
                    (output_directory / SCENES_DIRECTORY / scene).with_name(file.name), file.read_bytes()
                )
        scenes = [f"houses/{index:05}.glb" for index in range(self.stage.houses)] + list(self._scene_paths)
        tasks = [scenes[start : start + SCENES_PER_TASK] for start in range(0, len(scenes), SCENES_PER_TASK)]
        recipe = self.context.recipe
        build_worker = functools.partial(
            GenerateWorker.start,
            recipe.simulator,
            recipe.embodiment,
            self.stage,
            self._seed,
            output_directory,
            bool(pool.gpus),
        )
        results = map_tasks(build_worker, tasks, pool)
        with contextlib.closing(results), progress.show_bar(len(scenes), "scenes") as set_progress:
            episodes = spill_to_disk(
                _flatten_with_progress(itertools.chain.from_iterable(results), set_progress)
            )
        with publish_directory(output_directory) as temporary_directory:
            write_episodes(temporary_directory / EPISODES_FILE, episodes)
        return {
            "scenes": len(scenes),
            "episodes": len(episodes),
            "mean_geodesic": statistics.fmean(solved.geodesic for solved in episodes),
            "through_door": statistics.fmean(
                "through the door" in solved.episode.instruction for solved in episodes
            ),
        }

    def estimate_size(self) -> DatasetSize:
        """Estimate the size of the expert's demonstrations of these episodes."""
        episode_count = (self.stage.houses + len(self._scene_paths)) * self.stage.episodes_per_scene
        frame_count = (TYPICAL_TURN_COUNT + 1) * episode_count
        return DatasetSize([TYPICAL_TURN_COUNT] * episode_count, frame_count, max_text_length=100)

    def format_summary(self, result: dict[str, Any]) -> str:
        template = "{episodes:,} episodes in {scenes:,} scenes, {mean_geodesic:.1f} m on average"
        if self.stage.houses:
            template += ", {through_door:.0%} through a door"
        return template.format(**result)


def _flatten_with_progress(
    episodes_by_scene: Iterable[list[SolvedEpisode]], set_progress: Callable[[int], None]
) -> Iterator[SolvedEpisode]:
    for scene_count, episodes in enumerate(episodes_by_scene, 1):
        set_progress(scene_count)
        yield from episodes


class GenerateWorker:
    """Writes houses under `output_directory`, and generates episodes in them and in the copied scenes."""

    def __init__(self, simulator: Simulator, stage: Generate, seed: int, output_directory: Path) -> None:
        self._simulator = simulator
        self._stage = stage
        self._seed = seed
        self._scenes_directory = output_directory / SCENES_DIRECTORY

    @classmethod
    def start(
        cls,
        simulator_settings: SimulatorSettings,
        embodiment: Embodiment,
        stage: Generate,
        seed: int,
        output_directory: Path,
        has_gpu: bool,
    ) -> Self:
        """Start a simulator, and return a worker that uses it."""
        return cls(Simulator.start(simulator_settings, embodiment, has_gpu), stage, seed, output_directory)

    def __call__(self, scene_ids: list[str]) -> list[list[SolvedEpisode]]:
        """Return the episodes of each of `scene_ids`."""
        return [self._generate_episodes(scene_id) for scene_id in scene_ids]

    def _generate_episodes(self, scene_id: str) -> list[SolvedEpisode]:
        from navigation.generate.houses import House
        from navigation.generate.routes import make_episodes, sample_house_routes, sample_scene_routes

        path = self._scenes_directory / scene_id
        rng = random.Random(derive_seed(self._seed, scene_id))
        if scene_id.startswith("houses/"):
            house = House.from_seed(rng.getrandbits(64), self._stage.rooms)
            write_bytes(path, house.export_glb())
            routes = sample_house_routes(house, rng)
        else:
            routes = sample_scene_routes(self._simulator, rng)
        self._simulator.load(download_scene(path))
        return make_episodes(self._simulator, scene_id, routes, self._stage.episodes_per_scene, rng)
