"""Public losses over an item table."""

import math
from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype
from ..common.backend import runs_on_triton
from ..common.validation import FLOATS, INTEGERS, check_number, check_scoring, check_tensor
from ..common.weight_copies import find_weight_copy
from .args import LossArgs
from .item_loss import item_loss
from .sparse import restrict_to_used_rows


def chunked_cross_entropy(
    hidden: Tensor,
    table: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    normalize: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    exclude_bits: Tensor | None = None,
) -> Tensor:
    """F.cross_entropy(hidden @ table.T / temperature + bias, targets), without storing the logits.

    Args:
        hidden: [..., dim]. An ignored row may hold NaN.
        table: [items, dim].
        targets: [...] item rows, int32 or int64.
        bias: [items], added after the temperature. -inf masks an item. Default: None.
        normalize: apply `F.normalize` to the rows of `hidden` and `table`, so that scores are cosines. Default: False.
        temperature: divides the scores. A positive number, or a tensor of one element on the device of `hidden`, which
            gets a gradient and whose value is not checked. Default: 1.
        ignore_index: a row with this target is ignored. Default: -100.
        label_smoothing: in [0, 1], as in `F.cross_entropy`. Default: 0.
        reduction: "mean" over the rows not ignored (the default), "sum" or "none".
        exclude_bits: [..., ceil(items / 32)] int32. Where bit i % 32 of word i // 32 is set, the row's softmax leaves
            out item i, unless it is the target. Not with `label_smoothing`. Default: None.

    Returns:
        A scalar or, with reduction "none", [...] with 0 at ignored rows. It is float32, or float64 for float64 input.

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype, device or value. For an id out of range, a
            GPU stops with a device-side assertion instead.
    """
    dtype = check_scoring(hidden, table, bias)
    if isinstance(label_smoothing, Tensor) and label_smoothing.requires_grad:
        raise ValueError(f"label_smoothing gets no gradient: pass a number, not {label_smoothing!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], not {label_smoothing}")
    if exclude_bits is not None:
        words = (table.shape[0] + 31) // 32
        check_tensor("exclude_bits", exclude_bits, (torch.int32,), hidden.device, (*hidden.shape[:-1], words))
        if label_smoothing > 0:
            raise ValueError(f"label_smoothing must be 0 with exclude_bits, not {label_smoothing}")
        exclude_bits = exclude_bits.reshape(-1, words)
    args = _build_args(
        hidden, table, targets, None, dtype, normalize, temperature, ignore_index, reduction,
        bias=bias, exclude_bits=exclude_bits,
    )  # fmt: skip
    (loss,) = item_loss(args)
    if label_smoothing != 0:
        loss = loss + label_smoothing * _compute_smoothing_term(args)
    return _unflatten_loss(loss, targets)


def sampled_bce(
    hidden: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor,
    *,
    positive_weight: float | Tensor = 1.0,
    normalize: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse_grad: bool = False,
) -> Tensor:
    """positive_weight * softplus(-s[target]) + sum(softplus(s[negatives])), where s = hidden @ table.T / temperature.

    Args:
        hidden: [..., dim]. An ignored row may hold NaN.
        table: [items, dim].
        targets: [...] item rows, int32 or int64.
        negatives: [..., k] item rows: one more axis than `targets`, with size 1 on the axes along which they are
            shared.
        positive_weight: a non-negative number, or a tensor of one element, which gets a gradient. Default: 1.
        normalize: as in `chunked_cross_entropy`. Default: False.
        temperature: as in `chunked_cross_entropy`. Default: 1.
        ignore_index: a row with this target is ignored, and a negative with this value is left out. Default: -100.
        reduction: "mean" over the rows not ignored (the default), "sum" or "none".
        sparse_grad: make the table's gradient sparse, like that of `nn.Embedding(sparse=True)`. Default: False.

    Returns:
        The loss, as in `chunked_cross_entropy`.

    Raises:
        TypeError, ValueError: as in `chunked_cross_entropy`.
    """
    dtype = check_scoring(hidden, table, None)
    check_tensor("negatives", negatives, INTEGERS, hidden.device)
    check_number("positive_weight", positive_weight)
    constant_weight = 0.0 if isinstance(positive_weight, Tensor) else positive_weight
    if not 0 <= constant_weight < math.inf:
        raise ValueError(f"positive_weight must be finite and not negative, not {positive_weight}")
    args = _build_args(
        hidden, table, targets, negatives, dtype, normalize, temperature, ignore_index, reduction,
        softmax=False, positive_weight=constant_weight, sparse_grad=sparse_grad,
    )  # fmt: skip
    (loss,) = item_loss(args)
    if isinstance(positive_weight, Tensor):
        # The target's term is the loss with no negatives.
        assert args.negatives is not None
        (target_loss,) = item_loss(args._replace(negatives=args.negatives[..., :0], positive_weight=1.0))
        loss = loss + positive_weight.reshape(()) * target_loss
    return _unflatten_loss(loss, targets)


