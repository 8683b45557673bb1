"""Reads results from the paths that a user names: evaluations, run roots and external result files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from infra.storage.paths import resolve_path
from navigation.episodes import Episode, find_scene
from pipelines.core.output_listing import format_outputs
from pipelines.core.outputs import MANIFEST_FILE, SUMMARY_FILE, Output, drop_superseded
from pipelines.eval.names import shorten_paths
from pipelines.eval.report.comparison import IDENTITY_FIELDS, have_different_values
from pipelines.eval.report.external_records import detect_format
from pipelines.eval.report.external_results import find_external_results, read_external_result
from pipelines.eval.results import EpisodeResult, EvalResult
from pipelines.eval.storage import INDEX_FILE, METADATA_FILE, TABLE_FILE, read_index, read_stored_result
from prospect.errors import InputError
from prospect.files import read_json, read_text

_RUN_FILES = TABLE_FILE, METADATA_FILE, INDEX_FILE, MANIFEST_FILE, SUMMARY_FILE
_EPISODE_FIELDS = "scene", "language", "instruction", "instruction_id", "start", "goals", "reference_path"


class _Summary(TypedDict):
    evals: dict[str, Any]
    outputs: dict[str, str]
    out_of_date: NotRequired[list[str]]


def read_results(path_texts: Sequence[str]) -> list[EvalResult]:
    """Read the results at each of `path_texts`, and name them by the shortest distinct path suffixes."""
    paths = list(map(resolve_path, path_texts))
    return read_named_results(dict(zip(shorten_paths(paths), paths, strict=True)))


def read_named_results(paths: Mapping[str, Path]) -> list[EvalResult]:
    """Read the results at `paths`, which are keyed by name.

    If one of several paths holds several results, its name becomes a prefix of their names.
    """
    results = []
    for name, path in paths.items():
        for inner_name, result in _read_path(path).items():
            if len(paths) > 1:
                result.name = "/".join(filter(None, [name, inner_name]))
            else:
                result.name = inner_name or name
            results.append(result)
    return results


def holds_results(path: Path) -> bool:
    """Return whether `path` is of a kind that `read_results` takes, without validating its content."""
    if not path.is_dir():
        return (path.name in _RUN_FILES and holds_results(path.parent)) or detect_format(path) is not None
    is_evaluation = (path / METADATA_FILE).is_file() or (path / INDEX_FILE).is_file()
    return (
        is_evaluation
        or _is_root(path)
        or bool(
            _find_directories_containing(path, "*", [METADATA_FILE, INDEX_FILE])
            or find_external_results(path)
        )
    )


def find_output(path: Path) -> Output | None:
    """Return the finished output that `path` is, or the only one in it if it is a stage's directory."""
    if not path.is_dir():
        return None
    directories = drop_superseded(_find_directories_containing(path, "*", [MANIFEST_FILE]))
    with suppress(InputError):  # Beside external results, the manifest may be another program's.
        return Output.find_finished(directories[0] if len(directories) == 1 else path)
    return None


def find_training_outputs(path: Path) -> list[Output]:
    """Return the `train` and `dagger` outputs at `path`, if it is one or a root without evaluations."""
    directories = [path]
    if path.is_dir() and _is_root(path):
        summary = read_json(path / SUMMARY_FILE, _Summary)
        stage_names = [] if summary["evals"] else summary["outputs"]
        directories = [_locate_stage_output(path, summary, name) for name in stage_names]
    return list(filter(is_training_stage, filter(None, map(find_output, directories))))


def is_training_stage(output: Output) -> bool:
    """Return whether `output` is that of a `train`, an `rl` or a `dagger` stage."""
    return output.manifest.made_from.get("kind") in ("train", "rl", "dagger")


def _locate_stage_output(root: Path, summary: _Summary, stage_name: str) -> Path:
    """Return the directory of a stage's output under `root`, which may have moved since `summary`."""
    return root / "/".join(summary["outputs"][stage_name].split("/")[-2:])


