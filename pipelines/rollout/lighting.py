"""Dusk and night, simulated on frames: less light, a colour cast, and the noise of a sensor."""

import functools
from typing import NamedTuple

import numpy as np

from pipelines.config.stages.evaluation import Lighting
from prospect.settings import derive_seed

GAMMA = 2.2


class Exposure(NamedTuple):
    """The parameters of one lighting condition."""

    light_fractions: tuple[float, float, float]
    """The red, green and blue intensities as fractions of daylight."""
    white_electrons: float
    """The electrons that a white pixel collects in daylight. Fewer electrons give more shot noise."""


EXPOSURES = {"dusk": Exposure((0.30, 0.22, 0.20), 4000), "night": Exposure((0.035, 0.04, 0.06), 2000)}
READ_NOISE = 2.0
"""The standard deviation of the sensor's read noise, in electrons."""


def apply_lighting(
    frame: np.ndarray, lighting: Lighting, seed: int, episode_id: str, step: int
) -> np.ndarray:
    """Return the daylight `frame` as it appears under `lighting`. Both are uint8 [height, width, 3].

    The noise is determined by `seed`, `episode_id` and `step`, the number of actions executed so far.
    """
    if lighting == "day":
        return frame
    mean, std = _compute_sensor_response(lighting)[:, frame, np.arange(3)]
    noise = np.random.default_rng(derive_seed(seed, episode_id, step)).standard_normal(
        frame.shape, np.float32
    )
    return (255 * (mean + std * noise).clip(0, 1) ** (1 / GAMMA)).round().astype(np.uint8)


@functools.cache
def _compute_sensor_response(lighting: Lighting) -> np.ndarray:
    """Return the mean and standard deviation of linear light for each level and channel, as [2, 256, 3]."""
    light_fractions, white_electrons = EXPOSURES[lighting]
    electron_counts = np.linspace(0, 1, 256)[:, None] ** GAMMA * light_fractions * white_electrons
    return (np.stack([electron_counts, np.sqrt(electron_counts + READ_NOISE**2)]) / white_electrons).astype(
        np.float32
    )
