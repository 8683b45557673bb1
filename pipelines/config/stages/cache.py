"""Settings of the `cache` stage."""

from typing import Annotated, Literal

from pydantic import PositiveInt

from pipelines.config.stages.base import Stage, StringList
from prospect.settings import EXCLUDE_FROM_FINGERPRINT


class Cache(Stage):
    """Computes the teacher latents that are missing from the teacher cache."""

    kind: Literal["cache"]
    trajectories: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Trajectories whose frames are encoded, as stage names or output paths."""
    questions: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Question-answering data whose frames are encoded, as stage names or output paths."""
    checkpoint: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Checkpoint whose teachers encode the frames, for a recipe that has no `model`."""
    batch: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 16
    """Number of trajectories that a worker encodes in one batch."""
