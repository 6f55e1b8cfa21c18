"""AdamW, the moving average of the weights and their 16-bit copy, in one kernel."""

import math

import triton
import triton.language as tl

from ...common.launch import launch
from ..args import BLOCK_SIZE, AdamWState, Hyperparameters

# Each has two pointers among the kernel's arguments, which are limited to 4 KB.
_PARAMETERS_PER_LAUNCH = 96


def apply_adamw(state: AdamWState, hyperparameters: Hyperparameters, average_decay: float) -> None:
    learning_rate, beta2, weight_decay, beta1, eps = hyperparameters
    log_betas = [math.log(beta) if beta > 0 else -math.inf for beta in (beta1, beta2)]
    scalars = learning_rate, 1 - learning_rate * weight_decay, 1 - beta1, 1 - beta2, *log_betas, eps, 1 - average_decay
    for first in range(0, len(state.parameters), _PARAMETERS_PER_LAUNCH):
        weights = tuple(state.parameters[first : first + _PARAMETERS_PER_LAUNCH])
        grads = tuple(None if x.grad is None else x.grad.contiguous() for x in weights)
        first_block = state.first_blocks[first]
        end_block = state.first_blocks[first + len(weights)]
        launch(
            _adamw_kernel, (end_block - first_block,), state.block_steps.device,
            weights, grads, state.block_table, state.block_steps, state.flat_means, state.flat_squares,
            state.flat_averages, state.flat_copies, first, first_block, *map(float, scalars), BLOCK=BLOCK_SIZE,
        )  # fmt: skip


@triton.jit
def _compute_bias_correction(log_beta, step):
    """1 - beta ** step. The series avoids the cancellation where the power is near 1."""
    x = -log_beta * step
    return tl.where(x < 0.1, x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5)))), 1 - tl.exp(-x))


@triton.jit(do_not_specialize=["first_parameter", "first_block"])
def _adamw_kernel(
    weights, grads, block_table, block_steps, means, squares, averages, copies, first_parameter, first_block,
    learning_rate, decay_factor, mean_rate, square_rate, log_beta1, log_beta2, eps, average_rate, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns one block of `AdamWState`. `weights` and `grads` are tuples, from the parameter `first_parameter`.

    weight = weight * decay_factor - learning_rate * corrected_mean / (sqrt(corrected_square) + eps)
    average += (weight - average) * average_rate
    """
    block = (first_block + tl.program_id(0)).to(tl.int64)
    parameter = tl.load(block_table + 4 * block) - first_parameter
    weight_pointer = weights[0]
    grad_pointer = weights[0]
    has_grad = parameter < 0
    for index in tl.static_range(len(weights)):
        if parameter == index:
            weight_pointer = weights[index]
            if grads[index] is not None:
                grad_pointer = grads[index]
                has_grad = parameter >= 0
    lanes = tl.arange(0, BLOCK)
    offsets = tl.load(block_table + 4 * block + 1).to(tl.int64) * BLOCK + lanes
    flat_offsets = block * BLOCK + lanes
    size = tl.load(block_table + 4 * block + 2)
    # The flat buffers are padded, and so need no mask. Masking a full block would only narrow its loads.
    if size == BLOCK:
        weight = tl.load(weight_pointer + offsets)
        grad = tl.load(grad_pointer + offsets)
    else:
        weight = tl.load(weight_pointer + offsets, lanes < size, other=0.0)
        grad = tl.load(grad_pointer + offsets, lanes < size, other=0.0)
    average = tl.load(averages + flat_offsets)
    if has_grad:
        step = tl.load(block_steps + block) + 1
        mean = tl.load(means + flat_offsets)
        square = tl.load(squares + flat_offsets)
        mean += (grad - mean) * mean_rate
        square = square * (1 - square_rate) + grad * grad * square_rate
        denominator = tl.sqrt(square / _compute_bias_correction(log_beta2, step)) + eps
        weight *= tl.where(tl.load(block_table + 4 * block + 3) != 0, decay_factor, 1.0)
        weight -= learning_rate / _compute_bias_correction(log_beta1, step) * mean / denominator
        tl.store(means + flat_offsets, mean)
        tl.store(squares + flat_offsets, square)
        if size == BLOCK:
            tl.store(weight_pointer + offsets, weight)
        else:
            tl.store(weight_pointer + offsets, weight, lanes < size)
        tl.debug_barrier()  # every thread has read the step
        tl.store(block_steps + block, step)
    # As `torch.lerp`, so that a rate of 1 gives the weight itself.
    difference = weight - average
    tl.store(
        averages + flat_offsets,
        tl.where(average_rate < 0.5, average + difference * average_rate, weight - difference * (1 - average_rate)),
    )
    if copies is not None:
        tl.store(copies + flat_offsets, weight.to(copies.dtype.element_ty))
