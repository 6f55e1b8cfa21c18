"""The row-wise update of the item table, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import get_row_tile_options, launch, to_matrix
from ...common.tile_ops import load_rows, load_strided, store_strided
from ...common.tiles import cdiv
from ..args import Hyperparameters


def apply_row_update(
    table: Tensor, moments: Tensor, ids: Tensor, grad: Tensor, hyperparameters: Hyperparameters
) -> None:
    learning_rate, beta2, weight_decay, _, eps = map(float, hyperparameters)
    options = get_row_tile_options(table.shape[1])
    launch(
        _row_update_kernel, (cdiv(len(ids), options["BLOCK_M"]),), table.device,
        table, moments, ids.contiguous(), to_matrix(grad), len(ids), learning_rate, 1 - beta2, weight_decay, eps,
        **options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def _row_update_kernel(
    table, moments, ids, grads, row_count, learning_rate, square_rate, weight_decay, eps,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """table[id] -= learning_rate * (grad / (sqrt(corrected mean square) + eps) + weight_decay * table[id])

    table is [items, DIM], and grads [row_count, DIM]. A program owns BLOCK_M of `ids`. Rows without a gradient are not
    written, so each item has at most one writer.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    grad = load_rows(grads, rows, rows < row_count, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    square = tl.sum(grad * grad, 1) / DIM
    is_used = square != 0
    items = tl.load(ids + rows, rows < row_count, other=0).to(tl.int64)
    mean_square = tl.load(moments + 2 * items, is_used, other=0.0)
    correction = tl.load(moments + 2 * items + 1, is_used, other=0.0)
    mean_square += (square - mean_square) * square_rate
    correction += (1 - correction) * square_rate
    weights = load_strided(table + items * DIM, 1, is_used, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    descent = grad / (tl.sqrt(mean_square / correction) + eps)[:, None] + weight_decay * weights
    tl.debug_barrier()  # several threads hold a row's moments, and all must have read them
    tl.store(moments + 2 * items, mean_square, is_used)
    tl.store(moments + 2 * items + 1, correction, is_used)
    store_strided(table + items * DIM, 1, is_used, weights - learning_rate * descent, DIM)
