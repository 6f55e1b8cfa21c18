"""Conversion between padded batches and packed tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.validation import check_offsets, check_tensor, offsets_are_valid, require_offsets


def pack(padded: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Remove the padding of a batch. On a GPU this waits for the device, since the result's size depends on the mask.

    Args:
        padded: [batch, length, ...].
        padding_mask: [batch, length] bool, true at padding.

    Returns:
        (tokens, offsets): the real tokens, [tokens, ...], and the sequences' offsets among them, [batch + 1] int64.

    Raises:
        TypeError, ValueError: `padding_mask` has the wrong dtype, shape or device.
    """
    check_tensor("padding_mask", padding_mask, (torch.bool,), padded.device, padded.shape[:2])
    real_tokens = ~padding_mask
    return padded[real_tokens], F.pad(real_tokens.sum(1).cumsum(0), (1, 0))


def compute_token_bounds(offsets: Tensor, token_count: int) -> Tensor:
    """The bounds of each token's sequence, for the `token_bounds` of `flash_packed_attn`.

    Args:
        offsets: [sequences + 1], as that op takes them.
        token_count: the number of rows in its q.

    Returns:
        [2, token_count] int32: the first token of each token's sequence, and the token after its last. Both are 0 past
        offsets[-1].

    Raises:
        ValueError: the offsets are invalid. A GPU stops with a device-side assertion instead.
    """
    check_offsets(offsets)
    require_offsets(offsets_are_valid(offsets, token_count), token_count)
    tokens = torch.arange(token_count, dtype=offsets.dtype, device=offsets.device)
    end_indices = torch.searchsorted(offsets.contiguous(), tokens, right=True).clamp(max=offsets.shape[0] - 1)
    return (torch.stack([offsets[end_indices - 1], offsets[end_indices]]) * (tokens < offsets[-1])).int()


def unpack(packed: Tensor, padding_mask: Tensor) -> Tensor:
    """The inverse of `pack`. On a GPU this waits for the device.

    Args:
        packed: [tokens, ...].
        padding_mask: [batch, length] bool, true at padding.

    Returns:
        [batch, length, ...], with zeros at padding.

    Raises:
        TypeError: `padding_mask` is not a bool tensor.
        ValueError: it is on another device, or its number of real positions is not `tokens`.
    """
    check_tensor("padding_mask", padding_mask, (torch.bool,), packed.device)
    real_tokens = (~padding_mask).nonzero(as_tuple=True)
    if len(real_tokens[0]) != len(packed):
        raise ValueError(f"packed has {len(packed)} tokens, but padding_mask leaves room for {len(real_tokens[0])}")
    return packed.new_zeros(*padding_mask.shape, *packed.shape[1:]).index_put(real_tokens, packed)
