"""The terms of the loss. Each is a function `loss(outputs, batch)` or a subclass of `Loss`.

A term is this micro-batch's contribution to a mean over the global batch, so that contributions add up. To
get that, weight it by one of these fields.

- `batch.label_weights`, [labels]: navigation and question answering each weigh their fraction of the samples.
- `batch.per_label`, a number: all labels weigh the same, so long answers weigh more.
- `batch.per_turn`, [turns]: a mean over navigation's turns, times navigation's fraction of the samples.
- `labels.weights`, [turns]: `batch.per_turn`, but 0 at the turns that have no label.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor, nn

from model.batch import Batch, Labels
from model.config import ModelConfig
from model.trajectory import Trajectory
from prospect.settings import Settings


class Outputs(NamedTuple):
    """The results of the forward pass that a loss term may read."""

    hidden: Tensor
    """The language model's last hidden states, [rows x length, width]."""
    logits: Tensor
    """The logits that predict each label, [labels, vocabulary]."""
    predicted: dict[str, Tensor]
    """The next frame's `semantic` and `spatial` latents, each [turns, tokens, width], where predicted."""
    turn_states: Tensor
    """The hidden state that predicts each turn's first action, [turns, width]. It has seen that turn's frame.

    A conversation counts as one turn, whose weight is 0.
    """


class Loss(ABC):
    """A loss term that may have settings, a trainable head and labels. Only `compute_term` is required.

    The trainer and the data loader each have their own instance, so it must hold no state.
    """

    settings_class: ClassVar[type[Settings] | None] = None
    label_shape: tuple[int, ...] = ()
    """The shape of one turn's label."""

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings
        """An instance of `settings_class`, or None without one."""

    def build_head(self, config: ModelConfig) -> nn.Module | None:
        """Return the module that is trained and stored with this loss, or None. torch's RNG is seeded."""
        return None

    def run_head(self, head: nn.Module, outputs: Outputs, batch: Batch) -> Tensor:
        """Return the output of `head`. It must use the same parameters, in the same order, for any batch."""
        return head(outputs.turn_states)

    def compute_labels(self, trajectory: Trajectory) -> ArrayLike | None:
        """Return the label of each turn, [turn_count, *label_shape], or None if `trajectory` has none.

        A turn whose label is not finite is masked.
        """
        return None

    @abstractmethod
    def compute_term(self, outputs: Outputs, batch: Batch, head_output: Tensor, labels: Labels) -> Tensor:
        """Return this micro-batch's scalar contribution to the term.

        `head_output` is the result of `run_head` in float32, and is empty if there is no head.
        """
