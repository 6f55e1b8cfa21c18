"""Building a batch in Triton."""

import triton
import triton.language as tl

from ...common.launch import launch
from ...common.tile_ops import mask_if
from ...common.tiles import cdiv
from ..args import IGNORE, RATIO_BITS, SeenArgs, SeenOutputs, SelectionArgs, TokenSelection, WindowArgs, WindowOutputs

_IGNORE = tl.constexpr(IGNORE)
_RATIO_BITS = tl.constexpr(RATIO_BITS)
_HALF = tl.constexpr(2 ** (RATIO_BITS - 1))
# Up to this many windows, each program sums the lengths before its own, which saves the launches of a cumsum.
_MAX_SUMMED_WINDOWS = tl.constexpr(2048)
_TOKENS_BLOCK = 256
_MAX_PROGRAMS_PER_WINDOW = 64


def gather(args: WindowArgs) -> WindowOutputs:
    out = args.allocate_outputs()
    window_count = args.starts.shape[0]
    ends = args.lengths.cumsum(0) if window_count > _MAX_SUMMED_WINDOWS.value else args.lengths
    programs_per_window = min(cdiv(max(args.tokens, 1), (window_count + 1) * _TOKENS_BLOCK), _MAX_PROGRAMS_PER_WINDOW)
    launch(
        _windows_kernel, (window_count + 1, programs_per_window), args.events.device,
        args.events, args.starts, args.lengths, ends, out, args.events.shape[0], window_count, args.tokens,
        BLOCK=_TOKENS_BLOCK,
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=["event_count", "window_count", "token_count"],
    do_not_specialize_on_alignment=["starts", "lengths", "ends"],
)
def _windows_kernel(events, starts, lengths, ends, out, event_count, window_count, token_count, BLOCK: tl.constexpr):
    """items[offsets[i] + j] = events[starts[i] + j] for j < lengths[i], and the rest of `out`, a `WindowOutputs`.

    A program owns every n-th block of BLOCK tokens of one window, where n is the grid's second axis. The padding is
    one more window. An index outside the events gives the item -1, which the ops reject.
    """
    window = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    is_real = window < window_count
    if window_count > _MAX_SUMMED_WINDOWS:
        first = tl.load(ends + window - 1, window > 0, other=0).to(tl.int64)
    else:
        earlier = tl.arange(0, _MAX_SUMMED_WINDOWS)
        first = tl.sum(tl.load(lengths + earlier, earlier < window, other=0).to(tl.int64), 0)
    end = tl.where(is_real, first + tl.load(lengths + window, is_real, other=0), token_count)
    first_event = tl.load(starts + window, is_real, other=0)
    tl.store(out.offsets + window, first, tl.program_id(1) == 0)
    stop = tl.minimum(end, token_count)
    for start in range(tl.maximum(first, 0) + tl.program_id(1) * BLOCK, stop, tl.num_programs(1) * BLOCK):
        tokens = start + lanes
        in_bounds = tokens < stop
        indices = tl.where(is_real, first_event + tokens - first, 0)
        is_event = mask_if(in_bounds & (indices >= 0) & (indices < event_count), is_real)
        tl.store(out.items + tokens, tl.where(is_real, tl.load(events + indices, is_event, other=-1), 0), in_bounds)
        tl.store(out.owners + tokens, tl.minimum(window, window_count - 1), in_bounds)
        tl.store(out.ages + tokens, tl.where(is_real, end - 1 - tokens, 0), in_bounds)
        tl.store(out.real + tokens, is_real, in_bounds)
        tl.store(out.indices + tokens, indices, in_bounds)
        tl.store(out.bounds + tokens, tl.where(is_real, first, 0), in_bounds)
        tl.store(out.bounds + token_count + tokens, tl.where(is_real, end, 0), in_bounds)
        if out.next_items is not None:
            next_items = tl.load(events + indices + 1, is_event & (indices + 1 < event_count), other=-1)
            tl.store(out.next_items + tokens, tl.where(is_real, next_items, _IGNORE), in_bounds)


def compute_seen_bits(args: SeenArgs) -> SeenOutputs:
    out = args.allocate_outputs()
    window_count = args.starts.shape[0]
    block_w = 16
    launch(
        _seen_kernel, ((window_count + 1) * cdiv(args.words, block_w),), args.starts.device,
        args.first_items, args.user_starts, args.users, args.starts, args.offsets, out.bits,
        window_count, args.tokens, args.words, args.lookback, BLOCK_W=block_w, BLOCK_T=128,
    )  # fmt: skip
    return out


