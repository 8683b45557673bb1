"""Determines a checkpoint's training data from its record, or else from the manifests under its root."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow.compute as pc

from infra.storage.paths import resolve_path
from infra.storage.tables import read_table_batches
from model.card import Card
from pipelines.config.recipe import EpisodeFiles
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY, EpisodeDataset, EpisodeTask
from pipelines.core.outputs import MANIFEST_FILE, Output, OutputName, locate_output
from pipelines.data.frame_datasets import TRAJECTORIES_FILE
from pipelines.data.training_data import TRAINING_DATA_FILE, EpisodeKey, SceneKey, TrainingData
from prospect.errors import InputError
from prospect.files import read_json

PRETRAINED_GAP = "the data of its pretrained backbone is not recorded"
UNRECORDED_GAP = "it, or a checkpoint that it started from, has no record of its training data"
DELETED_GAP = "some of its training trajectories were not found"


class LineageResolver:
    """Finds the training data of checkpoints. It caches reads, because a stage's exports share their data."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._trajectory_cache: dict[Path, TrainingData] = {}

    def collect_training_data(
        self, card: Card, trajectory_directories: Sequence[Path], parent_directory: Path | None
    ) -> TrainingData:
        """Return the training data of a new checkpoint, including that of the one it starts from."""
        if parent_directory:
            initial_data = self.resolve_training_data(parent_directory)
        else:
            initial_data = _describe_initial_weights(card)
        return TrainingData.merge_records(
            [initial_data, *map(self._read_trajectories, trajectory_directories)]
        )

    def resolve_training_data(self, checkpoint_directory: Path) -> TrainingData:
        """Return an existing checkpoint's training data. Whatever cannot be determined is in its `gaps`."""
        path = checkpoint_directory / TRAINING_DATA_FILE
        if path.is_file():
            return read_json(path, TrainingData)
        is_export = checkpoint_directory.parent.name == "exports"
        output = Output.find_finished(checkpoint_directory.parents[1] if is_export else checkpoint_directory)
        if output is None:
            return TrainingData(gaps=[UNRECORDED_GAP])
        return self._reconstruct_training_data(output)

    def _reconstruct_training_data(self, checkpoint: Output) -> TrainingData:
        """For releases up to 0.4.0, whose manifests identify a checkpoint's inputs by checksum."""
        inputs = checkpoint.manifest.made_from
        outputs = {output.checksum: output for output in find_related_outputs(checkpoint)}
        has_parent = bool(inputs.get("checkpoint"))
        parent_directory = self._find_parent(checkpoint, outputs) if has_parent else None
        if not has_parent:
            parts = [_describe_initial_weights(Card.read(checkpoint.directory, load_plugins=False))]
        elif parent_directory:
            parts = [self.resolve_training_data(parent_directory)]
        else:
            parts = [TrainingData(gaps=[UNRECORDED_GAP])]
        for checksum in inputs.get("recordings", []):
            output = outputs.get(checksum)
            if output and output.manifest.product == "questions":
                continue
            if output and (output.directory / TRAJECTORIES_FILE).is_file():
                parts.append(self._read_trajectories(output.directory))
            else:
                parts.append(TrainingData(gaps=[DELETED_GAP]))
        return TrainingData.merge_records(parts)

    def _find_parent(self, checkpoint: Output, outputs: dict[str, Output]) -> Path | None:
        expected_checksum = checkpoint.manifest.made_from["checkpoint"]
        if expected_checksum in outputs:
            return outputs[expected_checksum].directory
        path = checkpoint.manifest.parent  # An export or a shared checkpoint has no manifest.
        with suppress(InputError):
            if path and self._context.hash_checkpoint(path) == expected_checksum:
                return resolve_path(path)
        return None

    def _read_trajectories(self, directory: Path) -> TrainingData:
        if directory not in self._trajectory_cache:
            self._trajectory_cache[directory] = TrainingData.from_episodes(self._iterate_episodes(directory))
        return self._trajectory_cache[directory]

    def _iterate_episodes(self, directory: Path) -> Iterator[EpisodeKey]:
        """Yield the episodes of the usable rows, which are those that training reads."""
        output = Output.find_finished(directory)
        scene_keys: dict[str, dict[str, SceneKey]] = {}
        for batch in read_table_batches(
            directory / TRAJECTORIES_FILE, ["usable", "dataset", "scene", "instruction", "poses"]
        ):
            batch = batch.filter(batch["usable"])
            first_poses = pc.list_slice(batch["poses"], 0, 1).to_pylist()
            for row, poses in zip(batch.drop_columns("poses").to_pylist(), first_poses, strict=True):
                label = row["dataset"]
                if label not in scene_keys:
                    scene_keys[label] = self._identify_scenes(output, label) if output else {}
                scene = scene_keys[label].get(row["scene"]) or SceneKey.from_file(row["scene"], None)
                yield EpisodeKey.from_episode(row["instruction"], scene, poses[0] if poses else None)

    def _identify_scenes(self, trajectories: Output, label: str) -> dict[str, SceneKey]:
        """Map the scene names of the dataset `label` to keys. Empty if its files are gone or have changed."""
        # An `import` stage does not fingerprint its episodes, so there is no checksum to compare.
        expected_checksums = trajectories.manifest.made_from.get("episodes")
        for files in self._list_dataset_candidates(trajectories, label):
            recipe = self._context.recipe.model_copy(update={"data": {label: files}})
            with suppress(InputError, FileNotFoundError):
                dataset = EpisodeDataset.from_name(
                    RunContext(recipe, self._context.root), label, scenes=False
                )
                if expected_checksums is None or dataset.compute_checksum() in expected_checksums:
                    return {name: SceneKey.from_file(name, file) for name, file in dataset.scenes.items()}
        return {}

    def _list_dataset_candidates(self, trajectories: Output, label: str) -> Iterator[EpisodeFiles]:
        """Yield the locations that the current recipe and the one in the manifest give for `label`."""
        stored_recipe = trajectories.manifest.recipe or {}
        name = label
        if trajectories.manifest.made_from["kind"] == "import":  # Its rows are labelled with the stage name.
            name = stored_recipe.get("stages", {}).get(label, {}).get("episodes")
            if name is None:
                return
        for recipe in stored_recipe, self._context.recipe.model_dump():
            entry = recipe.get("data", {}).get(name)
            if entry:
                data_root = resolve_path(recipe.get("data_root", "."))
                paths = {key: str(resolve_path(entry[key], data_root)) for key in ("episodes", "scenes")}
                yield EpisodeFiles(**entry | paths)
        directories = [path.parent for path in _list_root_files(trajectories.directory, EPISODES_FILE)]
        directories = [
            path for path in directories if name in (path.parent.name, path.name.partition(".")[0])
        ]
        for output in _find_input_outputs(trajectories, "episodes"):
            directories.append(output.directory)
        for directory in directories:
            yield EpisodeFiles(
                episodes=str(directory / EPISODES_FILE), scenes=str(directory / SCENES_DIRECTORY)
            )


