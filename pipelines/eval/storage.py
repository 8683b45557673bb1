"""Reads and writes the files in an evaluation's directory, which may be unfinished."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from infra.storage.paths import resolve_path
from infra.storage.tables import read_table, write_table
from pipelines.core.outputs import SCRATCH_DIRECTORY, Output
from pipelines.eval.overlap import Overlap
from pipelines.eval.results import METRICS, EpisodeResult, EvalResult
from prospect.errors import InputError
from prospect.files import read_json

TABLE_FILE = "results.parquet"
PROBABILITIES_FILE = "probabilities.parquet"
"""The `probabilities` column, stored separately because only its last digits depend on batching."""
METADATA_FILE = "evaluation.json"
INDEX_FILE = "evaluations.json"
"""Maps each evaluation of an `evals` stage to its directory, relative to the stage's directory."""
_ARRAY_COLUMNS = "actions", "poses", "distances", "probabilities"
_COPIED_COLUMNS = (
    "scene",
    "language",
    "instruction",
    "instruction_id",
    "goals",
    "reference_path",
    "outcome",
    "collisions",
)


class EvalMetadata(BaseModel):
    """Written before any rollout, so that an unfinished evaluation can count its missing episodes."""

    format: Literal[1] = 1
    episodes: int
    conditions: dict[str, Any]
    root: int = 0
    """Index of the run's root among the parents of the evaluation's directory."""
    scenes: dict[str, str] = {}
    """The file of each scene, relative to that root if it lies there."""
    overlap: Overlap = Overlap()
    checkpoint: str | None = None
    """The checkpoint's directory, relative to that root if it lies there. None for a policy."""


def read_stored_result(directory: Path) -> EvalResult:
    """Read the evaluation in `directory`, from its shards if it is unfinished. Raises `InputError` if
    there is none.
    """
    metadata = _read_metadata(directory)
    is_finished = (directory / TABLE_FILE).is_file()
    shard_paths = sorted((directory / SCRATCH_DIRECTORY).glob("*.parquet")) if not is_finished else []
    tables = [read_rows(directory)] if is_finished else map(read_table, shard_paths)
    episodes, failures = split_episodes(tables)
    root = list(directory.parents)[: metadata.root + 1][-1]
    return EvalResult(
        str(directory),
        episodes,
        conditions={"lighting": "day", "collisions_fail": False, "scoring_version": 1} | metadata.conditions,
        complete=len(episodes) == metadata.episodes,
        missing=metadata.episodes - len(episodes),
        failures=failures,
        scenes={scene: resolve_path(file, root) for scene, file in metadata.scenes.items()},
        notes=[] if is_finished else ["It has not finished. Run the same command to resume it."],
        overlap=metadata.overlap,
        directory=directory,
        checkpoint_directory=resolve_path(metadata.checkpoint, root) if metadata.checkpoint else None,
    )


def split_episodes(tables: Iterable[pa.Table]) -> tuple[list[EpisodeResult], list[dict[str, str]]]:
    """Return the scored episodes in `tables`, and the `episode_id` and `failure` of each other episode."""
    # Both are keyed by episode id, because shards written with different worker counts overlap.
    episodes = {}
    failures = {}
    for table in tables:
        for episode, failure in _iterate_episodes(table):
            if failure:
                failures[episode.id] = {"episode_id": episode.id, "failure": failure}
            else:
                episodes[episode.id] = episode
    return list(episodes.values()), [failure for key, failure in failures.items() if key not in episodes]


def write_rows(directory: Path, table: pa.Table) -> None:
    """Write a table of scored rollouts to `TABLE_FILE` and `PROBABILITIES_FILE` in `directory`."""
    write_table(directory / PROBABILITIES_FILE, table.select(["probabilities"]))
    write_table(directory / TABLE_FILE, table.drop_columns("probabilities"))


def read_rows(directory: Path) -> pa.Table:
    """Return the table that `write_rows` wrote to `directory`."""
    table = read_table(directory / TABLE_FILE)
    if (directory / PROBABILITIES_FILE).is_file():
        return table.append_column("probabilities", read_table(directory / PROBABILITIES_FILE)[0])
    return table


def _read_metadata(directory: Path) -> EvalMetadata:
    if (directory / METADATA_FILE).is_file():
        return read_json(directory / METADATA_FILE, EvalMetadata)
    output = Output.find_finished(directory)  # Release 0.1 wrote a manifest but no metadata file.
    if not output or output.manifest.product != "results":
        raise InputError(
            f"{directory} holds no results. Name an evaluation's directory, or the root of a run."
        )
    return EvalMetadata(episodes=output.manifest.result["episodes"], conditions=output.manifest.made_from)


def _iterate_episodes(table: pa.Table) -> Iterator[tuple[EpisodeResult, str | None]]:
    """Yield each row of `table` as an episode, with the simulator's error message if it failed."""
    array_names = [name for name in _ARRAY_COLUMNS if name in table.schema.names]
    arrays: dict[str, Any] = {name: _split_list_column(table[name]) for name in array_names}
    for index, row in enumerate(table.drop_columns(array_names).to_pylist()):
        episode = EpisodeResult(
            row["episode_id"],
            {name: row[name] for name in METRICS},
            steps=len(arrays["actions"][index]),
            start=arrays["poses"][index][0].tolist(),
            **{name: row.get(name) for name in _COPIED_COLUMNS},
            **{name: column[index] for name, column in arrays.items()},
        )
        yield episode, row.get("failure")


def _split_list_column(column: pa.ChunkedArray) -> Sequence[np.ndarray]:
    """Return one array per row of `column`. `to_pylist` takes seconds, and `to_numpy` imports pandas."""
    rows = []
    for chunk in column.chunks:
        values = chunk.values
        offsets = np.from_dlpack(chunk.offsets).tolist()
        if pa.types.is_fixed_size_list(values.type):
            flat_values = np.from_dlpack(values.values).reshape(-1, values.type.list_size)
        else:
            flat_values = np.from_dlpack(values)
        rows += [flat_values[start:end] for start, end in itertools.pairwise(offsets)]
    return rows


def read_index(directory: Path) -> dict[str, Path]:
    """Return the directory of each evaluation of the `evals` output in `directory`, by name."""
    return {
        name: directory.parent / relative_path
        for name, relative_path in read_json(directory / INDEX_FILE, dict[str, str]).items()
    }