def _is_root(directory: Path) -> bool:
    """Return whether `directory` is a run's root. Other projects also write files named `summary.json`."""
    return (directory / SUMMARY_FILE).is_file() and '"outputs"' in read_text(directory / SUMMARY_FILE)


def _read_path(path: Path) -> dict[str, EvalResult]:
    """Return the results at `path` by name. A single unnamed result has the key ""."""
    if path.name in _RUN_FILES:
        path = path.parent
    if not path.is_dir():
        return {"": read_external_result([path])}
    if _is_root(path):
        return _read_root(path)
    groups = {} if (path / METADATA_FILE).is_file() else find_external_results(path)
    if groups:
        return {
            name if len(groups) > 1 else "": read_external_result(paths) for name, paths in groups.items()
        }
    outputs = drop_superseded(
        _find_directories_containing(path, "*", [METADATA_FILE, INDEX_FILE, MANIFEST_FILE])
        or _find_directories_containing(path, "*/*", [METADATA_FILE, INDEX_FILE])
    )
    if len(outputs) > 1:
        raise InputError(f"{path} holds several outputs. Name one:{format_outputs(outputs)}")
    directory = outputs[0] if outputs else path
    directories = read_index(directory) if (directory / INDEX_FILE).is_file() else {"": directory}
    return {
        name: read_stored_result(evaluation_directory) for name, evaluation_directory in directories.items()
    }


def _find_directories_containing(directory: Path, pattern: str, names: Sequence[str]) -> list[Path]:
    return sorted({file.parent for name in names for file in directory.glob(f"{pattern}/{name}")})


def _read_root(root: Path) -> dict[str, EvalResult]:
    """Read the evaluations in the summary of `root`."""
    summary = read_json(root / SUMMARY_FILE, _Summary)
    if not summary["evals"]:
        raise InputError(f"No run under {root} evaluated anything. Name an evaluation's directory.")
    results = {}
    for stage_name in summary["evals"]:
        directory = _locate_stage_output(root, summary, stage_name)
        for inner_name, result in _read_path(directory).items():
            result.is_out_of_date = stage_name in summary.get("out_of_date", [])
            is_prefixed = len(summary["evals"]) > 1 or not inner_name
            results["/".join(filter(None, [stage_name, inner_name])) if is_prefixed else inner_name] = result
    return results


def attach_episodes(result: EvalResult, episodes: Sequence[Episode]) -> None:
    """Fill the unrecorded fields of `result` from its dataset's `episodes`, and count the missing ones.

    Raises `InputError` if `result` has an episode that differs from those in `episodes`.
    """
    by_id = {episode.id: episode for episode in episodes}
    for episode in result.episodes:
        expected = _convert_episode(by_id[episode.id]) if episode.id in by_id else None
        content = [name for name in IDENTITY_FIELDS if name != "instruction" or not result.is_shuffled]
        if not expected or any(
            have_different_values(getattr(episode, name), getattr(expected, name)) for name in content
        ):
            raise InputError(
                f"{result.name} was not made on those --episodes: its episode {episode.id} differs."
            )
        for name in _EPISODE_FIELDS:
            if getattr(episode, name) is None or name == "scene":
                setattr(episode, name, getattr(expected, name))
    if not result.conditions:
        result.missing = len(episodes) - len(result.episodes)
        result.complete = not result.missing and not result.missing_trial_count


def attach_scenes(result: EvalResult, scenes_directory: Path) -> None:
    """Add the scene files of `result` that exist in `scenes_directory` to `result.scenes`."""
    for scene in {episode.scene for episode in result.episodes if episode.scene}:
        path = find_scene(scenes_directory, scene)
        if path.is_file():
            result.scenes[scene] = path


def _convert_episode(episode: Episode) -> EpisodeResult:
    return EpisodeResult(episode.id, {}, **{name: getattr(episode, name) for name in _EPISODE_FIELDS})
