"""The optimizer steps of `seqrec.training`. They update their arguments in place, and never wait for the device."""

import torch
from torch import Tensor

from ..common.backend import runs_on_triton
from . import torch_impl
from .args import AdamWState, Hyperparameters


@torch.no_grad()
def apply_adamw(state: AdamWState, hyperparameters: Hyperparameters, average_decay: float) -> None:
    """One AdamW step of each parameter that has a gradient. Updates every parameter's moving average and copy."""
    if not state.parameters:
        return
    if state.is_flat and runs_on_triton(state.block_steps.device, torch.float32):
        from .triton_impl.adamw import apply_adamw as apply
    else:
        apply = torch_impl.apply_adamw
    apply(state, hyperparameters, average_decay)


@torch.no_grad()
def apply_row_update(
    table: Tensor, moments: Tensor, ids: Tensor, grad: Tensor, hyperparameters: Hyperparameters
) -> None:
    """AdamW without momentum on the rows `ids` of `table`, with one second moment per row.

    Args:
        table: [items, dim].
        moments: [items, 2]: the running mean square of each row's gradient, and the same mean of 1, which divides it.
            That corrects its bias if it starts at 0, and has no effect if it starts at 1.
        ids: [count]. Of the copies of an id, at most one may have a gradient.
        grad: [count, dim]. A row whose gradient is 0 keeps its weights and its moments.
        hyperparameters: beta1 is not used.
    """
    if table.is_contiguous() and runs_on_triton(table.device, table.dtype):
        from .triton_impl.row_update import apply_row_update as apply
    else:
        apply = torch_impl.apply_row_update
    apply(table, moments, ids, grad, hyperparameters)
