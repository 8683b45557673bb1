"""The frozen teachers: the vision encoder with the student's initial weights, and the spatial encoder."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from model.config import ModelConfig
from model.cuda_graphs import EAGER_EXECUTOR, EagerExecutor
from model.modules.spatial import SpatialEncoder, SpatialEncoderState
from model.modules.vision import VisionEncoder
from model.preprocess import pool_tokens

FRAME_BATCH_SIZE = 32
"""Batch size of the stateless encoders. A larger one would exceed a CPU's cache and delay a GPU's start."""


class Teachers(nn.Module):
    """Computes the target latents F^2D and F^3D of equations 13 and 14. Create it with `init_teachers`."""

    def __init__(self, config: ModelConfig, vision: VisionEncoder, spatial: SpatialEncoder) -> None:
        super().__init__()
        self.grid = config.grid
        self.side = config.backbone.vision.side
        self.semantic_width = config.backbone.vision.hidden_size
        self.vision = vision
        self.spatial = spatial

    @torch.no_grad()
    def encode_sequences(
        self, sequences: Iterable[Tensor], semantic: bool = True, executor: EagerExecutor = EAGER_EXECUTOR
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield F^2D and F^3D of each sequence, both [turns, grid x grid, width], on the CPU.

        Each sequence is uint8 [turns, height, width, 3]. If `semantic` is false, F^2D is empty.

        The spatial encoder starts on the first sequences while the caller still decodes the others, and
        SigLIP finishes the last ones while the caller writes the first.
        """
        device = next(self.parameters()).device

        def run_in_batches(function: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
            return torch.cat([executor(function, batch) for batch in frames.split(FRAME_BATCH_SIZE)])

        groups = []
        encoded = []
        for group in _group_sequences(sequences):
            frames = torch.cat(group).to(device, non_blocking=True)
            lengths = [len(sequence) for sequence in group]
            groups.append((frames, lengths))
            encoded += run_in_batches(self.spatial.encode_frames, frames).split(lengths)
        spatial = iter(self._run_recurrence(encoded, executor))
        for frames, lengths in groups:
            if semantic:
                pooled = run_in_batches(self.encode_semantic, frames).cpu()
            else:
                pooled = torch.empty(len(frames), 0)
            for semantic_latents in pooled.split(lengths):
                yield semantic_latents, next(spatial)

    def encode_semantic(self, frames: Tensor) -> Tensor:
        """Map uint8 [n, height, width, 3] to F^2D on the target grid, [n, grid x grid, width]."""
        semantic = self.vision(frames)[..., : self.semantic_width]  # DeepStack's levels are not predicted.
        return pool_tokens(semantic, (self.side, self.side), self.grid)

    def _run_recurrence(self, encoded: list[Tensor], executor: EagerExecutor) -> list[Tensor]:
        """Return F^3D of each `encoded` sequence. Steps are batched over sequences and not over time."""
        states: list[SpatialEncoderState | None] = [None] * len(encoded)
        latents: list[list[Tensor]] = [[] for _ in encoded]
        lengths = [len(sequence) for sequence in encoded]
        for turn in range(max(lengths)):
            active_indices = [index for index, length in enumerate(lengths) if turn < length]
            frames = torch.stack([encoded[index][turn] for index in active_indices])
            features, next_states = self.spatial.advance(
                frames, [states[index] for index in active_indices], executor
            )
            for index, state, latent in zip(active_indices, next_states, features, strict=True):
                states[index] = state if turn + 1 < lengths[index] else None  # Free it after the last turn.
                latents[index].append(latent)
        return [torch.stack(sequence).cpu() for sequence in latents]


def _group_sequences(sequences: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield groups of consecutive sequences, each as soon as it has `FRAME_BATCH_SIZE` frames."""
    group = []
    frame_count = 0
    for sequence in sequences:
        group.append(sequence)
        frame_count += len(sequence)
        if frame_count >= FRAME_BATCH_SIZE:
            yield group
            group = []
            frame_count = 0
    if group:
        yield group
