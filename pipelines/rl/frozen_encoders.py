"""The frozen encoders that a rank keeps: the agent's spatial encoder, and the latent loss's teacher."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from model.chunk_distribution import CHUNKS
from model.loading.initialization import init_teachers
from model.modules.spatial import SpatialEncoder
from model.modules.teachers import FRAME_BATCH_SIZE, Teachers
from pipelines.core.weights import download_weights
from pipelines.rl.controller import Trace, TurnState
from pipelines.rl.spec import RlSpec
from pipelines.train.distributed_model import DistributedModel
from prospect.embodiment import Camera


@dataclass(frozen=True)
class FrozenEncoders:
    """The agent computes F^3D anyway, so only F^2D needs a pass of its own. Create it with `load`."""

    spatial: SpatialEncoder
    teachers: Teachers | None
    """None unless F^2D is predicted."""
    device: torch.device

    @classmethod
    def load(cls, spec: RlSpec, model: DistributedModel) -> Self:
        """Load onto the device of `model` only what the stage of `spec` needs."""
        if spec.teacher_config is None:
            return cls(model.load_spatial_encoder(), None, model.device)
        # The teachers have a spatial encoder even if the policy has no fusion.
        teachers = init_teachers(download_weights(spec.teacher_config))
        has_semantic = "2d" in spec.card.model.prediction.modalities
        spatial = teachers.spatial.to(model.device)
        return cls(spatial, teachers.to(model.device) if has_semantic else None, model.device)

    @torch.no_grad()
    def add_semantic_latents(self, traces: Iterable[Trace]) -> None:
        """Set `semantic` of each distinct state of `traces`, if it is predicted."""
        if self.teachers is None:
            return
        states = list(dict.fromkeys(state for trace in traces for state in trace.states))
        for start in range(0, len(states), FRAME_BATCH_SIZE):
            batch = states[start : start + FRAME_BATCH_SIZE]
            frames = torch.stack([state.frame for state in batch]).to(self.device)
            for state, latents in zip(batch, self.teachers.encode_semantic(frames).cpu(), strict=True):
                state.semantic = latents

    @torch.no_grad()
    def build_blank_trace(self, camera: Camera) -> Trace:
        """Return a trace of one turn on a black frame of `camera`, with its latents."""
        frames = torch.zeros(1, camera.height, camera.width, 3, dtype=torch.uint8)
        spatial, _ = self.spatial(frames.to(self.device), [None])
        trace = Trace([TurnState(frames[0], spatial[0].cpu(), np.zeros(len(CHUNKS)), 0.0)], CHUNKS[:1])
        self.add_semantic_latents([trace])
        return trace
