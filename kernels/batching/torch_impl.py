"""Building a batch in PyTorch."""

import torch
import torch.nn.functional as F

from .args import IGNORE, RATIO_BITS, SeenArgs, SeenOutputs, SelectionArgs, TokenSelection, WindowArgs, WindowOutputs


def gather(args: WindowArgs) -> WindowOutputs:
    events = args.events
    ends = args.lengths.cumsum(0)
    tokens = torch.arange(args.tokens, device=events.device)
    is_real = tokens < ends[-1]
    end_counts = ends.new_zeros(args.tokens + 1).scatter_add_(0, ends.clamp(0, args.tokens), torch.ones_like(ends))
    owners = end_counts[:-1].cumsum(0).clamp(max=ends.shape[0] - 1)
    ages = (ends[owners] - 1 - tokens) * is_real
    indices = ((args.starts + args.lengths - 1)[owners] - ages) * is_real
    next_items = torch.where(is_real, events[indices + is_real], IGNORE).long() if args.with_next else None
    return WindowOutputs(
        events[indices].long() * is_real, F.pad(ends, (1, 0)), owners, ages, is_real, indices, next_items, None
    )


def compute_seen_bits(args: SeenArgs) -> SeenOutputs:
    """Only a user's first event with an item carries its bit, so a sum of bits equals their bitwise or."""

    def get_words_and_bits(items: torch.Tensor, valid: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return items.clamp(min=0).long() >> 5, ((valid & (items >= 0)).int() << (items & 31)).int()

    earlier_events = args.starts.unsqueeze(1) - torch.arange(1, args.lookback + 1, device=args.starts.device)
    initial_bits = args.first_items.new_zeros(len(earlier_events), args.words, dtype=torch.int32)
    valid = earlier_events >= args.user_starts[args.users].unsqueeze(1)
    initial_bits.scatter_add_(1, *get_words_and_bits(args.first_items[earlier_events.clamp(min=0)], valid))

    batch = gather(WindowArgs(args.first_items, args.starts, args.offsets.diff(), args.tokens, False, False))
    token_bits = initial_bits.new_zeros(args.words, args.tokens)
    token_bits.scatter_(0, *get_words_and_bits(batch.items.unsqueeze(0), batch.real))
    # One running sum serves all windows. It may wrap around, which the subtraction undoes.
    cumulative_bits = F.pad(token_bits.cumsum(1, dtype=torch.int32), (1, 0))
    shift = initial_bits.T - cumulative_bits[:, args.offsets[:-1]]
    return SeenOutputs(
        torch.add(cumulative_bits[:, 1:], shift.gather(1, batch.owners.expand(args.words, -1)), out=token_bits).mul_(
            batch.real
        )
    )


def select_tokens(args: SelectionArgs) -> TokenSelection:
    outputs = args.allocate_outputs()
    tokens = torch.arange(len(args.keys), device=args.keys.device)
    first = args.offsets[args.owners]
    end = args.offsets[args.owners + 1]
    eligible = (tokens < end) & (args.keys >= 0)
    order = (args.owners * 2**32 + torch.where(eligible, args.keys.long(), 2**31)).argsort(stable=True)
    ranks = torch.empty_like(order).scatter_(0, order, tokens) - first
    counts = ((end - first) * args.ratio + 2 ** (RATIO_BITS - 1) >> RATIO_BITS).clamp(min=1)
    mask = eligible & (ranks < counts)
    list_indices = ((first * args.ratio >> RATIO_BITS) + args.owners + ranks) * mask
    rows = outputs.rows.scatter_add_(0, list_indices, (tokens + 1) * mask)
    return TokenSelection(mask, list_indices, (rows - 1).clamp(min=0), rows > 0)
