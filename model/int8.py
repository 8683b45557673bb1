"""A linear layer that multiplies in 8-bit integers, so that its weights are never unpacked."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_ROTATION_SIZE = 64
"""Maximum number of input channels that are rotated together before quantisation."""
MIN_ROW_COUNT = 17
"""Minimum row count of CUDA's integer matrix product."""
ALIGNMENT = 8
"""CUDA's integer matrix product needs its other two sizes to be multiples of this."""


def build_hadamard_matrix(size: int) -> Tensor:
    """Return a [size, size] matrix of 1 and -1 whose rows are orthogonal. `size` is a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def quantise_rows(rows: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate each group of columns of [n, width], then round: int8 [n, padded width], and scales [n, 1]."""
    rotated = (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape).float()
    scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    levels = (rotated / scales).round().to(torch.int8)
    return functional.pad(levels, (0, -rows.shape[1] % ALIGNMENT)), scales


class Int8Linear(nn.Module):
    """Weights have one scale for each output channel, and inputs one for each token.

    Language models have outlier input channels, which would take most of the 255 levels. Rotating both
    operands by one Hadamard matrix spreads an outlier over its group, and leaves the product unchanged.
    """

    rotation: Tensor
    weight: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.data
        rotation = build_hadamard_matrix(math.gcd(linear.in_features, MAX_ROTATION_SIZE)).to(weight)
        levels, scales = quantise_rows(weight.float(), rotation.float() / len(rotation))
        self.bias = linear.bias
        self.register_buffer("rotation", rotation)
        self.register_buffer("weight", functional.pad(levels, (0, 0, 0, -len(levels) % ALIGNMENT)))
        self.register_buffer("scales", scales[:, 0])

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, [..., input width], to [..., output width]."""
        levels, input_scales = quantise_rows(inputs.flatten(0, -2), self.rotation)
        row_count = levels.shape[0]
        if row_count < MIN_ROW_COUNT:
            levels = functional.pad(levels, (0, 0, 0, MIN_ROW_COUNT))
        outputs = (
            torch._int_mm(levels, self.weight.T)[:row_count, : len(self.scales)] * input_scales * self.scales
        )
        if self.bias is not None:
            outputs = outputs + self.bias
        return outputs.to(inputs.dtype).unflatten(0, inputs.shape[:-1])