def identify_episodes(tasks: Iterable[EpisodeTask]) -> Iterator[EpisodeKey]:
    """Yield the key of each of `tasks`."""
    identify_scene = functools.cache(SceneKey.from_file)
    for task in tasks:
        episode = task.episode
        scene = identify_scene(episode.scene, task.scene)
        yield EpisodeKey.from_episode(episode.instruction, scene, episode.start)


def _describe_initial_weights(card: Card) -> TrainingData:
    return TrainingData(gaps=[] if card.model.backbone.is_random else [PRETRAINED_GAP])


def _list_root_files(output_directory: Path, file_name: str) -> list[Path]:
    """List `file_name` in every output under the root of `output_directory`. A renamed copy has no root."""
    if OutputName.from_text(output_directory.name) is None:
        return []
    return sorted(output_directory.parent.parent.glob(f"*/*/{file_name}"))


def find_related_outputs(checkpoint: Output) -> Iterator[Output]:
    """Yield the outputs under the checkpoint's root and its parent's, and those that its recipe names."""
    directories = [checkpoint.directory]
    if checkpoint.manifest.parent:
        directories.append(resolve_path(checkpoint.manifest.parent))
    manifest_paths = (
        path for directory in directories for path in _list_root_files(directory, MANIFEST_FILE)
    )
    for path in dict.fromkeys(manifest_paths):
        with suppress(InputError):  # Beside a copied checkpoint, the file may be another program's.
            output = Output.find_finished(path.parent)
            if output:
                yield output
    for key in "trajectories", "questions":
        yield from _find_input_outputs(checkpoint, key)


def _find_input_outputs(output: Output, key: str) -> Iterator[Output]:
    """Yield the outputs that the stage setting `key` names by path in the recipe of `output`."""
    for stage in (output.manifest.recipe or {}).get("stages", {}).values():
        names = stage.get(key) or []
        for name in [names] if isinstance(names, str) else names:
            with suppress(InputError):
                input_output = Output.find_finished(locate_output(name)) if "/" in name else None
                if input_output:
                    yield input_output
