"""Training examples, packed into the tensors of one forward pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from model.config import ModelConfig
from model.preprocess import IDENTITY_COLOUR
from model.tokens.prompt_builder import TokenizedSample
from model.tokens.tree_attention import PackedTokens, pack_sequences


class HasSample(Protocol):
    """Any object that `fill_rows` can pack."""

    @property
    def sample(self) -> TokenizedSample: ...


T = TypeVar("T", bound=HasSample)
Item = TypeVar("Item")
Column = Literal["semantic", "spatial"]
Colour = tuple[float, ...]
"""The parameters of `augment_colours` for one frame."""
FrameTensors = Tensor | Sequence[Tensor]
"""One tensor per frame. They need not be stacked, since `collate_examples` copies them anyway."""


@dataclass(frozen=True)
class Example:
    """A navigation window or a conversation, with its frames and latents."""

    sample: TokenizedSample
    keyframes: int
    """Number of keyframes at the start of `frames`."""
    frames: FrameTensors
    """The keyframes, then the frames of the turns: uint8, [frames, height, width, 3]."""
    spatial: FrameTensors
    """F^3D of `frames`, [frames, grid x grid, spatial width]."""
    next_semantic: FrameTensors
    """The teacher's F^2D of the frame after each turn, [turns, grid x grid, vision width].

    A conversation has one entry, which is ignored.
    """
    next_spatial: FrameTensors
    """F^3D of the frame after each turn, [turns, grid x grid, spatial width]."""
    first_turn: int
    """The index of the first turn in its trajectory."""
    first_semantic: Tensor
    """The teacher's F^2D of that turn's frame, [grid x grid, vision width]. Ignored if `first_turn` is 0."""
    colour: Colour | list[Colour] | None = None
    """The student's colour augmentation: a list with one entry per frame, or one value for all frames."""
    names: Sequence[Hashable] | None = None
    """An identifier for each frame. A batch encodes frames with equal identifier and colour only once."""
    labels: Mapping[str, Tensor] = field(default_factory=dict)
    """The labels of each loss term that has any for this example: float32, [turns, *label_shape]."""

    @staticmethod
    def from_recording(
        config: ModelConfig,
        sample: TokenizedSample,
        turns: range,
        frames: Callable[[list[int]], FrameTensors],
        latents: Callable[[Column, list[int]], FrameTensors],
        colour: Colour | list[Colour] | None = None,
        key: Hashable | None = None,
    ) -> "Example":
        """Return the example for `sample`, which covers `turns` of a recording.

        `frames` and `latents` read the recording at a list of turn indices. `key` identifies its frame
        sequence, so that a batch can deduplicate frames.
        """
        keyframes = config.select_keyframes(turns.start)
        frame_indices = [*keyframes, *turns]
        if sample.turns:
            spatial = latents("spatial", [*frame_indices, turns.stop])
            # The teacher cache has no F^2D of frame 0.
            semantic = latents("semantic", list(range(max(turns.start, 1), turns.stop + 1)))
            next_spatial = spatial[len(keyframes) + 1 :]
        else:
            spatial = latents("spatial", frame_indices)
            semantic = spatial[0].new_zeros(1, config.grid**2, config.backbone.vision.hidden_size)
            next_spatial = spatial[:1]
        names = None if key is None else [(key, turn) for turn in frame_indices]
        return Example(
            sample,
            len(keyframes),
            frames(frame_indices),
            spatial[: len(frame_indices)],
            semantic[-len(sample.turn_sources) :],
            next_spatial,
            turns.start,
            semantic[0],
            colour,
            names,
        )

    def get_colour(self, frame_index: int) -> Colour:
        """Return all `augment_colours` parameters of one frame, with identity values for omitted ones."""
        colour = self.colour[frame_index] if isinstance(self.colour, list) else self.colour or ()
        return *colour, *IDENTITY_COLOUR[len(colour) :]


class Labels(NamedTuple):
    """The labels that one loss term computed from trajectories."""

    values: Tensor
    """float32, [turns, *label_shape]. A turn without a label has zeros."""
    weights: Tensor
    """`Batch.per_turn`, but 0 at a turn without a label, [turns]."""


