"""Settings of the stages that write a checkpoint."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from model.loss_config import StageLosses
from pipelines.config.stages.base import Fraction, Inputs, Stage, StringList
from pipelines.config.stages.validation import Validation
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, FINGERPRINT_IF_NON_DEFAULT, Settings

BEST_DIRECTORY = "best"
"""The subdirectory of a training output that holds the checkpoint with the best validation metric."""
EXPORTS_DIRECTORY = "exports"
MAX_DEFAULT_OPTIMIZER_BYTES = 10 * 10**9
"""The largest optimizer state that an output keeps if `keep_optimizer` is not set."""


def strip_best_suffix(checkpoint: str) -> str:
    """Return the stage name or path `checkpoint` without a final `/best`."""
    return checkpoint.removesuffix(f"/{BEST_DIRECTORY}")


class Lora(Settings):
    """The settings of low-rank adaptation (LoRA)."""

    rank: PositiveInt = 64
    """Rank of each adapter's weight update."""
    alpha: PositiveInt = 128
    """LoRA scaling parameter. Each adapter's update is multiplied by `alpha / rank`."""


class Optimization(Stage):
    """The settings that `train` and `rl` share: the optimizer, memory use, snapshots and validation."""

    checkpoint: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Checkpoint to initialize from: a stage, `STAGE/best`, a path, or a hub or registry reference.

    By default, training starts from the recipe's `model`.
    """
    learning_rate: PositiveFloat = 2e-5
    """Peak learning rate of all trainable modules except the vision encoder."""
    vision_learning_rate: NonNegativeFloat = 5e-6
    """Peak learning rate of the student vision encoder (SigLIP). Zero freezes the encoder."""
    warmup: Fraction = 0.03
    """Fraction of the steps during which the learning rates rise to their peaks."""
    decay_to: Fraction = 0.0
    """Final learning rate of the cosine schedule, as a fraction of the peak."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay coefficient of AdamW."""
    max_gradient_norm: PositiveFloat = 1.0
    """Global norm to which the gradients are clipped."""
    lora: Lora | None = None
    """Low-rank adapters to train instead of the language model's weights. They are merged on export."""
    zero: Annotated[int, Field(ge=1, le=3), EXCLUDE_FROM_FINGERPRINT] = 2
    """DeepSpeed ZeRO stage.

    Stage 1 reduces gradients once per step; stages 2 and 3 use less memory and reduce after every
    micro-batch.
    """
    offload_optimizer: Annotated[bool, EXCLUDE_FROM_FINGERPRINT] = False
    """Whether to keep the optimizer state in CPU memory."""
    activation_checkpointing: Annotated[bool, EXCLUDE_FROM_FINGERPRINT] = False
    """Whether to recompute each layer's activations in the backward pass instead of storing them."""
    row_tokens: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 4096
    """Length in tokens of the rows that samples are packed into.

    A longer sample gets its own row. A micro-batch, frames included, uses no more memory than its rows would
    if filled with full windows.
    """
    rows: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 1
    """Maximum number of packed rows in one micro-batch."""
    snapshot_minutes: Annotated[PositiveFloat, EXCLUDE_FROM_FINGERPRINT] = 15
    """Minutes between the snapshots that interrupted training resumes from.

    A pre-emption also triggers a snapshot.
    """
    snapshot_every: Annotated[PositiveInt | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Number of steps between snapshots, in addition to those of `snapshot_minutes`."""
    export_every: Annotated[PositiveInt | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Number of steps between the intermediate checkpoints saved in the output's `exports` directory."""
    restarts: Annotated[NonNegativeInt, EXCLUDE_FROM_FINGERPRINT] = 5
    """Maximum number of worker restarts without a new snapshot in between.

    Restarts after a pre-emption or the loss of a node are not counted.
    """
    validation: Annotated[Validation | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Validation during training. It selects the checkpoint `STAGE/best`, and changes no weights."""


class Train(Optimization):
    """Trains the model on trajectories and, optionally, question-answering data."""

    kind: Literal["train"]
    trajectories: Inputs
    """Trajectories to train on: stages that record or import them, or their output paths."""
    questions: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Question-answering data to train on: `questions` stages or their output paths."""
    question_share: float = Field(0.29, gt=0, lt=1)
    """Fraction of the training samples that come from `questions`, if that is not empty."""
    resume: Annotated[bool, FINGERPRINT_IF_NON_DEFAULT] = False
    """Whether to continue the finished training `checkpoint` with its optimizer state and data order.

    `steps` and `epochs` then count the additional training, which has its own learning rate schedule.
    """
    epochs: PositiveFloat = 1.0
    """Number of passes over the navigation windows."""
    steps: PositiveInt | None = None
    """Number of optimizer steps. If set, it takes precedence over `epochs`."""
    windows: PositiveInt = 128
    """Global batch size: samples per optimizer step, independent of packing and the number of workers."""
    colour_jitter: Fraction = 0.0
    """Maximum relative change in the brightness, contrast and saturation of each navigation frame.

    Only the student sees the augmented frames.
    """
    colour_effect_probability: Annotated[Fraction, FINGERPRINT_IF_NON_DEFAULT] = 0.0
    """Probability of each of three independent augmentations of a navigation frame: posterization to 4 bits,
    sharpening and autocontrast.
    """
    losses: Annotated[StageLosses, FINGERPRINT_IF_NON_DEFAULT] = {}
    """Loss terms of this stage, by name: a weight, or a mapping with `weight`, `plugin` and `settings`.

    They take precedence over the model's weights, and later stages do not inherit them.
    """
    log_every: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 10
    """Number of steps between the training metrics logged to MLflow and to `curves.jsonl`."""
    keep_optimizer: Annotated[bool | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Whether the output keeps the optimizer state for `resume`, at 12 bytes per trainable parameter.

    By default, it does if the state is at most 10 GB, or if a later stage resumes this one.
    """

    @model_validator(mode="after")
    def _require_checkpoint_to_resume(self) -> Self:
        if self.resume and not self.checkpoint:
            raise ValueError("`resume` needs `checkpoint`, the finished training to continue")
        return self


class Export(Stage):
    """Writes the recipe's model as a checkpoint, untrained, so that released weights can be evaluated."""

    kind: Literal["export"]
