"""Argument checks shared by the ops."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
MAX_DIM = 8192
# Tokens, rows and items are counted in 32 bits, with room for a last tile. Addresses are 64-bit.
MAX_ROWS = 2**31 - 2**20


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    shape: tuple[int, ...] | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on device {device} like the other arguments, not on {tensor.device}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")


def check_number(name: str, value: float | Tensor) -> None:
    """Check that `value` is a number, or a float tensor of one element."""
    if isinstance(value, Tensor) and (value.numel() != 1 or not value.is_floating_point()):
        raise ValueError(
            f"{name} must be a number or a float tensor of one element, not {value.dtype} {list(value.shape)}"
        )


def check_dropout(dropout_p: float) -> None:
    if isinstance(dropout_p, Tensor) and dropout_p.requires_grad:
        raise ValueError(f"dropout_p gets no gradient: pass a number, not {dropout_p!r}")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be in [0, 1), not {dropout_p}")


def resolve_dtype(**tensors: Tensor) -> torch.dtype:
    """The dtype that these tensors are multiplied in: autocast's, or else the one they share."""
    (first_name, first), *others = tensors.items()
    device = first.device.type
    if torch.is_autocast_enabled(device) and all(tensor.dtype != torch.float64 for tensor in tensors.values()):
        return torch.get_autocast_dtype(device)
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} must have the dtype of {first_name}, {first.dtype}, not {tensor.dtype}")
    return first.dtype


def check_scoring(hidden: Tensor, table: Tensor, bias: Tensor | None, bias_name: str = "bias") -> torch.dtype:
    """Check the operands of `hidden @ table.T + bias`, and return the dtype of that matmul."""
    check_tensor("hidden", hidden, FLOATS)
    check_tensor("table", table, FLOATS, hidden.device)
    shape = table.shape
    if len(shape) != 2 or hidden.dim() == 0 or hidden.shape[-1] != shape[1]:
        raise ValueError(
            f"hidden must have shape [..., dim] and table [items, dim], not {list(hidden.shape)} and "
            f"{list(table.shape)}"
        )
    check_range("the dim of hidden and table", shape[1], 1, MAX_DIM)
    check_range("the number of items in table", shape[0], 1, MAX_ROWS)
    check_range("the number of rows in hidden", hidden.numel() // shape[1], 0, MAX_ROWS)
    if bias is not None:
        check_tensor(bias_name, bias, FLOATS, hidden.device, (shape[0],))
    return resolve_dtype(hidden=hidden, table=table)


def require(condition: Tensor, message: str, error: type[Exception] = ValueError) -> None:
    """Fail unless every element is true. A GPU checks this itself, so that the host does not wait."""
    condition = condition.all() if condition.dim() else condition
    if condition.is_cuda:
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def check_offsets(offsets: Tensor, device: torch.device | None = None) -> None:
    check_tensor("offsets", offsets, INTEGERS, device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape [sequences + 1], not {list(offsets.shape)}")


def offsets_are_valid(offsets: Tensor, token_count: int) -> Tensor:
    return (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= token_count)


def require_offsets(valid: Tensor, token_count: int) -> None:
    require(valid, f"offsets must start at 0, never decrease, and end at or before the {token_count} tokens")


class ItemRowError(IndexError, ValueError):
    """An id is outside the table's rows."""


def require_rows(name: str, valid: Tensor, item_count: int, ids: Tensor | None = None) -> None:
    """Fail unless all of `valid` is true. On a CPU, the message names the first invalid one of `ids`, if given."""
    message = f"{name} holds an id out of range: the table's rows are 0 to {item_count - 1}"
    if ids is not None and not valid.is_cuda and not valid.all():
        message += f", not {ids[~valid][0].item()}"
    require(valid, message, ItemRowError)


def validate_item_rows(name: str, ids: Tensor, item_count: int, unused: Tensor | None = None) -> Tensor:
    """`ids` as contiguous int64 in [0, item_count). Where `unused` is true, any value is accepted and clamped."""
    clamped = ids.clamp(0, item_count - 1)
    valid = clamped == ids
    require_rows(name, valid if unused is None else valid | unused, item_count, ids)
    return clamped.long().contiguous()
