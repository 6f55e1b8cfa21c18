"""Reads the `mask` and `key_mask` of `AttentionArgs` on the host, so that the PyTorch backend can skip masked work."""

import torch
from torch import Tensor

from .args import AttentionArgs

# Models also mask with large finite values, such as -1e9 or float16's minimum. A key at or below MASKED_BELOW is
# skipped if its row has an entry above UNMASKED_ABOVE: its weight is then 0 unless two scores differ by 4e4.
MASKED_BELOW = -5e4
UNMASKED_ABOVE = -1e4


def to_additive_mask(mask: Tensor) -> Tensor:
    return torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask


def sum_masks(*masks: Tensor | None) -> Tensor | None:
    """The sum of bool or additive masks, as an additive one. None if all are None."""
    total = None
    for mask in masks:
        if mask is not None:
            total = to_additive_mask(mask) if total is None else total + to_additive_mask(mask)
    return total


def _get_masked_threshold(args: AttentionArgs, mask: Tensor) -> float:
    """The largest value of the additive `mask` that certainly gives a weight of 0."""
    if args.causal or args.dense_bias is not None or (args.mask is not None and args.key_mask is not None):
        return -torch.inf
    row_max = mask.amax(3)
    return MASKED_BELOW if ((row_max > UNMASKED_ABOVE) | (row_max == -torch.inf)).all() else -torch.inf


def convert_mask_to_padding(args: AttentionArgs) -> AttentionArgs:
    """If the only mask is an additive one that marks padded keys, return equivalent arguments with `key_padding`."""
    if args.key_mask is None or args.mask is not None or args.dense_bias is not None or args.causal:
        return args
    mask = to_additive_mask(args.key_mask)
    padding = mask <= _get_masked_threshold(args, mask)
    if not (padding | (mask == 0)).all():
        return args
    padding = padding[:, 0, 0]
    seeds = args.dropout_seeds
    if seeds is not None:
        # Seeds are indexed by token, and each real key must keep its seed.
        query_seeds, key_seeds = seeds.tensor_split([args.q.shape[:3].numel()])
        key_seeds = key_seeds.view(-1, padding.numel())[:, padding.flatten().argsort(stable=True)]
        seeds = torch.cat([query_seeds, key_seeds.flatten()])
    return args._replace(key_mask=None, key_padding=padding, dropout_seeds=seeds, shared_layout=False)


def compute_key_ranges(args: AttentionArgs, mask: Tensor) -> tuple[list[int], list[int]]:
    """For each query position, the keys [first, end) outside which the additive `mask` hides every key of the batch."""
    key_length = args.k.shape[2]
    visible = ~(mask.amax((0, 1)) <= _get_masked_threshold(args, mask))
    positions = torch.arange(key_length, device=mask.device)
    firsts = torch.where(visible, positions, key_length).amin(1)
    ends = torch.where(visible, positions + 1, 0).amax(1)
    return firsts.expand(args.q.shape[2]).tolist(), ends.expand(args.q.shape[2]).tolist()
