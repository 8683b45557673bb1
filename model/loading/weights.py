"""Builds modules without weights, and loads their weights strictly or initializes them from a seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from model.config import ModelConfig
from model.layers import ZeroLinear
from prospect.errors import InputError, format_bullets
from prospect.settings import derive_seed

ModuleT = TypeVar("ModuleT", bound=nn.Module)

EMBEDDING_STD = 0.4
"""Embeddings start at the scale of the layers' outputs, which would otherwise dominate them."""


def build_uninitialized_module(build: Callable[[ModelConfig], ModuleT], config: ModelConfig) -> ModuleT:
    """Return `build(config)` in eval mode, skipping the time and memory of weight initialization."""
    with no_init_weights():
        return build(config).eval()


def require_shapes(
    expected_shapes: Mapping[str, Sequence[int]], actual_shapes: Mapping[str, Sequence[int]], origin: object
) -> None:
    """Raise `InputError`, naming `origin`, if a tensor is missing, unexpected or of the wrong shape."""
    problems = [f"{name} is missing" for name in expected_shapes if name not in actual_shapes]
    for name, shape in actual_shapes.items():
        if name not in expected_shapes:
            problems.append(f"{name} is not part of the model")
        elif list(shape) != list(expected_shapes[name]):
            problems.append(f"{name} is {list(shape)}, not {list(expected_shapes[name])}")
    if problems:
        raise InputError(f"The weights in {origin} do not fit the model:{format_bullets(problems, 8)}")


def get_tensor_shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Return the shape of each of `tensors`, by name."""
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def get_tensor_dtypes(module: nn.Module, config: ModelConfig) -> dict[str, torch.dtype]:
    """Return the dtype of each stored tensor of `module`: `config.precision`, unless it holds integers."""
    dtype = getattr(torch, config.precision)
    return {
        name: dtype if tensor.is_floating_point() else tensor.dtype
        for name, tensor in module.state_dict().items()
    }


def get_parameter_shapes(
    build: Callable[[ModelConfig], nn.Module], config: ModelConfig
) -> dict[str, list[int]]:
    """Return the shape of each weight of `build(config)`, by name, without allocating it."""
    with torch.device("meta"):
        return get_tensor_shapes(build_uninitialized_module(build, config).state_dict())


def load_state_dict_strict(
    module: ModuleT, tensors: Mapping[str, Tensor], config: ModelConfig, origin: object
) -> ModuleT:
    """Assign exactly `tensors` to `module` at `config.precision`, and return it.

    Buffers such as rotary frequencies stay in float32. Errors name `origin`.
    """
    require_shapes(get_tensor_shapes(module.state_dict()), get_tensor_shapes(tensors), origin)
    dtypes = get_tensor_dtypes(module, config)
    module.load_state_dict({name: tensor.to(dtypes[name]) for name, tensor in tensors.items()}, assign=True)
    return module


def init_parameter(module: nn.Module, name: str, seed: int, prefix: str) -> Tensor:
    """Return the initial value of the parameter `name`. It depends only on `seed` and `prefix + name`."""
    submodule = module.get_submodule(name.rpartition(".")[0])
    shape = module.get_parameter(name).shape
    if name.endswith("bias") or isinstance(submodule, ZeroLinear):
        return torch.zeros(shape)
    if len(shape) <= 1:
        return torch.ones(shape)
    fan_in = math.prod(shape[1:]) if isinstance(submodule, nn.Conv2d | nn.Conv3d) else shape[-1]
    std = EMBEDDING_STD if isinstance(submodule, nn.Embedding) else 1 / math.sqrt(3 * fan_in)
    generator = torch.Generator().manual_seed(derive_seed(seed, prefix + name))
    return torch.randn(shape, generator=generator).mul_(std)
