"""Splitting a global batch into ranks, micro-batches and rows, within a memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from model.activations import ActivationEstimator, BatchShape
from model.batch import T, fill_rows, pack_first_fit
from model.tokens.prompt_builder import PlaceholderToken, TokenizedSample


@dataclass(frozen=True)
class _SizedItem(Generic[T]):
    item: T
    sample: TokenizedSample
    shape: BatchShape
    flops: float


_MicroBatch = list[list[_SizedItem[T]]]


@dataclass(frozen=True)
class Packer:
    """Assigns samples to ranks, micro-batches and rows.

    A micro-batch has at most `max_rows` rows of `row_tokens` tokens, and needs no more memory than if they
    were filled with full windows. A sample that alone exceeds a limit gets its own row or micro-batch.
    """

    estimator: ActivationEstimator
    row_tokens: int
    max_rows: int = 1

    @property
    def budget_shape(self) -> BatchShape:
        """The shape of a micro-batch that is filled with full windows, each with all its keyframes."""
        config = self.estimator.cost.config
        window = self.estimator.estimate_window_shape(config.window, config.keyframes)
        window_count = self.max_rows * self.row_tokens / window.token_count
        return BatchShape(*(window_count * count for count in window))

    @property
    def budget_bytes(self) -> int:
        """The activation memory that one micro-batch may use."""
        return self.estimator.estimate_peak_bytes(self.budget_shape)

    def pack_items(self, items: Sequence[T], world_size: int = 1) -> list[list[list[list[T]]]]:
        """Returns the items by rank, micro-batch and row.

        Ranks get about equal work and the same number of micro-batches, largest first, since ZeRO-2 and -3
        synchronize in each. A micro-batch is empty only if its rank has fewer items than micro-batches.
        """
        shards = _balance_shards([self._measure_item(item) for item in items], world_size)
        ranks = [self._pack_shard(shard) for shard in shards]
        batch_count = max(map(len, ranks))
        return [
            [[[sized.item for sized in row] for row in rows] for rows in _split_batches(batches, batch_count)]
            for batches in ranks
        ]

    def estimate_flops(self, sample: TokenizedSample) -> float:
        """Return the FLOPs of the forward and backward passes over `sample`."""
        frame_count = self._count_frames(sample)
        frozen_vision = self.estimator.frozen_vision
        return self.estimator.cost.estimate_training_flops(len(sample.tree), frame_count, frozen_vision)

    def _count_frames(self, sample: TokenizedSample) -> int:
        config = self.estimator.cost.config
        tokens = sample.tree.tokens
        keyframe_count = tokens.count(PlaceholderToken.MEMORY.value) // config.tokens_per_keyframe
        return keyframe_count + tokens.count(PlaceholderToken.FRAME.value) // config.grid**2

    def _measure_item(self, item: T) -> _SizedItem[T]:
        sample = item.sample
        shape = BatchShape(
            len(sample.tree), self._count_frames(sample), sample.turns or 1, len(sample.targets)
        )
        return _SizedItem(item, sample, shape, self.estimate_flops(sample))

    def _pack_shard(self, shard: list[_SizedItem[T]]) -> list[_MicroBatch[T]]:
        budget_bytes = self.budget_bytes

        def is_within_limits(rows: _MicroBatch[T]) -> bool:
            return (
                len(rows) <= self.max_rows
                and self.estimator.estimate_peak_bytes(_compute_padded_shape(rows)) <= budget_bytes
            )

        longest_first = sorted(shard, key=lambda sized: -sized.shape.token_count)
        rows = fill_rows(longest_first, self.row_tokens, lambda row: is_within_limits([row]))
        return pack_first_fit(rows, is_within_limits)


def _balance_shards(items: list[_SizedItem[T]], shard_count: int) -> list[list[_SizedItem[T]]]:
    """Longest-processing-time scheduling: each item, costliest first, goes to the least loaded shard."""
    shards: list[list[_SizedItem[T]]] = [[] for _ in range(shard_count)]
    loads = [0.0] * shard_count
    for item in sorted(items, key=lambda item: -item.flops):
        index = loads.index(min(loads))
        shards[index].append(item)
        loads[index] += item.flops
    return shards


def _split_batches(batches: list[_MicroBatch[T]], batch_count: int) -> list[_MicroBatch[T]]:
    """Halve the costliest micro-batches until there are `batch_count`, and pad with empty ones after that."""
    divisible = sorted(batches, key=_sum_flops)
    indivisible: list[_MicroBatch[T]] = []
    while divisible and len(divisible) + len(indivisible) < batch_count:
        rows = divisible.pop()
        if len(rows) > 1:
            divisible += [rows[::2], rows[1::2]]
        elif len(rows[0]) > 1:
            divisible += [[rows[0][::2]], [rows[0][1::2]]]
        else:
            indivisible.append(rows)
        divisible.sort(key=_sum_flops)
    batches = sorted(divisible + indivisible, key=_sum_flops, reverse=True)
    return batches + [[] for _ in range(batch_count - len(batches))]


def _sum_flops(rows: _MicroBatch[T]) -> float:
    return sum(sized.flops for row in rows for sized in row)


def _compute_padded_shape(rows: _MicroBatch[T]) -> BatchShape:
    total = BatchShape(*map(sum, zip(*(sized.shape for row in rows for sized in row), strict=True)))
    row_length = max(sum(sized.shape.token_count for sized in row) for row in rows)
    return total._replace(token_count=len(rows) * row_length)
