"""Public ops for all the work of a transformer between two attention calls, on packed tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.backend import runs_on_triton
from ..common.dropout import draw_dropout_seeds
from ..common.registry import Gradient, Grads, Op
from ..common.validation import FLOATS, MAX_DIM, MAX_ROWS, check_dropout, check_range, check_tensor, resolve_dtype
from ..common.weight_copies import cast_weights
from ..layers.ops import MAX_FEATURES, check_eps, check_rotation
from .args import DIFFERENTIABLE_INPUT_COUNT, Affine, BlockArgs, BlockOutputs
from .torch_impl import compose_block

# A row and its accumulators must fit a program's registers.
MAX_FUSED_DIM = 128
_LINEAR_NAMES = ("output", "expand", "contract", "qkv[0]", "qkv[1]", "qkv[2]")
_NO_LAYER: Affine = (None, None)


def fused_norm_qkv(
    x: Tensor,
    norm: Affine,
    qkv: Sequence[Affine],
    heads: int,
    *,
    rotary: tuple[Tensor, Tensor] | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    post_norm: bool = False,
) -> tuple[Tensor, ...]:
    """The work before a transformer's first attention call.

        pre-norm:   states = dropout(x),              q, k, v = qkv(layer_norm(states))
        post-norm:  states = dropout(layer_norm(x)),  q, k, v = qkv(states)

    Args:
        x: [tokens, dim].
        norm: (weight, bias) of the LayerNorm, each [dim] or None.
        qkv: (weight, bias) of the query, key and value projections: [dim, dim], and [dim] or None.
        heads: the number of attention heads. It divides dim.
        rotary: (cos, sin) as `apply_rotary` takes them, to rotate q and k. Default: no rotation.
        dropout_p: the probability of every dropout in the call. Default: 0.
        eps: added to the variance of every LayerNorm in the call. Default: 1e-5.
        post_norm: selects the post-norm formula. Default: False.

    Returns:
        (states, q, k, v). states is [tokens, dim], in float32 under autocast. The rest are [tokens, heads, head_dim].

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype or device.
    """
    return _run_block(x, None, [_NO_LAYER] * 4, norm, qkv, heads, rotary, dropout_p, eps, post_norm)


def fused_mlp_qkv(
    attended: Tensor,
    states: Tensor,
    output: Affine,
    mlp_norm: Affine,
    expand: Affine,
    contract: Affine,
    norm: Affine,
    qkv: Sequence[Affine] | None = None,
    heads: int = 1,
    *,
    rotary: tuple[Tensor, Tensor] | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    post_norm: bool = False,
) -> tuple[Tensor, ...]:
    """The work after an attention call, up to the next one. With mlp(x) = dropout(contract(gelu(expand(x)))):

        x = states + dropout(output(attended))
        pre-norm:   states = x + mlp(mlp_norm(x)),                      q, k, v = qkv(norm(states))
        post-norm:  states = norm(mlp_norm(x) + mlp(mlp_norm(x))),      q, k, v = qkv(states)

    Args:
        attended: [tokens, dim], the attention's output with its heads joined.
        states: [tokens, dim], as the previous op returned them.
        output: (weight, bias) of the attention's output projection: [dim, dim], and [dim] or None.
        mlp_norm: (weight, bias) of the LayerNorm before the MLP, each [dim] or None.
        expand: (weight, bias) of the MLP's first layer: [mlp_dim, dim], and [mlp_dim] or None.
        contract: (weight, bias) of its second layer: [dim, mlp_dim], and [dim] or None.
        norm: (weight, bias) of the LayerNorm after the MLP.
        qkv: the next block's projections, or None (the default) after the last block.
        heads: as in `fused_norm_qkv`. Default: 1.
        rotary: as in `fused_norm_qkv`. It requires `qkv`.
        dropout_p: as in `fused_norm_qkv`.
        eps: as in `fused_norm_qkv`.
        post_norm: as in `fused_norm_qkv`.

    Returns:
        (states, q, k, v) as `fused_norm_qkv` does. Without `qkv`, a tuple of the output of `norm` alone.

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype or device.
    """
    check_tensor("attended", attended, FLOATS)
    mlp = output, mlp_norm, expand, contract
    return _run_block(states, attended, mlp, norm, qkv, heads, rotary, dropout_p, eps, post_norm)


def _check_layer(name: str, layer: Affine, x: Tensor, weight_shape: tuple[int, ...]) -> Affine:
    """Returns the layer with contiguous vectors. Only a norm, whose weight is a vector, may lack its weight."""
    if not isinstance(layer, tuple | list) or len(layer) != 2:
        raise TypeError(f"{name} must be a pair (weight, bias), not {type(layer).__name__}")
    weight, bias = layer
    if weight is not None or len(weight_shape) == 2:
        check_tensor(f"the weight of {name}", weight, FLOATS, x.device, weight_shape)  # type: ignore[arg-type]
    if bias is not None:
        check_tensor(f"the bias of {name}", bias, FLOATS, x.device, weight_shape[:1])
        bias = bias.contiguous()
    return weight if weight is None or weight.dim() == 2 else weight.contiguous(), bias


def _get_mlp_dim(expand: Affine) -> int:
    """1 where `expand` is malformed, which `_check_layer` then reports."""
    weight = expand[0] if isinstance(expand, tuple | list) and expand else None
    return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else 1


def _run_block(
    x: Tensor,
    attended: Tensor | None,
    mlp: Sequence[Affine],
    norm: Affine,
    qkv: Sequence[Affine] | None,
    heads: int,
    rotary: tuple[Tensor, Tensor] | None,
    dropout_p: float,
    eps: float,
    post_norm: bool,
) -> tuple[Tensor, ...]:
    x_name = "x" if attended is None else "states"
    check_tensor(x_name, x, FLOATS)
    if x.dim() != 2:
        raise ValueError(f"{x_name} must have shape [tokens, dim], not {list(x.shape)}")
    row_count, dim = x.shape
    check_range(f"the dim of {x_name}", dim, 1, MAX_DIM)
    check_range(f"the number of tokens in {x_name}", row_count, 0, MAX_ROWS)
    check_dropout(dropout_p)
    check_eps(eps)
    if heads < 1 or dim % heads:
        raise ValueError(f"heads must be a positive divisor of dim, {dim}, not {heads}")
    mlp_dim = dim
    if attended is not None:
        check_tensor("attended", attended, FLOATS, x.device, x.shape)
        mlp_dim = _get_mlp_dim(mlp[2])
        check_range("the mlp_dim of expand", mlp_dim, 1, MAX_FEATURES)
        shapes = {"output": (dim, dim), "mlp_norm": (dim,), "expand": (mlp_dim, dim), "contract": (dim, mlp_dim)}
        mlp = [_check_layer(name, layer, x, shape) for (name, shape), layer in zip(shapes.items(), mlp, strict=True)]
    norm = _check_layer("norm", norm, x, (dim,))
    if qkv is None and attended is not None:
        if rotary is not None:
            raise ValueError(f"rotary must be None when qkv is None, not a {type(rotary).__name__}")
        qkv = [_NO_LAYER] * 3
    elif not isinstance(qkv, tuple | list) or len(qkv) != 3:
        actual = f"{len(qkv)} entries" if isinstance(qkv, tuple | list) else type(qkv).__name__
        raise TypeError(f"qkv must be three pairs (weight, bias), of the query, the key and the value, not {actual}")
    else:
        qkv = [_check_layer(f"qkv[{index}]", layer, x, (dim, dim)) for index, layer in enumerate(qkv)]
    cos, sin = (None, None) if rotary is None else rotary
    if rotary is not None:
        check_rotation(*rotary, x.device, (row_count, dim // heads // 2))

    parameters = [tensor for layer in (*mlp, norm, *qkv) for tensor in layer]
    linear_layers = mlp[0], mlp[2], mlp[3], *qkv
    matrices = [weight for weight, _ in linear_layers]
    operands = {x_name: x, "attended": attended}
    for name, layer in zip(_LINEAR_NAMES, linear_layers, strict=True):
        operands |= {f"the weight of {name}": layer[0], f"the bias of {name}": layer[1]}
    dtype = resolve_dtype(**{name: tensor for name, tensor in operands.items() if tensor is not None})
    seeds = draw_dropout_seeds((1 if attended is None else 2, row_count + dim), x.device) if dropout_p > 0 else None
    is_fused = (
        runs_on_triton(x.device, dtype)
        and dtype != torch.float32
        and row_count > 0
        and dim <= MAX_FUSED_DIM
        and dim % 16 == 0
        and mlp_dim % 16 == 0
        and (rotary is None or dim // heads % 2 == 0)
    )
    if is_fused:
        x = x.contiguous()
        attended = None if attended is None else attended.to(dtype).contiguous()
        copies = cast_weights([matrix for matrix in matrices if matrix is not None], dtype)
        matrices = [None if matrix is None else copies.pop(0) for matrix in matrices]
    inputs = [x, attended, *parameters]
    needs_backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    state_dtype = torch.float32 if torch.is_autocast_enabled(x.device.type) else dtype
    options = cos, sin, seeds, heads, dropout_p, float(eps), post_norm, dtype, state_dtype, x.dtype, needs_backward
    args = BlockArgs._make([*inputs, *matrices, *options, is_fused])
    states, *projections = _block_op(args) if is_fused else compose_block(args)
    return states, *(part.unflatten(1, (heads, -1)) for part in projections if part is not None)


def _run_forward(args: BlockArgs) -> BlockOutputs:
    from .triton_impl.forward import run_forward

    return run_forward(args)


def _run_backward(args: BlockArgs, outputs: BlockOutputs, output_grads: Grads, needs: Sequence[bool]) -> Grads:
    from .triton_impl.backward import run_backward

    return run_backward(args, outputs, output_grads, needs)


_block_op = Op(
    "block",
    BlockArgs,
    BlockOutputs,
    _run_forward,
    BlockArgs.allocate_outputs,
    Gradient(
        DIFFERENTIABLE_INPUT_COUNT,
        4,
        _run_backward,
        BlockArgs.allocate_grads,
        unused=("x", "q", "k", "v"),
    ),
)
