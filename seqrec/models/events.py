"""Embeddings of an event's time and type, and of the time and type of the event to predict."""

import torch
from torch import Tensor, nn

from ..batching.batch import Batch
from ..config.settings import ModelSettings
from ..data.inputs import NO_EVENT_TYPE, NO_TIME
from ..kernels import fused_linear

# Bucket bounds of a time gap in seconds: a geometric series with ratio sqrt(2), up to 34 years.
_GAP_BOUNDS = sorted({round(2 ** (step / 2)) - 1 for step in range(61)})


def get_input_fields(settings: ModelSettings) -> set[str]:
    """Return the batch fields that `EventInputs` reads."""
    is_needed = {
        "seconds": settings.gaps or settings.request_time,
        "next_seconds": settings.request_time,
        "next_visit": settings.next_visit,
        "kinds": settings.kinds,
        "next_is_target": settings.target_kinds,
    }
    return {name for name, is_enabled in is_needed.items() if is_enabled}


def get_field_or_default(batch: Batch, name: str, default: int) -> Tensor:
    return batch.fields[name] if name in batch.fields else torch.full_like(batch.items, default)


class EventInputs(nn.Module):
    """Encodes each input as binary columns, and multiplies them by a zero-initialized weight.

    A gap sets the column of every bound that it reaches (thermometer encoding). Similar gaps thus share most of their
    embedding, and a gap longer than any in training gets the embedding of the longest.
    """

    bounds: Tensor

    def __init__(self, settings: ModelSettings, *, embeds_request_time: bool) -> None:
        super().__init__()
        self.settings = settings
        self.embeds_request_time = embeds_request_time
        self.register_buffer("bounds", torch.tensor(_GAP_BOUNDS), persistent=False)
        current_width = settings.gaps * (len(_GAP_BOUNDS) + 2) + (len(settings.kinds) + 1) * bool(settings.kinds)
        next_width = embeds_request_time * (len(_GAP_BOUNDS) + 1) + settings.next_visit + bool(settings.target_kinds)
        self.own = nn.Parameter(torch.zeros(settings.dim, current_width)) if current_width else None
        self.ahead = nn.Parameter(torch.zeros(settings.dim, next_width)) if next_width else None

    def add_current_event(self, x: Tensor, batch: Batch) -> Tensor:
        """Add the embeddings of each event's time gap and type to x, [tokens, dim]."""
        columns = []
        if self.settings.gaps:
            seconds = get_field_or_default(batch, "seconds", NO_TIME)
            is_first = batch.first_tokens
            previous_seconds = seconds.roll(1).masked_fill_(is_first, NO_TIME)
            columns += [*self._encode_gap(previous_seconds, seconds), is_first.unsqueeze(1)]
        if self.settings.kinds:
            event_types = torch.arange(NO_EVENT_TYPE, len(self.settings.kinds), device=x.device)
            columns.append(get_field_or_default(batch, "kinds", NO_EVENT_TYPE).unsqueeze(1) == event_types)
        return x if self.own is None else x + _embed_columns(columns, self.own)

    def add_next_event(self, x: Tensor, batch: Batch) -> Tensor:
        """Add the embeddings of the next event's time gap, visit flag and target flag to x."""
        flags = {"next_visit": self.settings.next_visit, "next_is_target": self.settings.target_kinds}
        columns = [(get_field_or_default(batch, name, 1) == 0).unsqueeze(1) for name in flags if flags[name]]
        if self.embeds_request_time:
            seconds = get_field_or_default(batch, "seconds", NO_TIME)
            columns += self._encode_gap(seconds, get_field_or_default(batch, "next_seconds", NO_TIME))
        return x if self.ahead is None else x + _embed_columns(columns, self.ahead)

    def _encode_gap(self, earlier: Tensor, later: Tensor) -> list[Tensor]:
        is_unknown = (torch.minimum(earlier, later) == NO_TIME).unsqueeze(1)
        return [(later - earlier).clamp_(min=0).unsqueeze(1).masked_fill_(is_unknown, -1) >= self.bounds, is_unknown]


def _embed_columns(columns: list[Tensor], weight: Tensor) -> Tensor:
    return fused_linear(torch.cat(columns, 1).to(weight.dtype), weight)
