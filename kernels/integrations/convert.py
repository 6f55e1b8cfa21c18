"""Converts the attention layers of an existing model."""

import logging
import warnings
from typing import TypeVar

from torch import nn

from .encoder import restrict_fused_path
from .hugging_face import convert_hugging_face_model, is_hugging_face_model
from .multihead import FlashMultiheadAttention, convert_multihead_attention

AnyModule = TypeVar("AnyModule", bound=nn.Module)
_logger = logging.getLogger("seqrec.kernels")


def accelerate(model: AnyModule) -> AnyModule:
    """Make the attention layers of `model` run on the attention ops, in place.

    It converts every `nn.MultiheadAttention`, and every Hugging Face model of a supported family. Other layers keep
    their attention: subclasses, and layers with `add_bias_kv`, `add_zero_attn` or a head size above 256.

    It logs what it converted and what it skipped at level INFO, to the logger "seqrec.kernels". If it converts nothing,
    it warns and says why.

    Args:
        model: Any module. Its call signature, its `state_dict` and its results do not change.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is not an `nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    converted = []
    skipped = []
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            reason = convert_multihead_attention(module)
        elif is_hugging_face_model(module):
            reason = convert_hugging_face_model(module)
        else:
            continue
        label = name or type(module).__name__
        if reason is None:
            converted.append(label)
        else:
            skipped.append(f"{label} ({reason})")
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.self_attn, FlashMultiheadAttention):
            restrict_fused_path(module)
    skipped_report = f" Skipped: {', '.join(skipped)}." if skipped else ""
    if converted:
        _logger.info("accelerate converted: %s.%s", ", ".join(converted), skipped_report)
    else:
        hint = (
            " It has no nn.MultiheadAttention and no Hugging Face model. In a custom attention layer, call "
            "flash_causal_attn or flash_bidirectional_attn."
        )
        warnings.warn(f"accelerate converted nothing in {type(model).__name__}.{skipped_report or hint}", stacklevel=2)
    return model
