"""The op that implements every loss, and its gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.registry import Gradient, Grads, Op, allocate_grads_like, select_backend
from . import torch_impl
from .args import LossArgs, LossOutputs, allocate_outputs

_run_forward = select_backend(torch_impl.forward, "forward.forward")
_compute_negative_grads = select_backend(torch_impl.compute_negative_grads, "backward.compute_negative_grads")
_scatter_rows = select_backend(torch_impl.scatter_rows, "scatter.scatter_rows")


def _compute_outputs(args: LossArgs) -> LossOutputs:
    outputs = allocate_outputs(args)
    losses = outputs.loss if args.reduction == "none" else args.allocate_floats(args.hidden.shape[0])
    _run_forward(args, outputs, losses)
    if args.reduction != "none":
        torch.sum(losses, 0, out=outputs.loss)
    return outputs


def _compute_input_grads(args: LossArgs, outputs: LossOutputs, grads: Grads, _: Sequence[bool]) -> Grads:
    (weights,) = grads  # of each row's loss: one for all, or [rows]
    assert weights is not None
    if args.reduction == "none":
        weights = torch.where(outputs.checked_targets >= 0, weights, 0)
    if args.score_scale is not None:
        weights = weights * args.score_scale
    d_hidden = None
    if outputs.hidden_grad is not None:
        row_weights = weights.unsqueeze(1) if weights.dim() else weights
        d_hidden = torch.mul(outputs.hidden_grad, row_weights, out=args.hidden.new_empty(*args.hidden.shape))
    d_table, d_bias = _compute_table_grads(args, outputs, weights)
    if d_table is not None and d_table.dtype != args.table.dtype:
        d_table = d_table.to(args.table.dtype)
    if d_bias is not None and args.score_scale is not None:
        d_bias = d_bias / args.score_scale
    return d_hidden, d_table, d_bias


def _compute_table_grads(args: LossArgs, outputs: LossOutputs, weights: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if not (args.needs_table or args.needs_bias):
        return None, None
    if outputs.ids is None:
        return _compute_negative_grads(args, outputs, weights)
    assert outputs.d_scores is not None
    factors = outputs.d_scores * weights.unsqueeze(-1)
    if outputs.ids.dim() == 2:
        return _scatter_rows(args, args.hidden, outputs.ids, factors), None
    # Each row adds to its target, and each shared negative's gradient to its item.
    negative_grads = _compute_negative_grads(args, outputs, weights).vectors
    assert negative_grads is not None
    ids = torch.cat([outputs.checked_targets, outputs.ids]).unsqueeze(1)
    factors = F.pad(factors, (0, 0, 0, outputs.ids.shape[0]), value=1)
    return _scatter_rows(args, torch.cat([args.hidden, negative_grads]), ids, factors), None


def _allocate_grads(args: LossArgs, *_: object) -> Grads:
    return allocate_grads_like(
        (args.hidden, args.table, args.bias), (args.needs_hidden, args.needs_table, args.needs_bias)
    )


item_loss = Op(
    "item_loss",
    LossArgs,
    LossOutputs,
    _compute_outputs,
    allocate_outputs,
    Gradient(
        3,
        1,
        _compute_input_grads,
        _allocate_grads,
        unused=("targets", "negatives", "loss"),
        private=("active_rows", "compact_hidden", "compact_stats", "forward_vector_grads", "forward_bias_grads"),
    ),
)
