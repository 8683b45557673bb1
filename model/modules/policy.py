"""The trainable network that both training and the agent run."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from model.attention import ATTENTION_NAME, Mask
from model.backbones import load_family
from model.config import ModelConfig
from model.encoders import get_spatial_width
from model.modules.fusion import Fusion
from model.modules.vision import VisionEncoder
from model.tokens.positions import compute_positions
from model.tokens.prompt_builder import PlaceholderToken
from model.tokens.tree_attention import PackedTokens, build_attention_mask


def find_placeholder_indices(tokens: Tensor, placeholder: PlaceholderToken, count: int) -> Tensor:
    """Return the indices, [count], of `placeholder` in the flattened `tokens`.

    Passing the known `count` avoids a device synchronization.
    """
    return torch.nonzero_static(tokens.flatten() == placeholder.value, size=count)[:, 0]


class Policy(nn.Module):
    """The vision encoder, the fusion, the projector and the language model.

    An embedding concatenates `level_count` levels of the language model's width. The first is its input.
    With DeepStack, level `k` is added to the output of decoder layer `k - 1`, and is zero for text.
    """

    flex_on: str | None = "cuda"
    """The device type on which training uses FlexAttention. Other devices use SDPA."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        backbone = config.backbone
        family = load_family(backbone.family)
        self._config = config
        self._tokens_per_keyframe = config.tokens_per_keyframe
        self._vision_width = backbone.vision.hidden_size
        self._language_width = backbone.language.hidden_size
        self.level_count = backbone.level_count
        self._use_checkpointing = False
        self._are_queries_isolated = config.prediction.mask != "unisolated"
        self.vision = VisionEncoder(config)
        widths = backbone.vision.hidden_size, get_spatial_width(config.spatial)
        self.fusion = None if config.fusion.form == "none" else Fusion(config.fusion, *widths)
        self.projector = family.projector(config)
        sizes = backbone.language
        language_fields: dict[str, Any] = sizes.get_fingerprint_fields() | {"head_dim": sizes.head_size}
        self.language: PreTrainedModel = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**language_fields), attn_implementation=ATTENTION_NAME
        )
        if family.rotary_embedding:
            self.decoder.rotary_emb = family.rotary_embedding(config)
        self.cache_shape = sizes.num_hidden_layers, 2, sizes.num_key_value_heads, sizes.head_size
        """The shape of one token's cached keys and values."""

    @property
    def decoder(self) -> Any:
        """The language model without its output head."""
        return self.language.base_model

    def move_for_inference(self, device: torch.device | str) -> Self:
        """Move all but the output head, of which an agent needs only four rows."""
        for part in self.children():
            module = self.decoder if part is self.language else part
            module.to(device)
        return self

    def enable_activation_checkpointing(self) -> None:
        """Recompute each layer's activations in the backward pass instead of storing them."""
        self.vision.enable_activation_checkpointing()
        # `run_decoder` wraps each layer's call, since transformers' checkpointing can prevent compilation.
        self._use_checkpointing = True

    def encode_frames(self, frames: Tensor, spatial: Tensor, colour: Tensor | None = None) -> Tensor:
        """Return the language model's tokens, [frames, grid x grid, levels x width] (equations 5 and 8).

        `frames` is uint8 [frames, height, width, 3], `spatial` is their F^3D, and `colour` holds the
        parameters of `augment_colours`.
        """
        semantic, *deepstack_levels = self._split_levels(self.vision(frames, colour), self._vision_width)
        fused = semantic if self.fusion is None else self.fusion(semantic, spatial)
        return self.projector(fused, *deepstack_levels)

    def pool_keyframes(self, vision_tokens: Tensor) -> Tensor:
        """Keyframes as long-term memory: [frames, tokens, width] -> [frames, 1 or tokens, width]."""
        return vision_tokens.mean(1, keepdim=True) if self._tokens_per_keyframe == 1 else vision_tokens

    def embed_tokens(
        self, tokens: Tensor, placeholder_embeddings: Mapping[PlaceholderToken, Tensor]
    ) -> Tensor:
        """Embed `tokens`, [rows, length], as [rows, length, levels x width].

        `placeholder_embeddings` gives the embeddings of each kind of placeholder, in order of occurrence.
        """
        embeddings = self._pad_levels(self.language.get_input_embeddings()(tokens.flatten().clamp(min=0)))
        for placeholder, values in placeholder_embeddings.items():
            values = self._pad_levels(values.flatten(0, -2))
            embeddings = embeddings.index_copy(
                0, find_placeholder_indices(tokens, placeholder, len(values)), values
            )
        return embeddings.unflatten(0, tokens.shape)

    def find_query_peers(self, tokens: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return masks of the 2D and 3D queries in `tokens`, [rows, length], or None if they are isolated."""
        if self._are_queries_isolated:
            return None
        return tokens == PlaceholderToken.QUERY_2D.value, tokens == PlaceholderToken.QUERY_3D.value

    def decode_packed(self, embeddings: Tensor, rows: PackedTokens) -> Tensor:
        """Map the `embeddings` of packed `rows` to last hidden states, [rows, length, width]."""
        use_flex = embeddings.device.type == self.flex_on
        mask = build_attention_mask(rows.ends, use_flex, self.find_query_peers(rows.tokens))
        if isinstance(mask, Tensor):  # Convert the boolean mask once; SDPA would convert it in every layer.
            mask = embeddings.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
        return self.run_decoder(embeddings, rows.tokens, rows.depths, [mask] * len(self.decoder.layers))

    def run_decoder(
        self, embeddings: Tensor, tokens: Tensor, depths: Tensor, masks: Sequence[Mask]
    ) -> Tensor:
        """Map the `embeddings` of `tokens` to last hidden states, [rows, length, width].

        `tokens` and their `depths` are [rows, length]. `masks` has one item for each layer.
        """
        hidden, *deepstack_levels = self._split_levels(embeddings, self._language_width)
        hidden = hidden.contiguous()  # Other strides would compile the first layer separately.
        rotary = self.decoder.rotary_emb(hidden, compute_positions(self._config, tokens, depths))
        for layer, mask in zip(self.decoder.layers, masks, strict=True):
            run_layer = (
                functools.partial(checkpoint, layer, use_reentrant=False)
                if self._use_checkpointing
                else layer
            )
            hidden = run_layer(hidden, mask, position_embeddings=rotary)
            if deepstack_levels:
                hidden = hidden + deepstack_levels.pop(0)
        return self.decoder.norm(hidden)

    def _split_levels(self, features: Tensor, width: int) -> Sequence[Tensor]:
        return features.split(width, dim=-1) if self.level_count > 1 else [features]

    def _pad_levels(self, embeddings: Tensor) -> Tensor:
        padding = self.level_count * self._language_width - embeddings.shape[-1]
        return functional.pad(embeddings, (0, padding)) if padding else embeddings
