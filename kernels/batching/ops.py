"""The ops that build a training batch on the device. Their caller, `seqrec.batching`, validates the arguments."""

import math

import torch
from torch import Tensor

from ..common.backend import runs_on_triton
from ..common.registry import Op, select_backend
from ..common.tiles import cdiv
from . import torch_impl
from .args import RATIO_BITS, SeenArgs, SeenOutputs, SelectionArgs, TokenSelection, WindowArgs, WindowOutputs


def gather_windows(
    events: Tensor, starts: Tensor, lengths: Tensor, tokens: int, *, with_next: bool = False
) -> WindowOutputs:
    """Concatenate each `events[starts[i] : starts[i] + lengths[i]]`, and pad the result to `tokens`."""
    contiguous = events.contiguous(), starts.contiguous(), lengths.contiguous()
    return WindowOutputs(*_gather_op(WindowArgs(*contiguous, tokens, with_next, _uses_triton(events))))


def seen_bits(
    first_items: Tensor,
    user_starts: Tensor,
    users: Tensor,
    starts: Tensor,
    offsets: Tensor,
    tokens: int,
    item_count: int,
    lookback: int,
) -> Tensor:
    """[tokens, words] for `exclude_bits`: the items that a window's user has seen, up to each token.

    It includes up to `lookback` events before the window. See `SeenArgs` for the tensors. Padding gets 0.
    """
    first_items, user_starts, users, starts, offsets = (
        x.contiguous() for x in (first_items, user_starts, users, starts, offsets)
    )
    return _seen_op(
        SeenArgs(
            first_items,
            user_starts,
            users,
            starts,
            offsets,
            tokens,
            cdiv(item_count, 32),
            lookback,
            _uses_triton(starts),
        )
    )[0].T


def choose_tokens(keys: Tensor, offsets: Tensor, owners: Tensor, ratio: float) -> TokenSelection:
    """In each window, the fraction `ratio` of tokens with the lowest keys: rounded, and at least one.

    Ties go to the earlier token. A token with a negative key is never chosen.
    """
    contiguous = keys.contiguous(), offsets.contiguous(), owners.contiguous()
    return TokenSelection(
        *_selection_op(SelectionArgs(*contiguous, math.ceil(ratio * 2**RATIO_BITS), _uses_triton(keys)))
    )


def _uses_triton(tensor: Tensor) -> bool:
    return runs_on_triton(tensor.device, torch.float32)


_gather_op = Op(
    "gather_windows",
    WindowArgs,
    WindowOutputs,
    select_backend(torch_impl.gather, "forward.gather"),
    WindowArgs.allocate_outputs,
)
_seen_op = Op(
    "seen_bits",
    SeenArgs,
    SeenOutputs,
    select_backend(torch_impl.compute_seen_bits, "forward.compute_seen_bits"),
    SeenArgs.allocate_outputs,
)
_selection_op = Op(
    "choose_tokens",
    SelectionArgs,
    TokenSelection,
    select_backend(torch_impl.select_tokens, "forward.select_tokens"),
    SelectionArgs.allocate_outputs,
)
