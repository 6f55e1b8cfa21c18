"""HSTU: Zhai et al., "Actions Speak Louder than Words: Trillion-Parameter Sequential Transducers", ICML 2024."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..batching.batch import Batch
from ..config.profile import LogProfile
from ..config.schema import setting
from ..data.inputs import NO_TIME
from ..kernels import RelativeBias, add_layer_norm, flash_packed_attn, fused_linear
from ..kernels.common.dropout import dropout
from .base import Footprint, SequenceModel
from .blocks import AttentionSettings
from .events import get_field_or_default
from .layers import Linear, select_rows
from .transformer import PAPER_SETTINGS

_GAP_BUCKET_COUNT = 129
_EPSILON = 1e-6


class HSTU(SequenceModel):
    """Pointwise attention with learned distance and time biases, and a gate instead of a feed-forward layer.

    Takes the arguments of `SequenceModel`.
    """

    name = "hstu"

    class Settings(AttentionSettings):
        time_bias: bool = setting(False, "bias attention by the time between two events")
        temperature: float = setting(0.05, "divisor of the cosine between user and item vectors", ge=1e-6)

        @property
        def time_dependent_settings(self) -> list[str]:
            return super().time_dependent_settings + ["time_bias"] * self.time_bias

        def idle(self) -> dict[str, str]:
            return super().idle() | ({} if self.blocks else dict.fromkeys(("heads", "time_bias"), "blocks is 0"))

    settings: Settings

    @classmethod
    def defaults(cls, log: LogProfile | None) -> dict[str, Any]:
        return super().defaults(log) | ({"time_bias": log.timed} if log else {})

    @classmethod
    def paper(cls, log: LogProfile) -> dict[str, Any]:
        """Return the authors' MovieLens settings, with a lower `max_len` and more dropout for short histories."""
        shared = {name: value for name, value in PAPER_SETTINGS.items() if name != "positions"}
        loss = {"loss": "sampled_softmax", "negatives": 128, "shared_negatives": False, "sampling": "uniform"}
        training = {"batch_size": 128, "epochs": 101, "windows": "newest", "validate_every": 5}
        return shared | loss | training | {"dim": 50, "heads": 1, "dropout": 0.2 if log.long_histories else 0.5}

    @classmethod
    def event_fields(cls, settings: Settings) -> tuple[str, ...]:
        return ("seconds",) if settings.time_bias else ()

    @classmethod
    def footprint(cls, settings: Settings, histories: int) -> Footprint:
        return Footprint(5 * settings.dim**2 * settings.blocks, 14 * settings.dim * (settings.blocks + 1))

    @property
    def embeds_request_time(self) -> bool:
        # The authors use the request time only in the attention bias.
        return self.settings.request_time and (self.settings.gaps or not self.settings.time_bias)

    def add_layers(self) -> None:
        self.positions = self.make_table(self.settings.max_len)
        self.blocks = nn.ModuleList(_HSTUBlock(self.settings) for _ in range(self.settings.blocks))

    def transform_scoring_table(self, table: Tensor) -> Tensor:
        return F.normalize(table, dim=1, eps=_EPSILON)

    def encode(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        times: tuple[Tensor, ...] = ()
        if self.settings.time_bias:
            key_times = get_field_or_default(batch, "seconds", NO_TIME)
            query_times = (
                get_field_or_default(batch, "next_seconds", NO_TIME) if self.settings.request_time else key_times
            )
            # Negating an unknown query time puts its gap to every key time in the last bucket.
            times = torch.where(query_times == NO_TIME, -NO_TIME, query_times), key_times
        dropout_p = self.settings.dropout if self.training else 0.0
        # Positions count from the oldest event, as in the authors' code.
        x = self.embed(batch) + select_rows(self.positions, batch.places)
        residual = None
        for index, block in enumerate(self.blocks):
            input_dropout_p = dropout_p if index == 0 else 0.0
            residual, normed = add_layer_norm(x, residual, dropout_p=input_dropout_p, eps=_EPSILON, downcast=True)
            x = block(normed, batch, times, dropout_p)
        x = dropout(x, dropout_p) if residual is None else residual + x
        return F.normalize(select_rows(x, rows).float(), dim=1, eps=_EPSILON) / self.settings.temperature


class _HSTUBlock(nn.Module):
    def __init__(self, settings: HSTU.Settings) -> None:
        super().__init__()
        dim = settings.dim
        self.heads = settings.heads
        self.max_len = settings.max_len
        self.uvqk = nn.Parameter(0.02 * torch.randn(4 * dim, dim))
        self.output = Linear(dim, dim)
        nn.init.xavier_uniform_(self.output.weight)
        self.by_distance = nn.Parameter(0.02 * torch.randn(1, 2 * self.max_len - 1))
        self.by_gap = nn.Parameter(0.02 * torch.randn(1, _GAP_BUCKET_COUNT)) if settings.time_bias else None

    def forward(self, normed: Tensor, batch: Batch, times: tuple[Tensor, ...], dropout_p: float) -> Tensor:
        u, *vqk = F.silu(fused_linear(normed, self.uvqk)).chunk(4, 1)
        v, q, k = (part.unflatten(1, (self.heads, -1)) for part in vqk)
        bias = RelativeBias(self.by_distance, self.by_gap, *times)
        attended = flash_packed_attn(
            q, k, v, batch.offsets, causal=True, scale=1.0, bias=bias, weights="silu", token_bounds=batch.token_bounds
        ).flatten(1)
        # Equals the LayerNorm of attended / max_len, without the division.
        _, normed = add_layer_norm(attended, None, eps=_EPSILON * self.max_len**2, downcast=True)
        return self.output(dropout(u * normed, dropout_p))
