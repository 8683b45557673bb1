"""Iterates over stored trajectories, and reads their frames on demand."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prospect.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from infra.storage.sequences import SequenceStore


@dataclass(eq=False)
class Trajectory:
    """One rollout of an episode. A field that its output does not record is None."""

    dataset: str
    episode_id: str
    scene: str | None
    instruction: str
    outcome: str | None
    """Why it ended. In demonstrations and DAgger, `stopped` means that the expert stopped."""
    usable: bool
    """Whether training reads it."""
    turns: int
    executed: list[list[int]] = field(repr=False)
    """The action codes that were executed at each turn."""
    expert: list[list[int]] = field(repr=False)
    """The expert's action codes at each turn, which are the training labels."""
    proposed: list[list[int]] | None = field(repr=False)
    """The policy's action codes at each turn of DAgger."""
    is_expert_turn: list[bool] | None = field(repr=False)
    """For each turn, whether the expert's actions were executed."""
    poses: list[list[float]] | None = field(repr=False)
    """x, y, z and yaw at the start and after each executed action."""
    goal_distances: list[float] | None = field(repr=False)
    """The geodesic distance to the goal at each frame, in metres."""
    _store: "SequenceStore" = field(repr=False)
    _frames_key: str = field(repr=False)

    @functools.cached_property
    def frames(self) -> "np.ndarray":
        """Each turn's frame and then the final one, as uint8 RGB [turns + 1, height, width, 3].

        They are read and decoded on first access.
        """
        return self.read_frames()

    def read_frames(self, indices: Sequence[int] | None = None) -> "np.ndarray":
        """Return the elements of `frames` at `indices`, by default all, without reading the others."""
        from pipelines.data.frames import decode_frames

        if self._frames_key not in self._store.index:
            raise InputError(f"{self._store.directory} has no frames of episode {self.episode_id}.")
        return decode_frames(self._store.read(self._frames_key, "image", indices))


_COLUMNS = [name for name in Trajectory.__annotations__ if not name.startswith("_")]


def load_trajectories(
    path: str | Path, *paths: str | Path, include_unusable: bool = False
) -> Iterator[Trajectory]:
    """Return an iterator over trajectories in their stored order. It reads them in batches, without frames.

    Args:
        path: The output of a `demonstrations`, `dagger` or `import` stage, or that stage's directory.
        paths: More of them.
        include_unusable: Whether to include the trajectories that training skips. They may have no frames.
    """
    directories = [_locate_trajectories(str(text)) for text in (path, *paths)]
    trajectories = itertools.chain.from_iterable(map(_iterate_trajectories, directories))
    return (trajectory for trajectory in trajectories if trajectory.usable or include_unusable)


def _locate_trajectories(text: str) -> Path:
    from pipelines.core.outputs import locate_output
    from pipelines.data.frame_datasets import TRAJECTORIES_FILE

    directory = locate_output(text)
    if not (directory / TRAJECTORIES_FILE).is_file():
        raise InputError(
            f"{text} has no {TRAJECTORIES_FILE}. Give the directory of a finished `demonstrations`, `dagger` "
            "or `import` stage."
        )
    return directory


def _iterate_trajectories(directory: Path) -> Iterator[Trajectory]:
    from infra.storage.sequences import SequenceStore
    from infra.storage.tables import read_table_batches
    from pipelines.data.frame_datasets import FRAMES_DIRECTORY, TRAJECTORIES_FILE

    store = SequenceStore(directory / FRAMES_DIRECTORY)
    # Parquet omits the requested columns that an earlier release did not write.
    for batch in read_table_batches(directory / TRAJECTORIES_FILE, [*_COLUMNS, "frames"]):
        for row in batch.to_pylist():
            values: dict[str, Any] = {name: row.get(name) for name in _COLUMNS}
            yield Trajectory(**values, _store=store, _frames_key=row["frames"])
