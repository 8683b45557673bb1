"""From RGB bytes to an encoder's input, on the model's device, for the cache, training and the agent."""

import functools
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Filter = Literal["bicubic", "lanczos"]


def preprocess_siglip(frames: Tensor, size: int, resampling: Filter = "bicubic") -> Tensor:
    """SigLIP's input: [n, height, width, 3] in uint8 -> [n, 3, size, size] in [-1, 1]."""
    return _resize_frames(frames, size, size, resampling)


def preprocess_cut3r(frames: Tensor, size: int, crop: Literal["none", "square"], patch_size: int) -> Tensor:
    """Return CUT3R's input: uint8 [n, height, width, 3] -> [n, 3, new height, new width] in [-1, 1].

    The aspect ratio is kept, and the centre is cropped to a multiple of `patch_size`.
    """
    long_side = max(frames.shape[1:3])
    short_side = min(frames.shape[1:3])
    target = round(size * long_side / short_side) if crop == "square" else size
    height, width = (round(side * target / long_side) for side in frames.shape[1:3])
    pixels = _resize_frames(frames, height, width, "lanczos" if long_side > target else "bicubic")
    centre_y = height // 2
    centre_x = width // 2
    half_patch = patch_size // 2
    if crop == "square":
        half_height = half_width = min(centre_x, centre_y)
    else:
        half_width = centre_x // half_patch * half_patch
        half_height = (3 * half_width // 4 if height == width else centre_y) // half_patch * half_patch
    return pixels[
        ..., centre_y - half_height : centre_y + half_height, centre_x - half_width : centre_x + half_width
    ]


def preprocess_vggt(frames: Tensor, width: int, patch_size: int) -> Tensor:
    """Return VGGT's input: uint8 [n, height, any width, 3] -> [n, 3, new height, width] in [0, 1].

    The new height is a multiple of `patch_size` that about keeps the aspect ratio, cropped to at most
    `width`.
    """
    height = patch_size * max(round(frames.shape[1] * (width / frames.shape[2]) / patch_size), 1)
    top = max(height - width, 0) // 2
    return (_resize_frames(frames, height, width, "bicubic")[:, :, top : top + width] + 1) / 2


def augment_colours(pixels: Tensor, parameters: Tensor) -> Tensor:
    """Colour augmentation of [n, 3, height, width] in [-1, 1], with one row of `parameters` per image.

    A row has the factors of brightness, contrast and saturation, then a flag for each of `COLOUR_EFFECTS`.
    Omitted flags are off.
    """
    brightness, contrast, saturation, *flags = parameters.T[..., None, None, None]
    pixels = (pixels + 1) * 127.5 * brightness
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)
    pixels = torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation).clamp(0, 255)
    for apply_effect, flag in zip(COLOUR_EFFECTS, flags, strict=False):
        pixels = torch.where(flag > 0, apply_effect(pixels), pixels)
    return pixels / 127.5 - 1


def _posterize_images(pixels: Tensor) -> Tensor:
    """Keep the 4 most significant bits of each value."""
    return (pixels.round() / 16).floor() * 16


def _sharpen_images(pixels: Tensor) -> Tensor:
    """Pillow's sharpness at a factor of 1.5: extrapolate from a 3 x 3 blur, except on the border."""
    interior = pixels[..., 1:-1, 1:-1]
    blurred = (9 * functional.avg_pool2d(pixels, 3, stride=1) + 4 * interior) / 13
    return (pixels + functional.pad((interior - blurred) / 2, (1, 1, 1, 1))).clamp(0, 255)


def _stretch_contrast(pixels: Tensor) -> Tensor:
    """Autocontrast: scale each channel to [0, 255], unless it is constant to within rounding."""
    minimum = pixels.amin((2, 3), keepdim=True)
    extent = pixels.amax((2, 3), keepdim=True) - minimum
    return torch.where(extent > 0.5, (pixels - minimum) * 255 / extent, pixels)


COLOUR_EFFECTS = _posterize_images, _sharpen_images, _stretch_contrast
"""The optional effects, in order of application. Each takes and returns values in [0, 255]."""
IDENTITY_COLOUR = (1.0, 1.0, 1.0) + (0.0,) * len(COLOUR_EFFECTS)
"""The parameters with which `augment_colours` changes nothing."""


def pool_tokens(tokens: Tensor, shape: tuple[int, int], grid: int) -> Tensor:
    """Average a `shape` of tokens, [n, rows x columns, width], into [n, grid x grid, width]."""
    pooled = functional.adaptive_avg_pool2d(tokens.mT.unflatten(2, shape).float(), grid)
    return pooled.flatten(2).mT.to(tokens.dtype)


def _resize_frames(frames: Tensor, height: int, width: int, resampling: Filter) -> Tensor:
    """Pillow's resampling as two matrix products, each rounded to bytes as Pillow does."""
    pixels = frames.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    if pixels.shape[3] != width:
        pixels = _round_to_bytes(
            pixels @ _build_resampling_matrix(pixels.shape[3], width, resampling, pixels.device).T
        )
    if pixels.shape[2] != height:
        pixels = _round_to_bytes(
            _build_resampling_matrix(pixels.shape[2], height, resampling, pixels.device) @ pixels
        )
    return pixels / 127.5 - 1


def _round_to_bytes(pixels: Tensor) -> Tensor:
    return pixels.add_(0.5).floor_().clamp_(0, 255)


@functools.cache  # Never evicted, since a CUDA graph may hold the address.
def _build_resampling_matrix(
    input_size: int, output_size: int, resampling: Filter, device: torch.device
) -> Tensor:
    """Return the weight of each input pixel in each output pixel, [output_size, input_size]."""
    scale = input_size / output_size
    centres = (torch.arange(output_size, dtype=torch.float64) + 0.5) * scale
    distance = (torch.arange(input_size) + 0.5 - centres[:, None]).abs() / max(scale, 1)
    if resampling == "lanczos":
        weights = distance.sinc() * (distance / 3).sinc() * (distance < 3)
    else:
        weights = torch.where(
            distance < 1,
            (1.5 * distance - 2.5) * distance * distance + 1,
            (((5 - distance) * distance - 8) * distance / 2 + 2) * (distance < 2),
        )
    return (weights / weights.sum(1, keepdim=True)).to(device, torch.float32)
