"""The keys and values of all streams in one buffer, which attention reads in place.

Each window holds a contiguous range of the buffer, so a turn writes its new tokens and copies nothing else.
The buffer keeps its address until it grows, as CUDA graphs require.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from model.tokens.tree_attention import TokenTree, is_ancestor

BLOCK_SIZE = 128
"""Tokens in one block of FlexAttention. Ranges start at multiples of it. Padding is written to block 0."""


def round_up_to_block(token_count: int) -> int:
    """Return the smallest multiple of `BLOCK_SIZE` that is at least `token_count`."""
    return -(-token_count // BLOCK_SIZE) * BLOCK_SIZE


@dataclass(eq=False, frozen=True)
class CacheRange:
    """Token indices of the buffer, which are reserved for as long as this object is referenced."""

    start: int
    stop: int


class CacheWrite(NamedTuple):
    """The new tokens of one turn. They follow the `cached_count` tokens that its range already holds."""

    tree: TokenTree
    cache_range: CacheRange
    cached_count: int


class TokenLayout(NamedTuple):
    """The new tokens of several turns as one sequence. Each field is [1, tokens]."""

    tokens: Tensor
    depths: Tensor
    indices: Tensor
    """The buffer index that each token is written to."""
    starts: Tensor
    """The buffer index at which each token's window starts."""
    ends: Tensor
    """The buffer index at which each token's descendants end."""


def build_token_layout(writes: Sequence[CacheWrite], length: int) -> TokenLayout:
    """Concatenate the tokens of `writes`, and pad them to `length`."""
    fields = np.zeros((5, length), np.int32)
    tokens, depths, indices, starts, ends = fields
    ends[:] = 1  # A padding token attends to index 0 only.
    offset = 0
    for tree, cache_range, cached_count in writes:
        first_index = cache_range.start + cached_count
        span = slice(offset, offset + len(tree))
        if first_index + len(tree) > cache_range.stop:
            raise ValueError(f"A turn of {len(tree)} tokens overflows its window. Check `Stream.executed`.")
        tokens[span] = tree.tokens
        depths[span] = tree.depths
        starts[span] = cache_range.start
        indices[span] = first_index + np.arange(len(tree))
        ends[span] = np.add(tree.ends, first_index)
        offset = span.stop
    return TokenLayout(*torch.from_numpy(fields[:, None]))


class DenseMask(NamedTuple):
    """The attention of one turn: which new tokens read which part of the buffer."""

    queries: slice
    keys: slice
    bias: Tensor


class LayerKVCache(NamedTuple):
    """What one decoder layer receives in place of its attention mask."""

    keys: Tensor
    """[1, key-value heads, capacity, head size], as is `values`."""
    values: Tensor
    indices: Tensor
    mask: BlockMask | list[DenseMask]


