"""Compares the Triton kernels with the PyTorch backend on a batch of the run, before training relies on them."""

from functools import partial

import torch
from torch import Tensor

from ..models.task import compute_total_loss
from ..runtime.parity import compute_relative_error, run_on_backend
from .step import TrainingStep

# Several times the rounding error, and far below the effect of a lost term or a wrong mask.
_FLOAT32_TOLERANCE = 0.02
_BFLOAT16_TOLERANCE = 0.1
# Some gradients, such as the key bias's, are only rounding noise. This share of the total norm is added to each.
_MIN_NORM_SHARE = 0.02


def find_kernel_mismatch(step: TrainingStep, windows: Tensor, tokens: int) -> str | None:
    """Describe the first wrong loss or gradient, if any. The model and the random state are unchanged."""
    compute = partial(_compute_gradients, step, windows, tokens)
    expected_losses, expected_grads = run_on_backend("torch", windows.device, compute)
    try:
        losses, grads = run_on_backend("triton", windows.device, compute)
    except Exception as error:  # Triton's errors have no common class, and this batch has just run without Triton
        return f"{type(error).__name__}: {str(error).strip()[-300:]}"
    tolerance = _BFLOAT16_TOLERANCE if step.uses_bfloat16 else _FLOAT32_TOLERANCE
    total_norm = torch.nn.utils.get_total_norm(expected_grads.values())
    if not total_norm.isfinite():
        return None  # the reference has diverged, which the trainer reports
    for name, expected in expected_losses.items():
        if not (losses[name] - expected).abs() <= tolerance / 4 * expected.abs() + 1e-4:
            return f"the {name} loss is {losses[name]:.6g}, against {expected:.6g}"
    for name, expected in expected_grads.items():
        relative_error = compute_relative_error(grads[name], expected, _MIN_NORM_SHARE * float(total_norm))
        if not relative_error <= tolerance:
            return f"the gradient of {name} is off by {relative_error:.0%}"
    return None


def run_dry_step(step: TrainingStep, windows: Tensor, tokens: int) -> None:
    """Make the kernel calls of a step, for `precompile_kernels`."""
    _, grads = run_on_backend("triton", windows.device, partial(_compute_gradients, step, windows, tokens))
    # With flat buffers the optimizer's step is a single kernel, which a dry run does not launch.
    if not step.optimizer.buffers.is_flat:
        return
    try:
        for name, parameter in step.dense_parameters.items():
            parameter.grad = grads[name]
        step.optimizer.step()
    finally:
        step.optimizer.zero_grad()


def _compute_gradients(step: TrainingStep, windows: Tensor, tokens: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    model = step.model.train()
    original_buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        task = step.make_task(windows, tokens)
        rows = task.batch.table_rows
        parameters = step.dense_parameters | ({"items": rows.table} if rows else {})
        with step.use_precision():
            terms = model.losses(task)
        grads = torch.autograd.grad(compute_total_loss(terms), list(parameters.values()), materialize_grads=True)
    finally:
        for buffer, original in zip(model.buffers(), original_buffers, strict=True):
            buffer.copy_(original)
    return {name: term.mean.detach() for name, term in terms.items()}, dict(zip(parameters, grads, strict=True))
