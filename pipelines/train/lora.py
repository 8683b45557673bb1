"""Low-rank adapters (LoRA) on the language model's linear layers, built with peft."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from pipelines.config.stages.train import Lora

TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def add_adapters(language_model: nn.Module, lora: Lora, seed: int) -> None:
    """Add adapters, initialised from `seed`, to `language_model` in place, and freeze its other weights."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=TARGET_MODULES)
    peft.inject_adapter_in_model(config, language_model)


def merge_adapters(
    names: Iterable[str], read_weight: Callable[[str], Tensor], lora: Lora | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and weight of each parameter of the equivalent model without adapters.

    `names` are the adapted model's parameters. `read_weight` returns one of them, and the merged weight stays
    on its device. With `lora` None, the weights are yielded unchanged.
    """
    for name in names:
        if ".lora_" in name:
            continue
        layer, _, parameter_name = name.partition(".base_layer.")
        weight = read_weight(name)
        if lora and parameter_name == "weight":
            weight = _add_adapter(weight, layer, read_weight, lora.alpha / lora.rank)
        yield name.replace(".base_layer.", "."), weight


def iterate_base_weights(
    names: Iterable[str], read_weight: Callable[[str], Tensor], lora: Lora
) -> Iterator[tuple[str, Tensor]]:
    """Invert `merge_adapters` up to rounding, for a model whose base layers hold merged weights.

    Yields the name of each adapted layer's frozen weight, and that weight minus its adapter's update.
    """
    for name in names:
        layer, _, parameter_name = name.partition(".base_layer.")
        if parameter_name == "weight":
            yield name, _add_adapter(read_weight(name), layer, read_weight, -lora.alpha / lora.rank)


def _add_adapter(weight: Tensor, layer: str, read_weight: Callable[[str], Tensor], scale: float) -> Tensor:
    down = read_weight(f"{layer}.lora_A.default.weight").float()  # [rank, in_features]
    up = read_weight(f"{layer}.lora_B.default.weight").float()  # [out_features, rank]
    return torch.addmm(weight.float(), up, down, alpha=scale).to(weight.dtype)
