"""The attention ops as an attention implementation of Hugging Face's `transformers`, which is imported on first use.

It replaces "sdpa" and takes the same masks, so the model still decides what is visible: padding, sliding windows,
packed sequences and caches.
"""

import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.ops import MAX_HEAD_DIM, attend_with_masks
from .native import should_use_sdpa

_IMPLEMENTATION = "seqrec"
# The families whose parity is tested. Some others change their behaviour if the implementation's name is not "sdpa".
MODEL_TYPES = (
    "albert", "bart", "bert", "distilbert", "electra", "gpt2", "llama", "mistral", "modernbert", "qwen2", "qwen3",
    "roberta", "t5",
)  # fmt: skip


def is_hugging_face_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def convert_hugging_face_model(model: Any) -> str | None:
    """Switch a `PreTrainedModel` to the ops. Returns None, or the reason why it keeps its attention."""
    config = model.config
    transformers = import_module("transformers")
    if int(transformers.__version__.partition(".")[0]) < 5:
        return f"transformers {transformers.__version__} is older than 5.0"
    if config.model_type not in MODEL_TYPES:
        return f"model_type {config.model_type!r} is not supported"
    if config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_IMPLEMENTATION)
    if config._attn_implementation != _IMPLEMENTATION:
        return f"attn_implementation is {config._attn_implementation!r}, and only 'sdpa' is replaced"
    return None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The signature and the results of `transformers.integrations.sdpa_attention.sdpa_attention_forward`."""
    is_supported = query.shape[-1] <= MAX_HEAD_DIM and dropout < 1 and options.get("softcap") is None
    if should_use_sdpa(query, key, dropout) or not is_supported:
        attend_with_sdpa = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
        options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, "position_bias": position_bias}
        return attend_with_sdpa(module, query, key, value, attention_mask, **options)
    length = query.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal and attention_mask is None and length > 1)
    if causal and key.shape[2] > length:
        # Without a mask, the keys past the last query are the unused part of a static cache.
        key = key[:, :, :length]
        value = value[:, :, :length]
        position_bias = None if position_bias is None else position_bias[..., :length]
    mask = attention_mask
    if mask is not None:
        # Undo `expand`, so that a padding mask is not copied for every query.
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
        mask = ~mask if mask.dtype == torch.bool else mask
    out = attend_with_masks(
        query, key, value, mask=mask, bias=position_bias, causal=causal, dropout_p=dropout, scale=scaling
    )
    return out.transpose(1, 2).contiguous(), None
