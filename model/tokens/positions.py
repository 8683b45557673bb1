"""The position IDs that the language model's rotary embedding receives."""

import torch
from torch import Tensor

from model.config import ModelConfig
from model.tokens.prompt_builder import list_grid_tokens


def compute_positions(config: ModelConfig, tokens: Tensor, depths: Tensor) -> Tensor:
    """Return the position IDs of `tokens`. They are the `depths`, [rows, length], except for Qwen-VL.

    Its positions are (time, row, column), [3, rows, length]. Text has its depth on all three axes, and a
    frame's token adds its row and its column to the depth of its frame.
    """
    grid_tokens = list_grid_tokens(config)
    if not grid_tokens:
        return depths
    is_in_grid = torch.stack([tokens == token for token in grid_tokens]).any(0)
    # Grids are complete and equally large, so counting their tokens gives the index within each.
    indices = (is_in_grid.cumsum(1) - 1) % config.grid**2 * is_in_grid
    return depths + torch.stack([torch.zeros_like(indices), indices // config.grid, indices % config.grid])
