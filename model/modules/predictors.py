"""The predictive branch: query tokens, and the decoders of equations 11 and 12."""

import torch
from torch import Tensor, nn

from model.config import ModelConfig
from model.encoders import get_spatial_width
from model.layers import DecoderLayer
from model.tokens.prompt_builder import QUERIES, PlaceholderToken


class Predictor(nn.Module):
    """Expands one modality's query states into the next frame's latents."""

    def __init__(self, config: ModelConfig, language_width: int, latent_width: int) -> None:
        super().__init__()
        sizes = config.prediction
        width = sizes.heads * sizes.head_size
        self.masked_token = nn.Parameter(torch.empty(1, 1, width))
        # Without position embeddings, all output tokens would be equal.
        self.positions = nn.Parameter(torch.empty(1, config.grid**2, width))
        self.context = nn.Linear(language_width, width)
        self.layers = nn.ModuleList(DecoderLayer(width, sizes.heads) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, latent_width)

    def forward(self, query_states: Tensor) -> Tensor:
        """e_{t+1}, [turns, queries, language width] -> [turns, grid x grid, latent width]."""
        context = self.context(query_states)
        x = (self.masked_token + self.positions).expand(len(query_states), -1, -1)
        for layer in self.layers:
            x = layer(x, context)
        return self.head(self.norm(x))


class Predictors(nn.Module):
    """The query embeddings, and one `Predictor` for each predicted modality."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.backbone.language.hidden_size
        self._modalities = config.prediction.modalities
        if self._modalities:
            self.queries = nn.Embedding(2 * config.prediction.queries, width)
        if "2d" in self._modalities:
            self.semantic = Predictor(config, width, config.backbone.vision.hidden_size)
        if "3d" in self._modalities:
            self.spatial = Predictor(config, width, get_spatial_width(config.spatial))

    def get_query_embeddings(self, device: torch.device) -> dict[PlaceholderToken, Tensor]:
        """Return the 2D and 3D queries of equations 9 and 10, each [queries, language width]."""
        if not self._modalities:
            return {}
        embeddings = self.queries(torch.arange(self.queries.num_embeddings, device=device)).chunk(2)
        return {
            placeholder: embedding
            for (modality, placeholder), embedding in zip(QUERIES.items(), embeddings, strict=True)
            if modality in self._modalities
        }
