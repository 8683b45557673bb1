"""The optimizer state that a finished training keeps, so that another stage can resume it.

`optimizer/` holds one snapshot, whose step counts the updates of the resumed trainings too.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from infra.storage.files import write_json
from model.config import ModelConfig
from model.loss_config import merge_loss_configs
from pipelines.config.stages.train import Train
from pipelines.train.snapshots import Snapshot, list_complete_snapshots
from prospect.errors import InputError, format_bullets
from prospect.files import read_json

OPTIMIZER_DIRECTORY = "optimizer"
OPTIMIZER_FILE = "optimizer.json"


class DataPosition(BaseModel):
    """A position in the order of the training samples."""

    order: str
    """A digest of what determines the order: the datasets, their mixture and the recipe's seed."""
    seed: int
    sample_count: int
    """The number of samples before the position."""


class OptimizerRecord(BaseModel):
    """The content of `optimizer.json`."""

    format: Literal[1] = 1
    steps: int
    """The number of updates that the state has accumulated."""
    position: DataPosition
    trainable: dict[str, Any]
    """The settings that determine which parameters have a state, by name."""

    @classmethod
    def read(cls, checkpoint_directory: Path) -> Self:
        """Return the record of a training output. Raises `InputError` if it has kept no optimizer state."""
        path = checkpoint_directory / OPTIMIZER_FILE
        if not path.is_file():
            raise _build_missing_state_error(checkpoint_directory)
        return read_json(path, cls)

    def write_if_kept(self, output_directory: Path) -> None:
        """Write this record if the workers have stored the state in `output_directory`."""
        if list_complete_snapshots(output_directory / OPTIMIZER_DIRECTORY):
            write_json(output_directory / OPTIMIZER_FILE, self.model_dump())
        else:
            (output_directory / OPTIMIZER_FILE).unlink(missing_ok=True)


def locate_optimizer_state(checkpoint_directory: Path) -> Snapshot:
    """Return the state that a training output has kept. Raises `InputError` if it is absent or incomplete."""
    snapshots = list_complete_snapshots(checkpoint_directory / OPTIMIZER_DIRECTORY)
    if not snapshots:
        raise _build_missing_state_error(checkpoint_directory)
    return snapshots[-1]


def describe_trainable(stage: Train, config: ModelConfig) -> dict[str, Any]:
    """Return the value of `OptimizerRecord.trainable` for `stage`, which trains the model `config`."""
    losses = merge_loss_configs(config, stage.losses)
    return {
        "lora": stage.lora.model_dump() if stage.lora else None,
        "vision_learning_rate": "positive" if stage.vision_learning_rate else "zero",
        # A term's plugin and settings determine its head. Its weight may change.
        "losses": {
            name: loss.model_dump(exclude={"weight"}, exclude_defaults=True) for name, loss in losses.items()
        },
    }


def require_same_trainable(requested: dict[str, Any], stored: dict[str, Any], checkpoint: str) -> None:
    """Raise `InputError` unless both values of `OptimizerRecord.trainable` are equal."""
    differences = [
        f"{name} is {value}, not {stored.get(name)}"
        for name, value in requested.items()
        if value != stored.get(name)
    ]
    if differences:
        raise InputError(
            f"`resume` needs the same trainable parameters as {checkpoint}:{format_bullets(differences)}\n"
            "Repeat its settings, or remove `resume` to start a new optimizer."
        )


def _build_missing_state_error(checkpoint_directory: Path) -> InputError:
    return InputError(
        f"`resume` needs optimizer state, and {checkpoint_directory} has none. Only a finished `train` stage "
        "has it. Remove `resume` to start a new optimizer from these weights, or repeat that training with "
        "keep_optimizer=true and --remake."
    )
