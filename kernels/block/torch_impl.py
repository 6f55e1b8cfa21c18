"""The block ops composed of the layer ops: the PyTorch backend, and the fallback for unsupported shapes."""

import torch
from torch import Tensor

from ..common.dropout import apply_dropout
from ..layers.ops import add_layer_norm_with_seeds, apply_rotary, fused_linear
from .args import Affine, BlockArgs


def compose_block(args: BlockArgs) -> tuple[Tensor, ...]:
    """Returns the states, and then q, k and v as [rows, dim] if there are projections."""
    seeds = (None, None) if args.dropout_seeds is None else args.dropout_seeds

    def add_and_normalize(
        branch: Tensor, residual: Tensor | None, norm: Affine, seeds: Tensor | None, downcast: bool
    ) -> tuple[Tensor, Tensor]:
        dropout_p = 0.0 if seeds is None else args.dropout_p
        return add_layer_norm_with_seeds(branch, residual, *norm, seeds, dropout_p, args.eps, downcast)

    norm = args.norm_weight, args.norm_bias
    if args.attended is not None:
        assert args.output_weight is not None and args.expand_weight is not None and args.contract_weight is not None
        projected = fused_linear(args.attended, args.output_weight, args.output_bias)
        mlp_norm = args.mlp_norm_weight, args.mlp_norm_bias
        total, normed = add_and_normalize(projected, args.x, mlp_norm, seeds[0], not args.post_norm)
        expanded = fused_linear(normed, args.expand_weight, args.expand_bias)
        contracted = fused_linear(expanded, args.contract_weight, args.contract_bias, activation="gelu")
        residual = normed if args.post_norm else total
        total, normed = add_and_normalize(contracted, residual, norm, seeds[1], not args.outputs_norm)
    elif args.post_norm:
        total, normed = add_and_normalize(args.x, None, norm, None, False)
        normed = apply_dropout(normed, seeds[0], args.dropout_p)
    else:
        total, normed = add_and_normalize(args.x, None, norm, seeds[0], True)
    states = normed if args.outputs_norm else total
    return (states,) if args.query_weight is None else (states, *_project(normed, args))


def _project(x: Tensor, args: BlockArgs) -> tuple[Tensor, ...]:
    """Queries, keys and values, from one matmul."""
    weights = [weight for weight in (args.query_weight, args.key_weight, args.value_weight) if weight is not None]
    biases = args.query_bias, args.key_bias, args.value_bias
    bias = None
    if any(part is not None for part in biases):
        bias = torch.cat([weights[0].new_zeros(x.shape[1]) if part is None else part for part in biases])
    q, k, v = fused_linear(x, torch.cat(weights), bias).chunk(3, 1)
    if args.cos is None or args.sin is None:
        return q, k, v
    q, k = apply_rotary(q.unflatten(1, (args.heads, -1)), k.unflatten(1, (args.heads, -1)), args.cos, args.sin)
    return q.flatten(1), k.flatten(1), v
