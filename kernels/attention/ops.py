"""Public attention ops."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..common.backend import runs_on_triton
from ..common.dropout import draw_dropout_seeds
from ..common.registry import Gradient, Grads, Op, allocate_grads_like, select_backend
from ..common.validation import (
    FLOATS,
    INTEGERS,
    MAX_ROWS,
    check_dropout,
    check_number,
    check_offsets,
    check_range,
    check_tensor,
    resolve_dtype,
)
from . import torch_impl
from .args import AttentionArgs, AttentionGrads, AttentionOutputs, allocate_outputs
from .bias import RelativeBias, validate_relative_bias
from .masks import sum_masks

MAX_HEAD_DIM = 256
AttentionBias = RelativeBias | Tensor | None
AttentionScale = float | Tensor | None
QueryPadding = Literal["keys"] | Tensor | None
_NO_BIAS = RelativeBias()


class _BatchLayout(NamedTuple):
    """The fields of `AttentionArgs` that say which tokens are real, and which can see each other."""

    shared_layout: bool
    offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    candidate_counts: Tensor | None = None
    token_bounds: Tensor | None = None
    query_padding: Tensor | None = None
    key_padding: Tensor | None = None
    mask: Tensor | None = None
    key_mask: Tensor | None = None


def flash_causal_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    query_padding_mask: QueryPadding = "keys",
    dropout_p: float = 0.0,
    scale: AttentionScale = None,
    bias: AttentionBias = None,
    window: int | None = None,
    weights: str = "softmax",
) -> Tensor:
    """Causal attention on a padded batch: `dropout(softmax(scale * q @ k.T + bias)) @ v`.

    A query attends to the key at its position and to earlier keys. A row's real queries are aligned with its last real
    keys, as a key-value cache needs.

    Args:
        q: `[batch, heads, q_length, head_dim]`, with any strides. `head_dim` is at most 256.
        k: `[batch, k_heads, k_length, head_dim]`. `k_heads` divides `heads`, and consecutive query heads share a key
            head.
        v: `[batch, k_heads, k_length, value_dim]`. `value_dim` is at most 256, and may differ from `head_dim`.
        key_padding_mask: `[batch, k_length]` bool, True at padding, which may be anywhere in a row. Padding is not
            attended to, may hold NaN, and has zero gradients. Default: no padding.
        query_padding_mask: Which queries are padding, and so have zero output. `"keys"` (default) is for
            self-attention, where a padded key is a padded query. None: every query is real. Or a `[batch, q_length]`
            bool tensor, True at padding.
        dropout_p: Dropout probability of the attention weights, in [0, 1). Default: 0.
        scale: A number, or a tensor of one element, which gets a gradient. Default: `head_dim ** -0.5`.
        bias: A `RelativeBias`, or a float tensor that broadcasts to `[batch, heads, q_length, k_length]`, in which
            `-inf` masks a score. Both get gradients. Default: none.
        window: A query attends only to keys fewer than this many real tokens away. Default: no limit.
        weights: `"softmax"` (default), or `"silu"` for HSTU's unnormalised `silu(scale * q @ k.T + bias)`.

    Returns:
        `[batch, heads, q_length, value_dim]`. A query with no visible key gives 0.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid, or `q` is longer than `k`. Or `query_padding_mask` is
            `"keys"`, there is a `key_padding_mask`, and the two lengths differ.
    """
    _check_qkv(q, k, v, ("batch", "heads", "length", "head_dim"))
    layout = _validate_padding(q, k, key_padding_mask, query_padding_mask)
    return _attend(q, k, v, layout, True, dropout_p, scale, bias, window, weights)


def flash_bidirectional_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    query_padding_mask: QueryPadding = "keys",
    dropout_p: float = 0.0,
    scale: AttentionScale = None,
    bias: AttentionBias = None,
    window: int | None = None,
    weights: str = "softmax",
) -> Tensor:
    """Bidirectional attention on a padded batch: a query attends to every real key of its row.

    Args:
        q: `[batch, heads, q_length, head_dim]`. It may be longer than `k`, except with `by_distance` or `window`.
        k: `[batch, k_heads, k_length, head_dim]`, where `k_heads` divides `heads`.
        v: `[batch, k_heads, k_length, value_dim]`. `value_dim` is at most 256, and may differ from `head_dim`.
        key_padding_mask: `[batch, k_length]` bool, True at padding. Default: no padding.
        query_padding_mask: `"keys"` (default) for self-attention, where a padded key is a padded query. For
            cross-attention pass None (every query is real) or a `[batch, q_length]` bool tensor, True at padding.
        dropout_p: As in `flash_causal_attn`. Default: 0.
        scale: As in `flash_causal_attn`. Default: `head_dim ** -0.5`.
        bias: As in `flash_causal_attn`. Default: none.
        window: A query attends only to keys fewer than this many real tokens away, on either side. Default: no limit.
        weights: `"softmax"` (default) or `"silu"`.

    Returns:
        `[batch, heads, q_length, value_dim]`. A query with no visible key gives 0.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid. Or `query_padding_mask` is `"keys"`, there is a
            `key_padding_mask`, and the two lengths differ.
    """
    _check_qkv(q, k, v, ("batch", "heads", "length", "head_dim"))
    layout = _validate_padding(q, k, key_padding_mask, query_padding_mask)
    return _attend(q, k, v, layout, False, dropout_p, scale, bias, window, weights)


def flash_packed_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    causal: bool,
    dropout_p: float = 0.0,
    scale: AttentionScale = None,
    bias: RelativeBias | None = None,
    window: int | None = None,
    weights: str = "softmax",
    token_bounds: Tensor | None = None,
    key_offsets: Tensor | None = None,
    candidate_counts: Tensor | None = None,
) -> Tensor:
    """Attention within each sequence of a packed batch, whose sequences are concatenated without padding.

    Args:
        q: `[tokens, heads, head_dim]`.
        k: `[k_tokens, k_heads, head_dim]`, where `k_heads` divides `heads`. Without `key_offsets`, `k_tokens` is
            `tokens`.
        v: `[k_tokens, k_heads, value_dim]`. `value_dim` may differ from `head_dim`.
        offsets: `[sequences + 1]` int32 or int64, non-decreasing from 0. Sequence `i` is the rows `offsets[i]` to
            `offsets[i + 1]`, and may be empty. Rows past `offsets[-1]` are padding.
        causal: Whether a query attends only to its own position and earlier ones.
        dropout_p: As in `flash_causal_attn`. Default: 0.
        scale: As in `flash_causal_attn`. Default: `head_dim ** -0.5`.
        bias: A `RelativeBias`. Default: none.
        window: As in `flash_causal_attn`. Default: no limit.
        weights: `"softmax"` (default) or `"silu"`.
        token_bounds: `[2, tokens]` int32, from `compute_token_bounds(offsets, tokens)`: the start and end of each
            token's sequence. It must match `offsets`, and saves the call a search and a check of `offsets`. It is not
            used with `key_offsets` or `candidate_counts`. Default: computed in the call.
        key_offsets: `[sequences + 1]` int32 or int64: the packing of `k` and `v`, such as that of a key-value cache. A
            sequence's queries are aligned with its last keys. Default: `offsets`.
        candidate_counts: `[sequences]` int32 or int64, at most each sequence's number of queries. That many last
            tokens are candidates: each attends to the tokens before the first candidate and to itself, as if it were
            the only one. Requires `causal=True`. Default: no candidates.

    Returns:
        `[tokens, heads, value_dim]`, with 0 at padding.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid. Invalid values in `offsets`, `key_offsets` or
            `candidate_counts` raise this on a CPU, and a device-side assertion on a GPU.
    """
    _check_qkv(q, k, v, ("tokens", "heads", "head_dim"), key_offsets is not None)
    check_offsets(offsets, q.device)
    if token_bounds is not None:
        check_tensor("token_bounds", token_bounds, (torch.int32,), q.device, (2, q.shape[0]))
        token_bounds = token_bounds.contiguous()
    if isinstance(bias, Tensor):
        raise TypeError(f"bias must be a RelativeBias, not a {list(bias.shape)} tensor, which needs a padded call")
    if key_offsets is not None:
        check_tensor("key_offsets", key_offsets, INTEGERS, q.device, offsets.shape)
        token_bounds = None
    if candidate_counts is not None:
        if not causal:
            raise ValueError(f"candidate_counts requires causal=True, not causal={causal}")
        check_tensor("candidate_counts", candidate_counts, INTEGERS, q.device, (offsets.shape[0] - 1,))
        token_bounds = None
    layout = _BatchLayout(key_offsets is None, offsets, key_offsets, candidate_counts, token_bounds)
    return _attend(q, k, v, layout, causal, dropout_p, scale, bias, window, weights)


def attend_with_masks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool,
    dropout_p: float,
    scale: float | None = None,
) -> Tensor:
    """Attention under the masks that existing models pass, for every query. The work that they hide is skipped.

    A mask is bool (True is masked) or additive. mask, bias: [batch, heads, q_length, k_length], with size 1 on
    broadcast axes. key_mask: [batch, 1, 1, k_length]. `causal` requires equal lengths.
    """
    _check_qkv(q, k, v, ("batch", "heads", "length", "head_dim"))
    if mask is not None:
        mask = _validate_dense("attn_mask", mask, (torch.bool, *FLOATS), q, k)
        if key_mask is None and mask.shape[1] == mask.shape[2] == 1:
            key_mask = mask.expand(k.shape[0], 1, 1, k.shape[2])
            mask = None
    if key_mask is not None:
        key_mask = _validate_dense("key_padding_mask", key_mask, (torch.bool, *FLOATS), q, k)
    if mask is not None and (mask.requires_grad or (mask.shape[1] > 1 and k.shape[1] < q.shape[1])):
        bias = sum_masks(bias, mask)
        mask = None
    if key_mask is not None and key_mask.requires_grad:
        bias = sum_masks(bias, key_mask)
        key_mask = None
    if key_mask is not None and key_mask.dtype == torch.bool and mask is None and bias is None and not causal:
        layout = _BatchLayout(False, key_padding=key_mask[:, 0, 0])
    else:
        layout = _validate_padding(q, k, None, None)._replace(mask=mask, key_mask=key_mask)
    return _attend(q, k, v, layout, causal, dropout_p, scale, bias, None, "softmax")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...], has_key_offsets: bool = False) -> None:
    check_tensor("q", q, FLOATS)
    shape = q.shape
    device = q.device
    if len(shape) != len(axes):
        raise ValueError(f"q must have shape [{', '.join(axes)}], not {list(shape)}")
    check_tensor("k", k, FLOATS, device)
    key_shape = k.shape
    if has_key_offsets or key_shape != shape:
        matches_q = len(key_shape) == len(shape) and key_shape[-1] == shape[-1]
        matches_q = matches_q and (has_key_offsets or key_shape[0] == shape[0])
        if not matches_q or (key_shape[1] != shape[1] and (not 0 < key_shape[1] < shape[1] or shape[1] % key_shape[1])):
            shared_axes = "head_dim" if has_key_offsets else f"{axes[0]} and head_dim"
            raise ValueError(
                f"k must have shape [{', '.join(axes)}] with the {shared_axes} of q, and heads that divide "
                f"those of q, but q is {list(shape)} and k {list(key_shape)}"
            )
    check_tensor("v", v, FLOATS, device)
    if v.shape != key_shape:
        if v.shape[:-1] != key_shape[:-1]:
            raise ValueError(f"v must have shape {list(key_shape[:-1])} + [value_dim], not {list(v.shape)}")
        check_range("the head size of v", v.shape[-1], 1, MAX_HEAD_DIM)
    if has_key_offsets:
        check_range("tokens of k x heads of q", key_shape[0] * shape[1], 0, MAX_ROWS)
    check_range("head_dim", shape[-1], 1, MAX_HEAD_DIM)
    max_length = 1 if len(shape) == 3 else max(shape[2], key_shape[2])
    check_range("tokens x heads of q", shape[0] * shape[1] * max_length, 0, MAX_ROWS)


def _validate_bias(
    bias: AttentionBias, q: Tensor, k: Tensor, shared_layout: bool
) -> tuple[Tensor | None, RelativeBias]:
    if isinstance(bias, RelativeBias):
        return None, validate_relative_bias(bias, q, k, shared_layout)
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a RelativeBias or a tensor, not {type(bias).__name__}")
    return _validate_dense("bias", bias, FLOATS, q, k), _NO_BIAS


def _validate_dense(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor) -> Tensor:
    """Return `tensor` with four axes, after checking that it broadcasts to the scores."""
    check_tensor(name, tensor, dtypes, q.device)
    full_shape = (*q.shape[:3], k.shape[2])
    dense = tensor[(None,) * (4 - tensor.dim())]
    if dense.dim() > 4 or any(size != 1 and size != full for size, full in zip(dense.shape, full_shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {list(full_shape)}, not have shape {list(tensor.shape)}")
    return dense


def _validate_padding(q: Tensor, k: Tensor, key_padding: Tensor | None, query_padding: QueryPadding) -> _BatchLayout:
    batch, _, length, _ = q.shape
    key_length = k.shape[2]
    if key_padding is not None:
        check_tensor("key_padding_mask", key_padding, (torch.bool,), q.device, (batch, key_length))
    if isinstance(query_padding, str):
        if query_padding != "keys":
            raise ValueError(f"query_padding_mask must be 'keys', None or a bool tensor, not {query_padding!r}")
        if key_padding is not None and length != key_length:
            raise ValueError(
                f"query_padding_mask='keys' is for self-attention, but q has length {length} and k {key_length}. Pass "
                f"query_padding_mask=None if every query is real, or a bool tensor of shape {[batch, length]}"
            )
        query_padding = key_padding
    elif query_padding is not None or key_padding is not None:
        if query_padding is not None:
            check_tensor("query_padding_mask", query_padding, (torch.bool,), q.device, (batch, length))
        return _BatchLayout(False, query_padding=query_padding, key_padding=key_padding)
    if length != key_length:
        return _BatchLayout(False)
    return _BatchLayout(True, query_padding=query_padding, key_padding=key_padding)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: _BatchLayout,
    causal: bool,
    dropout_p: float,
    scale: AttentionScale,
    bias: AttentionBias,
    window: int | None,
    weights: str,
) -> Tensor:
    check_dropout(dropout_p)
    if weights not in ("softmax", "silu"):
        raise ValueError(f"weights must be 'softmax' or 'silu', not {weights!r}")
    if window is not None:
        if isinstance(window, bool | float) or window < 1:
            raise ValueError(f"window must be an integer of at least 1, not {window!r}")
        window = min(window, MAX_ROWS)
    dense, relative = (None, _NO_BIAS) if bias is None else _validate_bias(bias, q, k, layout.shared_layout)
    uses_positions = causal or window is not None or relative.by_distance is not None
    if uses_positions and q.dim() == 4 and q.shape[2] > k.shape[2]:
        raise ValueError(
            f"q cannot be longer than k with a causal mask, by_distance or window; got {q.shape[2]} and {k.shape[2]}"
        )
    dtype = resolve_dtype(q=q, k=k, v=v)
    triton = runs_on_triton(q.device, dtype)
    dropout_seeds = None
    if dropout_p > 0:
        # Drawn outside the registered op, where torch.compile and checkpointing can see the randomness.
        tokens = q.shape[0] + k.shape[0] if q.dim() == 3 else q.shape[0] * (q.shape[2] + k.shape[2])
        dropout_seeds = draw_dropout_seeds((q.shape[1] * tokens,), q.device)
    if scale is not None and (isinstance(scale, Tensor) or scale <= 0):
        # The kernels scale each row's maximum rather than its scores, which needs a positive number.
        check_number("scale", scale)
        q = _scale_queries(q, scale, layout.query_padding, layout.offsets)
        scale = 1.0
    if not q.dtype == k.dtype == v.dtype == dtype:
        q = q.to(dtype)
        k = k.to(dtype)
        v = v.to(dtype)
    args = AttentionArgs(
        q, k, v, dense, relative.by_distance, relative.by_gap, relative.query_times, relative.key_times,
        layout.offsets, layout.key_offsets, layout.candidate_counts, layout.token_bounds,
        layout.query_padding, layout.key_padding, layout.mask, layout.key_mask,
        dropout_seeds, layout.shared_layout, causal, window, weights == "silu", dropout_p, scale, triton,
    )  # fmt: skip
    return _attention(args)[0]


def _scale_queries(q: Tensor, scale: float | Tensor, padding: Tensor | None, offsets: Tensor | None) -> Tensor:
    if not isinstance(scale, Tensor):
        return q * scale
    # Padding may hold NaN, which must not reach the scale's gradient.
    if offsets is not None:
        q = q.masked_fill((torch.arange(q.shape[0], device=q.device) >= offsets[-1]).view(-1, 1, 1), 0)
    elif padding is not None:
        q = q.masked_fill(padding[:, None, :, None], 0)
    return q * scale.reshape(())


_run_forward = select_backend(torch_impl.forward, "forward.forward")
_run_backward = select_backend(torch_impl.backward, "backward.backward")


def _forward(args: AttentionArgs) -> AttentionOutputs:
    outputs = allocate_outputs(args)
    # Without queries or keys there is nothing to launch.
    _run_forward(args if args.q.numel() and args.k.numel() else args._replace(triton=False), outputs)
    return outputs


def _allocate_grads(
    args: AttentionArgs, _outputs: AttentionOutputs, _out_grads: Grads, needs: Sequence[bool]
) -> AttentionGrads:
    token_grads = [torch.empty_like(tensor) if need else None for tensor, need in zip(args[:3], needs[:3], strict=True)]
    return AttentionGrads(
        *token_grads, *allocate_grads_like((args.dense_bias, args.by_distance, args.by_gap), needs[3:])
    )


def _backward(args: AttentionArgs, outputs: AttentionOutputs, out_grads: Grads, needs: Sequence[bool]) -> Grads:
    grads = _allocate_grads(args, outputs, out_grads, needs)
    (d_out,) = out_grads
    if d_out is None or d_out.numel() == 0 or args.k.numel() == 0:
        return [None if grad is None else grad.zero_() for grad in grads]
    _run_backward(args, outputs, d_out, grads)
    return grads


_attention = Op(
    "attention",
    AttentionArgs,
    AttentionOutputs,
    _forward,
    allocate_outputs,
    Gradient(6, 1, _backward, _allocate_grads, private=AttentionOutputs._fields[1:]),
)
