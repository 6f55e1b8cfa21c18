"""Runs a stack of the default blocks as one fused op between every two attention calls."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..batching.batch import Batch
from ..kernels import fused_mlp_qkv, fused_norm_qkv
from ..kernels.block.args import Affine
from .blocks import Attention, PostNormBlock, PreNormBlock
from .layers import Linear, select_rows
from .rotary import RotaryCosSin


def can_fuse_blocks(blocks: nn.ModuleList, norm: nn.LayerNorm) -> bool:
    """The fused ops read the layers' parameters without calling the layers, so none may be replaced or hooked."""
    if {type(block) for block in blocks} not in ({PreNormBlock}, {PostNormBlock}):
        return False
    layers = [norm, *(layer for block in blocks for layer in block.children() if type(layer) is not Attention)]
    settings: Any = blocks[0].settings
    return (
        settings.residuals
        and all(type(layer) is Linear or (type(layer) is nn.LayerNorm and layer.eps == norm.eps) for layer in layers)
        and not any(_has_hooks(module) for module in (*blocks, *layers))
    )


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _get_parameters(*layers: Any) -> list[Affine]:
    return [(layer.weight, layer.bias) for layer in layers]


def run_fused_blocks(
    blocks: Iterable[Any], norm: nn.LayerNorm, x: Tensor, batch: Batch, rotary: RotaryCosSin | None, rows: Tensor | None
) -> Tensor:
    """Compute the blocks' `forward`, with the encoder's `norm` before post-norm blocks or after pre-norm blocks."""
    blocks = list(blocks)
    settings = blocks[0].settings
    post_norm = blocks[0].ends_in_norm
    block_norms = [layer for block in blocks for layer in (block.attention_norm, block.feed_forward_norm)]
    norms = [norm, *block_norms] if post_norm else [*block_norms, norm]
    projections = [_get_parameters(block.query, block.key, block.value) for block in blocks]
    dropout_p = settings.dropout if blocks[0].training else 0.0
    options = {"dropout_p": dropout_p, "eps": norm.eps, "post_norm": post_norm}
    (first_norm,) = _get_parameters(norms[0])
    x, *qkv = fused_norm_qkv(x, first_norm, projections[0], settings.heads, rotary=rotary, **options)
    for index, block in enumerate(blocks):
        attended = block.attention(*qkv, batch.offsets, batch.token_bounds).flatten(1)
        output, mlp_norm, expand, contract, next_norm = _get_parameters(
            block.output, norms[2 * index + 1], block.expand, block.contract, norms[2 * index + 2]
        )
        layers = output, mlp_norm, expand, contract, next_norm
        if index + 1 < len(blocks):
            x, *qkv = fused_mlp_qkv(
                attended, x, *layers, projections[index + 1], settings.heads, rotary=rotary, **options
            )
        else:
            (x,) = fused_mlp_qkv(select_rows(attended, rows), select_rows(x, rows), *layers, **options)
    return x
