"""The table that `load_results` returns. Its schema is the same for every source of results."""

import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipelines.eval.results import METRICS, EpisodeResult, EvalResult

logger = logging.getLogger(__name__)

_POINTS = pa.list_(pa.list_(pa.float64()))
_COPIED_COLUMNS = {
    **dict.fromkeys(("scene", "language", "instruction", "instruction_id", "outcome"), pa.string()),
    "steps": pa.int32(),
    "collisions": pa.int32(),
    "goals": _POINTS,
    "reference_path": _POINTS,
}
_ARRAY_COLUMNS = {
    "actions": pa.list_(pa.int8()),
    "poses": _POINTS,
    "distances": pa.list_(pa.float64()),
    "probabilities": pa.list_(pa.list_(pa.float32())),
}
SCHEMA = pa.schema(
    {
        "result": pa.string(),
        "episode_id": pa.string(),
        **dict.fromkeys(METRICS, pa.float64()),
        "category": pa.string(),
        **_COPIED_COLUMNS,
        **_ARRAY_COLUMNS,
        "is_complete": pa.bool_(),
    }
)


def build_result_table(results: Sequence[EvalResult]) -> pa.Table:
    """Return a table of `SCHEMA`, with a row for each episode. Warns of incomplete and outdated results."""
    tables = [SCHEMA.empty_table()]
    for result in results:
        if result.label != result.name:
            logger.warning("warning: the table includes %s.", result.label)
        rows = [_build_row(result, episode) for episode in result.episodes]
        tables.append(pa.Table.from_pylist(rows, SCHEMA))
    return pa.concat_tables(tables)


def _build_row(result: EvalResult, episode: EpisodeResult) -> dict[str, Any]:
    return {
        "result": result.name,
        "episode_id": episode.id,
        **episode.metrics,
        "category": result.classify_episode(episode),
        **{name: getattr(episode, name) for name in _COPIED_COLUMNS},
        **{name: getattr(episode, name).tolist() or None for name in _ARRAY_COLUMNS},
        "is_complete": result.complete,
    }