class KVCache:
    """Allocates ranges of the buffer to windows, and builds the attention masks that read them."""

    def __init__(self, token_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """`token_shape` is (layers, 2, key-value heads, head size)."""
        layer_count, _, head_count, head_size = token_shape
        self._buffers = [
            torch.zeros(1, head_count, BLOCK_SIZE, head_size, dtype=dtype, device=device)
            for _ in range(2 * layer_count)
        ]
        self._ends = torch.zeros(BLOCK_SIZE, dtype=torch.int32, device=device)
        self._ranges: weakref.WeakSet[CacheRange] = weakref.WeakSet()

    @property
    def capacity(self) -> int:
        """Number of tokens that the buffer can hold."""
        return len(self._ends)

    def allocate_range(self, token_count: int) -> CacheRange:
        """Reserve the first free range of at least `token_count` tokens.

        It can end beyond `capacity`, in which case the caller must call `grow_to`.
        """
        start = BLOCK_SIZE
        length = round_up_to_block(token_count)
        for occupied in sorted(self._ranges, key=lambda cache_range: cache_range.start):
            if start + length <= occupied.start:
                break
            start = occupied.stop
        cache_range = CacheRange(start, start + length)
        self._ranges.add(cache_range)
        return cache_range

    def grow_to(self, capacity: int) -> None:
        """Reallocate one layer at a time, so that peak memory is not the sum of both sizes."""
        capacity = round_up_to_block(capacity)
        for index, buffer in enumerate(self._buffers):
            self._buffers[index] = functional.pad(buffer, (0, 0, 0, capacity - buffer.shape[2]))
        self._ends = functional.pad(self._ends, (0, capacity - self.capacity))

    def copy_tokens(self, source: CacheRange, destination: CacheRange, token_count: int) -> None:
        """Copy the first `token_count` tokens of `source`, which must be trunk tokens, to `destination`."""
        source_span = slice(source.start, source.start + token_count)
        destination_span = slice(destination.start, destination.start + token_count)
        for buffer in self._buffers:
            buffer[:, :, destination_span] = buffer[:, :, source_span]
        self._ends[destination_span] = self._ends[source_span]  # A trunk token's end is unbounded.

    def build_layer_caches(self, layout: TokenLayout, use_flex: bool) -> list[LayerKVCache]:
        """Prepare one pass over `layout`. With `use_flex`, no tensor's values are read on the host."""
        indices = layout.indices[0]
        starts = layout.starts[0]
        self._ends[indices] = layout.ends[0]
        build_mask = self._build_block_mask if use_flex else self._build_dense_masks
        mask = build_mask(indices, starts)
        layers = zip(self._buffers[::2], self._buffers[1::2], strict=True)
        return [LayerKVCache(keys, values, indices, mask) for keys, values in layers]

    def _build_block_mask(self, indices: Tensor, starts: Tensor) -> BlockMask:
        ends = self._ends

        def is_visible(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (starts[query] <= key) & is_ancestor(key, indices[query], ends[key])

        block_starts = torch.arange(0, self.capacity, BLOCK_SIZE, device=indices.device)
        is_read = (starts[:, None] <= block_starts) & (block_starts <= indices[:, None])
        is_read = is_read.view(1, 1, -1, BLOCK_SIZE, len(block_starts)).any(3).int()
        return BlockMask.from_kv_blocks(
            is_read.sum(3, dtype=torch.int32),
            is_read.argsort(dim=3, descending=True, stable=True).int(),
            BLOCK_SIZE=BLOCK_SIZE,
            mask_mod=is_visible,
            seq_lengths=(len(indices), self.capacity),
            compute_q_blocks=False,
        )

    def _build_dense_masks(self, indices: Tensor, starts: Tensor) -> list[DenseMask]:
        window_starts, token_counts = starts.unique_consecutive(return_counts=True)
        last_indices = indices[token_counts.cumsum(0) - 1]
        zero = self._buffers[0].new_zeros(())
        masks = []
        offset = 0
        for start, last_index, count in torch.stack([window_starts, last_indices, token_counts], 1).tolist():
            queries = slice(offset, offset + count)
            keys = slice(start, last_index + 1)
            key_indices = torch.arange(keys.start, keys.stop, device=indices.device)
            visible = is_ancestor(key_indices, indices[queries, None], self._ends[keys])
            masks.append(DenseMask(queries, keys, torch.where(visible, zero, -torch.inf)))
            offset = queries.stop
        return masks


def attend_to_cache(query: Tensor, key: Tensor, value: Tensor, cache: LayerKVCache) -> Tensor:
    """Store the new keys and values, then attend. [1, heads, tokens, size] -> [1, tokens, heads, size]."""
    keys, values, indices, mask = cache
    keys[:, :, indices] = key
    if isinstance(mask, BlockMask):
        # A block multiplies its masked values by 0, so one stream's NaN would otherwise reach the others.
        values[:, :, indices] = value.nan_to_num()
        output = flex_attention(query, keys, values, block_mask=mask, enable_gqa=True)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2)
    values[:, :, indices] = value
    outputs = (
        functional.scaled_dot_product_attention(
            query[:, :, query_span], keys[:, :, key_span], values[:, :, key_span], bias, enable_gqa=True
        )
        for query_span, key_span, bias in mask
    )
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