class Batch(NamedTuple):
    """The tensors of one forward pass. Loss plugins read these fields."""

    rows: PackedTokens
    frames: Tensor
    """The distinct frames: uint8, [frames, height, width, 3]."""
    spatial: Tensor
    """F^3D of `frames`, [frames, grid x grid, spatial width]."""
    colour: Tensor | None
    """The `augment_colours` parameters, [frames, parameters], or None without augmentation."""
    keyframes: Tensor
    """Indices into `frames` of the keyframes, in their order in `rows`."""
    shown: Tensor
    """Indices into `frames` of the frames that are not keyframes, in their order in `rows`."""
    sources: Tensor
    """For each of `targets`, the index in the flattened `rows` that predicts it, [labels]."""
    targets: Tensor
    """The token ID of each label, [labels]."""
    is_action: Tensor
    """Whether each of `targets` is a navigation action, [labels]."""
    per_label: float
    """The reciprocal of the number of labels in the global batch, over both tasks."""
    label_weights: Tensor
    """The weight of each of `targets` when each task weighs its fraction of the global batch's samples."""
    next_semantic: Tensor
    """The target F^2D of each prediction, [turns, grid x grid, vision width]."""
    next_spatial: Tensor
    """The target F^3D of each prediction, [turns, grid x grid, spatial width]."""
    per_turn: Tensor
    """The weight of each prediction, [turns]. A global batch's weights sum to its navigation fraction."""
    turn_sources: Tensor
    """For each turn, the index in the flattened `rows` that predicts its first label, [turns]."""
    turn_frames: Tensor
    """The index into `frames` of each turn's frame, [turns]."""
    turn_indices: Tensor
    """The index of each turn in its trajectory, [turns]."""
    first_turns: Tensor
    """The index into the batch's turns of each sample's first turn, [samples]."""
    first_semantic: Tensor
    """`Example.first_semantic` of each sample, [samples, grid x grid, vision width]."""
    labels: dict[str, Labels]
    """The labels of each loss term that has any in this batch, by name."""

    def to(self, device: torch.device) -> "Batch":
        """Return a copy on `device`. The transfer is asynchronous."""
        moved = (
            value.to(device, non_blocking=True) if isinstance(value, Tensor) else value for value in self
        )
        labels = {
            name: Labels._make(tensor.to(device, non_blocking=True) for tensor in tensors)
            for name, tensors in self.labels.items()
        }
        return Batch._make(moved)._replace(rows=self.rows.to(device), labels=labels)


class LossNormalizer:
    """The loss weights of one global batch, which do not depend on how it is split into micro-batches.

    Each task weighs its fraction of the samples. Navigation is a mean over its labels and over its turns,
    as in equation 15. Each conversation weighs one sample, however many labels it has.
    """

    def __init__(self, samples: Sequence[TokenizedSample]) -> None:
        windows = [sample for sample in samples if sample.turns]
        navigation_fraction = len(windows) / len(samples)
        self.per_label = 1 / sum(len(sample.targets) for sample in samples)
        self.per_turn = navigation_fraction / max(sum(window.turns for window in windows), 1)
        self._per_action = navigation_fraction / max(sum(len(window.targets) for window in windows), 1)
        self._per_conversation = 1 / len(samples)

    def get_label_weight(self, sample: TokenizedSample) -> float:
        """Return the loss weight of each label of `sample`."""
        return self._per_action if sample.turns else self._per_conversation / len(sample.targets)

    def collate_rows(self, rows: Sequence[Sequence[Example]]) -> Batch:
        """Return `rows` as one micro-batch, weighted for the global batch."""
        return collate_examples(rows, self.per_label, self.per_turn, self.get_label_weight)


