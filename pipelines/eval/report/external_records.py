"""The records in external result files: their schemas, valid ranges, and conversion to `EpisodeResult`."""

import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    TypeAdapter,
)

from navigation.metrics import average_metrics
from pipelines.eval.results import EpisodeResult
from prospect.files import parse_json, read_text, read_text_prefix

UNKNOWN_DISTANCE = -1
"""What NaVILA-Bench records for an episode that timed out."""
ROUNDING_TOLERANCE = 1e-6

FileFormat = Literal["mapping", "lines", "record"]
"""An object by episode id, a sequence of episodes and summaries, or one object of metrics."""


def _validate_fraction(value: float) -> float:
    if not 0 <= value <= 1 + ROUNDING_TOLERANCE:
        raise ValueError(f"{value:g} is out of range: expected a fraction from 0 to 1, not a percentage")
    return min(value, 1.0)


def _validate_optional_fraction(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else _validate_fraction(value)


def _validate_distance(value: float | None) -> float | None:
    if value is None or math.isnan(value) or value == UNKNOWN_DISTANCE:
        return None
    if value < 0:
        raise ValueError(f"{value:g} is out of range: expected metres, or {UNKNOWN_DISTANCE} for unknown")
    return value


_OptionalFraction = Annotated[float | None, AfterValidator(_validate_optional_fraction)]
_Distance = Annotated[float | None, AfterValidator(_validate_distance)]


class MetricsRecord(BaseModel):
    """One run of one episode, under Habitat's field names or StreamVLN's."""

    success: Annotated[float, AfterValidator(_validate_fraction)]
    spl: _OptionalFraction
    """NaN in the file if no route reaches the goal."""
    distance: _Distance = Field(validation_alias=AliasChoices("distance_to_goal", "ne"))
    """Infinite if no route reaches the goal."""
    oracle_success: _OptionalFraction = Field(None, validation_alias=AliasChoices("oracle_success", "os"))
    ndtw: _OptionalFraction = None
    steps: NonNegativeInt | None = Field(None, validation_alias=AliasChoices("steps_taken", "steps"))
    path_length: _Distance = None
    episode_id: int | str | None = Field(None, validation_alias=AliasChoices("episode_id", "id"))
    scene_id: str | None = None
    episode_instruction: str | None = None

    def get_metrics(self) -> dict[str, float | None]:
        """Return the record's values under the names in `METRICS`."""
        return {
            "ne": None if self.distance == math.inf else self.distance,
            "sr": self.success,
            "spl": self.spl or 0.0,
            "osr": self.oracle_success,
            "ndtw": self.ndtw,
            "sdtw": None if self.ndtw is None else self.success * self.ndtw,
        }


class EpisodeLine(MetricsRecord):
    """One trial of one episode in a JSON Lines file."""

    episode_id: int | str
    trial_id: NonNegativeInt = 0
    trial_total: PositiveInt = 1
    """SimpleVLN runs each episode this many times."""


class SummaryLine(BaseModel):
    """The line of averages that ends a finished run in a JSON Lines file."""

    length: float | None = None
    pass_k: PositiveInt | None = None

    @property
    def episode_count(self) -> int | None:
        """The number of episodes, or None for SimpleVLN, whose `length` is the mean path length in metres."""
        if self.pass_k or self.length is None or not self.length.is_integer():
            return None
        return int(self.length)


def _classify_line(line: Any) -> str:
    return "summary" if isinstance(line, dict) and "sucs_all" in line else "episode"


_Line = Annotated[
    Annotated[EpisodeLine, Tag("episode")] | Annotated[SummaryLine, Tag("summary")],
    Discriminator(_classify_line),
]


def detect_format(path: Path) -> FileFormat | None:
    """Classify a file by the keys at its start. Returns None if it holds no navigation results."""
    start = read_text_prefix(path)
    keys = set(re.findall(r'"(\w+)"\s*:', start))
    if not start.startswith("{"):
        return None
    if "success" in keys and keys & {"distance_to_goal", "ne"} and re.match(r'{\s*"[^"]*"\s*:\s*{', start):
        return "mapping"
    if keys & {"sucs_all", "episode_instruction"} or keys >= {"episode_id", "success", "os"}:
        return "lines"
    return "record" if keys >= {"distance_to_goal", "success"} else None


def read_lines(path: Path) -> list[EpisodeLine | SummaryLine]:
    """Read JSON Lines. A line may hold several objects, since some summaries end without a newline."""
    adapter: TypeAdapter[EpisodeLine | SummaryLine] = TypeAdapter(_Line)
    return [
        parse_json(adapter, text, f"Line {line_number} of {path}")
        for line_number, line in enumerate(read_text(path).split("\n"), 1)
        for text in _split_objects(line)
    ]


def _split_objects(line: str) -> Iterator[str]:
    decoder = json.JSONDecoder()
    while line := line.strip():
        try:
            _, end = decoder.raw_decode(line)
        except (ValueError, RecursionError):
            end = len(line)  # `parse_json` reports the cause.
        yield line[:end]
        line = line[end:]


def build_episode_result(episode_id: str, records: Sequence[MetricsRecord]) -> EpisodeResult:
    """Average `records`, the runs of one episode."""
    first = records[0]
    step_counts = [record.steps for record in records if record.steps is not None]
    return EpisodeResult(
        episode_id,
        average_metrics(record.get_metrics() for record in records),
        steps=round(statistics.fmean(step_counts)) if step_counts else None,
        scene=first.scene_id,
        instruction=first.episode_instruction and first.episode_instruction.strip(),
        is_distance_unknown=all(record.distance is None for record in records),
    )
