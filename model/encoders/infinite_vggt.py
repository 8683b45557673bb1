"""InfiniteVGGT (arXiv 2601.02281): VGGT's network, whose global layers read a cache of bounded size."""

import dataclasses
import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from model.encoders import vggt
from model.encoders.vggt.network import Vggt, VggtLayer
from prospect.errors import InputError


class LayerCache(NamedTuple):
    """One global layer's cache. A stream's state has one for each layer."""

    keys: Tensor  # [1, heads, tokens, head size]
    values: Tensor
    score: Tensor  # Mean key similarity at the last eviction. A higher score gets a smaller budget.

    def evict_tokens(self, budget: int, anchor_count: int) -> "LayerCache":
        """Return a cache of at most `budget` tokens per head.

        Each head keeps its first `anchor_count` tokens, and the later ones whose keys are least similar to
        the mean.
        """
        if self.keys.shape[2] <= budget:
            return self
        if budget < anchor_count:
            raise InputError(
                f"InfiniteVGGT's budget is {budget} tokens in one layer, but the first frame alone has "
                f"{anchor_count}. Raise model.spatial.vggt.total_budget."
            )
        unit_keys = functional.normalize(self.keys[:, :, anchor_count:].float(), dim=-1)
        similarity = (unit_keys * unit_keys.mean(2, keepdim=True)).sum(-1)
        padded_similarity = functional.pad(similarity, (anchor_count, 0), value=-torch.inf)
        retained_indices = padded_similarity.topk(budget, largest=False).indices
        order = retained_indices.sort().values[..., None]
        return LayerCache(
            self.keys.take_along_dim(order, 2), self.values.take_along_dim(order, 2), similarity.mean()
        )


class InfiniteVggt(Vggt):
    """VGGT with causal global layers. A stream's state is one `LayerCache` per global layer."""

    OUT_OF_MEMORY_ADVICE = "or lower model.spatial.vggt.total_budget"

    def step(self, encoded: Tensor, state: list[LayerCache] | None) -> tuple[Tensor, list[LayerCache]]:
        """Process one frame, [rows, columns, width]. Returns [tokens, 2 x width] and the new state.

        Layers after the feature layer run too, since each layer's score affects the others' budgets.
        """
        tokens = self._add_special_tokens(encoded[None], is_later_frame=[int(state is not None)])
        rope = self._build_rope(encoded)
        next_state = []
        for index, budget in enumerate(self.compute_budgets(state)):
            frame_tokens = self.frame_blocks[index](tokens, rope)
            layer = cast(VggtLayer, self.global_blocks[index])
            query, key, value = layer.compute_qkv(frame_tokens, rope)
            if state:
                cache = state[index]
            else:
                cache = LayerCache(key[:, :, :0], value[:, :, :0], key.new_zeros(()).float())
            keys = torch.cat([cache.keys, key], dim=2)
            values = torch.cat([cache.values, value], dim=2)
            cache = LayerCache(keys, values, cache.score).evict_tokens(budget, anchor_count=tokens.shape[1])
            next_state.append(cache)
            tokens = layer.compute_output(frame_tokens, query, cache.keys, cache.values)
            if index == self.sizes.feature_layer:
                output = torch.cat([frame_tokens[0], tokens[0]], dim=-1)
        return output, next_state

    def compute_budgets(self, state: list[LayerCache] | None) -> list[int]:
        """Return the number of tokens that each layer may cache after the next frame."""
        scores = torch.stack([cache.score for cache in state]) if state else torch.zeros(self.sizes.depth)
        fractions = ((1 - scores) / self.sizes.budget_temperature).softmax(0)
        return (self.sizes.total_budget * fractions).long().tolist()


ENCODER = dataclasses.replace(
    vggt.ENCODER,
    network=lambda settings: InfiniteVggt(settings.vggt),
    flops=functools.partial(vggt.estimate_flops, frames_per_turn=1),
)