def collate_examples(
    rows: Sequence[Sequence[Example]],
    per_label: float,
    per_turn: float,
    get_label_weight: Callable[[TokenizedSample], float] | None = None,
) -> Batch:
    """Pack `rows` of examples into one batch, in which each distinct frame appears once.

    `per_turn` is the weight of each prediction. Without `get_label_weight`, each label weighs `per_label`.
    """
    examples = [example for row in rows for example in row]
    samples = [example.sample for example in examples]
    packed, starts = pack_sequences([[example.sample.tree for example in row] for row in rows])
    distinct_frames, keyframe_indices, shown_indices = _deduplicate_frames(examples)

    colour = None
    if any(example.colour for example in examples):
        colour = torch.tensor([example.get_colour(index) for example, index in distinct_frames])
    sources: list[int] = []
    label_weights: list[float] = []
    turn_weights: list[float] = []
    turn_sources: list[int] = []
    turn_frames: list[int] = []
    turn_indices: list[int] = []
    first_turns: list[int] = []
    for start, example, frame_indices in zip(starts, examples, shown_indices, strict=True):
        sample = example.sample
        sources += [start + source for source in sample.sources]
        label_weight = get_label_weight(sample) if get_label_weight else per_label
        label_weights += [label_weight] * len(sample.targets)
        turn_weights += [per_turn] * sample.turns if sample.turns else [0.0]
        turn_count = len(sample.turn_sources)
        first_turns.append(len(turn_sources))
        turn_sources += [start + source for source in sample.turn_sources]
        turn_frames += frame_indices[:turn_count]
        turn_indices += range(example.first_turn, example.first_turn + turn_count)
    label_names = sorted({name for example in examples for name in example.labels})
    return Batch(
        rows=packed,
        frames=_stack_tensors([example.frames[index] for example, index in distinct_frames]),
        spatial=_stack_tensors([example.spatial[index] for example, index in distinct_frames]),
        colour=colour,
        keyframes=torch.tensor(keyframe_indices, dtype=torch.long),
        shown=torch.tensor([index for indices in shown_indices for index in indices], dtype=torch.long),
        sources=torch.tensor(sources),
        targets=torch.tensor([target for sample in samples for target in sample.targets]),
        is_action=torch.tensor([sample.turns > 0 for sample in samples for _ in sample.targets]),
        per_label=per_label,
        label_weights=torch.tensor(label_weights, dtype=torch.float32),
        next_semantic=_stack_tensors([latent for example in examples for latent in example.next_semantic]),
        next_spatial=_stack_tensors([latent for example in examples for latent in example.next_spatial]),
        per_turn=torch.tensor(turn_weights),
        turn_sources=torch.tensor(turn_sources),
        turn_frames=torch.tensor(turn_frames),
        turn_indices=torch.tensor(turn_indices),
        first_turns=torch.tensor(first_turns),
        first_semantic=_stack_tensors([example.first_semantic for example in examples]),
        labels={name: _collate_labels(examples, name, turn_weights) for name in label_names},
    )


def _collate_labels(examples: Sequence[Example], name: str, turn_weights: list[float]) -> Labels:
    """Concatenate the labels of the term `name`, and mask those that are absent or not finite."""
    label_shape = next(example.labels[name].shape[1:] for example in examples if name in example.labels)
    absent_label = torch.full(label_shape, torch.nan)
    values = torch.cat(
        [
            example.labels.get(name, absent_label.expand(len(example.sample.turn_sources), *label_shape))
            for example in examples
        ]
    )
    is_labelled = values.isfinite().reshape(len(values), -1).all(1)
    values[~is_labelled] = 0
    return Labels(values, torch.tensor(turn_weights) * is_labelled)


def _deduplicate_frames(
    examples: Sequence[Example],
) -> tuple[list[tuple[Example, int]], list[int], list[list[int]]]:
    """Return the distinct frames as (example, index), and indices into them.

    The indices are those of all keyframes, and those of each example's other frames.
    """
    indices_by_key: dict[Hashable, int] = {}
    distinct_frames: list[tuple[Example, int]] = []
    keyframe_indices: list[int] = []
    shown_indices: list[list[int]] = []
    for example in examples:
        shown_indices.append([])
        names = example.names or [object() for _ in range(len(example.frames))]
        for index, name in enumerate(names):
            key = name, example.get_colour(index)
            if key not in indices_by_key:
                indices_by_key[key] = len(distinct_frames)
                distinct_frames.append((example, index))
            if index < example.keyframes:
                keyframe_indices.append(indices_by_key[key])
            else:
                shown_indices[-1].append(indices_by_key[key])
    return distinct_frames, keyframe_indices, shown_indices


def _stack_tensors(tensors: list[Tensor]) -> Tensor:
    """`torch.stack` into numpy's memory, whose huge pages fill far faster than torch's small ones."""
    buffer = torch.from_numpy(np.empty(sum(tensor.nbytes for tensor in tensors), np.uint8))
    return torch.stack(tensors, out=buffer.view(tensors[0].dtype).view(len(tensors), *tensors[0].shape))


def fill_rows(
    items: Sequence[T], length: int, is_allowed: Callable[[list[T]], bool] = lambda _: True
) -> list[list[T]]:
    """Pack samples into rows of at most `length` tokens that also satisfy `is_allowed`."""
    return pack_first_fit(
        items, lambda row: sum(len(item.sample.tree) for item in row) <= length and is_allowed(row)
    )


def pack_first_fit(items: Sequence[Item], is_allowed: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """Add each item to the first bin that then satisfies `is_allowed`, or else to a new bin."""
    bins: list[list[Item]] = []
    for item in items:
        target = next((contents for contents in bins if is_allowed([*contents, item])), None)
        if target is None:
            bins.append([item])
        else:
            target.append(item)
    return bins
