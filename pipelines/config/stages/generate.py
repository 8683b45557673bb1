"""Settings of the `generate` stage."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from pipelines.config.stages.base import Stage, StringList
from prospect.settings import EXCLUDE_FROM_FINGERPRINT


class Generate(Stage):
    """Generates episodes, in procedurally generated houses or in existing scenes."""

    kind: Literal["generate"]
    houses: int = Field(0, ge=0)
    """Number of houses to generate."""
    rooms: int = Field(2, ge=2, le=4)
    """Number of rooms in each generated house."""
    scenes: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Paths of existing `.glb` scenes to generate episodes in."""
    episodes_per_scene: PositiveInt = 20
    """Number of episodes to generate in each scene."""
    seed: Annotated[int | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Random seed of this stage. By default, the recipe's `seed`."""
