"""The language model's attention function, which picks a kernel by the type of the mask it receives."""

from typing import Any

from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from model.kv_cache import LayerKVCache, attend_to_cache

ATTENTION_NAME = "prospect"
"""The `attn_implementation` under which `compute_attention` is registered with transformers."""

Mask = LayerKVCache | BlockMask | Tensor | None


def compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Mask, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Attend with the kernel that suits `mask`, and return the output and any attention weights.

    `query`, `key` and `value` are [rows, heads, tokens, head size]. The output is
    [rows, tokens, heads, head size], as transformers expects.
    """
    if isinstance(mask, LayerKVCache):
        return attend_to_cache(query, key, value, mask), None
    if isinstance(mask, BlockMask):
        return flex_attention_forward(module, query, key, value, mask, **options)
    return sdpa_attention_forward(module, query, key, value, mask, **options)


AttentionInterface.register(ATTENTION_NAME, compute_attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)  # For callers of the model's own `forward`.
