"""Builds each part of the model with its initial weights: pretrained or random, as the settings specify."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError
from torch import Tensor, nn

from model.backbones import load_family
from model.config import ModelConfig
from model.encoders import load_encoder
from model.loading.checkpoint import PARTS, build_meta_module
from model.loading.pretrained import PretrainedBackbone
from model.loading.weights import (
    ModuleT,
    build_uninitialized_module,
    get_parameter_shapes,
    get_tensor_dtypes,
    get_tensor_shapes,
    init_parameter,
    load_state_dict_strict,
    require_shapes,
)
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from model.modules.spatial import SpatialEncoder, build_spatial_network
from model.modules.teachers import Teachers
from model.modules.vision import VisionEncoder
from model.tokens.prompt_builder import PromptBuilder
from model.tokens.vocabulary import train_tokenizer
from prospect.errors import InputError, format_bullets
from prospect.files import hash_file, reject_lfs_pointer
from prospect.settings import merge_mappings


def resolve_backbone_config(config: ModelConfig) -> ModelConfig:
    """Return `config` completed from the backbone's files, after checking each tensor's name and shape."""
    source = config.backbone.weights
    pretrained = PretrainedBackbone.open(source, config.backbone.family)
    stored_fields = pretrained.read_config_fields(config)
    defaults = {"prompt": load_family(stored_fields["backbone"]["family"]).prompt}
    explicit_fields = merge_mappings(defaults, config.model_dump(exclude_unset=True))
    try:
        full_config = ModelConfig(**merge_mappings(explicit_fields, stored_fields))
    except ValidationError as error:
        problems = [" ".join([*map(str, problem["loc"][-1:]), problem["msg"]]) for problem in error.errors()]
        raise InputError(
            f"The configuration of {source} is not supported:{format_bullets(problems)}"
        ) from None
    conflicts = config.find_conflicts(full_config)
    if conflicts:
        raise InputError(f"{source} is not the backbone that was expected:{format_bullets(conflicts)}")
    pretrained.validate_shapes(get_parameter_shapes(Policy, full_config))
    PromptBuilder(full_config, pretrained.load_tokenizer())  # Checks the action tokens.
    return full_config


def resolve_spatial_config(config: ModelConfig) -> ModelConfig:
    """Return `config` with the checksum of the spatial encoder's file, after validating that file."""
    path = Path(config.spatial.weights).expanduser()
    reject_lfs_pointer(path)
    encoder = load_encoder(config.spatial)
    expected_shapes = get_parameter_shapes(build_spatial_network, config)
    require_shapes(expected_shapes, get_tensor_shapes(encoder.read(path)), path)
    if encoder.check_file:
        encoder.check_file(config.spatial, path)
    if config.spatial.checksum not in (None, hash_file(path)):
        raise InputError(f"{path} is not the spatial encoder that was expected: its checksum differs.")
    return config.copy_with_overrides({"spatial": {"checksum": hash_file(path)}})


def init_vision_encoder(config: ModelConfig) -> VisionEncoder:
    """Return the vision encoder with its initial weights."""
    return _build_initial_module(VisionEncoder, config, "vision.")


def init_policy(config: ModelConfig) -> Policy:
    """Return the policy with its initial weights."""
    return _build_initial_module(Policy, config, "")


def init_spatial_encoder(config: ModelConfig) -> SpatialEncoder:
    """Return the spatial encoder with its initial weights."""
    return _build_initial_module(SpatialEncoder, config, "spatial.")


def init_predictors(config: ModelConfig) -> Predictors:
    """Return the predictive branch with random weights."""
    return _build_initial_module(Predictors, config, "predictors.")


def init_teachers(config: ModelConfig) -> Teachers:
    """Return the frozen teachers with their weights."""
    # A policy without fusion shares the same cache, so the teachers always have a spatial network.
    fused_config = config.copy_with_overrides({"fusion": {"form": "residual"}})
    return Teachers(config, init_vision_encoder(config), init_spatial_encoder(fused_config))


def init_prompt_builder(config: ModelConfig, texts: Iterable[str]) -> PromptBuilder:
    """Return the prompt builder.

    A random backbone gets a vocabulary of the most frequent words in `texts`.
    """
    if config.backbone.is_random:
        tokenizer = train_tokenizer(config.prompt, texts, config.backbone.language.vocab_size)
    else:
        tokenizer = PretrainedBackbone.open(config.backbone.weights, config.backbone.family).load_tokenizer()
    return PromptBuilder(config, tokenizer)


def iterate_initial_weights(config: ModelConfig, part: str) -> Iterator[tuple[str, Tensor]]:
    """Iterate over the (name, initial weight) pairs of a checkpoint's `part`. Names start with `part`."""
    module = build_meta_module(config, part)
    if module.state_dict().keys() & dict(module.named_buffers()):  # Only a constructor knows their values.
        module = build_uninitialized_module(PARTS[part], config)
    get_tensor = _build_tensor_source(module, config, "" if part == "policy" else f"{part}.")
    return ((f"{part}.{name}", get_tensor(name)) for name in module.state_dict())


def _build_initial_module(
    build: Callable[[ModelConfig], ModuleT], config: ModelConfig, prefix: str
) -> ModuleT:
    module = build_uninitialized_module(build, config)
    dtypes = get_tensor_dtypes(module, config)
    names = list(dtypes)
    get_tensor = _build_tensor_source(module, config, prefix)
    with ThreadPoolExecutor(os.cpu_count()) as thread_pool:  # torch.randn uses only one core.
        values = thread_pool.map(lambda name: get_tensor(name).to(dtypes[name]), names)
        tensors = dict(zip(names, values, strict=True))
    return load_state_dict_strict(module, tensors, config, config.backbone.weights)


def _build_tensor_source(module: nn.Module, config: ModelConfig, prefix: str) -> Callable[[str], Tensor]:
    """Returns a function from a weight's name in `module` to its pretrained value, or else a random one."""
    pretrained = _read_pretrained(module, config, prefix)
    buffers = dict(module.named_buffers(remove_duplicate=False))

    def get_tensor(name: str) -> Tensor:
        if prefix + name in pretrained:
            return pretrained[prefix + name]
        if name in buffers:
            return buffers[name]
        return init_parameter(module, name, config.seed, prefix)

    return get_tensor


def _read_pretrained(module: nn.Module, config: ModelConfig, prefix: str) -> dict[str, Tensor]:
    """The weights of `module` that a file provides. Each name starts with `prefix`."""
    if isinstance(module, Policy | VisionEncoder) and not config.backbone.is_random:
        return PretrainedBackbone.open(config.backbone.weights, config.backbone.family).load_tensors(
            module.state_dict(prefix=prefix)
        )
    if isinstance(module, SpatialEncoder) and module.network is not None and not config.spatial.is_random:
        name = config.spatial.module_name
        path = Path(config.spatial.weights).expanduser()
        tensors = load_encoder(config.spatial).read(path)
        require_shapes(
            get_tensor_shapes(module.get_submodule(name).state_dict()), get_tensor_shapes(tensors), path
        )
        return {f"{prefix}{name}.{key}": tensor for key, tensor in tensors.items()}
    return {}