def sampled_softmax(
    hidden: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor,
    *,
    log_q: Tensor | None = None,
    normalize: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse_grad: bool = False,
) -> Tensor:
    """The cross-entropy of hidden @ table.T / temperature - log_q, over each row's target and its negatives.

    Args:
        hidden: [..., dim]. An ignored row may hold NaN.
        table: [items, dim].
        targets: [...] item rows, int32 or int64.
        negatives: [..., k], as in `sampled_bce`. A negative equal to its row's target is left out.
        log_q: [items], the log probability of sampling each item. It gets no gradient. Default: None.
        normalize: as in `chunked_cross_entropy`. Default: False.
        temperature: as in `chunked_cross_entropy`. Default: 1.
        ignore_index: a row with this target is ignored, and a negative with this value is left out. Default: -100.
        reduction: "mean" over the rows not ignored (the default), "sum" or "none".
        sparse_grad: as in `sampled_bce`. Default: False.

    Returns:
        The loss, as in `chunked_cross_entropy`.

    Raises:
        TypeError, ValueError: as in `chunked_cross_entropy`, or `log_q` requires a gradient.
    """
    dtype = check_scoring(hidden, table, log_q, "log_q")
    if log_q is not None and log_q.requires_grad and torch.is_grad_enabled():
        raise ValueError("log_q gets no gradient, but has requires_grad=True: pass log_q.detach()")
    check_tensor("negatives", negatives, INTEGERS, hidden.device)
    args = _build_args(
        hidden, table, targets, negatives, dtype, normalize, temperature, ignore_index, reduction,
        bias=None if log_q is None else -log_q, sparse_grad=sparse_grad,
    )  # fmt: skip
    return _unflatten_loss(item_loss(args)[0], targets)


def _unflatten_loss(loss: Tensor, targets: Tensor) -> Tensor:
    return loss.view(targets.shape) if loss.dim() else loss


def _flatten_negatives(negatives: Tensor, targets: Tensor) -> Tensor:
    """[k] if all rows share them, else [rows, k]."""
    leading = negatives.shape[:-1]
    if negatives.dim() != targets.dim() + 1 or any(
        size != 1 and size != rows for size, rows in zip(leading, targets.shape, strict=True)
    ):
        raise ValueError(
            f"negatives must have the shape of targets, {list(targets.shape)}, plus a last axis of k, with 1 on the "
            f"axes where they are shared, not {list(negatives.shape)}"
        )
    k = negatives.shape[-1]
    if all(size == 1 for size in leading):
        return negatives.reshape(k)
    return negatives.expand(*targets.shape, k).reshape(targets.numel(), k)


