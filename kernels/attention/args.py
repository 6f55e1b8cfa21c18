"""The arguments, outputs and gradients of the attention op, in the form that both backends take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype
from ..common.validation import require


class AttentionArgs(NamedTuple):
    """A token index counts the real tokens of the whole batch in order, skipping padding.

    Queries and keys have separate token indices, and a sequence's last query is aligned with its last key.
    """

    q: Tensor  # [batch, heads, length, head_dim], or packed [tokens, heads, head_dim]
    k: Tensor  # may have fewer heads and another length
    v: Tensor  # may have another head_dim than k
    dense_bias: Tensor | None  # [batch, heads, q_length, k_length], with size 1 on broadcast axes
    by_distance: Tensor | None  # this field and the next three are those of `RelativeBias`
    by_gap: Tensor | None
    query_times: Tensor | None
    key_times: Tensor | None
    offsets: Tensor | None  # packed input only
    key_offsets: Tensor | None  # if the keys have their own packing
    candidate_counts: Tensor | None  # [sequences]. Packed, causal input only
    token_bounds: Tensor | None  # packed input only, if the caller has computed them
    query_padding: Tensor | None  # padded input only. With a shared layout, it equals key_padding
    key_padding: Tensor | None
    # Masks without a gradient: bool (True is masked) or additive. Only with softmax weights and full rows: no padding,
    # window or relative bias. `mask` has the shape of `dense_bias`, but one head if k has fewer heads than q.
    mask: Tensor | None
    key_mask: Tensor | None  # [batch, 1, 1, k_length]
    dropout_seeds: Tensor | None  # flat: [heads, query tokens], then [heads, key tokens]
    shared_layout: bool  # queries and keys have the same length and the same padding or offsets
    causal: bool
    window: int | None
    silu: bool
    dropout_p: float
    custom_scale: float | None
    triton: bool

    @property
    def scale(self) -> float:
        # The default is resolved here, where head_dim is never symbolic.
        return self.q.shape[-1] ** -0.5 if self.custom_scale is None else self.custom_scale

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.key_mask is not None

    @property
    def biased(self) -> bool:
        return self.dense_bias is not None or self.by_distance is not None or self.by_gap is not None


class AttentionGrads(NamedTuple):
    """None where not needed. The bias gradients are contiguous."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    dense_bias: Tensor | None
    by_distance: Tensor | None
    by_gap: Tensor | None


class AttentionOutputs(NamedTuple):
    out: Tensor
    stats: Tensor  # [3, heads, tokens]: each query's softmax statistics. Empty on the PyTorch backend
    # The kernels' layouts of padded input: see `layout.py`. With a shared layout, the key fields are None.
    padded_query_offsets: Tensor | None
    query_order: Tensor | None
    padded_key_offsets: Tensor | None
    key_order: Tensor | None
    computed_bounds: Tensor | None  # the token bounds of packed input, if the caller passed none
    key_ranges: Tensor | None  # of the masks: see `mask_ranges.py`


def get_sizes(tensor: Tensor) -> tuple[int, int, int, int]:
    """(batch, length, heads, head_dim). Packed input is one row."""
    shape = tensor.shape
    return (1, shape[0], shape[1], shape[2]) if len(shape) == 3 else (shape[0], shape[2], shape[1], shape[3])


def allocate_outputs(args: AttentionArgs) -> AttentionOutputs:
    (batch, length, heads, _) = get_sizes(args.q)
    q = args.q
    # With SiLU the kernels write no statistics, so the buffer is zeroed.
    stats = (q.new_zeros if args.silu else q.new_empty)(
        3 if args.triton else 0, heads, batch * length, dtype=get_accumulator_dtype(q.dtype)
    )
    out = _allocate_out(q, args.v.shape[-1])
    if not args.triton:
        return AttentionOutputs(out, stats, None, None, None, None, None, None)
    saves_bounds = args.offsets is not None and args.token_bounds is None
    saves_bounds = saves_bounds and args.key_offsets is None and args.candidate_counts is None
    bounds = q.new_empty(2, length, dtype=torch.int32) if saves_bounds else None
    key_layout = _allocate_layout(None if args.shared_layout else args.key_padding)
    return AttentionOutputs(
        out, stats, *_allocate_layout(args.query_padding), *key_layout, bounds, _allocate_key_ranges(args)
    )


def _allocate_out(q: Tensor, value_dim: int) -> Tensor:
    if value_dim == q.shape[-1]:
        return torch.empty_like(q)
    shape = (*q.shape[:-1], value_dim)
    if q.dim() == 4 and q.stride(1) < q.stride(2):
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    return q.new_empty(shape)


def _allocate_key_ranges(args: AttentionArgs) -> Tensor | None:
    if not args.masked:
        return None
    batch, heads, length = (1, 1, 1) if args.mask is None else args.mask.shape[:3]
    batch = batch if args.key_mask is None else args.q.shape[0]
    return args.q.new_empty(batch, heads, args.q.shape[2] if args.causal else length, 3, dtype=torch.int32)


def _allocate_layout(padding: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if padding is None:
        return None, None
    offsets = padding.new_empty(padding.shape[0] + 1, dtype=torch.int32)
    return offsets, offsets.new_empty(padding.numel())


def require_key_offsets(valid: Tensor, key_count: int) -> None:
    require(valid, f"key_offsets must start at 0, never decrease, and end at or before the {key_count} rows of k")


def require_candidate_counts(valid: Tensor) -> None:
    require(valid, "candidate_counts must be from 0 to each sequence's number of queries, offsets.diff()")


def view_by_token(tensor: Tensor) -> Tensor:
    """A [batch, length, heads, head_dim] view of padded or packed input."""
    return tensor.unsqueeze(0) if tensor.dim() == 3 else tensor.transpose(1, 2)