@triton.jit
def _load_item_bits(pointers, mask, words):
    """[words, events]: each event's bit, in its word."""
    items = tl.load(pointers, mask, other=-1).to(tl.int32)[None, :]
    return tl.where(items >> 5 == words[:, None], 1 << (items & 31), 0)


@triton.jit(do_not_specialize=["window_count", "token_count", "word_count", "lookback"])
def _seen_kernel(
    first_items, user_starts, users, starts, offsets, bits, window_count, token_count, word_count, lookback,
    BLOCK_W: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """bits, [words, tokens], is the running sum of each event's bit. A bit occurs once per user, so no sum carries.

    A program owns BLOCK_W words of one window. The padding is one more window, with no events.
    """
    window = tl.program_id(0) % (window_count + 1)
    words = tl.program_id(0) // (window_count + 1) * BLOCK_W + tl.arange(0, BLOCK_W)
    is_real = window < window_count
    lanes = tl.arange(0, BLOCK_T)
    start = tl.load(starts + window, is_real, other=0)
    first = tl.load(offsets + window)
    end = tl.minimum(tl.load(offsets + window + 1, is_real, other=token_count), token_count)
    cumulative_bits = tl.zeros([BLOCK_W], tl.int32)
    history_start = tl.load(user_starts + tl.load(users + window, is_real, other=0), is_real, other=0)
    for event in range(tl.maximum(start - lookback, history_start), start, BLOCK_T):
        cumulative_bits += tl.sum(_load_item_bits(first_items + event + lanes, event + lanes < start, words), 1)
    for token in range(first, end, BLOCK_T):
        in_bounds = token + lanes < end
        event_bits = _load_item_bits(first_items + (start + token - first) + lanes, mask_if(in_bounds, is_real), words)
        pointers = bits + words.to(tl.int64)[:, None] * token_count + (token + lanes)[None, :]
        tl.store(
            pointers,
            cumulative_bits[:, None] + tl.cumsum(event_bits, 1),
            (words < word_count)[:, None] & in_bounds[None, :],
        )
        cumulative_bits += tl.sum(event_bits, 1)


def select_tokens(args: SelectionArgs) -> TokenSelection:
    out = args.allocate_outputs()
    tokens = args.keys.shape[0]
    block = 64
    launch(
        _select_tokens_kernel, (cdiv(tokens, block),), args.keys.device,
        args.keys, args.offsets, args.owners, out, tokens, args.ratio, BLOCK=block,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count", "ratio"])
def _select_tokens_kernel(keys, offsets, owners, out, token_count, ratio, BLOCK: tl.constexpr):
    """Selects the tokens with rank < max(1, round(ratio * window length)). keys and owners are [tokens].

    A token's rank is the number of lower (key, index) pairs in its window. A program owns BLOCK tokens, and loops over
    their windows.
    """
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = tokens < token_count
    window = tl.load(owners + tokens, in_bounds, other=0)  # [BLOCK]
    key = tl.load(keys + tokens, in_bounds, other=-1)  # [BLOCK]
    first = tl.load(offsets + window).to(tl.int32)
    end = tl.minimum(tl.load(offsets + window + 1), token_count).to(tl.int32)
    eligible = (tokens < end) & (key >= 0)
    stop = tl.max(tl.where(eligible, end, 0), 0)
    rank = tl.zeros([BLOCK], tl.int32)
    for start in range(tl.min(tl.where(eligible, first, stop), 0), stop, BLOCK):
        others = start + tl.arange(0, BLOCK)[None, :]
        other_keys = tl.load(keys + others, others < stop, other=-1)  # [1, BLOCK]
        in_window = (other_keys >= 0) & (others >= first[:, None]) & (others < end[:, None])  # [BLOCK, BLOCK]
        precedes = (other_keys < key[:, None]) | ((other_keys == key[:, None]) & (others < tokens[:, None]))
        rank += tl.sum((in_window & precedes).to(tl.int32), 1)
    count = tl.maximum((end - first).to(tl.int64) * ratio + _HALF >> _RATIO_BITS, 1)
    selected = eligible & (rank < count)
    list_indices = tl.where(selected, (first.to(tl.int64) * ratio >> _RATIO_BITS) + window + rank, 0)
    tl.store(out.mask + tokens, selected, in_bounds)
    tl.store(out.list_indices + tokens, list_indices, in_bounds)
    tl.store(out.rows + list_indices, tokens, selected)
    tl.store(out.used + list_indices, selected, selected)