def _build_args(
    hidden: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor | None,
    dtype: torch.dtype,
    normalize: bool,
    temperature: float | Tensor,
    ignore_index: int,
    reduction: str,
    *,
    bias: Tensor | None = None,
    exclude_bits: Tensor | None = None,
    softmax: bool = True,
    positive_weight: float = 1.0,
    sparse_grad: bool = False,
) -> LossArgs:
    """Validate and flatten the arguments, and apply `sparse_grad`, `normalize` and `temperature` to them."""
    check_tensor("targets", targets, INTEGERS, hidden.device, hidden.shape[:-1])
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    is_flat = targets.dim() == 1
    grad_enabled = torch.is_grad_enabled()
    args = LossArgs(
        hidden if is_flat else hidden.reshape(-1, hidden.shape[-1]),
        table,
        None if bias is None else bias.to(get_accumulator_dtype(dtype)).contiguous(),
        (targets if is_flat else targets.reshape(-1)).contiguous(),
        None if negatives is None else _flatten_negatives(negatives, targets).contiguous(),
        exclude_bits,
        find_weight_copy(table, dtype) if negatives is None and not normalize else None,
        None,
        softmax,
        float(positive_weight),
        dtype,
        ignore_index,
        reduction,
        grad_enabled and hidden.requires_grad,
        grad_enabled and table.requires_grad,
        grad_enabled and bias is not None and bias.requires_grad,
        runs_on_triton(hidden.device, dtype),
    )
    if (sparse_grad and args.needs_table) or (normalize and _uses_few_table_rows(args)):
        args = restrict_to_used_rows(args, sparse_grad)
    if normalize or isinstance(temperature, Tensor) or temperature != 1:
        args = _scale_vectors(args, normalize, temperature)
    return args


def _uses_few_table_rows(args: LossArgs) -> bool:
    """Whether to normalize only the sampled rows. A compiled graph must not depend on this comparison of sizes."""
    if args.negatives is None or torch.compiler.is_compiling():
        return False
    return args.targets.numel() + args.negatives.numel() < args.table.shape[0]


def _scale_vectors(args: LossArgs, normalize: bool, temperature: float | Tensor) -> LossArgs:
    """Fold `normalize` and `temperature` into the vectors, in full precision, so that no kernel loop pays for them."""
    dtype = get_accumulator_dtype(args.dtype)
    check_number("temperature", temperature)
    if isinstance(temperature, Tensor):
        check_tensor("temperature", temperature, FLOATS, args.hidden.device)
        temperature = temperature.reshape(()).to(dtype)
    elif not isinstance(temperature, Real) or not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive finite number or a tensor, not {temperature!r}")
    # A NaN in an ignored row would reach its own gradient and the temperature's.
    hidden = args.hidden.masked_fill((args.targets == args.ignore_index).unsqueeze(1), 0).to(dtype)
    table = args.table
    if normalize:
        hidden = F.normalize(hidden, dim=1)
        table = F.normalize(table.to(dtype), dim=1)
    score_scale = None
    if args.dtype == torch.float16:
        # hidden / temperature could overflow, so the scores are scaled. Dividing by 1 keeps the temperature's gradient.
        score_scale = (hidden.new_ones(()) / temperature).detach()
        temperature = temperature * score_scale
    hidden = hidden / temperature
    return args._replace(hidden=hidden, table=table, score_scale=score_scale, needs_hidden=hidden.requires_grad)


def _compute_smoothing_term(args: LossArgs) -> Tensor:
    """The target's score minus the mean score, which is the score of the mean item, reduced like the loss."""
    is_active = args.targets != args.ignore_index
    rows = args.targets.clamp(0, args.table.shape[0] - 1)
    table = args.table.to(get_accumulator_dtype(args.dtype))
    margins = (args.hidden.masked_fill(~is_active.unsqueeze(1), 0) * (F.embedding(rows, table) - table.mean(0))).sum(1)
    if args.score_scale is not None:
        margins = margins * args.score_scale
    if args.bias is not None:
        target_bias = F.embedding(rows, args.bias.unsqueeze(1)).squeeze(1)
        margins = margins + torch.where(is_active, target_bias - args.bias.mean(), 0)
    if args.reduction == "none":
        return margins
    return margins.sum() if args.reduction == "sum" else margins.sum() / is_active.sum().clamp(min=1)
