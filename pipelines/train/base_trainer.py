"""What a worker needs of one rank's training loop, whichever kind of stage it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch

from model.tokens.prompt_builder import PromptBuilder
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.snapshots import Snapshot


class BaseTrainer(ABC):
    """Updates `model`, step by step. It needs a process group, but not Ray. Create it with `from_spec`."""

    def __init__(self, model: DistributedModel, prompt_builder: PromptBuilder) -> None:
        self.step = 0
        """The number of completed updates."""
        self.model = model
        self.prompt_builder = prompt_builder

    @classmethod
    @abstractmethod
    def from_spec(cls, spec: Any, device: torch.device) -> Self:
        """Open the data of the stage's `spec` and load its model onto `device`. All ranks must call this."""

    @abstractmethod
    def iterate_updates(self) -> Iterator[dict[str, float] | None]:
        """Run the remaining updates, and yield the metrics to log, if any, after each one.

        All ranks must iterate together.
        """

    @abstractmethod
    def count_optimizer_steps(self) -> int:
        """Return the number of optimizer steps up to `step`, including those of a resumed training."""

    def pause_clock(self) -> AbstractContextManager[None]:
        """Return a context whose duration does not count towards the throughput."""
        return nullcontext()

    def save_snapshot(self, path: Path) -> None:
        """Write this rank's file of a snapshot to `path`."""
        self.model.engine.save_partition(path)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Load the weights, optimizer state and step. All ranks must call this, before `iterate_updates`."""
        self.step = snapshot.step
        self.model.engine.load_snapshot(snapshot, self.count_optimizer_steps())

    def export_checkpoint(self, checkpoint_directory: Path) -> None:
        """Write a checkpoint with the tokenizer of the training data. All ranks must call this."""
        self.model.export_checkpoint(checkpoint_directory, self.prompt_builder.tokenizer)
