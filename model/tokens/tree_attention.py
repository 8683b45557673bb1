"""The attention rule: in a forest of tokens, each attends to itself and its ancestors.

In depth-first order, key `k` is visible to query `q` if `k <= q < end[k]`. A token's depth is its position
ID. It equals the number of its ancestors, unless one is in a grid: see `TokenTree.append_grid`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

UNBOUNDED_END = 2**30
"""The end index of a trunk token, from which all later tokens descend."""


class TokenBranch(NamedTuple):
    """A small forest, with depths and ends counted from its own start."""

    tokens: Sequence[int]
    depths: Sequence[int]
    ends: Sequence[int]


def build_chain(tokens: Sequence[int]) -> TokenBranch:
    """Return a branch in which each of `tokens` is the child of the one before it."""
    return TokenBranch(tokens, range(len(tokens)), [len(tokens)] * len(tokens))


@dataclass
class TokenTree:
    """A trunk of tokens that grows at its tip, with branches that do not affect later trunk positions."""

    height: int = 0
    """The depth of the trunk's next token. It includes any part of the trunk that is in a KV cache."""
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    tip: int = -1
    """The index of the trunk's last token."""

    def __len__(self) -> int:
        return len(self.tokens)

    def extend_trunk(self, tokens: Sequence[int]) -> range:
        """Append `tokens` to the trunk and return their indices."""
        indices = self.add_branch(TokenBranch(tokens, range(len(tokens)), [UNBOUNDED_END] * len(tokens)))
        self.height += len(tokens)
        self.tip = indices[-1] if indices else self.tip
        return indices

    def append_grid(self, token: int, side: int) -> None:
        """Append `side` x `side` copies of `token` to the trunk. They share a depth, and add `side`."""
        token_count = side**2
        indices = self.add_branch(
            TokenBranch([token] * token_count, [0] * token_count, [UNBOUNDED_END] * token_count)
        )
        self.height += side
        self.tip = indices[-1]

    def add_branch(self, branch: TokenBranch) -> range:
        """Attach `branch` to the trunk's tip and return the indices of its tokens."""
        start = len(self)
        self.tokens += branch.tokens
        self.depths += [self.height + depth for depth in branch.depths]
        self.ends += [start + end for end in branch.ends]
        return range(start, len(self))

    @contextmanager
    def open_branch(self) -> Iterator[None]:
        """Within this context, a branch from the tip acts as the trunk. Contexts can be nested."""
        start = len(self)
        height = self.height
        tip = self.tip
        yield
        stop = len(self)
        self.ends[start:] = [min(end, stop) for end in self.ends[start:]]
        self.height = height
        self.tip = tip


class PackedTokens(NamedTuple):
    """Trees packed into padded rows. Each field is [rows, length]."""

    tokens: Tensor
    depths: Tensor
    ends: Tensor

    def to(self, device: torch.device) -> "PackedTokens":
        """Return a copy on `device`. The transfer is asynchronous."""
        return PackedTokens(*(values.to(device, non_blocking=True) for values in self))


def pack_sequences(rows: Sequence[Sequence[TokenTree]]) -> tuple[PackedTokens, list[int]]:
    """Concatenate each row's trees. Returns the padded rows and each tree's start in the flattened rows."""
    length = max(sum(map(len, row)) for row in rows)
    packed = np.zeros((3, len(rows), length), dtype=np.int64)
    tokens, depths, ends = packed
    ends[:] = np.arange(1, length + 1)  # Padding sees only itself.
    starts = []
    for row, trees in enumerate(rows):
        start = 0
        for tree in trees:
            span = row, slice(start, start + len(tree))
            tokens[span] = tree.tokens
            depths[span] = tree.depths
            ends[span] = start + np.minimum(tree.ends, len(tree))
            starts.append(row * length + start)
            start += len(tree)
    return PackedTokens(*torch.from_numpy(packed)), starts


def is_ancestor(key: Tensor, query: Tensor, key_end: Tensor) -> Tensor:
    """Return whether the token index `key` is `query` or its ancestor. The arguments broadcast."""
    return (key <= query) & (query < key_end)


def build_attention_mask(
    ends: Tensor, flex: bool, peers: tuple[Tensor, Tensor] | None = None
) -> Tensor | BlockMask:
    """Return a `BlockMask` if `flex`, or else a boolean mask, [rows, 1, length, length], for SDPA.

    `ends` is [rows, length]. `peers` is two boolean masks of that shape: a token in the first also attends to
    the tokens in the second that have the same end.
    """
    row_count, length = ends.shape

    def is_visible(row: Tensor, _head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        ancestor = is_ancestor(key, query, ends[row, key])
        if peers is None:
            return ancestor
        is_peer = peers[0][row, query] & peers[1][row, key] & (ends[row, query] == ends[row, key])
        return ancestor | is_peer

    if flex:
        return create_block_mask(is_visible, row_count, None, length, length, device=ends.device)
    row_indices = torch.arange(row_count, device=ends.device)
    token_indices = torch.arange(length, device=ends.device)
    return is_visible(row_indices[:, None, None, None], None, token_indices[:, None], token_indices)
