"""The weights of packed attention as a dense tensor, in ops of fixed structure: for ONNX and for attention maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .args import AttentionArgs
from .bias import BUCKET_STARTS, compute_gap_buckets

_UNSUPPORTED_ARGS = (
    "key_offsets", "candidate_counts", "dense_bias", "mask", "key_mask", "query_padding", "key_padding",
)  # fmt: skip


def compute_dense_weights(args: AttentionArgs) -> tuple[Tensor, Tensor]:
    """The weights, [sequences, heads, length, length], and the values, [sequences, heads, length, head_dim].

    length is tokens / sequences, which no sequence may exceed. The rows after a sequence's end are undefined.
    """
    for name in _UNSUPPORTED_ARGS:
        if getattr(args, name) is not None:
            raise NotImplementedError(f"attention with {name} has no dense form")
    if args.dropout_p > 0:
        raise NotImplementedError(f"attention with dropout_p={args.dropout_p} has no dense form")
    if args.offsets is None:
        raise NotImplementedError("only packed attention has a dense form")
    tokens = args.q.shape[0]
    starts = args.offsets[:-1]
    ends = args.offsets[1:]
    positions = torch.arange(tokens // starts.shape[0], device=starts.device)
    in_bounds = positions < (ends - starts).unsqueeze(1)  # [sequences, length]
    token_indices = torch.where(in_bounds, starts.unsqueeze(1) + positions, 0)
    q, k, v = (
        x[token_indices].transpose(1, 2) for x in (args.q, args.k, args.v)
    )  # [sequences, heads, length, head_dim]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x for x in (k, v))
    scores = q @ k.mT * args.scale
    distances = positions.unsqueeze(1) - positions
    if args.by_distance is not None:
        radius = args.by_distance.shape[1] // 2
        scores = scores + args.by_distance.T[distances.clamp(-radius, radius) + radius].permute(2, 0, 1)
    if args.by_gap is not None and args.query_times is not None and args.key_times is not None:
        gaps = args.query_times[token_indices].unsqueeze(2) - args.key_times[token_indices].unsqueeze(1)
        buckets = compute_gap_buckets(gaps, args.by_gap.shape[1], gaps.new_tensor(BUCKET_STARTS))
        scores = scores + args.by_gap.T[buckets].permute(0, 3, 1, 2)
    visible = in_bounds[:, None, None] & (distances >= 0) if args.causal else in_bounds[:, None, None]
    visible = visible if args.window is None else visible & (distances.abs() < args.window)
    lowest = torch.finfo(scores.dtype).min
    weights = F.silu(scores) * visible if args.silu else scores.masked_fill(~visible, lowest).softmax(3)
    return weights, v
