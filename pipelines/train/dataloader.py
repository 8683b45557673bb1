"""The training data. A step's samples are a pure function of the seed, the data and the step."""

import functools
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from infra.storage.files import download_cached
from infra.storage.prefetching import map_io, prefetch_map
from model.batch import Batch, Colour, Example, LossNormalizer, collate_examples
from model.loading.checkpoint import Checkpoint
from model.loading.initialization import init_prompt_builder
from model.loss_terms import LossTerm, load_loss_terms
from model.preprocess import COLOUR_EFFECTS
from model.tokens.prompt_builder import PromptBuilder, TokenizedSample
from model.trajectory import OPTIONAL_COLUMNS, MissingFieldError, Trajectory
from pipelines.core.weights import download_weights
from pipelines.data.frame_datasets import FrameDataset
from pipelines.data.frames import decode_frame
from pipelines.teacher_cache.latents import LatentStore
from pipelines.train.batching import PREFETCH_STEP_COUNT, build_packer
from pipelines.train.spec import TrainingSpec
from prospect.settings import derive_seed

CACHED_PERMUTATION_COUNT = 4
"""A global batch can span two epochs of the navigation windows and two of the VQA conversations."""


@dataclass(frozen=True)
class SampleSpec:
    """A tokenized sample whose frames and teacher latents have not been read yet."""

    position: int
    """The sample's index in the training order, counted over all steps."""
    key: str
    """The key of its frame sequence, in the frame dataset and in the teacher cache."""
    turns: range
    """The indices of the frames that it contains at full resolution."""
    sample: TokenizedSample
    trajectory: Trajectory | None = None
    """The trajectory that a window is part of."""


