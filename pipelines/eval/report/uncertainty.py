"""Intervals and a paired test, by resampling episodes with a fixed seed.

Values are [episodes, metrics], with NaN for what is not known. No result depends on the order of the
episodes.
"""

import numpy as np

RESAMPLE_COUNT = 2000
SIGN_FLIP_COUNT = 10_000
BLOCK_SIZE = 100
"""Number of resamples that are generated at once."""


def compute_intervals(values: np.ndarray) -> list[list[float] | None]:
    """Return the 95% percentile bootstrap interval of each metric's mean, or None if it has no values.

    `values` is [episodes, metrics] or [seeds, episodes, metrics]. Both seeds and episodes are resampled.
    """
    values = _sort_samples(values[None] if values.ndim == 2 else values)
    seed_count, episode_count, metric_count = values.shape
    is_known = ~np.isnan(values)
    if not episode_count:
        return [None] * metric_count
    rng = np.random.default_rng(0)
    terms = np.concatenate([np.nan_to_num(values), is_known], axis=2)
    totals = []
    for _ in range(RESAMPLE_COUNT // BLOCK_SIZE):
        episode_weights = _sample_bootstrap_counts(rng, episode_count)
        seed_weights = _sample_bootstrap_counts(rng, seed_count)
        totals.append(np.einsum("bs,sbm->bm", seed_weights, episode_weights @ terms))
    sums, counts = np.split(np.concatenate(totals).T, 2)
    return [
        np.quantile(total[sample_counts > 0] / sample_counts[sample_counts > 0], [0.025, 0.975]).tolist()
        if sample_counts.any()
        else None
        for total, sample_counts in zip(sums, counts, strict=True)
    ]


def _sort_samples(values: np.ndarray) -> np.ndarray:
    """Put [seeds, episodes, metrics] in an order that depends on the values alone."""
    if not values.size:
        return values
    seed_keys = np.sort(values, axis=1).reshape(len(values), -1)
    values = values[np.lexsort(seed_keys.T)]
    episode_keys = values.transpose(0, 2, 1).reshape(-1, values.shape[1])
    return values[:, np.lexsort(episode_keys)]


def _sample_bootstrap_counts(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return [BLOCK_SIZE, size]: how often each of `size` items occurs in each resample."""
    indices = rng.integers(size, size=(BLOCK_SIZE, size), dtype=np.int32)
    return np.stack([np.bincount(row, minlength=size) for row in indices]).astype(float)


def compute_p_values(differences: np.ndarray) -> list[float]:
    """Return the two-sided sign-flip p-value of each column of `differences`, [episodes, metrics].

    For successes, this is a Monte Carlo estimate of McNemar's exact test.
    """
    differences = np.nan_to_num(_sort_samples(differences[None])[0])
    rng = np.random.default_rng(0)
    episode_count = len(differences)
    total = differences.sum(axis=0)
    extreme_counts = np.zeros_like(total)
    for _ in range(SIGN_FLIP_COUNT // BLOCK_SIZE):
        bits = np.unpackbits(
            rng.integers(256, size=(BLOCK_SIZE, episode_count // 8 + 1), dtype=np.uint8), 1, episode_count
        )
        flipped_totals = total - 2 * (bits.astype(float) @ differences)
        extreme_counts += (abs(flipped_totals) >= abs(total) - 1e-9).sum(axis=0)
    return ((extreme_counts + 1) / (SIGN_FLIP_COUNT + 1)).tolist()
