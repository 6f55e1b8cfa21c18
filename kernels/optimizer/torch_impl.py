"""The optimizer steps in PyTorch."""

import torch
from torch import Tensor

# Not `torch.optim.AdamW`, which imports Dynamo: that is slow to load and takes about 100 MB.
from torch.optim.adamw import adamw

from .args import AdamWState, Hyperparameters


def apply_adamw(state: AdamWState, hyperparameters: Hyperparameters, average_decay: float) -> None:
    learning_rate, beta2, weight_decay, beta1, eps = hyperparameters
    for decays in (True, False):
        grads = {i: x.grad for i, x in enumerate(state.parameters) if x.grad is not None and (x.dim() > 1) == decays}
        parameters, means, squares, steps = (
            [tensors[index] for index in grads]
            for tensors in (state.parameters, state.means, state.squares, state.steps)
        )
        adamw(
            parameters, list(grads.values()), means, squares, [], steps, fused=True, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, eps=eps, lr=learning_rate, weight_decay=weight_decay * decays,
        )  # fmt: skip
    torch._foreach_lerp_(state.averages, state.parameters, 1 - average_decay)
    if state.copies:
        torch._foreach_copy_(state.copies, state.parameters)


def apply_row_update(
    table: Tensor, moments: Tensor, ids: Tensor, grad: Tensor, hyperparameters: Hyperparameters
) -> None:
    """A row without a gradient adds exactly 0."""
    square = grad.square().mean(1, keepdim=True)
    is_used = square != 0
    old_moments = moments[ids]
    change = (torch.cat([square, torch.ones_like(square)], 1) - old_moments) * (1 - hyperparameters.beta2) * is_used
    moments.index_add_(0, ids, change)
    mean_square, correction = (old_moments + change).chunk(2, 1)
    rate = (mean_square / correction.clamp(min=1e-12)).sqrt().add_(hyperparameters.eps).reciprocal_()
    descent = (grad * rate).addcmul_(table.index_select(0, ids), is_used * hyperparameters.weight_decay)
    table.index_add_(0, ids, descent.mul_(-hyperparameters.learning_rate))