class TrainingDataLoader:
    """Selects, reads, augments and packs the samples of each step. Create it with `open`."""

    def __init__(
        self,
        spec: TrainingSpec,
        trajectories: FrameDataset,
        questions: FrameDataset | None,
        latents: LatentStore,
        prompt_builder: PromptBuilder,
        labelled_terms: Sequence[LossTerm] = (),
    ) -> None:
        self.prompt_builder = prompt_builder
        self.batch_size = spec.stage.windows
        self._spec = spec
        self._config = spec.card.model
        self._trajectories = trajectories
        self._questions = questions
        self._latents = latents
        self._labelled_terms = labelled_terms
        window_counts = self._config.count_windows(trajectories.table["turns"].to_numpy())
        self._window_offsets = np.concatenate([[0], np.cumsum(window_counts)])
        """The index of each trajectory's first window, followed by the total number of windows."""
        self.window_count = int(self._window_offsets[-1])
        self._directories = [*spec.trajectories, *spec.questions, spec.latents, *spec.shared_latents]
        self._packer = build_packer(spec.card, spec.stage)
        self._get_permutation = functools.lru_cache(CACHED_PERMUTATION_COUNT)(self._build_permutation)

    @classmethod
    def open(cls, spec: TrainingSpec, prompt_builder: PromptBuilder | None = None) -> Self:
        """Open the datasets and teacher caches of `spec`. By default, also load or build its tokenizer."""
        config = spec.card.model
        labelled_terms = [
            term for term in load_loss_terms(config, spec.stage.losses).values() if term.has_labels
        ]
        columns = [
            "instruction",
            "turns",
            "executed",
            "expert",
            *(OPTIONAL_COLUMNS if labelled_terms else ()),
        ]
        trajectories = FrameDataset.open(spec.trajectories, columns)
        questions = FrameDataset.open(spec.questions, ["exchanges"]) if spec.questions else None
        latents = LatentStore(config, spec.latents, *spec.shared_latents)
        if prompt_builder is None and spec.start:
            prompt_builder = Checkpoint.open(download_cached(spec.start)).load_prompt_builder()
        elif prompt_builder is None:
            instructions = (text.as_py() for text in trajectories.table["instruction"])
            prompt_builder = init_prompt_builder(download_weights(config), instructions)
        return cls(spec, trajectories, questions, latents, prompt_builder, labelled_terms)

    def iterate_steps(
        self, first_step: int, rank: int, world_size: int
    ) -> Iterator[tuple[list[Batch], float]]:
        """Yield each step's prefetched micro-batches for `rank`, and the step's FLOPs on all ranks."""

        def load_step(step: int) -> tuple[list[Batch], float]:
            sample_specs = self.select_samples(step)
            flops = sum(self._packer.estimate_flops(sample_spec.sample) for sample_spec in sample_specs)
            return self.shard_batch(sample_specs, rank, world_size), flops

        return prefetch_map(load_step, range(first_step, self._spec.steps), 1, PREFETCH_STEP_COUNT)

    def load_batches(self, step: int, rank: int, world_size: int) -> list[Batch]:
        """Return the micro-batches of `rank` at `step`, which counts from 0."""
        return self.shard_batch(self.select_samples(step), rank, world_size)

    def select_samples(self, step: int) -> list[SampleSpec]:
        """Return the global batch of `step`, which counts from 0."""
        first_position = self._spec.first_sample + step * self.batch_size
        return [self.select_sample(first_position + index) for index in range(self.batch_size)]

    def select_sample(self, position: int) -> SampleSpec:
        """Return the sample at `position` of the training order, in which VQA samples are evenly spaced."""
        vqa_fraction = self._spec.stage.question_share if self._questions else 0
        earlier_vqa_count = math.floor(position * vqa_fraction)
        if self._questions and math.floor((position + 1) * vqa_fraction) > earlier_vqa_count:
            row_index = self._get_shuffled_index(len(self._questions.table), earlier_vqa_count)
            row = self._questions.get_row(row_index)
            frame_count = sum(exchange["frames"] for exchange in row["exchanges"])
            sample = self.prompt_builder.build_vqa_sample(row["exchanges"])
            return SampleSpec(position, row["frames"], range(frame_count), sample)
        window_index = self._get_shuffled_index(self.window_count, position - earlier_vqa_count)
        row_index = int(self._window_offsets.searchsorted(window_index, "right")) - 1
        row = self._trajectories.get_row(row_index)
        turns = self._config.split_windows(row["turns"])[window_index - self._window_offsets[row_index]]
        sample = self.prompt_builder.build_window_sample(
            row["instruction"], turns, row["executed"], row["expert"]
        )
        return SampleSpec(position, row["frames"], turns, sample, Trajectory(row))

    def read(self, sample_spec: SampleSpec) -> Example:
        """Read the frames and teacher latents of `sample_spec`, and add its augmentation and labels."""
        is_vqa = not sample_spec.sample.turns
        dataset = self._questions if self._questions and is_vqa else self._trajectories
        key = sample_spec.key
        example = Example.from_recording(
            self._config,
            sample_spec.sample,
            sample_spec.turns,
            lambda turns: [
                torch.from_dlpack(decode_frame(image)) for image in dataset.read_images(key, turns)
            ],
            functools.partial(self._latents.read, key),
            self._sample_colours(sample_spec),
            key,
        )
        return replace(example, labels=self._compute_labels(sample_spec))

    def _compute_labels(self, sample_spec: SampleSpec) -> dict[str, torch.Tensor]:
        """Return the labels of the sample's turns, for each loss term that has any for its trajectory."""
        if sample_spec.trajectory is None:
            return {}
        labels = {}
        for term in self._labelled_terms:
            with suppress(MissingFieldError):
                values = term.compute_labels(sample_spec.trajectory)
                if values is not None:
                    labels[term.name] = values[sample_spec.turns.start : sample_spec.turns.stop]
        return labels

    def shard_batch(self, sample_specs: list[SampleSpec], rank: int, world_size: int) -> list[Batch]:
        """Return the micro-batches of `rank` for the global batch `sample_specs`.

        Every rank gets the same number of them, because each one runs ZeRO's collectives.
        """
        normalizer = LossNormalizer([sample_spec.sample for sample_spec in sample_specs])
        micro_batches = self._packer.pack_items(sample_specs, world_size)[rank]
        rank_specs = [sample_spec for rows in micro_batches for row in rows for sample_spec in row]
        examples = map_io(self.read, rank_specs, *self._directories)
        batches = []
        for rows in micro_batches:
            if rows:
                # Collate each micro-batch as soon as it is read, so that the next one reuses its memory.
                batches.append(normalizer.collate_rows([[next(examples) for _ in row] for row in rows]))
            else:
                # A padding micro-batch uses every parameter, and its loss has weight 0.
                shortest = min(sample_specs, key=lambda sample_spec: len(sample_spec.sample.tree))
                batches.append(collate_examples([[self.read(shortest)]], 0.0, 0.0))
        return batches

    def _sample_colours(self, sample_spec: SampleSpec) -> list[Colour] | None:
        """Return independent parameters for each frame of a window. VQA samples are not augmented."""
        jitter = self._spec.stage.colour_jitter
        effect_probability = self._spec.stage.colour_effect_probability
        if not sample_spec.sample.turns or not (jitter or effect_probability):
            return None
        rng = random.Random(derive_seed(self._spec.seed, sample_spec.position))
        keyframes = self._config.select_keyframes(sample_spec.turns.start)
        colours: list[Colour] = []
        for _ in (*keyframes, *sample_spec.turns):
            factors = [rng.uniform(1 - jitter, 1 + jitter) for _ in range(3)]
            effect_flags = [float(rng.random() < effect_probability) for _ in COLOUR_EFFECTS]
            colours.append((*factors, *effect_flags))
        return colours

    def _get_shuffled_index(self, item_count: int, position: int) -> int:
        """Return an index below `item_count`. Each epoch of `item_count` positions has every index once."""
        epoch, index = divmod(position, item_count)
        return int(self._get_permutation(item_count, epoch)[index])

    def _build_permutation(self, item_count: int, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._spec.seed, item_count, epoch]).permutation(item_count)
