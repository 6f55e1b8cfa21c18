"""Builds the operands of the attention kernels, and launches them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.devices import choose_dot_precision
from ...common.dropout import compute_keep_threshold
from ...common.launch import TupleSentinel, get_row_tile_options, get_tile_options, launch
from ...common.tile_ops import load_strided, store_padded
from ...common.tiles import Tiles, cdiv, choose_tiles, get_padded_width, get_tile_width
from ..args import AttentionArgs, AttentionOutputs, get_sizes
from .dense import DenseTensor, to_dense_tensor
from .gaps import GapCells, build_gap_cells
from .layout import TokenLocation, get_token_pointers

# A new length must not compile a new kernel.
UNSPECIALIZED_ARGS = ("sequences", "length", "key_length", "tile_size", "heads", "threshold")
_ORDER_BLOCK = 1024
# With key_offsets, a program takes the queries of as many sequences as have about this many keys.
_KEYS_PER_PROGRAM = 128


class TokenTensor(NamedTuple):
    pointer: Any
    batch_stride: int
    head_stride: int
    position_stride: int
    dim_stride: int


class BiasTable(NamedTuple):
    pointer: Tensor
    head_stride: int
    size: int


class AttentionOperands(NamedTuple):
    q: TokenTensor
    k: TokenTensor
    v: TokenTensor
    d_out: TokenTensor | None
    offsets: Tensor | None
    bounds: Tensor | None  # of each packed token's sequence. Without them, the forward pass searches the offsets
    order: Tensor | None
    key_offsets: Tensor | None
    key_order: Tensor | None
    candidate_counts: Tensor | None
    dropout_seeds: Tensor | None
    stats: Tensor | None  # None with SiLU weights
    dense: DenseTensor | None
    mask: DenseTensor | None
    key_mask: DenseTensor | None
    ranges: DenseTensor | None  # of the masks, for each token on the outer side
    by_distance: BiasTable | None
    by_gap: BiasTable | None
    cells: GapCells | None
    query_times: Tensor | None
    key_times: Tensor | None
    window: int | None
    group: int  # query heads per key head
    scale: float
    keep_p: float
    end: TupleSentinel = None


def to_token_tensor(tensor: Tensor) -> TokenTensor:
    strides = tensor.stride()
    return (
        TokenTensor(tensor, *strides)
        if len(strides) == 4
        else TokenTensor(tensor, 0, strides[1], strides[0], strides[2])
    )


def _to_bias_table(table: Tensor | None) -> BiasTable | None:
    return None if table is None else BiasTable(table, table.shape[1] * (table.shape[0] > 1), table.shape[1])


def collect_operands(args: AttentionArgs, outputs: AttentionOutputs, d_out: Tensor | None = None) -> AttentionOperands:
    q = args.q
    k = args.k
    v = args.v
    inputs = align_rows([q, k, v] if d_out is None else [q, k, v, d_out])
    offsets = outputs.padded_query_offsets if args.offsets is None else args.offsets.contiguous()
    key_offsets = outputs.padded_key_offsets if args.key_offsets is None else args.key_offsets.contiguous()
    candidate_counts = None if args.candidate_counts is None else args.candidate_counts.contiguous()
    bounds = outputs.computed_bounds if args.token_bounds is None and d_out is not None else args.token_bounds
    return AttentionOperands(
        inputs[0], inputs[1], inputs[2], None if d_out is None else inputs[3],
        offsets, bounds, outputs.query_order, key_offsets, outputs.key_order, candidate_counts, args.dropout_seeds,
        None if args.silu else outputs.stats, to_dense_tensor(args.dense_bias),
        to_dense_tensor(args.mask), to_dense_tensor(args.key_mask), to_dense_tensor(outputs.key_ranges),
        _to_bias_table(args.by_distance), _to_bias_table(args.by_gap),
        None if args.by_gap is None else build_gap_cells(args.by_gap),
        args.query_times, args.key_times, args.window, q.shape[1] // k.shape[1], args.scale, 1.0 - args.dropout_p,
    )  # fmt: skip


class AttentionGrid(NamedTuple):
    tiles: Tiles
    programs: int
    tile_size: int | None  # the tokens that a program owns, if that may be fewer than BLOCK_M


def plan_grid(name: str, args: AttentionArgs, *, owns_keys: bool) -> AttentionGrid:
    """Choose the tiles of kernel `name`, which is parallel over the queries or the keys."""
    outer = args.k if owns_keys else args.q
    batch, length, heads, dim = get_sizes(outer)
    mean_length = length if args.offsets is None else length // max(args.offsets.shape[0] - 1, 1)
    tile_class = (
        "short" if mean_length <= 64 else "long" if mean_length >= 512 and args.key_padding is None else "medium"
    )
    # A bias takes registers, and a dense one shared memory too.
    if args.biased or args.masked:
        tile_class = "biased"
    tiles = choose_tiles(f"{name}_{tile_class}", max(dim, args.v.shape[-1]), outer.dtype, outer.device)
    tile_size = None
    if args.key_offsets is not None and not owns_keys:
        # A full tile of single queries would span BLOCK_M caches, which a few programs would read one after another.
        sequences = max(args.key_offsets.shape[0] - 1, 1)
        queries = cdiv(length, sequences) * max(1, _KEYS_PER_PROGRAM * sequences // args.k.shape[0])
        tile_size = cdiv(queries, cdiv(queries, tiles.block_m))
    return AttentionGrid(tiles, cdiv(batch * length, tile_size or tiles.block_m) * heads, tile_size)


def launch_attention(
    kernel: Any, grid: AttentionGrid, args: AttentionArgs, operands: AttentionOperands, outputs: Any
) -> None:
    (batch, length, heads, dim) = get_sizes(args.q)
    value_dim = args.v.shape[-1]
    device = args.q.device
    launch(
        kernel, (grid.programs,), device,
        operands, outputs, batch if args.offsets is None else args.offsets.shape[0] - 1, length,
        None if args.shared_layout else get_sizes(args.k)[1], grid.tile_size, heads,
        compute_keep_threshold(args.dropout_p), CAUSAL=args.causal, DIM=dim, BLOCK_D=get_tile_width(dim),
        DIM_V=value_dim, BLOCK_V=get_tile_width(value_dim), PRECISION=choose_dot_precision(args.q.dtype, device),
        **get_tile_options(grid.tiles),
    )  # fmt: skip


def align_rows(inputs: list[Tensor]) -> list[TokenTensor]:
    """The inputs, or copies whose rows are padded with zeros to a multiple of 16.

    A row of 50 would be loaded two bytes at a time, in every step of every loop.
    """
    if inputs[0].shape[-1] % 16 == 0 and inputs[-1].shape[-1] % 16 == 0:
        return [to_token_tensor(tensor) for tensor in inputs]
    if any(tensor.shape != inputs[0].shape for tensor in inputs):
        return [align_rows([tensor])[0] for tensor in inputs]
    tokens = [to_token_tensor(tensor) for tensor in inputs]
    (batch, length, heads, dim) = get_sizes(inputs[0])
    padded_dim = get_padded_width(dim)
    rows = batch * length * heads
    shape = get_row_tile_options(dim)
    copies = inputs[0].new_empty(len(inputs), batch, length, heads, padded_dim)
    launch(
        _align_kernel, (cdiv(rows, shape["BLOCK_M"]),), copies.device,
        tuple(tokens), copies, rows, length, heads, **shape,
    )  # fmt: skip
    strides = length * heads * padded_dim, padded_dim, heads * padded_dim, 1
    return [TokenTensor(copy, *strides) for copy in copies]


@triton.jit(do_not_specialize=["row_count", "length", "heads"])
def _align_kernel(
    inputs, copies, row_count, length, heads, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Copy inputs to copies, [inputs, batch, length, heads, padded DIM]. A program owns BLOCK_M rows of each."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = rows // heads
    in_bounds = rows < row_count
    location = TokenLocation((tokens // length).to(tl.int64), tl.zeros([], tl.int64), (tokens % length).to(tl.int64))
    for index in tl.static_range(len(inputs)):
        starts = get_token_pointers(inputs[index], location, (rows % heads).to(tl.int64))
        values = load_strided(starts, inputs[index].dim_stride, in_bounds, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
        store_padded(copies, index * row_count.to(tl.int64) + rows, in_bounds, values, DIM)


def order_tokens(padding: Tensor, offsets: Tensor | None, order: Tensor | None) -> None:
    """Fill in the offsets and the order of a padded layout."""
    padding_counts = padding.reshape(-1).cumsum(0, dtype=torch.int32)
    count = padding.numel()
    launch(
        _order_kernel, (cdiv(count, _ORDER_BLOCK),), padding.device,
        padding_counts, offsets, order, padding.shape[1], count, BLOCK=_ORDER_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["length", "count"])
def _order_kernel(padding_counts, offsets, order, length, count, BLOCK: tl.constexpr):
    """Stable partition of the flat positions: real tokens first, then padding.

    padding_counts, order: [batch * length], the cumulative sum of the mask and the result. offsets: [batch + 1].
    A program instance owns BLOCK positions.
    """
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = indices < count
    inclusive_count = tl.load(padding_counts + indices, in_bounds, other=0)
    exclusive_count = tl.load(padding_counts + indices - 1, in_bounds & (indices > 0), other=0)
    real_count = count - tl.load(padding_counts + count - 1)
    tl.store(
        order + tl.where(inclusive_count > exclusive_count, real_count + exclusive_count, indices - exclusive_count),
        indices,
        in_bounds,
    )
    tl.store(offsets + indices // length, indices - exclusive_count, in_bounds & (indices % length == 0))
    tl.store(offsets + indices // length + 1, real_count, indices == count - 1)
